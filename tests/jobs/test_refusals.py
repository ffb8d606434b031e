"""A refusal blames the right party, and its remedy fits the command that was given."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from typer.testing import CliRunner

import streamvit
from streamvit.cli.commands import app
from tests.support import families, llama_cpp
from tests.support.adapters import adapted
from tests.support.checkpoints import read, refusal, save
from tests.support.doubts import accepting
from tests.support.gguf import language
from tests.support.models import assert_close, randomised, saved
from tests.support.transformers import (
    LANGUAGE,
    WORDS,
    edit_config,
    folder_of,
    loaded_as_it_says,
    new_language_model,
    new_vit,
)
from tests.support.vocabularies import TEMPLATE, with_tokenizer

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("output", "options", "way_out"),
    [
        ("out.gguf", {}, "know: name the output NAME.safetensors to"),
        ("out.gguf", {"target": "gguf"}, "leave --target out and name the output NAME.safetensors"),
        ("out/", {"target": "mlx"}, "know: leave --target out to"),
    ],
)
def test_an_unknown_model_is_named_in_one_sentence(output, options, way_out):
    message = refusal(folder_of(new_language_model("olmo2")), output, **options)
    assert message.startswith("config.json says that this is a 'olmo2'")
    assert (way_out in message, message.count(". ")) == (True, 0)
    streamvit.convert("in", "out.safetensors", strict=True)


def test_a_recipe_gives_an_unknown_model_the_rules_of_a_known_one():
    folder_of(model := language("llama"))
    edit_config("in", lambda config: config | {"model_type": "ours"})
    streamvit.convert("in", "ours/", rename="*.mlp.*=*.ffn.*", config="in/config.json")
    assert "with --recipe" in refusal("ours", "out.gguf")
    rule = '"model.layers.{i}.ffn.{gate,up,down}_proj.weight" = "block.{i}.{gate,up,down}.weight"'
    Path("rules.toml").write_text(f"[tensors]\n{rule}")
    accepting("lost-settings", "ours", "out.gguf", recipe="rules.toml")
    streamvit.convert("out.gguf", "back/")
    assert_close(loaded_as_it_says("back")(WORDS).logits, model(WORDS).logits)


@pytest.mark.parametrize(("output", "target"), [("out.gguf", "gguf"), ("out/", "mlx")])
def test_the_gap_for_a_granite_is_streamvits(output, target):
    message = refusal(folder_of(new_language_model("granite")), output, target=target)
    assert re.match(
        r"(The source is a granite\. )?streamvit (does not know|cannot|knows no)", message
    )
    streamvit.convert("in", "out/", target="hf", strict=True)


def test_a_gguf_keeps_no_tensor_that_llama_cpp_does_not_know():
    model = language("llama")
    source = save(read(model.state_dict()) | {"extra.weight": torch.ones(2, 2).numpy()})
    options = {"config": folder_of(model)}
    assert "keep" not in refusal(source, "out.gguf", **options)
    assert "give --unmapped drop" in refusal(source, "out.gguf", unmapped="keep", **options)
    assert (
        "extra.weight" in streamvit.convert(source, "out.gguf", unmapped="drop", **options).dropped
    )


def test_a_gemma_3n_goes_with_its_own_config():
    sizes = {"intermediate_size": [48, 40], "head_dim": 8, "num_kv_shared_layers": 0}
    sizes |= {"vocab_size_per_layer_input": 40, "hidden_size_per_layer_input": 4}
    config = transformers.Gemma3nTextConfig(**LANGUAGE | sizes)
    model = randomised(transformers.Gemma3nForCausalLM(config))
    streamvit.convert(saved(model), "out/", config=folder_of(model), strict=True)
    assert_close(loaded_as_it_says()(WORDS).logits, model(WORDS).logits)


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        ({"quantize": "f16"}, {"dtype": "float16"}),
        ({"quantize": "BF16"}, {"dtype": "bfloat16"}),
        ({"dtype": "float8_e4m3fn"}, {"quantize": "q8_0"}),
        ({"dtype": "int8"}, {"quantize": "q8_0"}),
    ],
)
def test_a_type_that_was_given_to_the_wrong_option(given, remedy):
    [(option, value)] = remedy.items()
    assert f"--{option} {value}" in refusal(folder_of(language("llama")), "out.gguf", **given)
    streamvit.convert("in", "out.gguf", **remedy)


@pytest.mark.conda
def test_a_type_that_only_llama_quantize_writes():
    message = refusal(folder_of(language("llama")), "out.gguf", quantize="q2_k")
    assert (
        "Leave --quantize out, and give that GGUF to llama-quantize with the type Q2_K" in message
    )
    streamvit.convert("in", "out.gguf")
    llama_cpp.run("llama-quantize", "out.gguf", "small.gguf", "Q2_K")
    assert llama_cpp.logits("small.gguf", WORDS).isfinite().all()


def test_a_config_of_another_family_than_the_tensors():
    streamvit.convert(folder_of(new_vit()), "timm/", target="timm")
    shutil.copy("in/config.json", "timm")
    edit_config("timm", lambda config: config | {"model_type": "deit"})
    assert "with --config" in accepting("wrong-config", "timm", "out.pth", target="hf")[0]
    streamvit.convert("timm", "out/", target="hf", config="in/config.json", strict=True)


def template_of(folder):
    return transformers.AutoTokenizer.from_pretrained(folder).chat_template


def test_the_template_of_config_is_taken_only_where_the_source_has_none():
    with_tokenizer("gpt-2")
    Path(shutil.copytree("in", "fixed"), "chat_template.jinja").write_text("FIXED")
    [warning] = streamvit.convert("in", "own/", config="fixed").warnings
    assert ("Took the source's own chat template" in warning, template_of("own")) == (
        True,
        TEMPLATE,
    )

    Path("in/chat_template.jinja").unlink()
    streamvit.convert("in", "lacking/", config="fixed", strict=True)
    shutil.copy("fixed/chat_template.jinja", "in")
    streamvit.convert("in", "followed/", config="fixed", strict=True)
    assert template_of("lacking") == template_of("followed") == "FIXED"


@pytest.mark.parametrize("has_its_own", [False, True])
def test_a_language_model_that_leaves_its_processor_has_a_template(has_its_own):
    with_tokenizer("gpt-2")
    folder_of(families.smolvlm())
    Path("in/chat_template.json").write_text(json.dumps({"chat_template": "OF THE PROCESSOR"}))
    if not has_its_own:
        Path("in/chat_template.jinja").unlink()
    report = streamvit.convert("in", "out/", part="language")
    assert template_of("out") == (TEMPLATE if has_its_own else "OF THE PROCESSOR")
    assert ("chat template default" in report.omitted) == has_its_own


def test_the_summary_of_a_quantized_merge_fits_a_screen():
    folder_of(model := language("llama", num_hidden_layers=12))
    Path("in/.cache").mkdir()
    adapted(model, target_modules="all-linear")
    arguments = ["run", "in", "out.gguf", "--lora", "adapter", "--quantize", "q8_0"]
    shown = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    assert re.search(r"Changed +84 tensors \(the adapter", shown)
    assert ".cache" not in shown
    assert sum(len(line) // 80 + 1 for line in shown.splitlines()) <= 24


@pytest.mark.parametrize("wrapper", ["module.", "_orig_mod."])
def test_wrapped_names_are_not_given_a_config_that_would_pass_over_them(wrapper):
    folder_of(model := language("llama"))
    torch.save({wrapper + name: each for name, each in model.state_dict().items()}, "last.pth")
    assert "Add a --target" in accepting("wrong-config", "last.pth", "as-it-is/", config="in")[0]
    streamvit.convert("last.pth", "out/", config="in", target="hf", strict=True)
    assert_close(loaded_as_it_says()(WORDS).logits, model(WORDS).logits)
