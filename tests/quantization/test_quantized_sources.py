"""Without --dequantize or --lora, quantized weights and adapters pass unspoiled or are refused."""

import numpy as np
import pytest

import streamvit
from streamvit.quantization import recognition
from tests.support.checkpoints import (
    assert_same,
    clip,
    llava,
    read,
    refusal,
    save,
    save_shards,
    without,
)
from tests.support.formats import LOADERS, ONE_OF_EACH, saved
from tests.support.quantized import ADAPTERS, FLOAT8, METHODS, lora, quantized_llava

pytestmark = pytest.mark.slow

ONES = np.ones(8, np.float32)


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
    assert method.split(",")[0] in recognition.summary_of(streamvit.open(source).values())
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
    assert recognition.summary_of(streamvit.open(weights).values()) is None
    assert_same(read(read(weights, target="hf"), target="open-clip"), weights)


@pytest.mark.parametrize("style", ADAPTERS)
def test_an_adapter_takes_a_dtype_and_no_target(style):
    adapter = lora(style)
    source = save(adapter, "in/adapter_model.safetensors").parent
    assert recognition.summary_of(streamvit.open(source).values()) == "a LoRA adapter"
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
