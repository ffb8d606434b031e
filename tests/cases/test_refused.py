"""Files that people really bring, and that are refused with the cause."""

import errno
import gzip
import io
import lzma
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import streamvit
from streamvit.quantization import recognition
from streamvit.tensor.arrays import Strided
from tests.support.checkpoints import (
    assert_same,
    clip,
    filled,
    jax_vit,
    llava,
    read,
    refusal,
    save,
    save_shards,
    snapshot,
    timm_vit,
    without,
)
from tests.support.formats import FILE_SAVERS, LOADERS, ONE_OF_EACH, SAVERS, saved
from tests.support.processes import streamvit as command
from tests.support.quantized import ADAPTERS, FLOAT8, METHODS, lora, quantized_llava

pytestmark = pytest.mark.slow

WEIGHTS = filled({"weight": (3, 4), "bias": (3,), "scalar": ()})
TOWER = "vision_tower.vision_model."
ONES = np.ones(8, np.float32)
SHARDED = [name for name in LOADERS if name != "orbax"]
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
ONNX = b"\x08\x09\x12\x07pytorch\x1a\x062.13.0\x3a\x0c\x12\x0amain_graph\x42\x02\x10\x11"


def written(content, path="model.safetensors"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)
    return Path(path)


def cut(path):
    os.truncate(path, path.stat().st_size - 1)
    return path


def shards_in(format):
    weights = filled(dict.fromkeys("abcd", (10,)))
    report = streamvit.convert(save(weights), "in/", format=format, max_shard_size=40)
    return [Path(name) for name in report.files[:-1]]


def only_text(value):
    return value if isinstance(value, str) else ""


# Failed downloads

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


# Truncated and absent shards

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


# Casts that overflow


@pytest.mark.parametrize("saver", SAVERS)
def test_an_overflow_names_the_tensor_and_its_largest_value(saver):
    source = saved(saver, {"fine": ONES, "large": np.array([1, 70_000], np.float32)})
    message = refusal(source, dtype="fp16")
    assert "'large' holds 70000," in message
    assert "--dtype bfloat16" in message


# Tensors that are unknown or missing


@pytest.mark.parametrize("saver", ONE_OF_EACH)
def test_a_tensor_that_no_rule_knows(saver):
    stray = {"language_model.model.layers.0.self_attn.q_proj.wieght": ONES}
    source = saved(saver, llava() | stray)
    message = refusal(source, target="hf")
    assert "wieght" in message
    assert "layers.{i}.self_attn.q_proj.weight" in message
    assert "--unmapped" in message

    kept = streamvit.convert(source, "kept.npz", target="hf", unmapped="keep")
    assert_same(dict(np.load("kept.npz")), llava() | stray)
    dropped = streamvit.convert(source, "dropped.npz", target="hf", unmapped="drop")
    assert_same(dict(np.load("dropped.npz")), llava())
    assert list(kept.kept_unmapped) == list(dropped.dropped) == list(stray)


@pytest.mark.parametrize(
    ("weights", "absent", "target"),
    [
        (llava(), f"{TOWER}encoder.layers.1.self_attn.k_proj.weight", "mindspore"),
        (llava(), "language_model.model.layers.0.self_attn.k_proj.weight", "hf"),
        (jax_vit(), "Transformer/encoderblock_1/MultiHeadDotProductAttention_1/key/", "mmseg"),
        (llava(), f"{TOWER}encoder.layers.1.", "mindspore"),
        (timm_vit(3), "blocks.0.", "hf"),
        (jax_vit(3), "Transformer/encoderblock_1/", "timm"),
        (clip(3), "visual.transformer.resblocks.1.", "hf"),
    ],
    ids=only_text,
)
def test_q_and_v_without_k_or_a_missing_block(weights, absent, target):
    for unmapped in ("error", "keep", "drop"):
        message = refusal(save(without(weights, absent)), target=target, unmapped=unmapped)
        assert f"lacks '{absent}" in message
        assert "--unmapped" not in message


