"""Failed downloads, and formats that are not read, are refused with the cause."""

import gzip
import io
import lzma
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from tests.support.bad_files import ONNX, POINTER, cut, only_text, shards_in, written
from tests.support.checkpoints import filled, refusal, save
from tests.support.formats import FILE_SAVERS, LOADERS, SAVERS, saved

pytestmark = pytest.mark.slow

WEIGHTS = filled({"weight": (3, 4), "bias": (3,), "scalar": ()})
ONES = np.ones(8, np.float32)


FAILED_DOWNLOADS = [
    (POINTER, "Git LFS pointer. Run `git lfs pull`"),
    (b"\xef\xbb\xbf" + POINTER.replace(b"\n", b"\r\n"), "Git LFS pointer. Run `git lfs pull`"),
    (b"# xet version 0\nfilesize = 9\nhash = '0a'\n", "Xet pointer"),
    (b"/annex/objects/SHA256E-s9--0a.safetensors\n", "git annex get"),
    (b"../.git/annex/objects/Xk/9Q/SHA256E-s9--0a/SHA256E-s9--0a", "git annex get"),
    (b"outs:\n- md5: 0a\n  size: 9\n  path: model.safetensors\n", "dvc pull"),
    (b"../../blobs/0a1b", "cp -L"),
    (b"\n\n\n\n<!DOCTYPE html><html>", "web page"),
    (b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>', "server's error in XML"),
]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        *FAILED_DOWNLOADS,
        (b"", "is empty"),
        (bytes(4096), "unfinished download"),
        (b'{"error":"Invalid username or password."}', "is JSON, and not weights"),
        (b"Access to model a/b is restricted. Please log in.", "a/b is restricted"),
        (b"Entry not found", "Entry not found"),
        ("PK\x03\x04".encode("utf-16"), "PowerShell"),
    ],
    ids=only_text,
)
def test_a_failed_download(content, cause):
    message = refusal(written(content, "in/model.safetensors").parent)
    assert str(Path("in/model.safetensors").absolute()) in message
    assert cause in message


SHARDED = [name for name in LOADERS if name != "orbax"]


@pytest.mark.parametrize("format", SHARDED)
def test_a_failed_download_among_shards_or_for_their_index(format):
    shard = shards_in(format)[2]
    for path in (shard, *Path("in").glob("*.index.json")):
        for content, cause in FAILED_DOWNLOADS:
            message = refusal(written(content, path).parent)
            assert path.name in message
            assert cause in message


@pytest.mark.parametrize("saver", [name for name in SAVERS if name not in FILE_SAVERS])
def test_a_folder_format_cloned_without_git_lfs(saver):
    folder = saved(saver, WEIGHTS)
    for path in folder.rglob("*"):
        if path.is_file() and not path.read_bytes().startswith(b"{"):
            path.write_bytes(POINTER)
    assert "git lfs pull" in refusal(folder)


@pytest.mark.parametrize(
    "name",
    [
        "model.safetensors.part",
        "Unconfirmed 31.crdownload",
        ".cache/huggingface/download/0a1b.incomplete",
    ],
)
def test_a_download_that_has_not_finished(name):
    written(save(WEIGHTS).read_bytes()[:-9], f"in/{name}")
    assert f"A download has not finished: {Path(name).name!r}" in refusal("in")
    assert "truncated" in refusal(f"in/{name}")


def test_a_shard_that_has_not_finished():
    shard = shards_in("torch")[1]
    shard.rename(f"{shard}.part")
    assert f"A download has not finished: '{shard.name}.part'" in refusal("in")


def test_a_download_that_has_its_full_size_before_its_data():
    source = save(WEIGHTS)
    written(source.read_bytes()[:-20] + bytes(20), source)
    written(b"\0\1", f"{source}.aria2")
    assert "unfinished download" in refusal(source)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    ("target", "remedy"), [("../../blobs/0a", "cp -L"), (".git/annex/objects/0a", "git annex get")]
)
def test_a_link_whose_content_was_not_fetched(sharded, target, remedy):
    path = shards_in("safetensors")[1] if sharded else save(WEIGHTS, "in/model.safetensors")
    path.unlink()
    path.symlink_to(target)
    message = refusal("in")
    assert f"{path} is a link to {target!r}" in message
    assert remedy in message


STATE_THEIR_SIZE = ("safetensors", "mindspore", "torch legacy", "flax")


@pytest.mark.parametrize("saver", FILE_SAVERS)
def test_a_shard_one_byte_short(saver):
    Path("in").mkdir()
    saved(saver, {"other": ONES}, "in/model-00001-of-00002.bin")
    shard = cut(saved(saver, WEIGHTS, "in/model-00002-of-00002.bin"))
    message, size = refusal("in"), shard.stat().st_size
    assert str(shard.absolute()) in message
    assert "truncated" in message
    if saver in STATE_THEIR_SIZE:
        assert f"{size + 1:,} bytes, and has {size:,}" in message


@pytest.mark.parametrize("saver", [name for name in SAVERS if name not in FILE_SAVERS])
def test_a_folder_formats_data_cut_short(saver):
    folder = saved(saver, filled({"weight": (100, 100)}))
    files = [path for path in folder.rglob("*") if path.is_file()]
    data = cut(max(files, key=lambda path: path.stat().st_size))
    if saver in ("orbax", "orbax zarr3"):  # The file ends in an index that no reader needs.
        os.truncate(data, data.stat().st_size // 2)
    message = refusal(folder)
    assert str(data.absolute()) in message
    # Nothing records how long a compressed chunk in a file of its own should be.
    assert ("is damaged" if "plain" in saver else "is truncated") in message


@pytest.mark.parametrize("format", SHARDED)
def test_every_absent_shard_is_named(format):
    present, *absent = shards_in(format)
    for shard in absent:
        shard.unlink()
    message = refusal("in")
    assert all(shard.name in message for shard in absent)
    assert present.name not in message


def _lone_array():
    np.save(stream := io.BytesIO(), ONES)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("ggml-model.bin", b"tjgg\x03\x00\x00\x00", "a GGML file, which streamvit does not read"),
        ("model.onnx", ONNX, "an ONNX file, which streamvit does not read"),
        ("model.bin", ONNX[:2] + ONNX[19:], "an ONNX file, which streamvit does not read"),
        ("model.mindir", b"\x0a\x050.1.0\x12\x09MindSpore", "a MindIR file"),
        ("model.tflite", b"\x1c\x00\x00\x00TFL3", "a TensorFlow Lite file"),
        ("tf_model.h5", b"\x89HDF\r\n\x1a\n\x00", "an HDF5 file"),
        ("model.npz", _lone_array(), "a lone NumPy array"),
        ("model.pkl", pickle.dumps({"x": 1}, 0), "protocol 0 or 1"),
        ("model.pt", gzip.compress(b"weights"), "Unpack it first"),
        ("model.pt", lzma.compress(b"weights"), "Unpack it first"),
    ],
    ids=only_text,
)
def test_a_format_that_is_not_read_is_named(name, content, cause):
    path = written(content, f"in/{name}")
    assert cause in refusal(path)
    assert cause in refusal(path.parent)


@pytest.mark.parametrize("mode", ["AES-GCM", "AES-CBC"])
def test_an_encrypted_mindspore_file_is_named(mode):
    import mindspore

    entries = [{"name": "w", "data": mindspore.Tensor(ONES)}]
    mindspore.save_checkpoint(entries, "in.ckpt", enc_key=b"0123456789abcdef", enc_mode=mode)
    assert "an encrypted MindSpore file, which streamvit does not read" in refusal("in.ckpt")
