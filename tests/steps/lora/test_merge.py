"""A merged model computes what peft's unmerged one does."""

import json
import re
import shutil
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
from tests.support.doubts import accepting
from tests.support.models import assert_close, images, pretrained, randomised, saved
from tests.support.servers import serving
from tests.support.transformers import (
    IMAGE_TOKEN,
    LANGUAGE,
    VISION,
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
        {"init_lora_weights": "mica"},
        {"init_lora_weights": "nora"},
        {"velora_config": {"num_groups": 4}},
        {"monteclora_config": {"num_samples": 2}},
        {"target_parameters": ["up_proj.weight"], "alpha_pattern": {"up_proj.weight": 9}},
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


@pytest.mark.parametrize("is_raw", [False, True])
def test_trainable_tokens_beside_factors_on_a_tied_head(is_raw):
    folder_of(model := new_language_model(tie_word_embeddings=True))
    tuned = adapted(model, trainable_token_indices=[17, 4], target_modules=["lm_head"])
    if is_raw:
        save_file({name: each.clone() for name, each in tuned.state_dict().items()}, WEIGHTS)
    streamvit.convert("in", "out/", lora="adapter", strict=True)
    assert_close(loaded_as_it_says()(WORDS).logits, tuned(WORDS).logits, 1e-4)


def test_a_head_whose_name_is_not_known():
    config = transformers.BioGptConfig(**LANGUAGE)
    folder_of(model := randomised(transformers.BioGptForCausalLM(config)))
    expected = adapted(model, target_modules=["q_proj"], modules_to_save=["embed_tokens"])(WORDS)
    renaming = "lm_head.weight=output_projection.weight"
    said, _ = accepting("head-name", "in", lora="adapter", rename=renaming, config="in/config.json")
    assert "--rename lm_head.weight=NAME" in said
    assert_close(loaded_as_it_says()(WORDS).logits, expected.logits, 1e-4)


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
        if isinstance(module, kinds) and ".head.attention." not in path
    ]
    stacks = ["experts.gate_up_proj", "experts.down_proj"] if name == "llava" else None
    assert_merges(model, target_modules=modules, target_parameters=stacks)


def of_no_known_family(name):
    """A model whose names transformers changes as it loads it, and the inputs for one picture."""
    inputs, text = {"pixel_values": images(8)[:1]}, families.text("qwen2")
    fields = {"image_token_id": IMAGE_TOKEN, "tie_word_embeddings": False}
    if name == "Mistral3":
        vision, text = {"model_type": "pixtral", **VISION, "head_dim": 8}, families.text("mistral")
        fields |= {"spatial_merge_size": 1}
        inputs |= {"image_sizes": torch.tensor([[8, 8]])}
    elif name == "InternVL":
        vision = VISION | {"image_size": [8, 8], "patch_size": [4, 4]}
        fields |= {"downsample_ratio": 1.0}
    else:
        vision, text = families.tower("siglip_vision_model"), families.text("gemma2")
        fields |= {"projection_dim": 32, "hidden_size": 32, "tie_word_embeddings": True}
    fields |= {"vision_config": vision, "text_config": text}
    ids = torch.cat([WORDS[:, :1], torch.full((1, 4), IMAGE_TOKEN), WORDS[:, 1:]], dim=1)
    return families.build(f"{name}ForConditionalGeneration", **fields), inputs | {"input_ids": ids}


@pytest.mark.parametrize("name", ["Mistral3", "InternVL", "PaliGemma"])
def test_names_that_transformers_moves_as_it_loads(name):
    model, inputs = of_no_known_family(name)
    head = [] if name == "PaliGemma" else ["lm_head"]
    settings = {"target_modules": "all-linear", "modules_to_save": head}
    assert not assert_merges(model, lambda each: each(**inputs).logits, **settings).warnings
    assert any(each.startswith("language_model.model.") for each in streamvit.open("out"))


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
@pytest.mark.parametrize("kind", ["gpt2", "of_no_known_family"])
def test_a_model_whose_layers_are_transposed(settings, kind):
    edit_config(folder_of(model := gpt2()), lambda config: config | {"model_type": kind})
    plain, expected = model(WORDS).logits, adapted(model, **settings)(WORDS).logits
    assert not torch.allclose(plain, expected, atol=1e-2)
    streamvit.convert("in", "out/", lora="adapter")
    assert_close(pretrained(transformers.GPT2LMHeadModel, "out")(WORDS).logits, expected, 1e-4)


@pytest.mark.parametrize("kind", ["gpt2", "of_no_known_family"])
def test_a_base_that_was_saved_without_its_head_and_prefix(kind):
    model = gpt2()
    edit_config(folder_of(model.transformer), lambda config: config | {"model_type": kind})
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


