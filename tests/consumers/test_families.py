"""Each family goes from what a trainer holds in memory to a folder that transformers loads."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.numpy import load_file

import streamvit
from streamvit.jobs.inspect import inspect
from streamvit.options import Options
from tests.support import families
from tests.support.checkpoints import assert_same, read, refusal
from tests.support.doubts import accepting
from tests.support.families import COMPOSITIONS, LANGUAGES, MODELS, TOWERS, new, result_of
from tests.support.models import assert_close, images, saved
from tests.support.transformers import (
    WORDS,
    config_in,
    edit_config,
    folder_of,
    loaded_as_it_says,
)

pytestmark = pytest.mark.slow


def from_memory(model, **options):
    model.config.save_pretrained("base")
    return streamvit.convert(saved(model), "out/", target="hf", config="base", **options)


@pytest.mark.parametrize("name", MODELS)
def test_a_state_dict_and_its_config_make_the_same_model(name):
    model = new(name)
    report = from_memory(model, strict=True)
    assert (report.model, report.source_dialect) == (MODELS[name][0], "hf")
    again = loaded_as_it_says()
    assert type(again) is type(model)
    assert_close(result_of(again), result_of(model))


@pytest.mark.parametrize("name", MODELS)
def test_the_names_on_disk_give_the_same_tensors_as_those_in_memory(name):
    model = new(name)
    from_memory(model)
    report = streamvit.convert(folder_of(model), "disk/", target="hf", strict=True)
    assert_same(read("disk"), read("out"))
    assert not set(report.dropped) - {"embeddings.register_tokens"}
    assert_close(result_of(loaded_as_it_says("disk")), result_of(model))


@pytest.mark.parametrize("name", [*LANGUAGES, "siglip", "deit", "smolvlm", "qwen2_5_vl"])
def test_the_names_written_are_those_that_transformers_saves(name):
    model = new(name)
    from_memory(model)
    ours, theirs = (read(each) for each in ("out", folder_of(model)))
    assert_same(ours, theirs)


@pytest.mark.parametrize("name", MODELS)
def test_inspect_names_the_family_with_and_without_its_config(name):
    model = new(name)
    found = inspect(folder_of(model), Options())
    assert (found.model, found.model_type) == (MODELS[name][0], model.config.model_type)
    assert not found.notes
    assert all(part["heads"] and part["width"] for part in found.architecture.values())
    # Only its config tells OneVision from LLaVA-NeXT.
    assert inspect(saved(model), Options()).model == found.model.replace("onevision", "next")


@pytest.mark.parametrize("name", MODELS)
def test_load_into_fills_a_live_model(name):
    model, empty = new(name), new(name)
    for parameter in empty.parameters():
        parameter.zero_()
    streamvit.load_into(empty, folder_of(model), target="hf")
    assert_close(result_of(empty), result_of(model), 0)


@pytest.mark.parametrize("target", [None, "hf"])
@pytest.mark.parametrize("name", MODELS)
def test_a_pipeline_has_one_block_in_each_stage(name, target):
    model = new(name)
    model.config.save_pretrained("base")
    streamvit.convert(saved(model), "out/", target=target, config="base", pipeline="1,1")
    first, second = (load_file(path) for path in sorted(Path("out").glob("*.safetensors")))
    is_main = (lambda key: "vision" in key) if name in ("siglip", "siglip2") else None
    is_main = is_main or (lambda key: name not in COMPOSITIONS or "vis" not in key)
    for stage, other in [(first, 1), (second, 0)]:
        blocks = (f"layers.{other}.", f"layer.{other}.")
        assert not [key for key in filter(is_main, stage) if any(b in key for b in blocks)]
    early = ("embed_tokens", "patch_emb", "_token", "projector", "connector", "merger", "newline")
    assert not [key for key in second if any(word in key for word in early)]
    assert json.loads(Path("out/device_map.json").read_text())
    assert_close(
        result_of(loaded_as_it_says() if target else type(model).from_pretrained("out")),
        result_of(model),
    )


@pytest.mark.parametrize(
    ("tower", "language"),
    [
        *((tower, "llama") for tower in TOWERS),
        *zip([*TOWERS] * 2, [*LANGUAGES][1:], strict=False),
    ],
)
def test_llava_has_any_tower_and_any_language_model(tower, language):
    model = families.llava(tower, language)
    from_memory(model, strict=True)
    assert_close(result_of(loaded_as_it_says()), result_of(model))
    streamvit.convert(folder_of(model), "disk/", target="hf", strict=True)
    assert_same(read("disk"), read("out"))


@pytest.mark.parametrize("is_folder", [True, False])
@pytest.mark.parametrize("name", COMPOSITIONS)
def test_the_language_part_computes_the_same_alone(name, is_folder):
    model = new(name)
    folder = folder_of(model)
    source = folder if is_folder else saved(model)
    streamvit.convert(source, "out/", part="language", config=folder, strict=True)
    alone = loaded_as_it_says()
    assert type(alone).__name__.endswith("ForCausalLM")
    assert_close(alone(WORDS).logits, model(input_ids=WORDS).logits)


@pytest.mark.parametrize("name", [*COMPOSITIONS, "siglip", "siglip2"])
def test_the_vision_part_computes_the_same_alone(name):
    model = new(name)
    streamvit.convert(folder_of(model), "out/", part="vision", strict=True)
    inner = getattr(model, "model", model)
    [tower] = [
        getattr(inner, n) for n in ("vision_tower", "vision_model", "visual") if hasattr(inner, n)
    ]
    arguments = [images(8)]
    if name == "siglip2":
        arguments = list(families.patches(images(8)).values())
    elif name == "qwen2_5_vl":
        arguments = [images(16).reshape(16, 96), torch.tensor([[1, 4, 4]])]
    assert_close(loaded_as_it_says()(*arguments)[0], tower(*arguments)[0])


@pytest.mark.parametrize("name", ["siglip", "siglip2"])
def test_the_text_part_computes_the_same_alone(name):
    model = new(name)
    streamvit.convert(folder_of(model), "out/", part="text", strict=True)
    assert_close(loaded_as_it_says()(WORDS).pooler_output, model.text_model(WORDS).pooler_output)


@pytest.mark.parametrize("name", ["siglip", "siglip2", "deit"])
def test_image_size_resizes_as_transformers_does(name):
    model = new(name)
    resize = "bilinear" if name == "siglip2" else None
    streamvit.convert(folder_of(model), "out/", target="hf", image_size=16, resize=resize)
    larger, pictures = loaded_as_it_says(), images(16)
    if name == "siglip2":
        assert larger.config.vision_config.num_patches == 16
        assert_close(result_of(larger, 16), result_of(model, 16))
        return
    ours, theirs = (getattr(each, "vision_model", each) for each in (larger, model))
    assert_close(ours(pictures)[0], theirs(pictures, interpolate_pos_encoding=True)[0])


@pytest.mark.parametrize("name", sorted(set(COMPOSITIONS) - {"qwen2_5_vl"}))
def test_a_composition_takes_larger_pictures(name):
    model = new(name)
    streamvit.convert(folder_of(model), "out/", target="hf", image_size=16)
    larger = loaded_as_it_says()
    assert result_of(larger, 16).isfinite().all()
    theirs, ours = (
        getattr(each.model, "vision_tower", None) or each.model.vision_model
        for each in (model, larger)
    )
    if "smolvlm" not in MODELS[name]:  # Its own tower cannot resize its positions.
        assert_close(ours(images(16))[0], theirs(images(16), interpolate_pos_encoding=True)[0])


def test_the_processor_follows_the_size_of_smolvlms_tiles():
    folder = folder_of(new("smolvlm"))
    pixels = {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 32}}
    pixels["max_image_size"] = {"longest_edge": 8}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(pixels))
    Path(folder, "processor_config.json").write_text(json.dumps({"image_seq_len": 1}))
    streamvit.convert(folder, "out/", image_size=16)
    sizes = config_in("out", "preprocessor_config.json")
    assert (sizes["size"], sizes["max_image_size"]) == ({"longest_edge": 64}, {"longest_edge": 16})
    assert config_in("out", "processor_config.json") == {"image_seq_len": 4}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("smolvlm", "multiple of 2 patches"),
        ("gemma3", "multiple of 2 patches"),
        ("dinov3_vit", "no position embeddings"),
        ("qwen2_5_vl", "no position embeddings"),
    ],
)
def test_an_image_size_that_cannot_work_is_refused(name, words):
    assert words in refusal(folder_of(new(name)), "out/", target="hf", image_size=12)


@pytest.mark.parametrize("target", ["mindspore", "mmseg"])
@pytest.mark.parametrize("name", sorted(set(MODELS) - {"llama", "qwen2", "phi3", "mistral"}))
def test_a_target_that_cannot_hold_a_family_names_it(name, target):
    model = new(name)
    message = refusal(folder_of(model), target=target)
    assert any(f"The source is a {each}" in message for each in (MODELS[name][0], name))
    has_language = name in LANGUAGES or name in COMPOSITIONS
    assert ("MindNLP" in message) == (target == "mindspore" and has_language)


def test_phi3_and_llama_are_one_model_in_other_names():
    model = new("phi3")
    streamvit.convert(folder_of(model), "out.ckpt", target="mindspore")
    config = transformers.AutoConfig.for_model(**families.text("llama"))
    config.save_pretrained("llama")
    for base, kind in [("in", "phi3"), ("llama", "llama")]:
        streamvit.convert("out.ckpt", f"{kind}-again/", target="hf", config=base)
        again = loaded_as_it_says(f"{kind}-again")
        assert again.config.model_type == kind
        assert_close(result_of(again), result_of(model))
    edit_config("in", lambda config: config["rope_parameters"].update(partial_rotary_factor=0.5))
    assert "partial_rotary_factor=0.5" in refusal("in", target="mindspore")


def test_the_config_is_believed_before_the_names():
    weights = new("gemma3_text").state_dict()
    new("gemma3_text").config.save_pretrained("base")
    without_norms = {name: each for name, each in weights.items() if "_norm" not in name}
    message = refusal(without_norms, "out/", target="hf", config="base")
    assert "This gemma3_text in the hf dialect is incomplete" in message
    assert "q_norm" in message


def test_another_model_with_a_mixtures_names_is_refused():
    """Mixtral's names on disk would not be its own, and its experts would be left random."""
    folder = folder_of(new("mixtral"))
    edit_config(folder, lambda config: config | {"model_type": "minimax"})
    message = refusal(saved(new("mixtral")), "out/", target="hf", config=folder)
    assert "'minimax', which streamvit does not know" in message


