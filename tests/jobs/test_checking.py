"""inspect, --dry-run, --like, verify and diff, as commands."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import streamvit
from bench import samples
from streamvit.cli.commands import app
from streamvit.cli.printing import fold
from streamvit.engine.loop import ignore
from streamvit.jobs import verify as verification
from streamvit.jobs.convert import prepare
from streamvit.options import parse_options
from streamvit.tensor.arrays import Strided
from tests.support import processes
from tests.support.checkpoints import (
    clip,
    filled,
    jax_vit,
    llava,
    refusal,
    save,
    save_shards,
    snapshot,
    timm_vit,
    without,
)
from tests.support.targets import TARGETS_OF_TOWERS

OUTPUTS = ["out.safetensors", "out.pth", "out.ckpt", "out.npz", "out.msgpack", "out.pkl", "out/"]
MANUAL = (Path(__file__).parents[2] / "docs/checking.md").read_text()


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def as_json(*arguments, status=0):
    result = command(*arguments, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout, parse_constant=pytest.fail)


def flip(output, values):
    """The lowest bit of the first of these values, wherever the output has them."""
    files = [path for path in [Path(output), *Path(output).rglob("*")] if path.is_file()]
    [path] = [path for path in files if values.tobytes() in path.read_bytes()]
    content = bytearray(path.read_bytes())
    content[content.index(values.tobytes())] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", [each.name for each in app.registered_commands])
def test_every_command_has_json_and_an_example(name):
    shown = command(name, "--help").stdout
    assert "--json" in shown
    assert f"Example: streamvit {name}" in shown


def test_the_manual_has_every_field():
    source, other = save(timm_vit()), save(filled({"pos_embed": (1, 17, 12)}), "b.safetensors")
    inspection, comparison = as_json("inspect", source), as_json("diff", source, other, status=1)
    report = as_json("run", source, "out.pth", "--dry-run", "--like", source)
    parts = [inspection, inspection["architecture"]["vit"], inspection["tensors"][0], comparison]
    parts += [comparison["differences"][0], report["like"], report["plan"]]
    parts += [report["plan"]["sources"][0], report["plan"]["outputs"][0]]
    assert [field for part in parts for field in part if f"`{field}`" not in MANUAL] == []


def test_inspect_finds_the_architecture():
    config = {"vision_config": {"num_attention_heads": 2}}
    found = as_json("inspect", save_shards(llava("float16"), config=config))
    assert (found["format"], found["dialect"], found["model"]) == ("safetensors", "hf", "llava")
    assert found["architecture"] == {
        "vision": {"depth": 3, "width": 8, "heads": 2, "patch": [4, 4], "grid": [2, 2]},
        "language": {"depth": 2, "width": 16, "heads": None, "patch": None, "grid": None},
    }
    parameters = sum(value.size for value in llava().values())
    assert (found["parameters"], found["bytes"]) == (parameters, 2 * parameters)
    assert {each["name"]: tuple(each["shape"]) for each in found["tensors"]} == {
        name: value.shape for name, value in llava().items()
    }


def test_inspect_folds_blocks_and_reads_no_data(monkeypatch):
    shapes = samples.jax_vit_shapes(samples.Stack(12, 256, 1024, 4), image=28)
    samples.write_npz(Path("in.npz"), shapes)
    read, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *given: read.append(preadv(*given)) or read[-1])
    shown = command("inspect", "in.npz").stdout
    assert re.search(
        r"block_\{0..11\}/MlpBlock_3/Dense_0/kernel +float32 +\[256, 1024\] +12", shown
    )
    assert "depth 12, width 256, heads 4, patch 14x14, grid 2x2" in shown
    assert len(shown.splitlines()) < 35
    assert sum(read) < Path("in.npz").stat().st_size / 10


@pytest.mark.parametrize("target", TARGETS_OF_TOWERS)
def test_inspect_reads_no_weights_of_any_dialect(target, monkeypatch):
    weights, heads = (clip(), None) if "clip" in target else (timm_vit(), 1)
    streamvit.convert(
        save(weights), "out.safetensors", target=target, heads=heads, accept="unstated-settings"
    )
    monkeypatch.setattr(Strided, "read", lambda *_: pytest.fail("It has read weights."))
    inspection = as_json("inspect", "out.safetensors")
    assert (inspection["notes"], bool(inspection["architecture"])) == ([], True)


def test_inspect_shows_what_a_conversion_would_refuse():
    found = as_json("inspect", save(without(timm_vit(), "blocks.0.attn.proj")))
    assert found["model"] == "vit"
    assert "blocks.0.attn.proj.weight" in found["notes"][0]
    stranger = save({"fc.qweight": np.ones(2, "i4"), "\x1b[2J": np.ones(1)})
    assert as_json("inspect", stranger)["model"] is None
    shown = command("inspect", stranger).stdout
    assert "quantized" in shown
    assert r"\x1b[2J" in shown


def test_rows_fold_only_where_all_else_is_equal():
    rows = [(f"b.{n}.norm1", f"c_{n}_x", "[2]") for n in (0, 1, 2, 10)]
    rows += [("b.3.norm1", "c_3_x", "[3]"), ("norm1", "x", "[1]"), ("norm2", "x", "[1]")]
    assert fold(rows) == [
        (("b.{0..2,10}.norm1", "c_{0..2,10}_x", "[2]"), 4),
        *((row, 1) for row in rows[4:]),
    ]


def test_a_dry_run_traces_every_tensor_and_writes_nothing():
    source = save(jax_vit())
    before = snapshot()
    arguments = ["run", source, "new/out.pth", "--target", "mmseg"]
    dry, shown = as_json(*arguments, "--dry-run"), command(*arguments, "--dry-run").stdout
    assert snapshot() == before
    assert re.search(r"head/bias +dropped +mmseg has no place for it", shown)
    assert re.search(r"layers.\{0..1\}.attn.attn.in_proj_bias +float32 \[36\] +.*query", shown)

    fates = {each.pop("name"): each for each in dry["plan"]["sources"]}
    assert fates.keys() == jax_vit().keys()
    key = "Transformer/encoderblock_1/MultiHeadDotProductAttention_1/key/bias"
    fused = "layers.1.attn.attn.in_proj_bias"
    assert fates[key] == {"fate": "fused", "outputs": [fused], "reason": None}
    real = as_json(*arguments)
    written = streamvit.open("new/out.pth")
    origins = {each["name"]: each for each in dry["plan"]["outputs"]}
    assert {name: tuple(each["shape"]) for name, each in origins.items()} == {
        name: tensor.shape for name, tensor in written.items()
    }
    assert (origins[fused]["origins"][1], origins[fused]["file"]) == (key, "new/out.pth")
    varying = dict.fromkeys(["seconds", "peak_memory", "plan"])
    assert dry | varying == real | varying


def test_a_dry_run_to_a_folder_has_the_notes_of_the_run():
    source = save(timm_vit())
    for options in (["--max-shard-size", "9KB"], ["--overwrite"]):
        assert as_json("run", source, "out/", *options, "--dry-run")["notes"] == []
        assert as_json("run", source, "out/", *options)["notes"] == []


def test_a_dry_run_refuses_what_the_run_would():
    source = save(timm_vit())
    Path("out.pth").touch()
    assert "--overwrite" in refusal(source, "out.pth", dry_run=True)
    assert "not a folder" in refusal(source, "out.pth/x.pth", dry_run=True)
    assert "lowest ceiling" in refusal(source, max_memory="1MiB", dry_run=True)


def test_like():
    source = save(jax_vit())
    streamvit.convert(source, "good.pth", target="mmseg")
    assert as_json("run", source, "out.pth", "--target", "mmseg", "--like", "good.pth")["like"] == {
        "missing": [],
        "extra": [],
        "misshapen": {},
    }
    streamvit.convert("good.pth", "other.pth", rename="cls_token=token")
    options = ["--target", "mmseg", "--image-size", 12, "--like", "other.pth", "--dry-run"]
    assert as_json("run", source, "new.pth", *options, status=1)["like"] == {
        "missing": ["token"],
        "extra": ["cls_token"],
        "misshapen": {"pos_embed": [[1, 10, 12], [1, 5, 12]]},
    }
    assert "pos_embed would be [1, 10, 12]" in command("run", source, "new.pth", *options).stdout
    assert "lack 'token', and add 'cls_token'" in refusal(source, target="mmseg", like="other.pth")


@pytest.mark.parametrize("output", [*OUTPUTS, "out/ --format orbax", "out/ --format torch"])
def test_verify_and_diff_find_one_flipped_bit(output):
    source = save(without(jax_vit(), "pre_logits"))
    options = [*output.split(), "--target", "timm"]
    as_json("run", source, *options)
    assert as_json("verify", source, *options)["tensors_compared"] == 32
    assert as_json("diff", source, options[0])["same"]

    flip(options[0], jax_vit()["head/bias"])
    for arguments in [("verify", source, *options), ("diff", source, options[0])]:
        [difference] = as_json(*arguments, status=1)["differences"]
        assert (difference["name"], difference["differing"]) == ("head.bias", 1)
        assert difference["origins"] == ["head/bias", "head.bias"]
        assert 0 < difference["relative_error"] < 2e-7


@pytest.mark.parametrize(
    "options",
    [
        "out.pth --target mae --global-pool",
        "out.safetensors --target mae --drop head.*",
        "out.pkl --target aitemplate --heads 3",
        "out/ --target hf --heads 3 --image-size 24 --dtype bf16 --max-shard-size 9KB",
        "out/ --pipeline 1,1",
    ],
)
def test_verify_takes_the_options_of_run(options):
    source = save(timm_vit())
    as_json("run", source, *options.split())
    assert as_json("verify", source, *options.split())["same"]
    save({name: -value for name, value in timm_vit().items()})
    assert as_json("verify", source, *options.split(), status=1)["differences"]


def test_verify_checks_names_dtypes_and_the_files_beside():
    source = save_shards(llava("float16"), config={"model_type": "llava"})
    Path("in/vocab.txt").write_text("a b c")
    as_json("run", source, "out/")
    assert as_json("verify", source, "out/", "--dtype", "fp32", status=1)["differences"] == []
    found = as_json("verify", source, "out/", "--drop", "*lm_head*", status=1)
    assert found["only_in_second"] == ["language_model.lm_head.weight"]
    Path("out/vocab.txt").write_text("a b d")
    Path("out/config.json").unlink()
    assert as_json("verify", source, "out/", status=1)["faults"] == [
        "out/config.json is missing.",
        "out/vocab.txt is not as these options give it.",
    ]


def test_a_broken_output_is_a_difference_and_an_absent_one_an_error():
    source = save(timm_vit())
    assert command("verify", source, "out.pth").exit_code == 2
    as_json("run", source, "out.pth", "--format", "npz")
    assert "npz format" in as_json("verify", source, "out.pth", status=1)["faults"][0]
    os.truncate("out.pth", 5000)
    assert "truncated" in as_json("verify", source, "out.pth", status=1)["faults"][0]


def test_a_flipped_bit_in_compressed_data():
    weights = filled({"a": (300, 300), "b": (300, 300)})
    np.savez_compressed("b.npz", **weights)
    content = bytearray(Path("b.npz").read_bytes())
    content[200_000] ^= 1
    Path("b.npz").write_bytes(content)
    found = as_json("diff", save(weights), "b.npz", status=1)
    assert (len(found["faults"]), found["tensors_compared"]) == (1, 2)
    assert "'a.npy'" in found["faults"][0]


@pytest.mark.parametrize("target", ["hf", "jax", "big-vision", "torchvision", "mmpretrain"])
def test_diff_sees_through_dialects(target):
    source = save(timm_vit())
    as_json("run", source, "out.npz", "--target", target, "--heads", 3)
    assert as_json("diff", source, "out.npz")["tensors_compared"] == 40
    assert as_json("diff", "out.npz", source)["same"]


def test_diff_of_a_model_and_its_tower():
    as_json("run", save(clip()), "tower.pth", "--target", "timm")
    found = as_json("diff", "in.safetensors", "tower.pth", status=1)
    assert found["tensors_compared"] > 30
    assert found["differences"] == []
    assert "text.embedding" in found["only_in_first"]


def test_diff_by_name():
    one = save(filled({"a": (2,), "b": (3,), "c": (4,)}))
    other = save(filled({"a": (2,), "b": (1, 3), "d": (4,)}), "b.safetensors")
    found = as_json("diff", one, other, status=1)
    assert (found["only_in_first"], found["only_in_second"]) == (["c"], ["d"])
    assert (found["shapes"], found["tensors_compared"]) == ({"b": [[3], [1, 3]]}, 1)
    assert "b ([3] | [1, 3])" in command("diff", one, other).stdout


def test_diff_puts_the_worst_first():
    one = save({"small": np.array([1.0, 4]), "large": np.array([0.0, 8]), "nan": np.ones(3)})
    other = {"small": [1.0, 5], "large": [0.0, -8], "nan": [np.nan, np.inf, 1.5]}
    other = save({name: np.array(each) for name, each in other.items()}, "b.safetensors")
    rows = [re.split(r"  +", line) for line in command("diff", one, other).stdout.splitlines()[1:4]]
    assert rows == [
        ["nan", "3 of 3", "0.5", "0.333", "0 | 1", "0 | 1"],
        ["large", "1 of 2", "16", "2", "0 | 0", "0 | 0"],
        ["small", "1 of 2", "1", "0.2", "0 | 0", "0 | 0"],
    ]
    assert as_json("diff", other, other)["not_finite"] == ["nan"]


def test_diff_leaves_nothing_out_unsaid():
    one, two = torch.ones(2), torch.full((2,), 2.0)
    torch.save({"model": {"w": one}, "model_ema": {"w": one}}, "a.pth")
    torch.save({"model": {"w": one}, "model_ema": {"w": two}}, "b.pth")
    torch.save({"w": one}, "bare.pth")
    assert as_json("diff", "a.pth", "b.pth", status=1)["differences"][0]["name"] == "model_ema.w"
    assert as_json("diff", "a.pth", "b.pth", "--key", "model")["same"]
    as_json("diff", "bare.pth", "b.pth", "--key", ".", "--key", "model_ema", status=1)
    assert "b.pth: Not compared: 'model_ema.w'." in as_json("diff", "bare.pth", "b.pth")["notes"]


def test_a_trees_wrapper_is_a_part_of_its_names():
    np.savez("in.npz", **filled({"params/a/kernel": (2, 3), "params/b/kernel": (3, 4)}))
    as_json("run", "in.npz", "in.msgpack")
    assert as_json("diff", "in.npz", "in.msgpack")["tensors_compared"] == 2
    assert "lack 'params/a/kernel'" in refusal("in.msgpack", "out.msgpack", like="in.msgpack")
    as_json("run", "in.msgpack", "out.msgpack", "--key", ".", "--like", "in.msgpack")


def test_like_notes_another_wrapper():
    as_json("run", save(timm_vit()), "mae.pth", "--target", "mae")
    [note] = as_json("run", "in.safetensors", "out.pth", "--like", "mae.pth")["notes"]
    assert note == "The weights are under 'model' in mae.pth, and at the top in the output."


def test_diff_says_why_it_compares_known_models_by_name():
    as_json("run", save(timm_vit()), "out.pth", "--target", "mmseg")
    broken = save(without(timm_vit(), "blocks.1.norm1.bias"))
    assert "blocks.1.norm1.bias" in as_json("diff", broken, "out.pth", status=1)["notes"][0]


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_diff_tells_large_integers_apart(dtype):
    one = save({"n": np.array([2**53 + 1])})
    other = save({"n": np.array([2**53], dtype)}, "b.safetensors")
    [found] = as_json("diff", one, other, "--atol", 0.5, status=1)["differences"]
    assert found["absolute_error"] == 1


def test_weights_that_a_loader_would_prefer():
    source = save(timm_vit())
    as_json("run", source, "out/")
    save(timm_vit(), "out/model.safetensors")
    assert (
        "out/model.safetensors is left" in as_json("verify", source, "out/", status=1)["faults"][0]
    )
    assert "as transformers does" in as_json("diff", source, "out/")["notes"][0]


@pytest.mark.slow
@pytest.mark.parametrize("output", ["out.pth", "out.npz", "out.ckpt", "out.pkl"])
def test_verify_finds_a_flipped_bit_in_any_byte(output):
    source = save(filled({"a": (2,)}))
    streamvit.convert(source, output)
    content = Path(output).read_bytes()
    for place, byte in enumerate(content):
        Path(output).write_bytes(content[:place] + bytes([byte ^ 1]) + content[place + 1 :])
        assert not verification.verify(prepare(source, output, parse_options({})), ignore).same, (
            place
        )


def test_tolerances():
    source = save(timm_vit())
    as_json("run", source, "half.pth", "--dtype", "fp16")
    as_json("run", "half.pth", "wide.pth", "--dtype", "fp32")
    assert as_json("diff", "half.pth", "wide.pth")["dtypes"]["pos_embed"] == ["float16", "float32"]
    for options, status in [("", 1), ("--atol 1e-4", 1), ("--atol 2e-3", 0), ("--rtol nan", 2)]:
        assert command("diff", source, "half.pth", *options.split()).exit_code == status
    assert command("diff", source, "half.pth", "--rtol", 5e-4, "--atol", 1e-7).exit_code == 0


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    shapes = samples.jax_vit_shapes(samples.Stack(1, 1024, 40_000, 8))
    samples.write_npz(folder / "in.npz", without(shapes, "pre_logits"))
    streamvit.convert(folder / "in.npz", folder / "out.pth", target="timm", dtype="bf16")
    return folder / "in.npz", folder / "out.pth"


@pytest.mark.slow
@pytest.mark.parametrize(("options", "bound"), [([], 100), (["--max-memory", "70MiB"], 70)])
def test_verify_and_diff_stay_within_the_bound(large, options, bound):
    casting = ["--target", "timm", "--dtype", "bf16"]
    assert processes.peak_of("verify", *large, *casting, *options) <= bound
    assert processes.peak_of("diff", *large, "--atol", 1e-3, *options) <= bound


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--max-memory", "70MiB"], ["--threads", 8]])
def test_the_predicted_peak_is_a_close_bound(large, options):
    arguments = [large[0], "out.pth", "--target", "timm", "--dtype", "bf16", *options]
    dry = processes.streamvit("run", *arguments, "--dry-run", "--json")
    predicted = json.loads(dry.stdout)["peak_memory"] / 2**20
    assert predicted - 30 <= processes.peak_mebibytes(*arguments) <= predicted
