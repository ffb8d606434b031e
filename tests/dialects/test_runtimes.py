"""A recipe that extends `gguf` or `mlx` gets that target, and differs only by its own rules."""

import json
from pathlib import Path

import pytest

import streamvit
from streamvit.engine.loop import ignore
from streamvit.jobs.convert import prepare
from streamvit.jobs.verify import verify
from streamvit.options import parse_options
from tests.dialects.llamas import small_llama
from tests.support.checkpoints import assert_same, filled, read, refusal, save_shards
from tests.support.recipes import EXAMPLES, recipe

OUTPUTS = {"gguf": "{}/out.gguf", "mlx": "{}/"}
NORMS = {"gguf": "output_norm.weight", "mlx": "model.norm.weight"}
WITH_A_RULE = {
    "gguf": EXAMPLES["our-gguf.toml"],
    "mlx": 'extends = "mlx"\n[tensors]\n"final_norm.weight" = "norm"',
}
CASES = [("gguf", None), ("gguf", "q8_0"), ("mlx", None), ("mlx", "q4")]


def both(base, text, **options):
    """Convert "in" by the built-in dialect and by the recipe, and name the two outputs."""
    outputs = [OUTPUTS[base].format(each) for each in ("built-in", "mine")]
    for each in ("built-in", "mine") if base == "gguf" else ():
        Path(each).mkdir()
    streamvit.convert("in", outputs[0], target=base, **options)
    streamvit.convert("in", outputs[1], target="mine", recipe=recipe(text), **options)
    return outputs


def stored_in(path):
    tensors = streamvit.open(path).items()
    return {name: (each.dtype, each.shape, each.numpy().tobytes()) for name, each in tensors}


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize(("base", "quantize"), CASES)
def test_without_a_rule_it_writes_the_same_files(base, quantize):
    small_llama()
    both(base, f'extends = "{base}"', quantize=quantize)
    assert files_in("mine") == files_in("built-in")


@pytest.mark.parametrize(("base", "quantize"), CASES)
def test_its_own_rule_is_the_only_change(base, quantize):
    small_llama()
    usual, mine = both(base, WITH_A_RULE[base], quantize=quantize)
    expected = stored_in(usual)
    expected["final_norm.weight"] = expected.pop(NORMS[base])
    assert stored_in(mine) == expected
    assert any(dtype != "float32" for dtype, *_ in expected.values()) == bool(quantize)
    if base == "mlx":
        assert files_in(mine)["config.json"] == files_in(usual)["config.json"]

    options = parse_options({"target": "mine", "recipe": "mine.toml", "quantize": quantize})
    assert verify(prepare("in", mine, options), ignore).same


def test_its_dtype_is_that_of_a_ggufs_matrices():
    small_llama()
    _, mine = both("gguf", 'extends = "gguf"\ndtype = "bfloat16"')
    assert streamvit.open(mine)["token_embd.weight"].dtype == "bfloat16"


@pytest.mark.parametrize("source_dialect", [None, "mine"])
@pytest.mark.parametrize("experts", [0, 2])
@pytest.mark.parametrize("base", OUTPUTS)
def test_it_is_read_back(base, experts, source_dialect):
    expected = read(small_llama(experts=experts))
    _, mine = both(base, WITH_A_RULE[base])
    options = {"recipe": "mine.toml", "source_dialect": source_dialect}
    assert streamvit.convert(mine, "back/", target="hf", **options).source_dialect == "mine"
    assert_same(read("back"), expected)
    assert json.loads(Path("back/config.json").read_text())["tie_word_embeddings"]


@pytest.mark.parametrize("text", ['extends = "gguf"', '[tensors]\nx = { drop = "a cache" }'])
def test_a_gguf_is_read_by_its_architecture(text):
    """A Qwen2 with narrow heads is stored as a `llama`, whose rows are in another order."""
    weights = read(small_llama())
    attention = "model.layers.0.self_attn"
    weights |= filled({f"{attention}.{each}_proj.weight": (32, 64) for each in "qkv"})
    weights |= filled({f"{attention}.{each}_proj.bias": (32,) for each in "qkv"})
    weights |= filled({f"{attention}.o_proj.weight": (64, 32)})
    config = json.loads(Path("in/config.json").read_text()) | {"model_type": "qwen2"}
    streamvit.convert(save_shards(weights, "qwen", config | {"head_dim": 16}), "in.gguf")
    streamvit.convert("in.gguf", "back/", target="hf", recipe=recipe(text))
    assert_same(read("back"), weights)


@pytest.mark.parametrize("runtime", ["", 'runtime = ""'])
def test_in_another_format_it_is_names_and_layouts_alone(runtime):
    options = {"target": "mine", "recipe": recipe(f'extends = "gguf"\n{runtime}')}
    streamvit.convert(small_llama(), "out.safetensors", **options)
    assert "blk.0.attn_q.weight" in read("out.safetensors")
    assert "is for --target gguf" in refusal("in", "other.safetensors", quantize="q8_0", **options)


def test_an_unknown_runtime_is_refused_with_its_line():
    message = refusal(
        small_llama(), target="mine", recipe=recipe('extends = "hf"\nruntime = "mxl"')
    )
    assert "on line 2: Unknown runtime 'mxl'" in message
    assert "llama.cpp, mlx" in message
