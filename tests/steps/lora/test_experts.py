"""LoRA on stacked experts and on routers, however the base stores them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import streamvit
from tests.support import families, processes
from tests.support.adapters import GGUF, adapted, logits_by_way_of
from tests.support.checkpoints import assert_same, read, refusal, save
from tests.support.gguf import language
from tests.support.models import assert_close, randomised
from tests.support.servers import serving
from tests.support.transformers import LANGUAGE, WORDS, edit_config, folder_of

CONFIG = "adapter_config.json"
WEIGHTS = "adapter/adapter_model.safetensors"
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def stored(model, form):
    """The model as a source."""
    if form == "stacked":
        model.save_pretrained("in", save_original_format=False)
        assert any(name.endswith(STACKS[0]) for name in streamvit.open("in"))
        return "in"
    folder_of(model)
    if form == "one by one":
        return "in"
    streamvit.convert("in", output := {"mlx": "base/", "gguf": "base.gguf"}[form], target=form)
    return output


@pytest.mark.parametrize("form", ["one by one", "stacked", "mlx", "gguf"])
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_all_linear_on_each_form_of_base(kind, form):
    base = stored(model := language(kind), form)
    expected = adapted(model, target_modules="all-linear")(WORDS).logits
    assert "gate.weight" in Path("adapter", CONFIG).read_text()
    assert_close(logits_by_way_of("hf", base, lora="adapter"), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["mlx", GGUF])
@pytest.mark.parametrize("is_in_that_form", [False, True])
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_all_linear_in_other_consumers(kind, is_in_that_form, target):
    base = stored(model := language(kind), target if is_in_that_form else "one by one")
    expected = adapted(model, target_modules="all-linear")(WORDS).logits
    assert_close(logits_by_way_of(target, base, lora="adapter"), expected, 1e-3)


@pytest.mark.parametrize("form", ["one by one", "stacked"])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["gate_proj", "up_proj", "down_proj"], "use_rslora": True},
        {"target_modules": [], "target_parameters": STACKS[:1]},
        {"target_modules": [], "target_parameters": ["layers.1.mlp.experts.down_proj"]},
        {"target_modules": ["gate"], "alpha_pattern": {"gate.weight": 20, "gate": 1}},
        {"target_modules": ["q_proj"], "modules_to_save": ["gate", "experts"]},
    ],
    ids=str,
)
def test_each_setting_on_a_model_with_a_plain_block_too(settings, form):
    base = stored(model := families.language("qwen3_moe"), form)
    expected = adapted(model, **settings)(WORDS).logits
    assert_close(logits_by_way_of(None, base, lora="adapter", strict=True), expected, 1e-4)
    assert streamvit.open("out").keys() == streamvit.open(base).keys()


@pytest.mark.parametrize("form", ["one by one", "stacked"])
def test_a_raw_state_dict_with_the_frozen_experts(form):
    base = stored(model := language("mixtral"), form)
    tuned = adapted(model, target_modules="all-linear")
    save_file(tuned.state_dict(), WEIGHTS)
    assert_close(logits_by_way_of(None, base, lora="adapter"), tuned(WORDS).logits, 1e-4)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("olmoe", {"num_experts": 4, "intermediate_size": 16}),  # Its gate_up_proj is square.
        ("gpt_oss", {"num_local_experts": 4, "intermediate_size": 32, "head_dim": 8}),  # [in, out]
    ],
)
def test_experts_of_no_known_family(kind, fields):
    config = transformers.AutoConfig.for_model(kind, **LANGUAGE | fields, num_experts_per_tok=2)
    base = folder_of(model := randomised(transformers.AutoModelForCausalLM.from_config(config)))
    expected = adapted(model, target_modules=[], target_parameters=STACKS)(WORDS).logits
    assert_close(logits_by_way_of(None, base, lora="adapter"), expected, 1e-4)


def factors(name, experts):
    """A stack's A as [experts, rank, in], and its B as [experts, out, rank]."""
    a, b = (load_file(WEIGHTS)[f"{name}.lora_{each}.weight"] for each in "AB")
    return a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)


def stacks_in_the_adapter():
    return [name.removesuffix(".lora_A.weight") for name in load_file(WEIGHTS) if "lora_A" in name]


@pytest.mark.parametrize("form", ["one by one", "stacked"])
def test_factors_the_other_way_round_as_peft_had_them_until_0_19(form):
    base = stored(model := language("qwen3_moe", moe_intermediate_size=16), form)
    expected = adapted(model, target_modules=[], target_parameters=STACKS)(WORDS).logits
    older = {}
    for name in stacks_in_the_adapter():
        a, b = factors(name, 11)
        older[f"{name}.lora_A.weight"] = b.mT.flatten(0, 1).contiguous()
        older[f"{name}.lora_B.weight"] = a.permute(2, 1, 0).flatten(1).contiguous()
    save_file(older, WEIGHTS)
    edit_config("adapter", lambda config: config | {"peft_version": "0.18.1"}, CONFIG)
    assert_close(logits_by_way_of(None, base, lora="adapter"), expected, 1e-4)


