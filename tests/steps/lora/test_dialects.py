"""An adapter in the names of transformers goes into a base in any other dialect."""

import json
from copy import deepcopy
from pathlib import Path

import pytest
import torch

import streamvit
from tests.support import families
from tests.support.adapters import GGUF, adapted, logits_by_way_of
from tests.support.checkpoints import assert_same, read, refusal
from tests.support.gguf import add_tokenizer, language, tensors_in, written_by_the_library
from tests.support.models import assert_close
from tests.support.transformers import (
    WORDS,
    config_in,
    folder_of,
    loaded_as_it_says,
    new_clip,
    new_vit,
    result_of,
)

TABLES = ["embed_tokens", "lm_head"]
NORMS = ["norm", "input_layernorm", "post_attention_layernorm"]
ON_A_GGUF = {
    "rows of Q and K": ("llama", {"target_modules": "all-linear"}),
    "their lengths": ("llama", {"target_modules": ["q_proj", "k_proj"], "use_dora": True}),
    "their biases": ("llama, biases", {"bias": "all", "lora_bias": True}),
    "whole rows": ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["k_proj"]}),
    "rows that keep their order": ("qwen2", {"target_modules": "all-linear"}),
    "a qwen2 that is stored as a llama": ("qwen2, narrow heads", {}),
    "fused layers": ("phi3", {"target_modules": "all-linear"}),
    "norms of one more": ("gemma3_text", {"modules_to_save": NORMS}),
    "a head that is untied": ("llama, tied", {"target_modules": [*TABLES, "q_proj"]}),
    "a head that stays tied": ("llama, tied", {"trainable_token_indices": [17, 4]}),
}


def as_gguf(model, **options):
    streamvit.convert(folder_of(model), "base.gguf", **options)
    return "base.gguf"


@pytest.mark.parametrize("target", ["hf", GGUF])
@pytest.mark.parametrize("case", ON_A_GGUF)
def test_a_gguf_as_the_base(case, target):
    kind, settings = ON_A_GGUF[case]
    base = as_gguf(model := language(kind))
    expected = adapted(model, **settings)(WORDS).logits
    tolerance = {"hf": 1e-4, "gguf": 1e-2 if "gemma" in kind else 1e-3}[target]
    assert_close(logits_by_way_of(target, base, lora="adapter"), expected, tolerance)


@pytest.mark.parametrize("target", ["hf", GGUF])
@pytest.mark.parametrize("kind", ["llama", "llama, tied"])
def test_a_gguf_whose_tables_grow(kind, target):
    base = as_gguf(model := language(kind))
    model.resize_token_embeddings(43)
    expected = adapted(model, save={"save_embedding_layers": True})(WORDS).logits
    assert_close(logits_by_way_of(target, base, lora="adapter"), expected, 1e-3)


def test_a_gguf_takes_the_vocabulary_of_an_adapter_whose_tables_grow():
    add_tokenizer(folder_of(model := language("llama")))
    streamvit.convert("in", "base.gguf")
    model.resize_token_embeddings(43)
    adapted(model, save={"save_embedding_layers": True})
    add_tokenizer("adapter")
    streamvit.convert("base.gguf", "one.gguf", lora="adapter")
    streamvit.convert("in", "two.gguf", lora="adapter")
    assert tensors_in("one.gguf") == tensors_in("two.gguf")
    streamvit.convert("one.gguf", "out/")
    assert config_in()["vocab_size"] == 43


@pytest.mark.parametrize("target", ["hf", GGUF])
def test_a_quantized_gguf_as_the_base(target):
    base = as_gguf(language("llama", intermediate_size=64), quantize="q8_0")
    streamvit.convert(base, "floats/", dequantize=True)
    expected = adapted(loaded_as_it_says("floats"), target_modules="all-linear")(WORDS).logits
    assert "Add --dequantize" in refusal(base, lora="adapter")
    assert_close(logits_by_way_of(target, base, lora="adapter", dequantize=True), expected, 1e-3)


def test_one_pass_over_a_gguf_rounds_as_one_over_its_folder():
    base = as_gguf(model := language("gemma3_text"))
    adapted(model, target_modules="all-linear", modules_to_save=NORMS)
    options = {"lora": "adapter", "dtype": "float16", "target": "hf"}
    ours, theirs = read(base, **options), read("in", **options)
    for name, each in theirs.items():
        assert abs(ours[name] - each).max() <= abs(each).max() / 1000
        assert (ours[name] == each).mean() > 0.9


def test_a_gguf_keeps_its_names_without_a_target():
    base = as_gguf(model := language("llama"))
    adapted(model)
    streamvit.convert("in", "merged.gguf", lora="adapter")
    ours, theirs = read(base, lora="adapter"), read("merged.gguf")
    assert ours.keys() == theirs.keys()
    assert max(abs(ours[name] - theirs[name]).max() for name in ours) < 1e-6


