"""Float weights under the settings of a quantizer, as merging a QLoRA leaves them."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import streamvit
from tests.support import llama_cpp, mlx
from tests.support.doubts import accepting
from tests.support.models import assert_close
from tests.support.quantized import with_leftover_settings
from tests.support.transformers import WORDS, config_in, loaded_as_it_says


@pytest.mark.parametrize("target", [None, "hf"])
@pytest.mark.parametrize(
    "stated", [{}, {"quant_method": "gptq", "bits": 4}, {"quant_method": "hqq"}]
)
def test_the_config_describes_the_floats(stated, target):
    model = with_leftover_settings(**stated)
    report = streamvit.convert("in", "out/", target=target, strict=True)
    assert "quantization_config" not in config_in()
    assert "The weights are floats" in report.notes[0]
    assert_close(loaded_as_it_says()(WORDS).logits, model(WORDS).logits)


@pytest.mark.conda
def test_llama_cpp_runs_the_floats():
    model = with_leftover_settings()
    streamvit.convert("in", "out.gguf", dtype="float32")
    assert_close(llama_cpp.logits("out.gguf", WORDS), model(WORDS).logits, 5e-3)


@pytest.mark.slow
def test_mlx_gets_neither_the_settings_nor_their_file():
    model = with_leftover_settings(quant_method="awq", bits=4)
    Path("in/hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    streamvit.convert("in", "out/", target="mlx", strict=True)
    assert_close(mlx.logits("out", WORDS), model(WORDS).logits, 1e-4)


@pytest.mark.parametrize(
    "part", [{"indices": torch.ones(2, 2, dtype=torch.int16)}, {"k_scale": torch.ones(1)}]
)
def test_any_sign_of_quantizing_keeps_them(part):
    with_leftover_settings(quant_method="other")
    save_file(load_file("in/model.safetensors") | part, "in/model.safetensors")
    streamvit.convert("in", "out/")
    assert config_in()["quantization_config"] == {"quant_method": "other"}


@pytest.mark.parametrize(
    "stated", [{"quant_method": "bitnet"}, {"quant_method": "gptq", "rotation": "hadamard"}]
)
def test_a_step_of_the_forward_pass_is_kept_or_doubted(stated):
    with_leftover_settings(**stated)
    streamvit.convert("in", "kept/", target="hf")
    assert config_in("kept")["quantization_config"] == stated
    assert "forward pass" in accepting("quantizer-setting", "in", target="mlx")[0]
