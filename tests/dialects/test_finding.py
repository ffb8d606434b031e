"""Finding a model gives an answer either way, and a job searches the tables only once."""

import json
from pathlib import Path

import pytest

import streamvit
from streamvit.dialects import recognise
from streamvit.dialects.catalogue import built_in, tables_of
from streamvit.dialects.configs import Documents, registry
from streamvit.dialects.detect import Hints, find_model
from streamvit.dialects.misfit import Misfit
from streamvit.errors import ExternalError
from streamvit.tensor import Tensor
from tests.dialects.llamas import small_llama
from tests.support.checkpoints import filled, read, save, timm_vit, without


@pytest.fixture
def searches(monkeypatch):
    """The names of each search through the tables."""
    found, prefixes = [], recognise._prefixes
    monkeypatch.setattr(
        recognise, "_prefixes", lambda names: found.append(names) or prefixes(names)
    )
    return found


def adapter():
    Path("adapter").mkdir()
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]}
    Path("adapter/adapter_config.json").write_text(json.dumps(settings))
    layer = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = filled({f"{layer}.lora_A.weight": (2, 64), f"{layer}.lora_B.weight": (64, 2)})
    save(factors, "adapter/adapter_model.safetensors")
    return "adapter"


@pytest.mark.parametrize(
    ("output", "options"),
    [("out.gguf", {}), ("out.gguf", {"part": "language"}), ("out/", {"pipeline": "auto:1"})],
)
def test_a_tied_llama_is_recognised_once(output, options, searches):
    streamvit.convert(small_llama(), output, **options)
    assert len(searches) == 1


@pytest.mark.parametrize("output", ["out.gguf", "out/"])
def test_an_adapter_needs_no_second_search(output, searches):
    streamvit.convert(small_llama(), output, lora=[adapter(), "adapter"])
    assert len(searches) == 1


def test_other_names_are_recognised_anew(searches):
    streamvit.convert(small_llama(), "out.gguf", lora=adapter(), rename="=net.")
    assert [names[0].partition(".")[0] for names in searches] == ["model", "net"]


def test_a_config_is_put_into_transformers_form_once(monkeypatch):
    streamvit.convert(small_llama(), "in.gguf")
    configs, translate = [], registry.in_transformers_form

    def counting(config):
        configs.append(config)
        return translate(config)

    monkeypatch.setattr(registry, "in_transformers_form", counting)
    assert "model.norm.weight" in read("in.gguf", target="hf", part="language")
    assert len(configs) == 1


def found_in(weights):
    tensors = list(streamvit.open(save(weights)).values())
    return find_model(tensors, tables_of(built_in(), tensors), Hints(Documents()))


@pytest.mark.parametrize(
    ("weights", "kind", "cause"),
    [
        (filled({"stranger": (2,)}), "unsupported", "fit no model"),
        (without(timm_vit(), "blocks.1.norm1"), "unsupported", "is incomplete"),
        (timm_vit() | filled({"norm.bias": (5,)}), "damaged", "according to the shape"),
    ],
)
def test_no_model_is_an_answer(weights, kind, cause):
    found = found_in(weights)
    assert isinstance(found, Misfit)
    assert found.refusal.kind == kind
    assert cause in str(found.refusal)


def test_a_failing_disk_is_not_taken_for_a_misfit(monkeypatch):
    def failing(tensor):
        raise ExternalError("The disk is gone.")

    padded = read(timm_vit(), target="aitemplate", heads=3)
    monkeypatch.setattr(Tensor, "numpy", failing)
    with pytest.raises(ExternalError):
        found_in(padded)
