"""A merged model computes what mlx-lm does with its own adapter."""

import sys

import pytest
import transformers

import streamvit
from tests.support import mlx
from tests.support.adapters import GGUF, adapted_in_mlx, logits_by_way_of
from tests.support.checkpoints import refusal
from tests.support.doubts import accepting
from tests.support.gguf import add_tokenizer, language
from tests.support.models import assert_close, randomised
from tests.support.transformers import LANGUAGE, WORDS, config_in, edit_config, folder_of

pytestmark = pytest.mark.slow

CONFIG = "adapter_config.json"
TABLES = ["model.embed_tokens", "lm_head", "self_attn.q_proj"]
CASES = {
    "lora": ("llama", {"blocks": 1}),
    "dora": ("llama, biases", {"kind": "dora"}),
    "both tables": ("llama", {"keys": TABLES}),
    "a tied table": ("llama, tied", {"keys": TABLES}),
    "dora on a tied table": ("llama, tied", {"keys": TABLES, "kind": "dora"}),
    "fused layers": ("phi3", {}),
    "mixtral": ("mixtral", {}),
    "qwen3_moe": ("qwen3_moe", {}),
    "full": ("gemma3_text", {"kind": "full", "blocks": 1}),
    "full, with experts": ("mixtral", {"kind": "full"}),
}


@pytest.mark.parametrize("target", [None, GGUF])
@pytest.mark.parametrize("case", CASES)
def test_on_a_base_of_transformers(case, target):
    kind, settings = CASES[case]
    folder_of(model := language(kind))
    streamvit.convert("in", "mlx/", target="mlx")
    expected = adapted_in_mlx("mlx", **settings)(WORDS)
    assert not expected.allclose(model(WORDS).logits, atol=1e-2)
    tolerance = (1e-3 if target else 1e-4) * (10 if "gemma" in kind else 1)
    assert_close(logits_by_way_of(target, "in", lora="adapters"), expected, tolerance)
    assert target or config_in()["tie_word_embeddings"] == model.config.tie_word_embeddings


@pytest.mark.parametrize("target", ["hf", "mlx", GGUF])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_on_a_quantized_base_of_mlx(kind, target):
    widths = {"hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 64}
    streamvit.convert(folder_of(language(kind, **widths)), "q4/", target="mlx", quantize="q4")
    expected = adapted_in_mlx("q4")(WORDS)
    assert "Add --dequantize" in refusal("q4", lora="adapters")
    assert_close(logits_by_way_of(target, "q4", lora="adapters", dequantize=True), expected, 2e-3)


def test_on_a_gguf():
    streamvit.convert(folder_of(language("llama")), "base.gguf")
    streamvit.convert("in", "mlx/", target="mlx")
    expected = adapted_in_mlx("mlx", "dora")(WORDS)
    found = logits_by_way_of("mlx", "base.gguf", lora="adapters/adapters.safetensors")
    assert_close(found, expected, 1e-4)


def test_on_a_model_of_no_known_family(monkeypatch):
    from mlx_lm import fuse

    fields = {"num_experts": 4, "num_experts_per_tok": 2, "rope_theta": 10_000.0}
    config = transformers.AutoConfig.for_model("olmoe", **LANGUAGE | fields)
    add_tokenizer(folder_of(randomised(transformers.AutoModelForCausalLM.from_config(config))))
    edit_config("in", lambda config: config | fields)
    expected = adapted_in_mlx("in")(WORDS)
    assert_close(logits_by_way_of(None, "in", lora="adapters"), expected, 1e-4)

    expected = adapted_in_mlx("in", "full", folder="full")(WORDS)
    assert "mlx_lm.fuse" in refusal("in", lora="full")
    monkeypatch.setattr(sys, "argv", ["fuse", "--model", "in", "--adapter-path", "full"])
    fuse.main()
    assert_close(mlx.logits("fused_model", WORDS), expected, 1e-4)


def test_an_adapter_that_does_not_fit_is_refused():
    streamvit.convert(folder_of(language("llama")), "mlx/", target="mlx")
    adapted_in_mlx("mlx", blocks=1)
    deep = folder_of(language("llama", num_hidden_layers=3), "deep")
    assert "nothing for 'model.layers.2" in accepting("other-base", deep, lora="adapters")[0]
    original = config_in("adapters", CONFIG)
    for fields, said in [
        ({"fine_tune_type": "dora"}, "not what DoRA saves"),
        ({"fine_tune_type": "full"}, "no place for"),
        ({"fine_tune_type": "other"}, "cannot be 'other'"),
        ({"lora_parameters": {"rank": 3, "alpha": 6}}, "The scale in"),
        ({"lora_parameters": {"rank": 4, "scale": 6}}, "the rank 4"),
    ]:
        edit_config("adapters", lambda _, fields=fields: original | fields, CONFIG)
        assert said in refusal("in", lora="adapters")
