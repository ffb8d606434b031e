"""Files that lie in the output's folder already, and that a loader would take."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from typer.testing import CliRunner

import streamvit
from streamvit.cli.commands import app
from tests.support.adapters import adapted
from tests.support.checkpoints import refusal, save
from tests.support.doubts import accepting
from tests.support.folders import WEIGHTS, model_folder, put
from tests.support.transformers import folder_of, new_language_model, result_of


def verified(*arguments):
    return CliRunner().invoke(app, ["verify", *arguments], catch_exceptions=False)


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("model.safetensors", "torch"),
        ("model.fp16.safetensors", "safetensors"),  # mlx-lm loads every model*.safetensors.
        ("adapter_config.json", "safetensors"),
        ("tokenizer.json", "safetensors"),
        ("chat_template.json", "safetensors"),
        ("hf_quant_config.json", "safetensors"),
        ("config.json", "safetensors"),
    ],
)
def test_a_file_that_a_loader_would_take_is_a_doubt(name, format):
    source = save(WEIGHTS)
    for folder in ("accepted", "out"):
        put(folder, {name: {}})
    message, _ = accepting("other-files", source, "accepted/", format=format)
    assert "Move that" in message
    assert "--accept other-files" in refusal(source, "out/", format=format, dry_run=True)
    assert Path("accepted", name).exists()
    Path("out", name).rename("moved")
    streamvit.convert(source, "out/", format=format, strict=True)


def test_side_files_that_are_moved_and_named_go_with_the_output():
    put("out", {"config.json": {"model_type": "mine"}, "vocab.txt": "a"})
    assert "name it with --config" in refusal(save(WEIGHTS), "out/")
    Path("out").rename("own")
    report = streamvit.convert("in.safetensors", "out/", config="own", strict=True)
    assert {"out/config.json", "out/vocab.txt"} < set(report.files)


def test_what_no_loader_prefers_is_no_doubt():
    put("out", dict.fromkeys(["pytorch_model.bin", "mine.safetensors", "params.json"], "{}"))
    [warning] = streamvit.convert(model_folder(), "out/").warnings
    assert "'mine.safetensors', 'pytorch_model.bin'" in warning
    assert verified("base", "out/").exit_code == 0


def test_verify_looks_in_spite_of_such_a_file():
    streamvit.convert(model_folder(), "out/")
    put("out", {"tokenizer.json": {}, "adapter_config.json": {}})
    result = verified("base", "out/")
    assert (result.exit_code, "tokenizer.json is left from" in result.stdout) == (1, True)


@pytest.mark.parametrize("name", ["adapter_config.json", "model.safetensors"])
def test_verify_calls_it_a_difference_unless_it_is_accepted(name):
    streamvit.convert(model_folder(), "out/", format="torch")
    put("out", {name: {}})
    result = verified("base", "out/", "--format=torch")
    assert (result.exit_code, "Move that away" in " ".join(result.stdout.split())) == (1, True)
    assert verified("base", "out/", "--format=torch", "--accept=other-files").exit_code == 0


def test_a_refusal_that_no_accept_can_lift_comes_first():
    assert "own folder" in refusal(model_folder(files={"adapter_config.json": {}}), "base/")


@pytest.mark.slow
def test_transformers_does_apply_an_adapter_that_lies_beside_a_model():
    expected = result_of(adapted(new_language_model(), "out"))
    shutil.copytree("out", "adapter")
    accepting("other-files", folder_of(new_language_model()), "out/", lora="adapter")
    streamvit.convert("in", "apart/", lora="adapter")
    load = transformers.LlamaForCausalLM.from_pretrained
    assert torch.allclose(result_of(load("apart")), expected, atol=1e-4)
    assert not torch.allclose(result_of(load("out")), expected, atol=1e-2)
