"""The chain of stages, and the ledger at its end."""

from dataclasses import replace

import pytest

import streamvit
from streamvit.checkpoint.source import open_source
from streamvit.dialects.configs import Documents
from streamvit.jobs.chain import chain
from streamvit.jobs.options import parse_options
from streamvit.jobs.survey import survey
from streamvit.ledger import Ledger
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
def test_the_chain_holds_back_only_an_open_group(weights, keywords, most):
    options, ledger, waiting = parse_options(keywords), Ledger(), set()
    source = open_source(weights, None, ledger)

    def arriving():
        for tensor in source.tensors:
            assert len(waiting - ledger.dropped.keys()) <= most
            waiting.add(tensor.name)
            yield tensor

    fit = survey(source.tensors, Documents, options, ledger)
    tensors = chain(arriving(), fit, [], options, ledger)
    assert not waiting
    for tensor in tensors:
        waiting.difference_update(tensor.origins)
    assert waiting == ledger.dropped.keys()


def test_tensors_without_a_rule_pass_the_stages_before_the_dialects():
    options, ledger = parse_options({"target": "timm", "unmapped": "keep"}), Ledger()
    source = open_source(timm_vit(stray=(2,)), None, ledger)
    fit = survey(source.tensors, Documents, options, ledger)
    tensors = chain(stages.cast(source.tensors, DType.FLOAT16), fit, [], options, ledger)
    assert {tensor.dtype for tensor in tensors} == {DType.FLOAT16}


def test_the_ledger_refuses_a_stage_that_loses_a_tensor():
    ledger = Ledger()
    first, second, *rest = open_source(timm_vit(), None, ledger).tensors
    ledger.drop(second, "a reason")
    with pytest.raises(streamvit.Error, match=f"would lose '{first.name}'\\."):
        list(ledger.account([replace(first, generated="a copy"), *rest]))