@pytest.mark.parametrize("lost", ["1.mlp.experts.4.up_proj", "1.mlp.experts.10.", "1.mlp.gate."])
def test_a_missing_expert_is_named(lost):
    weights = read(folder_of(new("qwen3_moe")))
    message = refusal({k: v for k, v in weights.items() if lost not in k}, target="hf")
    assert ("experts is 11" if "10" in lost else f"lacks 'model.layers.{lost}") in message


def test_qwens_flat_config_stays_flat_and_experts_are_counted_in_both_spellings():
    model = new("qwen2_5_vl")

    def flatten(config):
        text = config.pop("text_config")
        rope = text.pop("rope_parameters")
        scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        return text | config | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}

    edit_config(folder_of(model), flatten)
    streamvit.convert("in", "out/", target="hf", strict=True)
    assert "text_config" not in config_in()
    assert_close(result_of(loaded_as_it_says()), result_of(model))
    streamvit.convert("in", "alone/", part="language", strict=True)
    assert_close(loaded_as_it_says("alone")(WORDS).logits, model(input_ids=WORDS).logits)

    from_memory(new("qwen3_moe"), overwrite=True)
    assert config_in()["num_experts"] == config_in()["num_local_experts"] == 11


@pytest.mark.parametrize("name", sorted(set(MODELS) - {"siglip2"}))
def test_without_a_config_there_is_a_doubt_or_a_warning(name):
    model = new(name)
    heads = {"language": 4, "vision": 2 if name == "qwen2_5_vl" else 3}
    if name not in COMPOSITIONS:
        heads = {"vision": 3, "text": 3} if name == "siglip" else 4 if name in LANGUAGES else 3
    if name in (*LANGUAGES, *COMPOSITIONS, "dinov3_vit, gated"):
        warnings = accepting("unstated-settings", saved(model), target="hf", heads=heads)[
            1
        ].warnings
    else:
        warnings = streamvit.convert(saved(model), "out/", target="hf", heads=heads).warnings
    assert warnings
    if "model_type='qwen2'" not in " ".join(warnings):
        assert loaded_as_it_says().state_dict().keys() == model.state_dict().keys()


