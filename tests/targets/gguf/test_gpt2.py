"""GPT-2, which is no kin of Llama's and is known by tables alone."""

from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import streamvit
from streamvit.cli.commands import app
from tests.support import llama_cpp
from tests.support.adapters import adapted
from tests.support.checkpoints import assert_same, read, refusal
from tests.support.families import build
from tests.support.gguf import keys_in, tensors_in
from tests.support.models import assert_close, saved
from tests.support.transformers import WORDS, config_in, edit_config, folder_of, loaded_as_it_says

_SIZES = {"vocab_size": 40, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256}
_SETTINGS = {"layer_norm_epsilon": 0.01, "bos_token_id": 1, "eos_token_id": 2}
_UNTIED = {"tie_word_embeddings": False, "n_inner": 64}
_GELU = 5e-3  # ggml looks it up in a table of float16.


def gpt2(**settings):
    return build("GPT2LMHeadModel", **_SIZES | _SETTINGS | settings)


def as_released(folder):
    """Take the prefix off the names, and add the masks that older versions saved."""
    path = f"{folder}/model.safetensors"
    tensors = {name.removeprefix("transformer."): each for name, each in load_file(path).items()}
    for block in range(_SIZES["n_layer"]):
        tensors[f"h.{block}.attn.bias"] = torch.ones(1, 1, 256, 256).tril()
        tensors[f"h.{block}.attn.masked_bias"] = torch.tensor(-1e4)
    save_file({name: each.clone() for name, each in tensors.items()}, path, {"format": "pt"})
    return folder


def assert_verified(*arguments):
    result = CliRunner().invoke(app, ["verify", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.conda
@pytest.mark.parametrize("form", [str, as_released])
@pytest.mark.parametrize("settings", [{}, _UNTIED], ids=["tied", "untied"])
def test_llama_cpp_gives_its_logits(settings, form):
    source = form(folder_of(model := gpt2(**settings)))
    streamvit.convert(source, "out.gguf")
    assert ("output.weight" in tensors_in("out.gguf")) == bool(settings)
    assert_close(llama_cpp.logits("out.gguf", WORDS), model(WORDS).logits, _GELU)
    assert_verified(source, "out.gguf")


@pytest.mark.conda
@pytest.mark.parametrize("settings", [{}, _UNTIED], ids=["tied", "untied"])
def test_in_q8_0(settings):
    streamvit.convert(folder_of(model := gpt2(**settings)), "out.gguf", quantize="q8_0")
    assert tensors_in("out.gguf")["blk.0.attn_qkv.weight"][0] == "Q8_0"
    found, expected = llama_cpp.logits("out.gguf", WORDS), model(WORDS).logits
    assert (found - expected).norm() < 0.05 * expected.norm()
    assert_verified("in", "out.gguf", "--quantize", "q8_0")


@pytest.mark.conda
@pytest.mark.parametrize("form", [str, as_released])
@pytest.mark.parametrize("layers", [["c_attn", "c_proj", "c_fc"], ["attn.c_proj"]], ids=str)
@pytest.mark.parametrize("settings", [{}, _UNTIED], ids=["tied", "untied"])
def test_with_a_lora_on_its_conv1d_layers(settings, layers, form):
    source = form(folder_of(model := gpt2(**settings)))
    before = model(WORDS).logits
    expected = adapted(model, target_modules=layers, fan_in_fan_out=True)(WORDS).logits
    assert not torch.allclose(before, expected, atol=0.1)
    streamvit.convert(source, "out.gguf", lora="adapter")
    assert_close(llama_cpp.logits("out.gguf", WORDS), expected, _GELU)
    assert_verified(source, "out.gguf", "--lora", "adapter")


@pytest.mark.parametrize("settings", [{}, _UNTIED], ids=["tied", "untied"])
def test_it_goes_back_to_the_same_model(settings):
    streamvit.convert(folder_of(model := gpt2(**settings)), "m.gguf")
    streamvit.convert("m.gguf", "out/")
    assert_same(read("out"), read("in"))
    assert_close(loaded_as_it_says()(WORDS).logits, model(WORDS).logits)
    assert_verified("m.gguf", "out/")
    streamvit.convert("m.gguf", "again.gguf")
    assert keys_in("again.gguf") == keys_in("m.gguf")


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["c_attn", "c_proj", "c_fc"]},
        {"target_modules": ["attn.c_proj"]},
        {"target_modules": ["c_attn", "c_proj"], "use_dora": True},
        {"target_modules": ["c_fc"], "modules_to_save": ["c_attn", "attn.c_proj"]},
    ],
    ids=["all", "square", "dora", "whole"],
)
def test_an_adapter_goes_into_its_gguf(settings):
    streamvit.convert(folder_of(model := gpt2()), "m.gguf")
    expected = adapted(model, fan_in_fan_out=True, **settings)(WORDS).logits
    streamvit.convert("m.gguf", "out/", lora="adapter")
    assert_close(loaded_as_it_says()(WORDS).logits, expected, 1e-4)


