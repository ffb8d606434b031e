import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as orbax
import pytest
import tensorstore
from orbax.checkpoint.experimental import v1

import streamvit
from tests.support import expected
from tests.support.checkpoints import assert_same, filled, jax_vit, read, refusal, save
from tests.support.formats import LOADERS, saved, with_zarr
from tests.support.frameworks import load_in_torch

WEIGHTS = filled({"a.b/w": (6, 10), "c": (3,)})
TREE = {"a.b": {"w": WEIGHTS["a.b/w"]}, "c": WEIGHTS["c"]}


def test_a_managers_latest_step_and_its_items():
    with orbax.CheckpointManager(Path("in").absolute()) as manager:
        for step, tree in [(9, {"older": np.ones(1)}), (10, TREE)]:
            items = {"params": tree, "opt_state": {"mu": tree}}
            saves = {name: orbax.args.StandardSave(item) for name, item in items.items()}
            manager.save(step, args=orbax.args.Composite(**saves, note=orbax.args.JsonSave({})))
    shutil.copytree("in/9", "in/11.orbax-checkpoint-tmp")
    report = streamvit.convert("in", "out.npz")
    assert_same(dict(np.load("out.npz")), WEIGHTS)
    assert "in/10" in report.notes[0]
    assert list(read("in/9")) == list(read("in/9/params")) == ["older"]

    Path("in/10").rename("in/my_run_10")
    assert_same(read("in"), WEIGHTS)
    for output, format in [("in", "orbax"), ("in/9", "orbax"), ("in/9/params", "npz")]:
        assert "would mix" in refusal("out.npz", output, format=format, overwrite=True)


def test_the_v1_api_with_lists_numbers_and_text():
    tree = {"layers": [jax.numpy.ones(2), {"w": np.ones(3)}], "scale": 2.5, "name": "vit"}
    v1.save(Path("in").absolute(), tree)
    report = streamvit.convert("in", "out.npz")
    wanted = {"layers/0": np.ones(2, "f4"), "layers/1/w": np.ones(3), "scale": np.array(2.5)}
    assert_same(dict(np.load("out.npz")), wanted)
    assert "'name'" in report.notes[0]


SHARDED = """
import jax, numpy, pathlib, orbax.checkpoint as orbax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
mesh = Mesh(numpy.array(jax.devices()).reshape(2, 4), ("x", "y"))
values = jax.device_put(numpy.load("values.npy"), NamedSharding(mesh, PartitionSpec("x", "y")))
for zarr3 in (False, True):
    handler = orbax.PyTreeCheckpointHandler(use_zarr3=zarr3)
    orbax.Checkpointer(handler).save(pathlib.Path(str(zarr3)).absolute(), {"w": values})
"""


def test_an_array_sharded_over_eight_devices(monkeypatch):
    weights = filled({"w": (400, 800)})
    np.save("values.npy", weights["w"])
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", SHARDED], env=environment, check=True)
    monkeypatch.setattr("streamvit.engine.budget._LARGEST_SLAB", 64 * 1024)
    for source in ("False", "True"):
        streamvit.convert(source, f"{source}.npz")
        assert_same(dict(np.load(f"{source}.npz")), weights)


def test_a_store_with_inner_nodes_and_no_metadata():
    weights = filled({f"params.blocké{index}.w": (3,) for index in range(60)})
    store = {"driver": "ocdbt", "base": Path("in").absolute().as_uri() + "/"}
    for name, value in weights.items():
        kvstore = store | {"path": f"{name}/", "config": {"max_decoded_node_bytes": 500}}
        spec = {"driver": "zarr", "kvstore": kvstore, "metadata": {"compressor": None}}
        tensorstore.open(spec, create=True, dtype="float32", shape=[3]).result()[...] = value
    manifest = tensorstore.ocdbt.dump(tensorstore.KvStore.open(store["base"]).result()).result()
    assert manifest["versions"][-1]["root_height"] > 1
    assert_same(read("in"), weights)


def grid(*shape):
    return {"name": "regular", "configuration": {"chunk_shape": shape}}


def sharding(**configuration):
    return [{"name": "sharding_indexed", "configuration": {"chunk_shape": [2, 3]} | configuration}]


@pytest.mark.parametrize(
    ("driver", "metadata"),
    [
        ("zarr", {"chunks": [4, 6], "compressor": {"id": "zlib"}, "order": "F", "dtype": ">f4"}),
        ("zarr", {"chunks": [4, 6], "compressor": {"id": "gzip"}, "dimension_separator": "/"}),
        ("zarr", {"chunks": [4, 6], "compressor": {"id": "blosc"}, "order": "F"}),
        ("zarr", {"chunks": [9, 11], "compressor": {"id": "bz2"}}),
        ("zarr3", {"chunk_grid": grid(4, 6), "codecs": sharding(codecs=["gzip"])}),
        ("zarr3", {"chunk_grid": grid(4, 6), "codecs": sharding(index_location="start")}),
        ("zarr3", {"chunk_grid": grid(4, 6), "codecs": sharding(codecs=["blosc", "crc32c"])}),
        ("zarr3", {"chunk_grid": grid(4, 6), "chunk_key_encoding": {"name": "v2"}}),
        ("zarr3", {"codecs": [{"name": "bytes", "configuration": {"endian": "big"}}]}),
        ("zarr3", {"codecs": [{"name": "transpose", "configuration": {"order": [1, 0]}}]}),
    ],
)
def test_other_forms_of_zarr(driver, metadata):
    weights = filled({"w": (9, 11)})
    streamvit.convert(with_zarr(weights["w"], driver, **metadata), "out.npz")
    assert_same(dict(np.load("out.npz")), weights)


