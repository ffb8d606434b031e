"""A tied head, as each format saves it or leaves it out."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import streamvit
from tests.support import expected
from tests.support.checkpoints import assert_same, llava, read, save_shards, without
from tests.support.formats import ONE_OF_EACH, saved, saved_as_model

HEAD, EMBEDDING = "language_model.lm_head.weight", "language_model.model.embed_tokens.weight"


@pytest.mark.parametrize(
    "saver", ["torch", "torch legacy", "torchscript", "distributed", "pickle 5"]
)
def test_one_tensor_under_two_names(saver):
    weights = llava()
    weights[HEAD] = weights[EMBEDDING]
    streamvit.convert(saved(saver, weights), "out.npz", target="mindspore")
    assert_same(dict(np.load("out.npz")), expected.mindformers_llava(weights))


@pytest.mark.parametrize("saver", ONE_OF_EACH)
def test_no_head_and_a_config_that_ties_it(saver):
    weights = without(llava(), "lm_head")
    source = saved_as_model(saver, weights, {"tie_word_embeddings": True})
    report = streamvit.convert(source, "out.npz", target="mindspore")
    assert_same(dict(np.load("out.npz")), expected.mindformers_llava(weights))
    assert list(report.generated) == [HEAD]
    assert "it is tied" in report.generated[HEAD]


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (None, "taken to be tied"),
        ({"tie_word_embeddings": False, "text_config": {"tie_word_embeddings": True}}, "is tied"),
    ],
)
def test_no_head_and_a_config_that_is_less_plain(config, reason):
    weights = without(llava(), "lm_head")
    options = {"target": "mindspore", "accept": None if config else "missing-head"}
    report = streamvit.convert(save_shards(weights, config=config), "out.npz", **options)
    assert_same(dict(np.load("out.npz")), expected.mindformers_llava(weights))
    assert reason in report.generated[HEAD]


def test_a_tie_of_which_safetensors_kept_the_head():
    model = nn.Module()
    model._buffers.update({name: torch.from_numpy(value) for name, value in llava().items()})
    model._buffers[EMBEDDING] = model._buffers[HEAD]
    safetensors.torch.save_model(model, "model.safetensors")
    assert EMBEDDING not in streamvit.open("model.safetensors")
    Path("config.json").write_text('{"tie_word_embeddings": true}')
    assert_same(read("model.safetensors", target="hf"), llava() | {EMBEDDING: llava()[HEAD]})
