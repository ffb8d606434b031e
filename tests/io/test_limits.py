"""The limits in docs/formats.md, small files that ask for much work, and names that are paths.

A limit on a count is lowered here, so that a small checkpoint can lie on either side of it.
"""

import json
import os
import pickle
import re
import shutil
import struct
import tracemalloc
import zipfile
from functools import reduce
from pathlib import Path

import flax.serialization
import numpy as np
import pytest
import torch

import streamvit
from streamvit.formats import gguf
from streamvit.formats.common import pickle_census, pickles, zip
from streamvit.formats.common.zarr import crc32c
from streamvit.io import limits
from tests.support.checkpoints import assert_same, filled, read, refusal, save, save_shards
from tests.support.formats import LOADERS, SAVERS, saved, with_zarr
from tests.support.work import calls

pytestmark = pytest.mark.slow

ONE = np.ones(1, "f4")
PAST = "past a limit"
FILES = [name for name in SAVERS if not name.startswith(("orbax", "distributed"))]


def numbered(count):
    return filled({f"w{number}": (1,) for number in range(count)})


def nested(depth, leaf=ONE, key="k"):
    return reduce(lambda inner, _: {key: inner}, range(depth), leaf)


def written(content, path="in"):
    Path(path).write_bytes(content)
    return path


def edit_json(path, **fields):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | fields))


def frugal_refusal(source, mebibytes=16):
    tracemalloc.start()
    try:
        with pytest.raises(streamvit.Error) as caught:
            streamvit.open(source)
        assert tracemalloc.get_traced_memory()[1] < mebibytes << 20
    finally:
        tracemalloc.stop()
    return str(caught.value)


def test_the_docs_state_the_limits():
    docs = (Path(__file__).parents[2] / "docs/formats.md").read_text().partition("## Limits")[2]
    rows = re.findall(r"\| ([\d,]+)( MiB)?[^|]*\|$", docs, re.MULTILINE)
    stated = {int(number.replace(",", "")) << (20 if unit else 0) for number, unit in rows}
    constants = [vars(module).items() for module in (limits, pickle_census, zip)]
    assert stated - {gguf.MOST_KEYS} == {
        value for each in constants for name, value in each if name.startswith("MOST_")
    }


# A plain Orbax store needs a folder of the tensor's name.
@pytest.mark.parametrize("saver", [name for name in SAVERS if "plain" not in name])
def test_the_length_of_a_name(saver):
    longest = {"é" * 512: ONE}
    assert_same(read(saved(saver, longest, "longest")), longest)
    message = refusal(saved(saver, {"x" * 1025: ONE}))
    assert ("too long" if saver == "flax" else "1,025 bytes in a name") in message


@pytest.mark.parametrize("saver", ["torch", "torchscript", "pickle 4"])
def test_a_name_too_long_for_the_unpickler_to_hold(saver):
    assert "5,000 bytes in a name" in refusal(saved(saver, {"x" * 5000: ONE, "w": ONE}))


@pytest.mark.parametrize("saver", [name for name in SAVERS if not name.startswith("orbax")])
def test_the_number_of_axes(saver):
    most = filled({"w": (1,) * 32})
    assert_same(read(saved(saver, most, "most")), most)
    assert "33 axes" in refusal(saved(saver, filled({"w": (1,) * 33})))


def test_the_number_of_axes_in_zarr():
    """Orbax itself saves no more than 32."""
    most = filled({"w": (1,) * 32})
    assert_same(read(saved("orbax plain", most)), most)
    edit_json("in/w/.zarray", shape=[1] * 33, chunks=[1] * 33)
    assert "33 axes" in refusal("in")


@pytest.mark.parametrize("saver", FILES)
def test_the_entries_in_a_file(saver, monkeypatch):
    monkeypatch.setattr(limits, "MOST_ENTRIES", 30)
    assert len(streamvit.open(saved(saver, numbered(20), "few"))) == 20
    assert PAST in refusal(saved(saver, numbered(31)))


@pytest.mark.parametrize("saver", ["shards", "orbax plain", "distributed"])
@pytest.mark.parametrize(
    ("limit", "needed"), [("MOST_ENTRIES_IN_ALL", 9), ("MOST_LETTERS_IN_ALL", 27)]
)
def test_the_entries_and_names_in_a_folder(saver, limit, needed, monkeypatch):
    source = save_shards(numbered(9)) if saver == "shards" else saved(saver, numbered(9))
    monkeypatch.setattr(limits, limit, needed)
    assert len(streamvit.open(source)) == 9
    monkeypatch.setattr(limits, limit, needed - 1)
    assert PAST in refusal(source)