@pytest.mark.parametrize(
    ("base", "kind", "settings"),
    [
        ("llama", "Sequence", {"task_type": "SEQ_CLS"}),
        ("llama", "Sequence", {"modules_to_save": ["score"]}),
        ("qwen3", "Token", {"task_type": "TOKEN_CLS"}),
        ("gemma3_text", "Sequence", {"task_type": "SEQ_CLS"}),
    ],
    ids=str,
)
def test_a_classifier_that_the_base_lacks(base, kind, settings):
    folder_of(families.language(base))
    kind = getattr(transformers, f"AutoModelFor{kind}Classification")
    tuned = adapted(kind.from_pretrained("in", num_labels=3), **settings)
    streamvit.convert("in", "out/", lora="adapter", strict=True)
    loaded = loaded_as_it_says()
    assert type(loaded) is type(tuned.get_base_model())
    assert_close(loaded(WORDS).logits, tuned(WORDS).logits, 1e-4)


def test_a_new_module_of_no_known_class():
    folder_of(model := new_language_model())
    model.reward = torch.nn.Linear(32, 1)
    adapted(model, task_type="CAUSAL_LM", modules_to_save=["reward"])
    said, _ = accepting("unknown-class", "in", lora="adapter")
    assert "still names LlamaForCausalLM" in said
    assert "reward.weight" in streamvit.open("out")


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
    said, _ = accepting("lost-change", "in", "lost/", lora=["one", "whole"])
    assert "name it after the other" in said
    streamvit.convert("in", "kept/", lora=["whole", "one"], strict=True)
    copy = load_numpy("whole/adapter_model.safetensors")["base_model.model.lm_head.weight"]
    assert np.allclose(read("kept")["lm_head.weight"], copy + delta("one", "lm_head"), atol=1e-6)


@pytest.mark.usefixtures("pair")
@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights='pissa_niter_4'"),
        ({"target_parameters": "down_proj"}, "cannot be 'down_proj'"),
        ({"layer_replication": [[0, 2]]}, "layer_replication, so it .* Keep it unmerged"),
        ({"alora_invocation_tokens": [5]}, "only after those tokens.* Keep it unmerged"),
        ({"use_next_years_idea": True}, "'use_next_years_idea', which streamvit does not know"),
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
    assert re.search(said, refusal("in", lora="adapter"))


@pytest.mark.usefixtures("pair")
def test_an_adapter_that_does_not_fit_is_refused():
    folder_of(new_language_model(num_hidden_layers=1), "shallow")
    assert "no place for 'base_model.model.model.layers.1" in refusal("shallow", lora="adapter")
    folder_of(new_language_model(intermediate_size=50), "wide")
    assert "down_proj.lora_A.weight' of the shape [3, 48]" in refusal("wide", lora="adapter")
    assert "is no adapter" in refusal("in", lora="wide")
    folder_of(new_language_model(num_hidden_layers=3), "deep")
    assert "nothing for 'model.layers.2" in accepting("other-base", "deep", lora="adapter")[0]
    # A block beyond the config's depth is one that the model does not load.
    edit_config("deep", lambda config: config | {"num_hidden_layers": 2})
    streamvit.convert("deep", "drafting.safetensors", lora="adapter", strict=True)

    tensors = load_file(WEIGHTS)
    save_file(tensors | {"base_model.model.model.gate.lora_E": torch.ones(3)}, WEIGHTS)
    assert "lora_E" in refusal("in", lora="adapter")
    save_file({name: tensors[name] for name in sorted(tensors)[1:]}, WEIGHTS)
    assert "not what LoRA saves" in refusal("in", lora="adapter")


def test_a_corda_merges_once_it_is_saved_as_its_refusal_says():
    import peft
    from peft.tuners.lora.config import CordaConfig
    from peft.tuners.lora.corda import preprocess_corda

    folder_of(model := new_language_model())
    settings = {"r": 3, "target_modules": ["q_proj"], "init_lora_weights": "corda"}
    config = peft.LoraConfig(**settings, corda_config=CordaConfig())
    preprocess_corda(model, config, run_model=lambda: model(torch.arange(40)[None]))
    tuned = peft.get_peft_model(model, config)
    tuned.save_pretrained("start")
    for each in filter(lambda each: each.requires_grad, tuned.parameters()):
        each.data += 0.1
    expected = tuned(WORDS).logits.detach()
    tuned.save_pretrained("adapter")
    assert "path_initial_model_for_weight_conversion" in refusal("in", lora="adapter")

    tuned.save_pretrained("adapter", path_initial_model_for_weight_conversion="start")
    assert config_in("adapter", CONFIG)["corda_config"]
    streamvit.convert("in", "out/", lora="adapter", strict=True)
    assert_close(loaded_as_it_says()(WORDS).logits, expected, 1e-3)


