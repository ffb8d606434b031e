"""The keys beside the tokenizer's: the context, sampling, pooling, and those that are carried."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import streamvit
from streamvit.jobs.convert import prepare
from streamvit.options import Options
from tests.support import llama_cpp
from tests.support.checkpoints import refusal
from tests.support.doubts import accepting
from tests.support.gguf import LANGUAGES, keys_in, language, qwen2_5_vl, values_in, with_keys
from tests.support.models import assert_close
from tests.support.transformers import WORDS, folder_of, loaded_as_it_says
from tests.support.vocabularies import configure, with_post_processor, with_tokenizer

_ALL_SLIDE = {"use_sliding_window": True, "layer_types": ["sliding_attention"] * 2}


def omitted(source, output, kind, **options):
    traits = prepare(source, output, Options(**options)).ledger.omitted
    return {trait.name for trait in traits if trait.kind == kind}


@pytest.mark.conda
@pytest.mark.parametrize(
    ("name", "settings"),
    [("mistral", {}), ("mixtral", {}), ("phi3", {}), ("qwen2, yarn", _ALL_SLIDE)],
)
def test_a_window_becomes_the_context_within_which_the_model_is_the_same(name, settings):
    model = language(name, sliding_window=7, **settings)
    assert "a context of 7" in str(streamvit.convert(folder_of(model), "out.gguf").notes)
    keys = values_in("out.gguf")
    assert keys[f"{keys['general.architecture']}.context_length"] == 7
    found, expected = llama_cpp.logits("out.gguf", WORDS), model(WORDS).logits
    assert_close(found[:, :7], expected[:, :7], 1e-4)
    assert not torch.allclose(found[:, 7], expected[:, 7], atol=1e-3)
    assert omitted("in", "other.gguf", "setting") >= {"max_position_embeddings", "sliding_window"}


@pytest.mark.conda
def test_longrope_has_its_short_factors_in_the_context_that_the_warning_names():
    """The tests run llama.cpp with a context of 256."""
    rope = LANGUAGES["phi3, longrope"]["rope_parameters"] | {"short_factor": [1.0, 1.0, 1.5, 1.0]}
    sizes = {"original_max_position_embeddings": 256, "max_position_embeddings": 1024}
    rope["original_max_position_embeddings"] = 256
    model = language("phi3, longrope", rope_parameters=rope, **sizes)
    assert "with -c" in str(streamvit.convert(folder_of(model), "out.gguf").warnings)
    assert_close(llama_cpp.logits("out.gguf", WORDS), model(WORDS).logits, 1e-4)


@pytest.mark.parametrize("experts", [513, 1025])
def test_the_most_experts(experts):
    sizes = {"num_hidden_layers": 1, "moe_intermediate_size": 2, "num_experts": experts}
    source = folder_of(language("qwen3_moe", **sizes))
    if experts > 1024:
        assert "1025" in refusal(source, "out.gguf")
    else:
        assert "a recent build" in str(streamvit.convert(source, "out.gguf").warnings)
        assert values_in("out.gguf")["qwen3moe.expert_count"] == experts


_FOREIGN = {
    "general.name": "Mine",
    "general.tags": ("ARRAY STRING", ["chat", "naïve"]),
    "general.sampling.top_k": ("INT32", -1),
    "llama.rope.scaling.type": "none",
    "llama.pooling_type": ("UINT32", 0),
    "llama.of_tomorrow": ("ARRAY FLOAT32", [0.5, 2.0]),
    "mine.count": ("UINT64", 2**40),
    "mine.exact": ("FLOAT64", 0.1),
    "mine.small": ("INT8", -3),
    "tokenizer.ggml.fim_pre_token_id": ("UINT32", 9),
    "quantize.imatrix.file": "imatrix.dat",
}


def test_from_gguf_to_gguf_each_key_is_carried_in_its_type_unless_it_becomes_untrue():
    with_tokenizer()
    streamvit.convert("in", "plain.gguf")
    source = with_keys("plain.gguf", _FOREIGN | {"general.alignment": ("UINT32", 64)})
    before = keys_in(source)
    del before["general.alignment"]
    streamvit.convert(source, "same.gguf")
    assert keys_in("same.gguf") == before

    first = min(streamvit.convert(source, "q.gguf", quantize="q8_0", max_shard_size=40_000).files)
    after, untrue = keys_in(first), {"general.file_type", "quantize.imatrix.file"}
    assert {key for key in before if after.get(key) != before[key]} == untrue
    assert omitted(source, "new.gguf", "key", quantize="q8_0") == {*untrue, "general.alignment"}
    streamvit.convert(first, "joined.gguf", dequantize=True)
    assert keys_in("joined.gguf").keys() == before.keys() - {"quantize.imatrix.file"}


@pytest.mark.parametrize("name", LANGUAGES)
def test_from_gguf_to_gguf_no_key_of_any_family_changes(name):
    streamvit.convert(folder_of(language(name)), "m.gguf")
    streamvit.convert("m.gguf", "out.gguf")
    assert keys_in("out.gguf") == keys_in("m.gguf")


def test_a_window_that_a_gguf_states_stays_with_its_context():
    streamvit.convert(folder_of(language("phi3")), "m.gguf")
    source = with_keys("m.gguf", {"phi3.attention.sliding_window": ("UINT32", 7)})
    streamvit.convert(source, "out.gguf")
    assert keys_in("out.gguf") == keys_in(source)


def test_a_config_takes_the_place_of_the_keys_that_say_the_same():
    streamvit.convert(folder_of(language("llama, linear")), "m.gguf")
    streamvit.convert("m.gguf", "out.gguf", config=folder_of(language("llama"), "plain"))
    assert "llama.rope.scaling.factor" in keys_in("m.gguf").keys() - keys_in("out.gguf").keys()


@pytest.mark.conda
def test_a_qwen2vl_stays_one():
    streamvit.convert(folder_of(model := qwen2_5_vl()), "m.gguf")
    streamvit.convert("m.gguf", "out.gguf")
    assert keys_in("out.gguf") == keys_in("m.gguf")
    assert_close(llama_cpp.logits("out.gguf", WORDS), model(input_ids=WORDS).logits, 5e-3)


def test_sampling_goes_into_a_gguf_and_comes_back():
    with_tokenizer()
    asked = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "min_p": 0.125}
    asked |= {"do_sample": True, "repetition_penalty": 1.25}
    configure("generation_config.json", **asked)
    streamvit.convert("in", "out.gguf")
    keys = {
        key.removeprefix("general.sampling."): each for key, each in values_in("out.gguf").items()
    }
    names = ("temp", "top_k", "top_p", "min_p", "penalty_repeat")
    assert [keys[name] for name in names] == [0.5, 20, 0.75, 0.125, 1.25]
    streamvit.convert("out.gguf", "out/")
    back = transformers.GenerationConfig.from_pretrained("out")
    assert {field: getattr(back, field) for field in asked} == asked


@pytest.mark.conda
@pytest.mark.parametrize(
    ("asked", "is_greedy"),
    [({"do_sample": True, "top_k": 1}, True), ({"do_sample": False}, True), ({}, False)],
)
def test_llama_cpp_samples_as_the_generation_config_asks(asked, is_greedy):
    tokenizer = with_tokenizer()
    configure("generation_config.json", **asked)
    streamvit.convert("in", "out.gguf")
    ids = loaded_as_it_says("in").generate(
        **tokenizer("Hi", return_tensors="pt"), max_new_tokens=6, do_sample=False
    )
    assert (llama_cpp.completed("out.gguf", "Hi", 6, "--seed", 1) == ids[0].tolist()) == is_greedy


def with_modules(pooling, *others):
    folders = ["", "1_Pooling", *(f"{n}_{kind}" for n, kind in enumerate(others, 2))]
    kinds = (f"sentence_transformers.models.{each}" for each in ("Transformer", "Pooling", *others))
    modules = [{"path": path, "type": kind} for path, kind in zip(folders, kinds, strict=True)]
    Path("in/modules.json").write_text(json.dumps(modules))
    Path("in/1_Pooling").mkdir()
    Path("in/1_Pooling/config.json").write_text(json.dumps(pooling))


@pytest.mark.conda
@pytest.mark.parametrize(
    ("pooling", "pool", "is_causal"),
    [
        (
            {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False},
            lambda it: it[-1],
            True,
        ),
        ({"pooling_mode": "mean"}, lambda states: states.mean(0), True),
        ({"pooling_mode_cls_token": True}, lambda states: states[0], False),
    ],
    ids=["last", "mean", "first, seeing all"],
)
def test_llama_cpp_pools_as_the_modules_say(pooling, pool, is_causal):
    with_tokenizer()
    tokenizer = with_post_processor("$A <|im_end|>")  # As Qwen's, it ends otherwise than by eos.
    with_modules(pooling, "Normalize")
    configure("config.json", is_causal=is_causal)
    streamvit.convert("in", "m.gguf", strict=True)
    streamvit.convert("m.gguf", "out.gguf")
    streamvit.convert("m.gguf", "back/", strict=True)
    streamvit.convert("back", "again.gguf", strict=True)
    assert keys_in("again.gguf") == keys_in("m.gguf")
    found = llama_cpp.pooled("out.gguf", "Hello, world")
    model = loaded_as_it_says("in").model
    expected = pool(model(**tokenizer("Hello, world", return_tensors="pt"))[0][0])
    assert_close(found, expected, 1e-4)


@pytest.mark.parametrize(
    ("pooling", "others", "words"),
    [
        ({"pooling_mode": "mean"}, ["Dense"], "a module Dense"),
        ({"pooling_mode_max_tokens": True}, [], "pooling by max_tokens"),
        ({"pooling_mode": ["cls", "mean"]}, [], "pooling by cls and mean"),
        ({"include_prompt": False}, [], "without the prompt"),
    ],
)
def test_modules_that_a_gguf_cannot_hold_are_a_doubt(pooling, others, words):
    with_tokenizer()
    with_modules(pooling, *others)
    assert words in accepting("other-embeddings", "in", "out.gguf")[0]


@pytest.mark.parametrize(
    "modules", ["{}x", '{"a": 1}', "[1]", '[{"type": "Pooling", "path": "../elsewhere"}]']
)
def test_damaged_modules_are_refused(modules):
    Path(folder_of(language("llama")), "modules.json").write_text(modules)
    assert "modules.json" in refusal("in", "out.gguf")