def test_a_missing_chunk_is_zeros_only_where_orbax_says_so():
    source = with_zarr(np.ones(4), "zarr", chunks=[2], compressor=None)
    Path("in/w/1").unlink()
    assert "chunk [1] of 'w' is missing" in refusal(source)
    metadata = json.loads(Path("in/_METADATA").read_text())
    del metadata["store_array_data_equal_to_fill_value"]
    Path("in/_METADATA").write_text(json.dumps(metadata))
    assert_same(read(source), {"w": np.array([1.0, 1, 0, 0])})


def test_a_damaged_shard_index_or_codec():
    source = with_zarr(np.ones((4, 6)), "zarr3", chunk_grid=grid(4, 6), codecs=sharding())
    content = bytearray(Path("in/w/c/0/0").read_bytes())
    content[-20] ^= 8
    Path("in/w/c/0/0").write_bytes(content)
    assert "checksum of the shard index" in refusal(source)

    metadata = json.loads(Path("in/w/zarr.json").read_text())
    for codec in [1 << 70, "\ud800", "unknown"]:
        Path("in/w/zarr.json").write_text(json.dumps(metadata | {"codecs": [codec]}))
        assert "codecs of 'w'" in refusal(source)


def test_a_tree_past_the_limit_of_nesting():
    source = saved("orbax plain", {"w": np.ones(1)})
    metadata = json.loads(Path("in/_METADATA").read_text())
    metadata["tree_metadata"]["('w',)"]["key_metadata"] = [{"key": "model"}] * 5000
    Path("in/_METADATA").write_text(json.dumps(metadata))
    assert "levels of nesting" in refusal(source)


def test_a_zstd_window_past_the_limit():
    source = with_zarr(np.ones(4), "zarr", chunks=[4], compressor={"id": "zstd"})
    Path("in/w/0").write_bytes(b"\x28\xb5\x2f\xfd\xe0" + b"\xfe" * 8)
    assert "zstd window" in refusal(source)


def test_our_folder_restores_in_each_of_orbaxs_loaders():
    streamvit.convert(save(WEIGHTS), "out/7/default", format="orbax")
    path = Path("out/7/default").absolute()
    with orbax.CheckpointManager(path.parent.parent) as manager:
        managed = manager.restore(7, args=orbax.args.StandardRestore())
    for tree in [managed, orbax.StandardCheckpointer().restore(path), v1.load(path)]:
        assert_same({"a.b/w": tree["a.b"]["w"], "c": tree["c"]}, WEIGHTS)


def test_a_vit_from_orbax_to_mmseg():
    source = saved("orbax", {f"params/{name}": value for name, value in jax_vit().items()})
    streamvit.convert(source, "out.pth", target="mmseg")
    assert_same(load_in_torch("out.pth"), expected.mmseg_vit(jax_vit()))


@pytest.mark.parametrize("saver", ["orbax", "orbax plain zarr3"])
def test_an_older_checkpoint_is_replaced_and_nothing_else(saver):
    saved(saver, filled({"c": (9,), "older": (2,)}), "out")
    Path("out/mine").mkdir()
    Path("out/mine/.zarray").touch()
    assert "--overwrite" in refusal(save(WEIGHTS), "out", format="orbax")
    assert "source's own folder" in refusal("out", "out", format="orbax", overwrite=True)
    streamvit.convert("in.safetensors", "out", format="orbax", overwrite=True)
    assert sorted(os.listdir("out")) == ["_METADATA", "a.b.w", "c", "mine"]
    assert_same(LOADERS["orbax"][1]("out"), WEIGHTS)


def test_a_strangers_folder_is_not_replaced():
    Path("out/c").mkdir(parents=True)
    assert "in the way" in refusal(save(WEIGHTS), "out", format="orbax", overwrite=True)


@pytest.mark.parametrize(
    "names", [[".."], ["../x"], [""], ["_METADATA"], ["a/b", "a.b"], ["x" * 300]]
)
def test_names_that_cannot_be_folders(names):
    assert "Orbax would keep" in refusal(
        save(dict.fromkeys(names, np.ones(1))), "out", format="orbax"
    )


def test_a_key_cannot_lead_out_of_the_folder():
    streamvit.convert(save(WEIGHTS), "in", format="orbax")
    shutil.move("in/c", "c")
    Path("in/_METADATA").write_text(Path("in/_METADATA").read_text().replace('"c"', '"../c"'))
    assert "not a file inside its folder" in refusal("in")