@pytest.mark.parametrize("saver", ["orbax", "orbax plain", "distributed"])
def test_the_chunks_in_a_folder(saver, monkeypatch):
    source = saved(saver, numbered(5))
    monkeypatch.setattr(limits, "MOST_CHUNKS_IN_ALL", 5)
    assert len(streamvit.open(source)) == 5
    monkeypatch.setattr(limits, "MOST_CHUNKS_IN_ALL", 4)
    assert "5 chunks" in refusal(source)


@pytest.mark.parametrize("dump", [pickle.dumps, flax.serialization.msgpack_serialize])
def test_the_nesting_of_a_tree(dump):
    assert len(streamvit.open(written(dump(nested(100))))) == 1
    assert "levels of nesting" in refusal(written(dump(nested(101))))


def test_nesting_that_is_built_from_parts_already_seen():
    parts = [ONE]
    for _ in range(30):
        parts.append(nested(60, parts[-1]))
    assert "levels of nesting" in frugal_refusal(written(pickle.dumps(parts)))


JSON_FILES = {
    "index": (lambda: save_shards(numbered(3)), "model.safetensors.index.json"),
    "config": (lambda: save_shards(numbered(3), config={}), "config.json"),
    "orbax": (lambda: saved("orbax plain", {"w": ONE}), "_METADATA"),
    "zarr": (lambda: saved("orbax plain", {"w": ONE}), "w/.zarray"),
}


@pytest.mark.parametrize(("make", "name"), JSON_FILES.values(), ids=JSON_FILES)
def test_the_nesting_and_size_of_json(make, name):
    source = make()
    edit_json(source / name, extra=nested(99, 0))
    streamvit.convert(source, "fine/")
    edit_json(source / name, extra=nested(100, 0))
    assert "levels of nesting" in refusal(source, "out/")
    os.truncate(source / name, limits.MOST_HEADER_BYTES + 1)
    with pytest.raises(streamvit.Error, match="bytes of header"):
        streamvit.convert(source, "out/")


def test_a_zip_directory_is_refused_before_it_is_read():
    saved("npz", {"w": ONE})
    size = zip.MOST_DIRECTORY_BYTES + 1
    with Path("in").open("r+b") as file:
        file.seek(100 + size)
        file.write(struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, 1, 1, size, 100, 0))
    assert "bytes of directory" in frugal_refusal("in", 1)


def test_a_zip_directory_is_counted_before_it_is_parsed():
    content = saved("npz", {"w": ONE}).read_bytes()
    start, end = content.index(b"PK\x01\x02"), content.index(b"PK\x05\x06")
    directory = content[start:end] * (limits.MOST_ENTRIES + 1)
    claims_one = struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, 1, 1, len(directory), start, 0)
    source = written(content[:start] + directory + claims_one)
    assert "500,001 members" in frugal_refusal(source, 32)


