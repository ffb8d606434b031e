import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

import streamvit
from tests.support.checkpoints import refusal, save
from tests.support.formats import saved
from tests.support.processes import streamvit as command


def checkpoint(saver, paths):
    """Each tensor holds its place in `paths`."""
    flat = {path: np.array([number]) for number, path in enumerate(paths.split())}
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
        ("flax", "step params/a/w opt_state/0/mu/a/w", {"a/w": 1}),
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
