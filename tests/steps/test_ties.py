"""A head is tied only if it equals the embedding, whatever the config says and the target is."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import streamvit
from tests.support.adapters import adapted, logits_by_way_of
from tests.support.checkpoints import refusal
from tests.support.gguf import language
from tests.support.models import assert_close
from tests.support.transformers import WORDS, config_in, folder_of, loaded_as_it_says

pytestmark = pytest.mark.slow

TARGETS = [None, "hf", "mlx", pytest.param("gguf", marks=pytest.mark.conda)]
ADAPTERS = {
    "both tables saved": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "the head saved": {"modules_to_save": ["lm_head"]},
    "the embedding saved": {"modules_to_save": ["embed_tokens"]},
    "factors on the head": {"target_modules": ["lm_head", "q_proj"]},
}


def with_a_stored_head(kind, change):
    """A tied model's folder that also has a head, whose last value is off by `change`."""
    folder_of(language(kind, tie_word_embeddings=True))
    tensors = load_file("in/model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-1, -1] += change
    save_file(tensors, "in/model.safetensors", {"format": "pt"})
    return "in"


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_head_that_an_adapter_unties(adapter, target):
    base = folder_of(model := language("qwen2", tie_word_embeddings=True))
    expected = adapted(model, **ADAPTERS[adapter])(WORDS).logits
    assert_close(logits_by_way_of(target, base, lora="adapter"), expected, 1e-4)


@pytest.mark.parametrize("target", TARGETS[1:])
def test_a_stored_head_that_differs_in_its_last_value(target):
    source = with_a_stored_head("llama", 3.0)
    expected = loaded_as_it_says(source)(WORDS).logits
    assert_close(logits_by_way_of(target, source), expected, 1e-4)
    assert target == "gguf" or config_in()["tie_word_embeddings"] is False


@pytest.mark.parametrize(("output", "target"), [("out.gguf", "gguf"), ("out/", "mlx")])
def test_a_target_with_no_place_for_a_head_refuses_one_that_differs(output, target):
    with pytest.raises(streamvit.Error, match=r"'lm_head\.weight' is not tied to it"):
        streamvit.convert(with_a_stored_head("gemma2", 1e-3), output, target=target, dry_run=True)


@pytest.mark.parametrize("stores_both", [False, True])
def test_a_tied_head_is_stored_once_in_a_folder_and_twice_in_a_state_dict(stores_both):
    model = language("llama, tied")
    source = with_a_stored_head("llama, tied", 0.0) if stores_both else folder_of(model)
    report = streamvit.convert(source, "out/", target="hf", strict=True)
    assert list(report.dropped) == ["lm_head.weight"] * stores_both
    assert "lm_head.weight" not in streamvit.open("out")
    assert_close(loaded_as_it_says()(WORDS).logits, model(WORDS).logits)

    streamvit.convert(source, "out.pth", target="hf")
    assert not any(model.load_state_dict(torch.load("out.pth")))


def test_a_class_whose_tie_does_more_is_not_untied():
    import transformers

    config = transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    base = folder_of(model := transformers.T5ForConditionalGeneration(config))
    adapted(model, target_modules=["q"], modules_to_save=["lm_head"])
    assert "does not know how to untie them" in refusal(base, lora="adapter")


def test_like_may_repeat_a_tied_head():
    source = with_a_stored_head("llama, tied", 0.0)
    assert streamvit.convert(source, "out/", target="hf", like=source).like.holds


@pytest.mark.parametrize("edit", [{"only": "model.*"}, {"drop": "lm_head.*"}])
def test_a_head_of_its_own_that_is_left_out_is_not_taken_to_be_tied(edit):
    base = folder_of(model := language("llama, tied"))
    adapted(model, **ADAPTERS["both tables saved"])
    assert "lacks 'lm_head.weight'" in refusal(base, "out.gguf", lora="adapter", **edit)


def test_load_into_keeps_two_tables_apart():
    base = folder_of(model := language("llama, tied"))
    expected = adapted(model, **ADAPTERS["both tables saved"])(WORDS).logits
    with pytest.raises(streamvit.Error, match="tie_word_embeddings=False"):
        streamvit.load_into(language("llama, tied"), base, lora="adapter")
    untied = language("llama, tied", tie_word_embeddings=False)
    streamvit.load_into(untied, base, lora="adapter")
    assert_close(untied(WORDS).logits, expected, 1e-4)