def test_a_deflated_pickle_is_refused_before_it_is_inflated():
    with zipfile.ZipFile("in", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("archive/data.pkl", bytes(limits.MOST_HEADER_BYTES + 1))
    assert "bytes of header" in frugal_refusal("in", 1)


def test_the_instructions_in_a_pickle(monkeypatch):
    monkeypatch.setattr(pickle_census, "MOST_INSTRUCTIONS", 1000)
    assert "2,001 instructions" in refusal(written(b"\x80\x02" + b"N0" * 1000))


@pytest.mark.parametrize("dump", [pickle.dumps, flax.serialization.msgpack_serialize])
def test_long_keys_above_many_leaves(dump):
    """Spelled out, these names would take 4 GB."""
    source = written(dump(nested(90, [ONE, *[None] * 50_000], key="k" * 1000)))
    assert "characters in its names" in frugal_refusal(source)


def test_many_leaves_deep_in_a_pickle_are_not_listed_at_every_level():
    source = written(pickle.dumps({"a": nested(95, [ONE] * 3000), "b": {"x" * 2000: ONE}}))
    assert "bytes in a name" in frugal_refusal(source)


def test_many_objects_with_one_large_state(monkeypatch):
    monkeypatch.setattr(pickle_census, "MOST_INSTRUCTIONS", 20_000)
    state = pickle.dumps(dict.fromkeys(range(1000)), 2)[2:-1]  # It takes the memo's first slot.
    source = written(b"\x80\x02" + state + b"(" + b"N)Rh\x00b" * 1000 + b"t.")
    assert "members of objects" in refusal(source)


def test_a_module_that_is_named_many_times_is_searched_once():
    def work(count):
        part, whole = torch.nn.Linear(1, 1, bias=False), torch.nn.Module()
        part._buffers.update(dict.fromkeys(map(str, range(count))))
        whole._modules.update(dict.fromkeys(map(str, range(count)), part))
        torch.save(whole, "in")
        return calls(lambda: streamvit.open("in"))

    assert work(400) < 4.4 * work(100)


def test_integer_keys_do_not_share_a_hash():
    keys = [number * ((1 << 61) - 1) for number in range(1, 9)]
    source = written(pickle.dumps(dict.fromkeys(keys, ONE)))
    assert list(streamvit.open(source)) == list(map(str, keys))
    assert len(set(map(hash, map(pickles._as_key, keys)))) == len(keys)


def test_chunks_that_are_not_stored_are_counted_over_all_arrays(monkeypatch):
    source = saved("orbax plain", numbered(3))
    edit_json("in/_METADATA", store_array_data_equal_to_fill_value=False)
    for name in numbered(3):
        edit_json(f"in/{name}/.zarray", shape=[11])
    monkeypatch.setattr(limits, "MOST_ENTRIES", 30)
    assert len(streamvit.open(source)) == 3
    monkeypatch.setattr(limits, "MOST_ENTRIES", 29)
    assert "30 chunks that are not stored" in refusal(source)


def test_a_shard_cannot_give_the_same_bytes_to_many_chunks():
    codecs = [{"name": "sharding_indexed", "configuration": {"chunk_shape": [1]}}]
    grid = {"name": "regular", "configuration": {"chunk_shape": [4]}}
    source = with_zarr(np.ones(4, "f4"), "zarr3", chunk_grid=grid, codecs=codecs)
    index = struct.pack("<2Q", 0, 4) * 4
    written(ONE.tobytes() + index + struct.pack("<I", crc32c(index)), "in/w/c/0")
    assert "lists more than it holds" in refusal(source)


def edit_distributed(change):
    metadata = pickle.loads(Path("in/.metadata").read_bytes())
    change(metadata)
    written(pickle.dumps(metadata), "in/.metadata")
    return "in"


def test_distributed_chunks_cannot_share_their_bytes():
    def change(metadata):
        first, second = metadata.storage_data.values()
        second.offset, second.relative_path = first.offset, f"./{first.relative_path}"

    saved("distributed", numbered(2))
    assert "chunks overlap" in refusal(edit_distributed(change))


def test_a_distributed_chunk_that_is_listed_many_times_is_read_once():
    def change(metadata):
        metadata.state_dict_metadata["w0"].chunks *= 1000

    saved("distributed", numbered(1))
    sound = calls(lambda: streamvit.open("in"))
    source = edit_distributed(change)
    assert calls(lambda: frugal_refusal(source)) < 100 * sound


def test_a_shard_that_an_index_spells_in_many_ways_is_read_once():
    save(numbered(3), "in/a.safetensors")
    placed = {f"w{number}": "./" * number + "a.safetensors" for number in range(3)}
    Path("in/model.safetensors.index.json").write_text(json.dumps({"weight_map": placed}))
    assert_same(read("in"), numbered(3))


@pytest.mark.parametrize("path", ["../rank", "below/../../rank", "{here}/rank", "..\\rank"])
def test_a_rank_outside_the_folder(path):
    def change(metadata):
        for place in metadata.storage_data.values():
            place.relative_path = path.format(here=Path.cwd())

    shutil.move(next(saved("distributed", numbered(1)).glob("*.distcp")), "rank")
    assert "not a file inside its folder" in refusal(edit_distributed(change))


def test_a_chunk_separator_that_leads_outside_the_folder():
    source = with_zarr(np.ones((1, 1)), "zarr", compressor=None)
    edit_json("in/w/.zarray", dimension_separator="/../../../")
    assert "separator" in refusal(source)


@pytest.mark.parametrize("format", LOADERS)
@pytest.mark.parametrize("name", ["../../x", "{here}/x", "a/../../../x", "..", "a\\..\\..\\x"])
def test_a_name_makes_no_path_outside_the_output(format, name):
    weights = {name.format(here=Path.cwd()): ONE}
    source, output = save(weights), Path("one/two/out")
    output.parent.mkdir(parents=True)
    before = set(Path().rglob("*"))
    if format == "orbax" and name != "a/../../../x":
        assert "Orbax would keep" in refusal(source, output, format=format)
        return
    streamvit.convert(source, output, format=format)
    assert all(path.is_relative_to(output) for path in set(Path().rglob("*")) - before)
    assert_same(read(output), weights)