# What a target cannot hold

SIGLIP = without(llava(), "class_embedding", "pre_layrnorm") | filled(
    {f"{TOWER}embeddings.patch_embedding.bias": (8,)}
)
HYBRID = jax_vit() | filled({"conv_root/kernel": (7, 7, 3, 4), "block1/unit1/conv1/kernel": (3,)})


@pytest.mark.parametrize(
    ("weights", "target", "cause"),
    [
        (SIGLIP, "mindspore", "no place for 'vision_tower.vision_model.embeddings.patch_emb"),
        (HYBRID, "mmseg", "ResNet stem"),
        (timm_vit(patch_embed__backbone__stem__conv__weight=(4, 3, 7, 7)), "mmseg", "ResNet stem"),
        (clip() | filled({"visual.layer1.0.conv1.weight": (4,)}), "hf", "a ResNet tower"),
        (timm_vit(reg_token=(1, 2, 12)), "mmseg", "no place for 'reg_token'"),
    ],
    ids=only_text,
)
def test_what_a_target_cannot_hold(weights, target, cause):
    source = save(weights)
    assert cause in refusal(source, target=target)
    assert cause in refusal(source, target=target, unmapped="drop")
    assert_same(read(source), weights)


# Quantized weights and adapters


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "options",
    [
        {"target": "mindspore"},
        {"target": "mindspore", "unmapped": "keep"},
        {"target": "hf", "unmapped": "drop"},
        {"dtype": "bf16"},
    ],
    ids=str,
)
def test_quantized_weights_are_not_spoiled(method, options):
    message = refusal(save(quantized_llava(method)), **options)
    assert f"holds quantized weights ({method.split(',')[0]}" in message


@pytest.mark.parametrize("method", METHODS)
def test_quantized_weights_convert_as_they_are_and_so_does_their_plain_tower(method):
    weights = quantized_llava(method)
    source = save_shards(weights, config={"quantization_config": {"quant_method": "any"}})
    assert method.split(",")[0] in recognition.describe(streamvit.open(source).values())
    streamvit.convert(source, "out.pth")
    assert_same(LOADERS["torch"][1]("out.pth"), weights)
    options = {"only": "vision_tower.*", "target": "timm", "dtype": "bf16"}
    assert_same(read(source, **options), read(llava("float16"), **options))


@pytest.mark.parametrize("saver", ONE_OF_EACH)
def test_quantized_weights_in_every_format(saver):
    assert "(GPTQ)" in refusal(saved(saver, quantized_llava("GPTQ")), target="hf")


def test_options_that_leave_a_quantized_layer_as_it_is():
    weights = quantized_llava("bitsandbytes 8-bit")
    assert_same(read(weights, target="hf", unmapped="keep"), weights)
    assert "8-bit" in refusal(save(weights), dtype="fp16")
    report = streamvit.convert(save(weights), "out.npz", dtype="fp32")
    widened = {name: each.astype("f4") for name, each in weights.items() if each.dtype == "f2"}
    assert_same(dict(np.load("out.npz")), weights | widened)
    assert "--dtype leaves the quantized weights" in report.notes[0]


def test_a_target_may_drop_a_quantized_part_whole():
    layer = "transformer.resblocks.0.mlp.c_fc."
    text = {f"{layer}weight": np.ones((24, 6), "i1"), f"{layer}SCB": np.ones(24, "f4")}
    assert_same(read(clip() | text, target="timm", unmapped="drop"), read(clip(), target="timm"))


def test_the_config_names_the_method():
    config = {"quantization_config": {"quant_method": "awq"}}
    assert "says awq" in refusal(save_shards(quantized_llava("AWQ"), config=config), target="hf")
    unscaled = without(quantized_llava("scaled float8"), "weight_scale")
    config = {"text_config": {"quantization_config": {"quant_method": "fp8"}}}
    assert "(fp8)" in refusal(save_shards(unscaled, config=config), target="mindspore")
    assert_same(read(save_shards(llava(), config=config), target="hf"), llava())