def test_square_experts_alone_need_a_version_that_settles_their_side():
    base = folder_of(model := language("qwen3_moe", moe_intermediate_size=16))
    expected = adapted(model, target_modules=[], target_parameters=STACKS[:1])(WORDS).logits
    assert_close(logits_by_way_of(None, base, lora="adapter"), expected, 1e-4)
    edit_config("adapter", lambda config: config | {"peft_version": "0.19.0"}, CONFIG)
    assert "which way round" in refusal(base, lora="adapter")


@pytest.mark.parametrize("form", ["stacked", "gguf"])
def test_a_layer_for_each_expert_as_under_transformers_4(form):
    base = stored(model := language("mixtral"), form)
    settings = {"target_modules": [], "target_parameters": STACKS}
    expected, older = adapted(model, **settings)(WORDS).logits, {}
    for name in stacks_in_the_adapter():
        stem = name.partition(".mlp.")[0] + ".block_sparse_moe.experts"
        layers = ["w1", "w3"] if name.endswith("base_layer") else ["w2"]
        for number, (a, b) in enumerate(zip(*factors(name, 3), strict=True)):
            for layer, rows in zip(layers, b.chunk(len(layers)), strict=True):
                older[f"{stem}.{number}.{layer}.lora_A.weight"] = a.clone()
                older[f"{stem}.{number}.{layer}.lora_B.weight"] = rows.contiguous()
    save_file(older, WEIGHTS)
    edit_config("adapter", lambda config: config | {"target_parameters": None}, CONFIG)
    assert_close(logits_by_way_of("hf", base, lora="adapter"), expected, 1e-4)


@pytest.mark.parametrize("form", ["one by one", "stacked", "gguf"])
@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"num_local_experts": 2}, "the number of experts"),
        ({"num_local_experts": 4}, "the number of experts"),
        ({"intermediate_size": 40}, "does not fit"),
    ],
    ids=str,
)
def test_other_experts_are_refused(fields, said, form):
    base = stored(language("mixtral", **fields), form)
    adapted(language("mixtral"), target_modules=[], target_parameters=STACKS[:1])
    assert said in refusal(base, lora="adapter")


def test_two_parameters_of_one_shape_cannot_be_told_apart():
    stacks = torch.nn.ParameterDict({name: torch.ones(2, 3, 4) for name in ("w1", "w3")})
    model = torch.nn.ModuleDict({"experts": stacks})
    save_file(model.state_dict(), "in.safetensors")
    adapted(model, target_modules=[], target_parameters=["w1", "w3"])
    assert "fits each of 'experts.w1', 'experts.w3'" in refusal("in.safetensors", lora="adapter")


def test_two_adapters_are_rounded_once_and_a_remote_one_is_not_fetched_for_each_expert():
    language("qwen3_moe").to(torch.bfloat16).save_pretrained("in")
    for seed, folder in enumerate(["one", "adapter"]):
        adapted(language("qwen3_moe"), folder, seed, target_modules="all-linear", r=16)
    exact = read("in", lora=["one", "adapter"], dtype="float32")
    with serving() as server:
        streamvit.convert("in", "out/", lora=["one", f"{server.url}/{WEIGHTS}"])
    assert server.bytes_sent() < 2.01 * Path(WEIGHTS).stat().st_size
    assert_same(read("out"), {name: each.astype("bfloat16") for name, each in exact.items()})


@pytest.mark.slow
def test_thousands_of_experts_take_little_memory():
    blocks, experts, weights, adapter = 16, 128, {}, {}
    for stem in (f"model.layers.{block}.mlp.experts" for block in range(blocks)):
        for number in range(experts):
            for layer, shape in {"gate": (4, 6), "up": (4, 6), "down": (6, 4)}.items():
                weights[f"{stem}.{number}.{layer}_proj.weight"] = np.ones(shape, "f2")
        for name, (rows, columns) in {f"{stem}.base_layer": (8, 6), stem: (6, 4)}.items():
            adapter[f"{name}.lora_A.weight"] = np.ones((2 * experts, columns), "f4")
            adapter[f"{name}.lora_B.weight"] = np.ones((rows, 2 * experts), "f4")
    save(weights, "in/model.safetensors")
    save(adapter, WEIGHTS)
    config = {"peft_type": "LORA", "r": 2, "target_parameters": STACKS}
    Path("adapter", CONFIG).write_text(json.dumps(config))
    assert processes.peak_mebibytes("in", "out/", "--lora", "adapter") <= 90
