import numpy as np
import pytest
import torch
from flax.traverse_util import unflatten_dict

import streamvit
from tests.support import llama_cpp
from tests.support.checkpoints import assert_same, clip, read, refusal, save, under
from tests.support.formats import saved
from tests.support.models import assert_close
from tests.support.processes import streamvit as command
from tests.support.transformers import (
    WORDS,
    folder_of,
    loaded_as_it_says,
    new_language_model,
    result_of,
)


def checkpoint(saver, paths):
    """Each tensor holds its place in `paths`. A "!" makes it a scalar."""
    flat = {
        path.rstrip("!"): np.array(number if "!" in path else [number])
        for number, path in enumerate(paths.split())
    }
    return saved(saver, flat if saver == "flax" else unflatten_dict(flat, sep="/"))


def taken(source, **options):
    return {
        name: int(tensor.numpy()[0]) for name, tensor in streamvit.open(source, **options).items()
    }


@pytest.mark.parametrize(
    ("saver", "paths", "wanted"),
    [
        ("pickle 5", "model.w model.b", {"model.w": 0, "model.b": 1}),
        ("pickle 5", "state_dict_ema/w state_dict/w", {"w": 1}),
        ("pickle 5", "model_ema/w optimizer/state/w", {"w": 0}),
        ("pickle 5", "model/module/a.w criterion/w rng_state", {"a.w": 0}),
        ("pickle 5", "model weights", {"model": 0, "weights": 1}),
        ("pickle 5", "encoder.w model/w", {"encoder.w": 0, "model.w": 1}),
        ("pickle 5", "teacher/w student/w optimizer/w", {"teacher.w": 0, "student.w": 1}),
        ("pickle 5", "app/model/w app/optim/state/w", {"w": 0}),
        (
            "pickle 5",
            "g/model/w g/optimizerG/w d/model/w opt_d/w",
            {"g.model.w": 0, "d.model.w": 2},
        ),
        ("pickle 5", "0/w 1/state/0/step", {"0.w": 0, "1.state.0.step": 1}),
        (
            "pickle 5",
            "encoder/w feature_scaler/w rng_state",
            {"encoder.w": 0, "feature_scaler.w": 1},
        ),
        ("pickle 5", "model/weights/w model/bias", {"weights.w": 0, "bias": 1}),
        ("pickle 5", "net/w cls_token", {"net.w": 0, "cls_token": 1}),
        ("pickle 5", "params/w batch_stats/m", {"params.w": 0, "batch_stats.m": 1}),
        ("flax", "params/w model_state/m opt_state/w", {"params/w": 0, "model_state/m": 1}),
        ("flax", "params/opt/w params/scaler/w key", {"opt/w": 0, "scaler/w": 1}),
        ("flax", "state/params/w state/opt_state/w best_accuracy!", {"w": 0}),
        ("flax", "linear/w dropout/rngs/key", {"linear/w": 0}),
        ("flax", "step! params/a/w opt_state/0/mu/a/w", {"a/w": 1}),
        ("flax", "optimizer/state/w optimizer/target/params/w", {"w": 1}),
        ("flax", "model/w lm_head/w", {"model/w": 0, "lm_head/w": 1}),
        ("flax", "params/w batch_stats/m opt_state/w", {"params/w": 0, "batch_stats/m": 1}),
    ],
)
def test_the_default_choice(saver, paths, wanted):
    source = checkpoint(saver, paths)
    assert taken(source) == wanted
    report = streamvit.convert(source, "out.npz")
    assert len(report.dropped) == len(paths.split()) - len(wanted)


def test_key_chooses():
    source = checkpoint("pickle 5", "model/w model_ema/module/w optimizer/w")
    assert (
        taken(source, key="model_ema/module") == taken(source, key="model_ema.module") == {"w": 1}
    )
    assert taken(source, key="model_ema") == {"module.w": 1}
    assert taken(source, key=".") == {"model.w": 0, "model_ema.module.w": 1, "optimizer.w": 2}
    assert "'model', 'model_ema', 'optimizer'" in refusal(source, key="teacher")

    assert "and not 'model_ema', 'optimizer'" in command("run", source, "default.npz").stdout
    assert command("run", source, "ema.npz", "--key", "model_ema.module").returncode == 0
    assert taken("ema.npz") == {"w": 1}


def test_a_flat_format_is_unwrapped_only_on_request():
    source = save({"params/w": np.array([0]), "params_w": np.array([1])})
    assert taken(source) == {"params/w": 0, "params_w": 1}
    assert taken(source, key="params") == {"w": 0}


def test_nothing_but_optimizer_state():
    assert "--key ." in refusal(checkpoint("pickle 5", "optimizer/state/w"))


def test_a_torch_optimizer_is_known_by_its_structure():
    weights = {"w": torch.ones(2, requires_grad=True)}
    optimizer = torch.optim.Adam(weights.values())
    weights["w"].sum().backward()
    optimizer.step()
    torch.save([weights, optimizer.state_dict()], "in")
    assert list(streamvit.open("in")) == ["0.w"]


@pytest.mark.parametrize("saver", ["npz", "pickle 2"])
def test_an_array_of_names_is_no_weight(saver):
    source = saved(saver, {"w": np.ones(2), "classes": np.array(["cat", "dog"])})
    report = streamvit.convert(source, "out.npz")
    assert report.tensors_written == 1
    assert "'classes'" in report.notes[0]


@pytest.mark.parametrize(
    ("name", "counter"),
    [("steps", np.array(7)), ("ticks", np.ones(1, "i4")), ("warm", np.array(True))],
)
def test_a_counter_is_told_by_its_kind_and_a_scalar_weight_stays(name, counter):
    average = under("module.", clip()) | {name: counter}  # As mmengine's EMAHook saves it.
    tensors = {key: torch.tensor(each) for key, each in average.items()}
    torch.save({"state_dict": {"other": torch.ones(1)}, "ema_state_dict": tensors}, "in.pth")
    report = streamvit.convert("in.pth", "out.npz", key="ema_state_dict", target="open-clip")
    assert report.dropped[name] == "training state"
    assert_same(dict(np.load("out.npz")), clip())


def test_a_float_beside_the_model_may_be_a_weight():
    source = save(under("module.", clip()) | {"temperature": np.array(0.07, "f4")})
    assert "'temperature'" in refusal(source, target="open-clip")


@pytest.mark.parametrize("prefix", ["", "pretrained_model."])
def test_a_target_drops_the_value_head_of_ppo(prefix):
    model = new_language_model()
    head = under("v_head.summary.", torch.nn.Linear(32, 1).state_dict())
    torch.save(under(prefix, model.state_dict()) | head, "in.bin")
    report = streamvit.convert("in.bin", "out/", target="hf", config=folder_of(model), strict=True)
    assert report.dropped.keys() == head.keys()
    assert any("value head" in note for note in report.notes)
    assert_close(result_of(loaded_as_it_says()), result_of(model))
    assert read("in.bin").keys() > head.keys()


@pytest.mark.conda
def test_llama_cpp_runs_a_policy_of_ppo():
    model = new_language_model()
    head = under("v_head.summary.", torch.nn.Linear(32, 1).state_dict())
    model.save_pretrained("in", state_dict=model.state_dict() | head)
    assert streamvit.convert("in", "out.gguf", dtype="float32").dropped.keys() == head.keys()
    assert_close(llama_cpp.logits("out.gguf", WORDS), model(WORDS).logits, 5e-3)
