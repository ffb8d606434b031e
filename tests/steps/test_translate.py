"""The stages, and the ledger at their end."""

from dataclasses import replace

import pytest

import streamvit
from streamvit.checkpoint.source import open_source
from streamvit.ledger import Ledger
from streamvit.options import parse_options
from streamvit.steps.detect import detect
from streamvit.steps.translate import translate
from streamvit.tensor import stages
from streamvit.tensor.dtypes import DType
from tests.support.checkpoints import jax_vit, llava, timm_vit


@pytest.mark.parametrize(
    ("weights", "keywords", "most"),
    [
        (llava(), {"dtype": "fp16"}, 0),
        (timm_vit(8), {"target": "hf", "image_size": 24}, 0),
        # All of a block's Q, K and V but the last weight and the last bias.
        (jax_vit(8), {"target": "mmseg", "dtype": "fp16"}, 4),
        (llava(), {"target": "mindspore"}, 4),
    ],
)
def test_the_stages_hold_back_only_an_open_group(weights, keywords, most):
    options, ledger, waiting = parse_options(keywords), Ledger(), set()
    source = open_source(weights, None, ledger)

    def arriving(tensors):
        for tensor in tensors:
            assert len(waiting - ledger.dropped.keys()) <= most
            waiting.add(tensor.name)
            yield tensor

    source = detect(replace(source, target=options.target), options, ledger)
    tensors = translate(
        replace(source, tensors=arriving(source.tensors)), options, ledger
    ).translated
    assert not waiting
    for tensor in tensors:
        waiting.difference_update(tensor.origins)
    assert waiting == ledger.dropped.keys()


def test_tensors_without_a_rule_pass_the_stages_before_the_dialects():
    options, ledger = parse_options({"target": "timm", "unmapped": "keep"}), Ledger()
    source = open_source(timm_vit(stray=(2,)), None, ledger)
    source = detect(replace(source, target=options.target), options, ledger)
    halved = replace(source, tensors=stages.cast(source.tensors, DType.FLOAT16))
    tensors = translate(halved, options, ledger).translated
    assert {tensor.dtype for tensor in tensors} == {DType.FLOAT16}


def test_the_ledger_refuses_a_stage_that_loses_a_tensor():
    ledger = Ledger()
    first, second, *rest = open_source(timm_vit(), None, ledger).tensors
    ledger.drop(second, "a reason")
    with pytest.raises(streamvit.Error, match=f"would lose '{first.name}'\\."):
        list(ledger.account([replace(first, generated="a copy"), *rest]))