@pytest.mark.parametrize("dtype", ["float32", "int32", FLOAT8])
def test_a_model_without_scales_is_not_taken_to_be_quantized(dtype):
    weights = {name: value.astype(dtype) for name, value in clip().items()}
    assert recognition.describe(streamvit.open(weights).values()) is None
    assert_same(read(read(weights, target="hf"), target="open-clip"), weights)


@pytest.mark.parametrize("style", ADAPTERS)
def test_an_adapter_takes_a_dtype_and_no_target(style):
    adapter = lora(style)
    source = save(adapter, "in/adapter_model.safetensors").parent
    assert recognition.describe(streamvit.open(source).values()) == "a LoRA adapter"
    assert "holds a LoRA adapter" in refusal(source, target="mindspore")
    assert_same(read(source), adapter)
    assert_same(read(source, dtype="fp16"), {k: v.astype("f2") for k, v in adapter.items()})


def test_an_adapter_that_was_not_merged_into_its_model():
    source = save(llava() | lora("loralib"))
    for unmapped in ("error", "keep", "drop"):
        assert "Merge the adapter" in refusal(source, target="mindspore", unmapped=unmapped)
    assert_same(read(source, target="hf", drop="*.lora_*"), llava())
    scaled = {"base_model.model.layers.0.self_attn.k_proj.ia3_l": ONES}
    assert "a PEFT adapter" in refusal(save(scaled), target="hf")


# Formats that are not read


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


# Places that cannot take the output


@pytest.mark.parametrize("format", [*LOADERS, "shards"])
@pytest.mark.parametrize("obstacle", ["--overwrite", "free", "permissions"])
def test_an_output_is_refused_before_any_byte_moves(format, obstacle, monkeypatch):
    def deny(path, *arguments, **options):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)

    def watch(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: moved.append(name) or original(*given))

    source = save(WEIGHTS)
    output = "out/" if format == "shards" else f"out{LOADERS[format][0]}"
    options = {"format": None if format == "shards" else format}
    moved = []
    watch(Strided, "read")
    watch(os, "pwrite")
    streamvit.convert(source, output if obstacle == "--overwrite" else f"other/{output}", **options)
    assert set(moved) == {"read", "pwrite"}
    moved.clear()

    if obstacle == "free":
        usage = shutil.disk_usage(".")._replace(free=10)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    elif obstacle == "permissions":  # A folder's mode would not stop root.
        monkeypatch.setattr(os, "mkdir", deny)
    assert obstacle in refusal(source, output, **options)
    assert not moved


# The form of a refusal


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (lambda: written(POINTER), "", "git lfs pull"),
        (lambda: cut(save(WEIGHTS)), "", "truncated"),
        (lambda: shards_in("torch")[0].unlink() or "in", "", "missing"),
        (lambda: save({"x": np.array([1, 70_000], "f4")}), "--dtype fp16", "bfloat16"),
        (lambda: save(llava() | {"stray": ONES}), "--target hf", "--unmapped"),
        (lambda: save(SIGLIP), "--target mindspore", "MindNLP"),
        (lambda: save(quantized_llava("GPTQ")), "--target mindspore", "GPTQ"),
        (lambda: written(ONNX), "", "ONNX"),
        (lambda: written(b"older", "out.ckpt") and save(WEIGHTS), "", "--overwrite"),
    ],
    ids=only_text,
)
def test_the_command_exits_with_2_and_one_message_and_leaves_nothing(make, options, cause):
    source = make()
    before = snapshot()
    result = command("run", source, "out.ckpt", *options.split())
    assert (result.returncode, result.stdout) == (2, "")
    [message] = result.stderr.splitlines()
    assert cause in message
    assert snapshot() == before
