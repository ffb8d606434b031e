"""Sources just past the real limits, each refused by a process of its own within 100 MiB."""

import json
import pickle
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import streamvit
from streamvit.formats.common import pickle_census
from streamvit.io import limits
from tests.support.work import calls

pytestmark = pytest.mark.slow

TOO_MANY = limits.MOST_ENTRIES + 1
MEGABYTES = 10**6
EMPTY = b'"t%d":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'

# VmHWM starts anew with the program, where ru_maxrss would start from pytest's own.
_OPEN = """
import re, streamvit
try:
    print(len(streamvit.open("in")), "tensors")
except streamvit.Error as error:
    print(error)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def opened():
    """What became of the source, and the peak in MiB."""
    done = subprocess.run([sys.executable, "-c", _OPEN], capture_output=True, text=True, check=True)
    outcome, peak = done.stdout.splitlines()
    print(f"Peak: {int(peak) >> 10} MiB")
    return outcome, int(peak) >> 10


def write(content, path="in"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)


def numbered(template, count, between=b","):
    return between.join(template % number for number in range(count))


def safetensors(*members, path="in"):
    header = b"{%b}" % b",".join(members)
    write(struct.pack("<Q", len(header)) + header, path)


def shards():
    members = numbered(EMPTY, 400_001)
    safetensors(members, path="in/model-1-of-5.safetensors")
    for number in range(2, 6):
        Path(f"in/model-{number}-of-5.safetensors").symlink_to("model-1-of-5.safetensors")


def index(content):
    write(content, "in/model.safetensors.index.json")


def arrays(count):
    """As pickle writes them, with the classes in its memo."""
    two = pickle.dumps([np.ones(2, "u1"), np.ones(2, "u1")], 3)
    one = pickle.dumps([np.ones(2, "u1")], 3)
    second = two[len(one) - 1 :]  # Two items have a mark before them, and one has none.
    return two[:-2] + second[:-2] * (count - 2) + b"e."


def instructions(count=pickle_census.MOST_INSTRUCTIONS):
    return b"\x80\x02" + b"}" * count + b"."


def deflated_pickle():
    with zipfile.ZipFile("in", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("archive/data.pkl", instructions(99 * MEGABYTES))


def zip_directory():
    with zipfile.ZipFile("in", "w") as archive:
        archive.writestr("w" * 200 + ".npy", b"")
    content = Path("in").read_bytes()
    start, end = content.index(b"PK\x01\x02"), content.index(b"PK\x05\x06")
    directory = content[start:end] * TOO_MANY
    claims_one = struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, 1, 1, len(directory), start, 0)
    write(content[:start] + directory + claims_one)


def flax(count, value):
    write(b"\x81\xa1w\xdd" + struct.pack(">I", count) + value * count)


def ckpt():
    entry = b"\x0a\x06%06d\x12\x09\x12\x04Int8\x1a\x01\x07"
    write(numbered(b"\x0a\x13" + entry, TOO_MANY, b""))


def gguf(count, name=b"t"):
    tensor = struct.pack("<Q", len(name)) + name + struct.pack("<IQIQ", 1, 1000, 0, 1000)
    write(struct.pack("<4sIQQ", b"GGUF", 3, count, 0) + tensor * count)


def orbax(arrays, all_stored):
    leaves = {}
    for name in map(str, range(arrays)):
        zarr = {"zarr_format": 2, "shape": [450_000], "chunks": [1], "dtype": "|u1"}
        write(json.dumps(zarr).encode(), f"in/{name}/.zarray")
        leaves[name] = {"key_metadata": [{"key": name}], "value_metadata": {"value_type": "array"}}
    metadata = {"tree_metadata": leaves, "store_array_data_equal_to_fill_value": all_stored}
    write(json.dumps(metadata).encode(), "in/_METADATA")


def zarr_values():
    orbax(1, True)
    write(b'{"a":[%b[]]}' % (b"[]," * 30 * MEGABYTES), "in/0/.zarray")


def long_keys():
    tree = [np.ones(1)] * 50_000
    for _ in range(5):
        tree = {"k" * 1000: tree}
    write(pickle.dumps(tree))


PAST_A_LIMIT = {
    "tensors": (lambda: safetensors(numbered(EMPTY, TOO_MANY)), "500,001 tensors"),
    "metadata": (
        lambda: safetensors(b'"__metadata__":{%b}' % numbered(b'"%d":""', TOO_MANY)),
        "500,001 keys",
    ),
    "name": (lambda: safetensors(b'"%b":{}' % (b"x" * 95 * MEGABYTES)), "bytes in a name"),
    "shape": (lambda: safetensors(b'"w":{"shape":[%b1]}' % (b"1," * 45 * MEGABYTES)), "values"),
    "shards": (shards, "entries or more"),
    "index": (
        lambda: index(b'{"weight_map":{%b}}' % numbered(b'"%d":"a"', 2_000_001)),
        "2,000,001 entries",
    ),
    "nesting": (lambda: index(b'{"a":"%b","b":' % (b"x" * 95 * MEGABYTES) + b"[" * 100), "nesting"),
    "values": (zarr_values, "values in its JSON"),
    "instructions": (lambda: write(instructions()), "20,000,001 instructions"),
    "deflated pickle": (deflated_pickle, "instructions"),
    "pickled arrays": (lambda: write(arrays(TOO_MANY)), "500,001 tensors"),
    "shared state": (
        lambda: write(
            pickle.dumps(dict.fromkeys(range(5000)), 2)[:-1] + b"(%bt." % (b"N)Rh\0b" * 5000)
        ),
        "members of objects",
    ),
    "names": (long_keys, "characters in its names"),
    "zip": (zip_directory, "500,001 members"),
    "flax arrays": (lambda: flax(TOO_MANY, b"\xd4\x01\x00"), "500,001 tensors"),
    "flax values": (lambda: flax(2_000_000, b"\x80"), "2,000,001 values"),
    "ckpt": (ckpt, "500,001 entries"),
    "gguf tensors": (lambda: gguf(TOO_MANY), "500,001 tensors"),
    "gguf names": (lambda: gguf(300_000, b"t" * 60), "bytes of keys and texts"),
    "chunks": (lambda: orbax(9, True), "4,050,000 chunks"),
    "absent chunks": (lambda: orbax(2, False), "chunks that are not stored"),
}


# The others take several seconds each, or repeat a mechanism.
QUICK = ("tensors", "name", "nesting", "zip", "flax arrays", "absent chunks")


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        pytest.param(*case, id=name, marks=() if name in QUICK else pytest.mark.large)
        for name, case in PAST_A_LIMIT.items()
    ],
)
def test_a_refusal_takes_little_memory(make, reason):
    make()
    outcome, peak = opened()
    assert "past a limit" in outcome
    assert reason in outcome
    assert peak < 100


def test_a_long_text_in_the_metadata_is_not_held():
    safetensors(b'"__metadata__":{"notes":"%b"}' % (b'x,\\"{' * 19 * MEGABYTES), EMPTY % 0)
    outcome, peak = opened()
    assert outcome == "1 tensors"
    assert peak < 70


def test_a_pickle_is_not_counted_with_a_call_for_each_instruction(monkeypatch):
    monkeypatch.setattr(pickle_census, "MOST_INSTRUCTIONS", 1_000_000)
    write(instructions(1_000_000))

    def refuse():
        with pytest.raises(streamvit.Error, match="1,000,001 instructions"):
            streamvit.open("in")

    refuse()  # It compiles the grammar.
    assert calls(refuse) < 20_000