@pytest.mark.parametrize(
    ("wrapper", "old", "new"),
    [
        ("_orig_mod.", "base_model.", "_orig_mod.base_model."),
        ("module.", "base_model.", "module._orig_mod.base_model."),
        ("module.", "base_model.model.", "module."),
        ("_fsdp_wrapped_module.", ".weight", ".default._fsdp_wrapped_module.weight"),
        ("_checkpoint_wrapped_module.", ".mlp.", "._checkpoint_wrapped_module.mlp."),
    ],
)
def test_wrappers_are_taken_off_and_reported(wrapper, old, new):
    folder_of(model := new_language_model())
    tuned = adapted(model, rank_pattern={"^model.layers.1.mlp.down_proj": 2})
    save_file({name.replace(old, new): each for name, each in load_file(WEIGHTS).items()}, WEIGHTS)
    report = streamvit.convert("in", "out/", lora="adapter", strict=True)
    assert any(repr(wrapper) in note and "off the names" in note for note in report.notes)
    assert_close(loaded_as_it_says()(WORDS).logits, tuned(WORDS).logits, 1e-4)


def test_a_folder_that_holds_its_adapter_may_be_merged_already(pair):
    streamvit.convert("in", "merged/", lora="adapter")
    for folder in ("merged", "in"):
        shutil.copytree("adapter", folder, dirs_exist_ok=True)
    for adapter in ("merged", "merged/adapter_model.safetensors", "adapter"):
        assert "leave --lora out" in refusal("merged", lora=adapter)
    message, _ = accepting("unmerged-adapter", "merged", "alone/")
    assert "add --lora merged --accept merged-twice" in message
    accepting("merged-twice", "in", lora="in")
    for folder in ("alone", "out"):
        assert_close(loaded_as_it_says(folder)(WORDS).logits, pair(WORDS).logits)

    adapted(new_language_model(), "another", seed=2)
    streamvit.convert("merged", "further.safetensors", lora="another", strict=True)
    Path("merged/adapter_model.safetensors").unlink()
    assert "convert it without --lora" in refusal("alone", lora="merged")


@pytest.mark.usefixtures("pair")
@pytest.mark.parametrize(
    "fields",
    [
        {"base_model_name_or_path": "https://me:PRIVATE@host.invalid/base?token=PRIVATE"},
        {"base_model_name_or_path": ["from s3://a/b and https://me:PRIVATE@host.invalid/base"]},
        {"base_model_name_or_path": "me:PRIVATE@host.invalid/base"},
        {"hub_token": "PRIVATE"},
        {"https://me:PRIVATE@host.invalid": 1},
        {"init_lora_weights": "https://host.invalid/start?key=PRIVATE"},
        {"r": {"url": "https://me:PRIVATE@host.invalid"}},
        {"rank_pattern": {"(https://me:PRIVATE@host.invalid": 1}},
    ],
    ids=str,
)
def test_no_credential_in_the_config_is_shown(fields):
    edit_config("adapter", lambda config: config | fields, CONFIG)
    if "base_model_name_or_path" in fields:
        said = repr(streamvit.convert("in", "out/", lora="adapter").notes)
    else:
        said = refusal("in", lora="adapter")
    assert "PRIVATE" not in said
    assert "host.invalid" in said or "hub_token" in said


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_an_adapter_that_holds_a_nan(value):
    large_pair(3, 70_001, 4)
    tensors = load_file(WEIGHTS)
    tensors["proj.lora_A.weight"][-1, -1] = value
    save_file(tensors, WEIGHTS)
    said, _ = accepting("nan", "in", lora="adapter", dry_run=True)
    assert "'proj.lora_A.weight' in the adapter 'adapter' holds a NaN" in said


@pytest.mark.usefixtures("pair")
def test_a_doubt_from_opening_an_adapter_stops_the_job():
    for rank in (0, 1):
        torch.save(load_file(WEIGHTS), f"adapter/adapter_rank{rank}.bin")
    said, _ = accepting("partial-source", "in", lora="adapter/adapter_rank0.bin")
    assert "one of several ranks' files" in said


def test_a_remote_adapter_is_fetched_once_to_be_checked_and_once_to_be_merged():
    large_pair(701, 701, 256)
    with serving() as server:
        assert_same(read("in", lora=f"{server.url}/{WEIGHTS}"), read("in", lora="adapter"))
    assert server.bytes_sent() < 2.01 * Path(WEIGHTS).stat().st_size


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