def test_a_gguf_of_an_unknown_architecture_is_refused():
    adapted(language("llama"))
    weights = {"blk.0.attn_q.weight": (torch.ones(32, 32).numpy(), None)}
    base = written_by_the_library("base.gguf", weights, architecture="granite")
    assert "does not know the architecture of base.gguf" in refusal(base, lora="adapter")


def test_an_adapter_of_a_whole_gemma_3_on_a_gguf_of_its_text():
    folder_of(model := families.gemma3())
    streamvit.convert("in", "text/", part="language")
    tuned = adapted(model, target_modules=r".*language_model.*\.(q|down)_proj")
    assert_close(logits_by_way_of("hf", "text", lora="adapter"), tuned(WORDS).logits, 1e-4)


def as_meta(model):
    """Its rotary embedding pairs neighbouring rows."""
    names = {
        "model.": "",
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        **{f"self_attn.{each}_proj": f"attention.w{each}" for each in "qkvo"},
        **{f"mlp.{a}_proj": f"feed_forward.w{n}" for n, a in enumerate(["gate", "down", "up"], 1)},
    }
    weights = {}
    for name, each in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:
            each = each.unflatten(0, (-1, 2, 4)).transpose(1, 2).flatten(0, 2)
        for old, new in names.items():
            name = name.replace(old, new)
        weights[name] = each
    Path("meta").mkdir()
    torch.save(weights, "meta/consolidated.00.pth")
    params = {"dim": 32, "n_heads": 4, "n_kv_heads": 2, "n_layers": 2, "max_seq_len": 64}
    Path("meta/params.json").write_text(json.dumps(params | {"rope_theta": 70, "norm_eps": 0.01}))
    return "meta"


def test_metas_files_as_the_base():
    base = as_meta(model := language("llama"))
    expected = adapted(model, target_modules="all-linear", use_dora=True)(WORDS).logits
    assert_close(logits_by_way_of("hf", base, lora="adapter"), expected, 1e-4)


def test_heads_stands_in_for_a_config():
    base = as_meta(model := language("llama"))
    adapted(model)
    expected = read(base, lora="adapter", target="hf")
    Path(base, "params.json").unlink()
    assert "--heads" in refusal(base, lora="adapter", target="hf")
    assert_same(read(base, lora="adapter", target="hf", heads=4), expected)


@pytest.mark.parametrize("is_base_fused", [False, True])
def test_layers_that_are_fused_on_one_side_alone(is_base_fused):
    fused, apart = language("phi3"), language("llama")
    weights = {name: torch.tensor(each) for name, each in read(folder_of(fused)).items()}
    for name in [each for each in weights if "qkv_proj" in each or "gate_up_proj" in each]:
        word = name.split(".")[-2]
        rows = {"q": 32, "k": 16, "v": 16} if "qkv" in word else {"gate": 48, "up": 48}
        for layer, part in zip(rows, weights.pop(name).split([*rows.values()]), strict=True):
            weights[name.replace(word, f"{layer}_proj")] = part
    apart.load_state_dict(weights)
    base, trained = ("in", apart) if is_base_fused else (folder_of(apart, "apart"), fused)
    targets = ["k_proj", "v_proj", "up_proj"] if is_base_fused else "all-linear"
    expected = adapted(trained, target_modules=targets, use_dora=True)(WORDS).logits
    assert_close(logits_by_way_of(None, base, lora="adapter"), expected, 1e-4)


@pytest.mark.parametrize(
    ("new", "dialect"),
    [(new_vit, "timm"), (new_vit, "torchvision"), (new_vit, "jax"), (new_clip, "open-clip")],
)
def test_a_vision_model_in_another_library(new, dialect):
    folder_of(model := new())
    base = "base.npz" if dialect == "jax" else "base.pth"
    streamvit.convert("in", base, target=dialect)
    kinds = (torch.nn.Linear, torch.nn.Conv2d)
    layers = [name for name, each in model.named_modules() if isinstance(each, kinds)]
    expected = adapted(model, target_modules=layers).get_base_model()
    streamvit.convert(base, "out/", lora="adapter", config="in", target="hf")
    assert_close(result_of(loaded_as_it_says()), result_of(expected), 1e-4)


def test_two_adapters_on_a_fused_layer_are_rounded_once():
    model = new_vit().to(torch.bfloat16)
    streamvit.convert(folder_of(model), "base.pth", target="timm")
    for folder, layer in {"one": "q_proj", "two": "q_proj", "three": "v_proj"}.items():
        adapted(deepcopy(model), folder, len(folder), target_modules=[layer])
    options = {"lora": ["one", "two", "three"], "lora_scale": [1, 0.3, 2]}
    assert_same(read("base.pth", **options), read("in", target="timm", **options))