def test_a_config_with_other_plain_blocks_is_refused():
    folder = folder_of(new("qwen3_moe"))
    edit_config(folder, lambda config: config | {"mlp_only_layers": []})
    assert "has a block.0.router according to config.json" in refusal(folder, target="hf")
    edit_config(folder, lambda config: config | {"decoder_sparse_step": 2})
    streamvit.convert(folder, "out/", target="hf", strict=True)
    assert_close(result_of(loaded_as_it_says()), result_of(new("qwen3_moe")))


def test_what_was_converted_without_image_newline_still_is():
    folder = folder_of(families.llava("clip_vision_model", "llama", "LlavaNext"))
    for options in [{"unmapped": "drop"}, {"drop": "image_newline"}]:
        report = streamvit.convert(folder, "o.ckpt", target="mindspore", overwrite=True, **options)
        assert list(report.dropped) == ["image_newline"]
        assert "is a llava_next, and the tensors make a llava" in " ".join(report.warnings)


def test_onevisions_processor_follows_the_image_size():
    folder = folder_of(new("llava_onevision"))
    pixels = {"image_processor_type": "LlavaOnevisionImageProcessor"}
    pixels["size"] = {"height": 8, "width": 8}
    for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
        Path(folder, name).write_text(json.dumps(pixels))
    [warning] = streamvit.convert(folder, "out/", image_size=16).warnings
    assert "For videos" in warning
    larger = pixels | {"size": {"height": 16, "width": 16}}
    assert config_in("out", "preprocessor_config.json") == larger
