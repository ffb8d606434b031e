"""The weights among all else that a trainer saves, and under its wrappers' names."""

import argparse
import os
import pickle
from collections import defaultdict
from pathlib import Path

import mindspore
import numpy as np
import omegaconf
import pytest
import torch
from flax.traverse_util import unflatten_dict
from torch import nn

import streamvit
from tests.support.checkpoints import (
    assert_same,
    filled,
    jax_vit,
    llava,
    read,
    refusal,
    save,
    timm_vit,
    under,
)
from tests.support.formats import ONE_OF_EACH, saved
from tests.support.frameworks import TORCH_FORMS, arrays, load_in_torch, torch_saved
from tests.support.models import assert_close
from tests.support.transformers import folder_of, loaded_as_it_says, new_language_model, result_of

pytestmark = pytest.mark.slow

WEIGHTS = filled(dict.fromkeys("abcde", (2,)))
OTHERS = {name: -value for name, value in WEIGHTS.items()}


def test_a_lightning_file_named_as_mindspores_are():
    state = {name: torch.from_numpy(value) for name, value in under("model.", timm_vit()).items()}
    best = {"ModelCheckpoint{'monitor': 'loss'}": {"best_model_score": torch.tensor(0.5)}}
    moments = [{"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": [{"lr": 1}]}]
    checkpoint = {"epoch": 3, "state_dict": state, "callbacks": best, "optimizer_states": moments}
    torch.save(checkpoint, "epoch=3-step=90.ckpt")
    report = streamvit.convert("epoch=3-step=90.ckpt", "out.pth", target="timm")
    assert report.source_format == "torch"
    assert_same(load_in_torch("out.pth"), timm_vit())