@pytest.mark.parametrize("target", [None, "hf"])
def test_square_layers_are_transposed_though_the_head_has_cleared_pefts_flag(target):
    folder_of(model := gpt2(tie_word_embeddings=False))
    modules = ["attn.c_proj", "lm_head"]
    expected = adapted(model, fan_in_fan_out=True, target_modules=modules)(WORDS).logits
    assert '"fan_in_fan_out": false' in Path("adapter/adapter_config.json").read_text()
    streamvit.convert("in", "out/", lora="adapter", target=target)
    assert_close(loaded_as_it_says()(WORDS).logits, expected, 1e-4)


def test_a_class_without_a_head_gains_none_from_a_trained_embedding():
    from peft import LoraConfig, get_peft_model

    folder_of(model := gpt2().transformer)
    settings = LoraConfig(target_modules=["c_attn"], modules_to_save=["wte"], fan_in_fan_out=True)
    model = get_peft_model(model, settings)
    model.base_model.model.wte.modules_to_save["default"].weight.data += 1
    model.save_pretrained("adapter")
    streamvit.convert("in", "out/", lora="adapter")
    assert streamvit.open("out").keys() == streamvit.open("in").keys()


def test_a_state_dict_needs_its_config_or_its_heads():
    source = saved(model := gpt2(layer_norm_epsilon=1e-5))
    assert "--config" in refusal(source, "out.gguf")
    report = streamvit.convert(source, "out/", target="hf", heads=4)
    assert "OpenAI's releases" in str(report.warnings)
    assert_close(loaded_as_it_says()(WORDS).logits, model(WORDS).logits)


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("scale_attn_by_inverse_layer_idx", True, "scale_attn_by_inverse_layer_idx=True"),
        ("scale_attn_weights", False, "scale_attn_weights=False"),
        ("is_causal", False, "is_causal=False"),
        ("activation_function", "relu", "activation of 'relu'"),
        ("activation_function", "quick_gelu", "activation of 'quick_gelu'"),
    ],
)
def test_a_setting_that_llama_cpp_lacks_is_refused_and_goes_to_transformers(field, value, words):
    edit_config(folder_of(gpt2()), lambda config: config | {field: value})
    assert words in refusal("in", "out.gguf")
    streamvit.convert("in", "out/", target="hf", strict=True)
    assert config_in("out") == config_in("in")


@pytest.mark.conda
@pytest.mark.parametrize("sizes", [{"n_embd": 256}, {"n_layer": 80}], ids=str)
def test_each_tensor_is_quantized_as_by_llama_quantize(sizes):
    streamvit.convert(folder_of(gpt2(**sizes)), "whole.gguf")
    for mix in ("q8_0", "q4_k_m"):
        streamvit.convert("in", f"{mix}.gguf", quantize=mix, ggml=llama_cpp.HOME)
        llama_cpp.run("llama-quantize", "whole.gguf", "theirs.gguf", mix, 2)
        ours, theirs = tensors_in(f"{mix}.gguf"), tensors_in("theirs.gguf")
        assert [name for name in theirs if ours[name] != theirs[name]] == []


def test_cross_attention_is_refused():
    assert "crossattention" in refusal(folder_of(gpt2(add_cross_attention=True)), "out.gguf")


def test_another_model_with_its_names_is_refused():
    model = build("GPTBigCodeForCausalLM", **_SIZES | _SETTINGS, multi_query=False)
    assert "'gpt_bigcode', which streamvit does not know" in refusal(folder_of(model), "out.gguf")


@pytest.mark.conda
@pytest.mark.network
def test_the_real_one_has_the_ids_and_the_logits_of_transformers():
    files = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
    source = snapshot_download("openai-community/gpt2", allow_patterns=files)
    streamvit.convert(source, "out.gguf", strict=True)
    text = "The Eiffel Tower, built in 1889, isn't in  München but in"
    ids = transformers.AutoTokenizer.from_pretrained(source)(text, return_tensors="pt").input_ids
    assert llama_cpp.completed("out.gguf", text, 1)[: ids.shape[1]] == ids[0].tolist()
    found = llama_cpp.logits("out.gguf", ids).log_softmax(-1)
    expected = transformers.GPT2LMHeadModel.from_pretrained(source)(ids).logits.log_softmax(-1)
    assert (found - expected).abs().max() < 0.05
