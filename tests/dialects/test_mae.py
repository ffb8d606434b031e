from argparse import Namespace

import numpy as np
import pytest
import torch

import streamvit
from tests.support.checkpoints import (
    assert_same,
    mae_pretraining,
    read,
    refusal,
    save,
    timm_vit,
    without,
)


def training_file(weights):
    state = {name: torch.from_numpy(value) for name, value in weights.items()}
    torch.save({"model": state, "epoch": 3, "args": Namespace(lr=1)}, "in.pth")
    return "in.pth"


def written():
    file = torch.load("out.pth", weights_only=True)
    assert list(file) == ["model"]
    return {name: value.numpy() for name, value in file["model"].items()}


def without_the_norm(weights):
    return {name: value for name, value in weights.items() if not name.startswith("norm.")}


@pytest.mark.parametrize("global_pool", [False, True])
def test_pretraining_gives_an_encoder_with_no_head_and_no_fc_norm(global_pool):
    source = training_file(mae_pretraining())
    report = streamvit.convert(source, "out.pth", target="mae", global_pool=global_pool)
    encoder = without(mae_pretraining(), "decoder_", "mask_token")
    assert_same(written(), without_the_norm(encoder) if global_pool else encoder)
    assert "--set decoder=keep" in report.dropped["decoder_pred.bias"]
    assert (report.source_dialect, report.generated) == ("mae", {})

    again = read("out.pth", target="timm", global_pool=global_pool)
    assert ("fc_norm.weight" in again) == global_pool


def test_the_decoder_can_stay_and_is_resized_with_the_encoder():
    streamvit.convert(training_file(mae_pretraining()), "out.pth", target="mae", set="decoder=keep")
    assert_same(written(), mae_pretraining())
    resized = read("out.pth", image_size=24)
    assert [resized[name].shape[1] for name in ("pos_embed", "decoder_pos_embed")] == [37, 37]


@pytest.mark.parametrize("global_pool", [False, True])
def test_a_fine_tuned_model_keeps_its_head_and_fc_norm(global_pool):
    weights = without_the_norm(timm_vit(fc_norm__weight=(12,), fc_norm__bias=(12,)))
    streamvit.convert(training_file(weights), "out.pth", target="mae", global_pool=global_pool)
    assert_same(written(), weights)
    assert "hf needs 'layernorm.weight'" in refusal("out.pth", target="hf")


def test_other_outputs_are_not_wrapped_and_say_so():
    report = streamvit.convert(save(timm_vit()), "out.npz", target="mae")
    assert_same(dict(np.load("out.npz")), timm_vit())
    assert "under 'model'" in report.notes[-1]


def test_refusals():
    probe = without(timm_vit(head__0__running_mean=(12,)), "head.weight", "head.bias")
    assert "--unmapped" in refusal(save(probe), target="mae")
    assert "Leave --global-pool out" in refusal(save(timm_vit()), target="mmseg", global_pool=True)
    assert "--global-pool needs --target" in refusal(save(timm_vit()), global_pool=True)
