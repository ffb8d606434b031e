"""A merged model computes what peft's unmerged one does."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file as load_numpy
from safetensors.torch import load_file, save_file

import streamvit
from tests.support import families, processes
from tests.support.adapters import adapted
from tests.support.batches import batch, files_in, statuses, write_jobs
from tests.support.checkpoints import assert_same, filled, interrupt, read, refusal, save
from tests.support.models import assert_close, images, pretrained, randomised, saved
from tests.support.transformers import (
    WORDS,
    config_in,
    edit_config,
    folder_of,
    loaded_as_it_says,
    new_clip,
    new_language_model,
    new_vit,
)

CONFIG = "adapter_config.json"
WEIGHTS = "adapter/adapter_model.safetensors"
TABLES = ["embed_tokens", "lm_head"]


def assert_merges(model, result_of=families.result_of, options=None, **settings):
    folder_of(model)
    plain = result_of(model)
    expected = result_of(adapted(model, **settings))
    assert not torch.allclose(plain, expected, atol=1e-2)
    report = streamvit.convert("in", "out/", lora="adapter", **options or {})
    assert_close(result_of(loaded_as_it_says()), expected, 1e-4)
    assert report.merged + len(report.dropped) == len(load_file(WEIGHTS))
    return report


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"target_modules": "all-linear", "use_rslora": True},
        {"target_modules": ["q_proj", "up_proj", *TABLES], "use_dora": True},
        {"target_modules": TABLES},
        {
            "rank_pattern": {"layers.1.self_attn.q_proj": 7, "proj": 1},
            "alpha_pattern": {r"layers\.0\..*": 11, "down_proj": 2, "^q_proj": 90},
        },
        {"lora_bias": True, "bias": "lora_only"},
        {"bias": "all"},
        {"modules_to_save": ["norm", "lm_head"]},
        {"trainable_token_indices": [39, 17, 4, 5]},
        {"layers_to_transform": [1]},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_each_kind_of_adapter(settings):
    model = new_language_model(attention_bias=True, mlp_bias=True)
    assert not assert_merges(model, **settings).warnings


@pytest.mark.parametrize("ensure_weight_tying", [False, True])
@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({}, True),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"trainable_token_indices": [17, 4]}, True),
        ({"trainable_token_indices": {"embed_tokens": [17, 4]}}, True),
        ({"trainable_token_indices": {"lm_head": [17, 4]}}, False),
    ],
    ids=str,
)
def test_tied_tables(settings, stays_tied, ensure_weight_tying):
    model = new_language_model(tie_word_embeddings=True)
    assert_merges(model, **settings, ensure_weight_tying=ensure_weight_tying)
    stays_tied |= ensure_weight_tying and "trainable_token_indices" not in settings
    assert config_in()["tie_word_embeddings"] == stays_tied
    assert ("lm_head.weight" in streamvit.open("out")) != stays_tied


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"modules_to_save": ["embed_tokens"]},
        {"trainable_token_indices": [41, 17]},
        {"target_modules": TABLES},
    ],
    ids=str,
)
def test_a_resized_vocabulary(settings, is_tied):
    model = new_language_model(tie_word_embeddings=is_tied)
    folder_of(model)
    model.resize_token_embeddings(43)
    words = torch.cat([WORDS, torch.tensor([[41, 42]])], dim=1)
    expected = adapted(model, save={"save_embedding_layers": True}, **settings)(words).logits
    streamvit.convert("in", "out/", lora="adapter", target="hf")
    assert_close(loaded_as_it_says()(words).logits, expected)


def test_a_head_that_was_resized_and_not_saved_is_refused():
    model = new_language_model()
    folder_of(model)
    model.resize_token_embeddings(43)
    adapted(model, target_modules=["embed_tokens"])
    assert "lacks 'lm_head.weight' in the new size" in refusal("in", lora="adapter")


@pytest.mark.parametrize(
    "name", ["phi3", "gemma2", "deit", "dinov3_vit", "siglip", *families.COMPOSITIONS]
)
def test_names_in_memory_are_found_through_the_family(name):
    model = families.new(name)
    kinds = (torch.nn.Linear, torch.nn.Conv2d, torch.nn.MultiheadAttention)
    modules = [
        path
        for path, module in model.named_modules()
        if isinstance(module, kinds) and ".head.attention." not in path and "experts" not in path
    ]
    assert_merges(model, target_modules=[each for each in modules if each[-8:] != "mlp.gate"])


def test_a_training_checkpoint_that_holds_both_tied_tables():
    model = new_language_model(tie_word_embeddings=True)
    folder_of(model)
    saved(model)
    expected = adapted(model, target_modules=["embed_tokens"])(WORDS).logits
    streamvit.convert("in.pth", "out/", lora="adapter", config="in", target="hf")
    assert_close(loaded_as_it_says()(WORDS).logits, expected)


def test_dora_on_a_convolution():
    assert_merges(new_vit(), target_modules=["projection", "fc1"], use_dora=True)


def gpt2():
    config = transformers.GPT2Config(vocab_size=40, n_embd=16, n_layer=2, n_head=2)
    return randomised(transformers.GPT2LMHeadModel(config))


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["attn.c_proj"]},
        {"target_modules": ["c_attn", "c_proj", "lm_head"], "use_dora": True},
        {"target_modules": ["c_fc", "wte"]},
    ],
    ids=str,
)
def test_a_model_of_no_known_family_whose_layers_are_transposed(settings):
    assert_merges(gpt2(), **settings)


def test_a_base_that_was_saved_without_its_head_and_prefix():
    model = gpt2()
    model.transformer.save_pretrained("in")
    expected = adapted(model, target_modules=["c_attn"])(WORDS).logits
    streamvit.convert("in", "out/", lora="adapter")
    assert_close(pretrained(transformers.GPT2LMHeadModel, "out")(WORDS).logits, expected)


@pytest.mark.parametrize("kind", ["CLIPTextModel", "CLIPVisionModel"])
def test_an_adapter_of_one_tower_goes_into_that_tower(kind):
    folder_of(new_clip())
    kind, given = getattr(transformers, kind), WORDS % 30 if "Text" in kind else images(8)
    expected = adapted(kind.from_pretrained("in"), target_modules=["q_proj"])(given)[0]
    streamvit.convert("in", "out/", lora="adapter")
    assert_close(kind.from_pretrained("out")(given)[0], expected)
    edit_config("adapter", lambda config: config | {"auto_mapping": None}, CONFIG)
    assert "fit under each of" in refusal("in", lora="adapter")


def test_a_new_classifier():
    model = new_vit()
    folder_of(model)
    model.classifier = torch.nn.Linear(24, 7)
    expected = adapted(model, target_modules=["fc1"], modules_to_save=["classifier"])(images(8))
    streamvit.convert("in", "out/", lora="adapter")
    assert_close(loaded_as_it_says()(images(8)).logits, expected.logits)


def test_a_classifier_that_the_base_lacks():
    model = new_language_model()
    folder_of(model)
    kind = transformers.LlamaForSequenceClassification
    tuned = adapted(kind.from_pretrained("in", num_labels=3), task_type="SEQ_CLS")
    [warning] = streamvit.convert("in", "out/", lora="adapter").warnings
    assert "'score.weight'" in warning
    assert_close(kind.from_pretrained("out")(WORDS).logits, tuned(WORDS).logits)


@pytest.fixture
def pair():
    folder_of(new_language_model())
    return adapted(new_language_model())


def delta(folder, module):
    found = load_numpy(f"{folder}/adapter_model.safetensors")
    a, b = (found[f"base_model.model.{module}.lora_{each}.weight"] for each in "AB")
    return b @ a * np.float32(5 / 3)


def test_several_adapters_each_at_its_strength_are_rounded_once():
    new_language_model().to(torch.bfloat16).save_pretrained("in")
    for seed, folder in enumerate(["one", "two"]):
        adapted(new_language_model(), folder, seed)
    module = "model.layers.1.mlp.down_proj"
    exact = read("in")[f"{module}.weight"].astype("float32")
    exact = exact + delta("one", module) * 0.5 + delta("two", module) * -2
    for dtype in (None, "float16"):
        found = read("in", lora=["one", "two"], lora_scale=[0.5, -2], dtype=dtype)
        assert {each.dtype.name for each in found.values()} == {dtype or "bfloat16"}
        assert np.array_equal(
            found[f"{module}.weight"], exact.astype(found[f"{module}.weight"].dtype)
        )
    assert "once for each" in refusal("in", lora=["one", "two"], lora_scale=[1, 2, 3])


def test_a_later_adapter_undoes_no_earlier_one_in_silence():
    folder_of(new_language_model())
    for seed, folder in enumerate(["one", "two"]):
        both = adapted(new_language_model(), folder, seed, target_modules=TABLES)
    both.load_adapter("one", "one")
    both.base_model.set_adapter(["default", "one"])
    streamvit.convert("in", "out/", lora=["one", "two"], strict=True)
    assert_close(loaded_as_it_says()(WORDS).logits, both(WORDS).logits, 1e-4)
    adapted(new_language_model(), "whole", modules_to_save=["lm_head"])
    assert "'one' did to it is lost" in refusal("in", lora=["one", "whole"], strict=True)


@pytest.mark.usefixtures("pair")
@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights='pissa_niter_4'"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters="),
        ({"layer_replication": [[0, 2]]}, "layer_replication="),
        ({"use_next_years_idea": True}, "use_next_years_idea=True"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"r": 4}, "the rank 4"),
        ({"r": 0}, "cannot be 0"),
        ({"lora_alpha": "8"}, "cannot be '8'"),
        ({"use_dora": True}, "not what DoRA saves"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"alpha_pattern": {"(.*)*x": 1}}, "too many repeats"),
        ({"modules_to_save": "lm_head"}, "cannot be 'lm_head'"),
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(fields, said):
    edit_config("adapter", lambda config: config | fields, CONFIG)
    assert said in refusal("in", lora="adapter")


@pytest.mark.usefixtures("pair")
def test_an_adapter_that_does_not_fit_is_refused():
    folder_of(new_language_model(num_hidden_layers=1), "shallow")
    assert "no place for 'base_model.model.model.layers.1" in refusal("shallow", lora="adapter")
    folder_of(new_language_model(intermediate_size=50), "wide")
    assert "down_proj.lora_A.weight' of the shape [3, 48]" in refusal("wide", lora="adapter")
    assert "is no adapter" in refusal("in", lora="wide")
    folder_of(new_language_model(num_hidden_layers=3), "deep")
    assert "nothing for 'model.layers.2" in refusal("deep", lora="adapter", strict=True)

    tensors = load_file(WEIGHTS)
    save_file(tensors | {"base_model.model.model.gate.lora_E": torch.ones(3)}, WEIGHTS)
    assert "lora_E" in refusal("in", lora="adapter")
    save_file({name: tensors[name] for name in sorted(tensors)[1:]}, WEIGHTS)
    assert "not what LoRA saves" in refusal("in", lora="adapter")


def test_an_adapter_in_torchs_format_brings_its_tokenizer(pair):
    pair.save_pretrained("old", safe_serialization=False)
    for name in ["in/tokenizer.model", "in/tokenizer.json", "old/tokenizer.json"]:
        Path(name).write_text(name)
    report = streamvit.convert("in", "out/", lora="old")
    assert_close(loaded_as_it_says()(WORDS).logits, pair(WORDS).logits)
    assert Path("out/tokenizer.json").read_text() == "old/tokenizer.json"
    assert "tokenizer of its own" in report.side_files["tokenizer.model"]
    assert "README.md in old" in report.side_files
    assert "old" in refusal("in", "old/adapter_model.bin", lora="old", overwrite=True)


def large_pair(rows, columns, rank, **fields):
    save(filled({"proj.weight": (rows, columns)}, "float16"), "in/model.safetensors")
    shapes = {"proj.lora_A.weight": (rank, columns), "proj.lora_B.weight": (rows, rank)}
    save(filled(shapes | {"proj.lora_magnitude_vector": (rows,)} if fields else shapes), WEIGHTS)
    Path("adapter", CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": rank} | fields))


@pytest.mark.parametrize(
    "fields", [{}, {"use_dora": True}, {"use_dora": True, "fan_in_fan_out": 1}]
)
def test_a_merge_resumes_and_its_bytes_do_not_depend_on_the_slabs(fields, request):
    large_pair(701, 701, 16, **fields)
    expected = read("in", lora="adapter", dtype="float32")
    request.getfixturevalue("small_units")
    interrupt("in", "out.safetensors", lora="adapter", dtype="float32")
    assert streamvit.convert("in", "out.safetensors", lora="adapter", dtype="fp32").bytes_resumed
    assert_same(load_numpy("out.safetensors"), expected)


@pytest.mark.usefixtures("pair")
def test_verify_a_dry_run_and_a_batch():
    plan = streamvit.convert("in", "out/", lora="adapter", dry_run=True).plan
    [fate] = [each for each in plan.sources if "0.mlp.down_proj.lora_A" in each.name]
    assert (fate.fate, fate.outputs) == ("merged", ["model.layers.0.mlp.down_proj.weight"])

    job = {"source": "../in", "output": "../out/", "lora": ["../adapter"], "lora-scale": 0.5}
    jobs = write_jobs([job], path="jobs/all.toml")
    assert [*statuses(batch(jobs)).values(), *statuses(batch(jobs)).values()] == [
        "converted",
        "skipped",
    ]
    check = ["verify", "in", "out/", "--lora", "adapter", "--lora-scale"]
    assert [processes.streamvit(*check, each).returncode for each in (0.5, 1)] == [0, 1]

    for change in (
        lambda: adapted(new_language_model(), seed=2),
        lambda: edit_config("adapter", lambda config: config | {"lora_alpha": 1}, CONFIG),
    ):
        before = files_in("out")
        change()
        assert statuses(batch(jobs)) == {"../out/": "converted"}
        assert files_in("out") != before


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "fields"), [(16, {"use_dora": True}), (256, {})])
def test_memory(rank, fields):
    large_pair(4096, 8192, rank, **fields)
    assert processes.peak_mebibytes("in", "out/", "--lora", "adapter") <= 100