@pytest.mark.parametrize("form", [*TORCH_FORMS, "pickle"])
def test_a_training_checkpoint_runs_no_code(form):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    network = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    optimizer = torch.optim.Adam(network.parameters())
    network(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    checkpoint = {
        "optimizer": optimizer.state_dict(),
        "model": network.state_dict(),
        "args": argparse.Namespace(lr=1, path=Path("a"), seen={1, (2, 3)}, huge=1 << 4000),
        "config": omegaconf.OmegaConf.create({"a": {"b": [1, 2, {"c": None}]}}),
        "history": defaultdict(list, {(0, 1): [np.float64(0.5), b"raw" * 5000, "long" * 5000]}),
        "sparse": torch.eye(2).to_sparse(),
        "trap": Trap(),
    }
    if form == "pickle":
        checkpoint["model"] = arrays(checkpoint["model"])
        Path("in.pt").write_bytes(pickle.dumps(checkpoint))
    else:
        torch_saved(form, checkpoint)
    report = streamvit.convert("in.pt", "out.npz")
    assert_same(dict(np.load("out.npz")), arrays(network.state_dict()))
    assert not Path("ran").exists()
    assert report.dropped["optimizer.state.0.exp_avg"] == "outside 'model'"
    assert report.tensors_read == report.tensors_written + len(report.dropped)
    assert "under 'model', and not 'optimizer', 'args'" in report.notes[0]


NESTING = ["torch", "torch legacy", "distributed", "flax", "pickle 5", "orbax"]


def saved_nested(saver, tree):
    """`tree` has "/" between the levels of its names."""
    return saved(saver, tree if saver in ("flax", "orbax") else unflatten_dict(tree, sep="/"))


@pytest.mark.parametrize("saver", NESTING)
def test_the_weights_beside_an_optimizer(saver):
    source = saved_nested(saver, under("optimizer/mu/", OTHERS) | under("model/", WEIGHTS))
    report = streamvit.convert(source, "out.npz")
    assert_same(dict(np.load("out.npz")), WEIGHTS)
    assert len(report.dropped) == len(OTHERS)


@pytest.mark.parametrize("saver", NESTING)
def test_the_weights_beside_their_moving_average(saver):
    source = saved_nested(saver, under("state_dict_ema/", OTHERS) | under("state_dict/", WEIGHTS))
    report = streamvit.convert(source, "out.npz")
    assert_same(dict(np.load("out.npz")), WEIGHTS)
    assert "under 'state_dict', and not 'state_dict_ema'. Use --key" in report.notes[0]
    assert_same(read(source, key="state_dict_ema"), OTHERS)


@pytest.mark.parametrize(
    ("saver", "prefix"),
    [
        *(("torch", each) for each in ["module.", "_orig_mod.", "model.backbone."]),
        *((saver, "module._orig_mod.") for saver in ONE_OF_EACH),
    ],
)
def test_wrappers_are_taken_off_and_reported(saver, prefix):
    weights = {
        name.replace(".attn.", "._fsdp_wrapped_module.attn."): value
        for name, value in under(prefix, timm_vit()).items()
    }
    source = saved(saver, weights)
    report = streamvit.convert(source, "out.npz", target="timm")
    assert_same(dict(np.load("out.npz")), timm_vit())
    assert "'_fsdp_wrapped_module.' off" in report.notes[0]
    assert prefix.split(".")[0] in report.notes[0]
    assert_same(read(source), weights)


def test_a_wrapper_hides_no_collision():
    weights = timm_vit() | under("_orig_mod.", filled({"cls_token": (1, 1, 12)}))
    assert "would both become" in refusal(save(weights), target="hf")
    weights = under("module.", timm_vit()) | filled({"cls_token": (1, 1, 12)})
    assert "The model is under 'module.'" in refusal(save(weights), target="hf")


def test_a_flat_training_file_of_mindspore():
    weights = read(llava(), target="mindspore")
    state = under("moment1.", weights) | under("moment2.", weights)
    state |= {name: np.ones(1, "f4") for name in ("global_step", "learning_rate", "beta1_power")}
    listed = [
        {"name": name, "data": mindspore.Tensor(each)} for name, each in (weights | state).items()
    ]
    mindspore.save_checkpoint(listed, "in.ckpt", append_dict={"epoch_num": 3})
    report = streamvit.convert("in.ckpt", "out.npz", target="hf")
    assert_same(dict(np.load("out.npz")), llava())
    assert report.dropped == dict.fromkeys([*state, "epoch_num"], "training state")
    assert read("in.ckpt").keys() > state.keys()


def test_big_visions_training_file():
    weights = read(jax_vit(), target="big-vision")
    state = under("opt/1/0/mu/", weights) | under("opt/1/0/nu/", weights)
    np.savez("in.npz", **under("params/", weights), **state, **{"chrono/accum_train_time": 1.0})
    assert_same(read("in.npz", target="timm"), read(weights, target="timm"))


def test_the_counter_of_a_moving_average():
    model = new_language_model()
    average = torch.optim.swa_utils.AveragedModel(model)
    torch.save(
        {"model": new_language_model(vocab_size=9).state_dict(), "model_ema": average.state_dict()},
        "in.pt",
    )
    report = streamvit.convert(
        "in.pt", "out/", key="model_ema", target="hf", config=folder_of(model)
    )
    assert report.dropped["n_averaged"] == "training state"
    assert_close(result_of(loaded_as_it_says()), result_of(model))


def test_one_rank_is_never_taken_for_the_whole():
    Path("step").mkdir()
    module = {"weight": torch.empty(0), "buffer": torch.ones(2)}
    state = {"module": module, "param_shapes": [{"weight": torch.Size([4, 4])}]}
    torch.save(state, "step/zero_pp_rank_0_mp_rank_00_model_states.pt")
    torch.save(state, "renamed.pt")
    for source in ("step", "step/zero_pp_rank_0_mp_rank_00_model_states.pt", "renamed.pt"):
        assert "DeepSpeed's ZeRO" in refusal(source)

    for pattern in ("consolidated.{:02}.pth", "mp_rank_{:02}_model_states.pt"):
        Path(pattern[0]).mkdir()
        for rank in (0, 1):
            torch.save({"weight": torch.ones(2)}, Path(pattern[0], pattern.format(rank)))
        for source in (pattern[0], Path(pattern[0], pattern.format(0))):
            assert "divided among several ranks" in refusal(source)
