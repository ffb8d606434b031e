"""An option is declared once, and so the command, a batch file and Python agree on it."""

import re
from inspect import signature
from pathlib import Path
from typing import get_type_hints

import pytest
from typer.testing import CliRunner

import streamvit
from bench.samples import Stack, write_llama_and_adapter
from streamvit.cli.commands import app
from streamvit.options import OPTIONS, TensorOptions, names_of
from streamvit.options.keywords import ConvertKeywords, StreamKeywords
from tests.support.batches import batch, write_jobs
from tests.support.checkpoints import clip, refusal, save

DOCS = Path(__file__).parents[2] / "docs"
TAKING_TEXT = [name for name, option in OPTIONS.items() if str in option.value.types]


@pytest.mark.parametrize("name", TAKING_TEXT)
def test_a_bad_value_gets_the_same_refusal_everywhere(name):
    source, output = str(save(clip()).absolute()), "out.pth"
    keywords = {"target": "timesformer", "image_size": "16", "frames": "2", name: "/?"}
    keywords |= {"lora": "adapter"} if name == "lora_scale" else {}
    if name == "ggml":
        write_llama_and_adapter(Path("base"), Stack(1, 32, 32, 2), vocabulary=8)
        source, output = str(Path("base").absolute()), "out.gguf"
        keywords = {"quantize": "q6_k", name: "/?"}
    message = refusal(source, output, **keywords)
    assert "?" in message

    flags = [f"{OPTIONS[key].flag}={value}" for key, value in keywords.items()]
    result = CliRunner().invoke(app, ["run", source, output, *flags])
    assert (result.exit_code, result.stderr.splitlines()[-1]) == (2, f"error: {message}")
    [job] = batch(write_jobs([{"source": source, "output": output, **keywords}]))["jobs"]
    assert job["error"].endswith(message.removeprefix("--"))


def test_a_keyword_that_a_function_does_not_take_is_a_type_error():
    with pytest.raises(TypeError, match="dtyp"):
        streamvit.convert("in", "out", dtyp="fp16")
    with pytest.raises(TypeError, match="overwrite"):
        streamvit.stream("in", overwrite=True)


def test_help_shows_the_keywords():
    assert list(signature(streamvit.convert).parameters) == ["source", "output", *OPTIONS]
    assert signature(streamvit.load_into).parameters["strict"].default is True


def test_type_checkers_know_every_option():
    assert [*get_type_hints(ConvertKeywords)] == [*OPTIONS]
    assert [*get_type_hints(StreamKeywords)] == names_of(TensorOptions)


@pytest.mark.slow
def test_mypy_finds_a_wrong_keyword_in_a_program(monkeypatch):
    from mypy import api

    Path("program.py").write_text(
        "import streamvit\n"
        "streamvit.convert('in', 'out', lora=['a'], heads={'text': 8}, image_size=(8, 16)).files\n"
        "streamvit.convert('in', 'out', dtyp='fp16')\n"
        "streamvit.stream('in', overwrite=True)\n"
        "streamvit.load_into(None, 'in', dequantize='yes')\n"
    )
    monkeypatch.setenv("MYPYPATH", str(DOCS.parent))
    own = ["--config-file", str(DOCS.parent / "pyproject.toml"), "--follow-imports", "silent"]
    printed, *_ = api.run([*own, "program.py"])
    assert re.findall(r"program.py:(\d): error", printed) == ["3", "4", "5"]


def test_the_manual_has_every_option():
    commands, python = ((DOCS / name).read_text() for name in ("commands.md", "python.md"))
    assert {each.flag for each in OPTIONS.values()} <= set(re.findall(r"`(--[\w-]+)", commands))
    stream, convert = (
        set(re.findall(r"`(\w+)`", re.search(rf"^\| `{name}\(.*\|(.*)\|$", python, re.M)[1]))
        for name in ("stream", "convert")
    )
    assert stream == set(names_of(TensorOptions))
    assert stream | convert - {"stream"} == OPTIONS.keys()


def test_no_settings_go_with_a_target_that_the_output_implies():
    write_llama_and_adapter(Path("base"), Stack(1, 32, 32, 2), vocabulary=8)
    assert streamvit.convert("base", "out.gguf", set={}).target == "gguf"
