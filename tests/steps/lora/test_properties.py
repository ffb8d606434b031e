"""Rules for reading an adapter, on drawn inputs."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import streamvit
from streamvit.dialects.names import bare
from tests.support.checkpoints import read, save

SIZES = st.integers(1, 5)
LEVELS = st.sampled_from(["", "model.", "language_model.model.", "model.language_model."])
KEYS = [
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "target_modules", "target_parameters"),
    *("modules_to_save", "task_type", "auto_mapping", "peft_version", "init_lora_weights"),
]
VALUES = st.recursive(
    st.none()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "proj", "proj.weight", "(", "."]),
    lambda each: st.lists(each, max_size=2) | st.dictionaries(st.text("proj(.", max_size=4), each),
    max_leaves=3,
)


def merged(base, adapter, **fields):
    folder = Path(tempfile.mkdtemp(dir="."))
    save(base, folder / "base.safetensors")
    save(adapter, folder / "adapter/adapter_model.safetensors")
    (folder / "adapter/adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | fields))
    return read(folder / "base.safetensors", lora=folder / "adapter")


@settings(max_examples=25)
@given(st.integers(2, 5), SIZES, SIZES, SIZES, st.booleans(), LEVELS, LEVELS)
def test_each_expert_gets_its_own_product(experts, rank, half, more, is_stacked, ours, theirs):
    rows, columns, random = 2 * half, 2 * half + more, np.random.default_rng(0)
    stack, a, b = (
        random.normal(size=shape).astype("f4")
        for shape in [(experts, rows, columns), (experts, rank, columns), (rows, rank, experts)]
    )

    def stored(values):
        if is_stacked:
            return {f"{ours}mlp.experts.gate_up_proj": values}
        return {
            f"{ours}mlp.experts.{number}.{layer}_proj.weight": part
            for number, expert in enumerate(values)
            for layer, part in zip(["gate", "up"], np.split(expert, 2), strict=True)
        }

    stem = f"base_model.model.{theirs}mlp.experts"
    factors = {
        f"{stem}.lora_A.weight": a.reshape(-1, columns),
        f"{stem}.lora_B.weight": b.reshape(rows, -1),
    }
    found = merged(
        stored(stack), factors, r=rank, lora_alpha=rank, target_parameters=["gate_up_proj"]
    )
    for name, expected in stored(stack + np.einsum("ore,eri->eoi", b, a)).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-5)


@given(LEVELS, st.lists(st.sampled_from(["layers", "0", "model", "mlp", "vision_model"])))
def test_only_the_outer_levels_of_a_name_are_moved(outer, inner):
    name = ".".join(["encoder", *inner, "weight"])
    assert bare(outer + name) == name


@settings(max_examples=50)
@given(st.sampled_from(KEYS), VALUES)
def test_any_value_of_a_setting_is_followed_or_refused(key, value):
    base = {"proj.weight": np.ones((3, 4), "f4")}
    factors = {
        "proj.lora_A.weight": np.ones((2, 4), "f4"),
        "proj.lora_B.weight": np.ones((3, 2), "f4"),
    }
    with suppress(streamvit.Error):
        assert merged(base, factors, **{"r": 2, key: value})["proj.weight"].shape == (3, 4)
