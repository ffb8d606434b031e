"""A model keeps its own template and stops, where --config or --part brings other files to bear."""

import shutil
from pathlib import Path

import pytest
import transformers

import streamvit
from tests.support import families
from tests.support.folders import put
from tests.support.gguf import values_in
from tests.support.transformers import config_in, edit_config, folder_of, new_clip
from tests.support.vocabularies import TEMPLATE, with_tokenizer

pytestmark = pytest.mark.slow


def stops_of(folder):
    stops = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    return set(stops if isinstance(stops, list) else [stops])


@pytest.mark.parametrize("place", ["chat_template.json", "processor_config.json"])
def test_the_processor_of_config_does_not_hide_the_sources_template(place):
    with_tokenizer("gpt-2")
    put(shutil.copytree("in", "base"), {place: {"chat_template": "BASE"}})
    [warning] = streamvit.convert("in", "out/", config="base").warnings
    assert "Took the source's own chat template" in warning
    assert transformers.ProcessorMixin.get_processor_dict("out")[0]["chat_template"] == TEMPLATE
    streamvit.convert("in", "out.gguf", config="base")
    assert values_in("out.gguf")["tokenizer.chat_template"] == TEMPLATE


@pytest.mark.parametrize("source", ["in", "in.gguf"])
def test_the_generation_config_of_config_does_not_hide_the_sources_stops(source):
    stop = with_tokenizer("gpt-2").convert_tokens_to_ids("<tool>")
    shutil.copytree("in", "base")
    Path("in/generation_config.json").unlink()
    edit_config("in", lambda config: config | {"eos_token_id": stop})
    streamvit.convert("in", "in.gguf")
    streamvit.convert(source, "out/", config="base")
    assert stop in stops_of("out") - stops_of("base")


def test_a_gguf_without_a_tower_has_the_tokenizers_template():
    with_tokenizer("gpt-2")
    put("in", {"chat_template.json": {"chat_template": "OF A PROCESSOR"}})
    assert "chat template default" in streamvit.convert("in", "out.gguf").omitted
    assert values_in("out.gguf")["tokenizer.chat_template"] == TEMPLATE


def test_a_language_model_takes_the_stops_of_its_composition():
    edit_config(folder_of(families.gemma3()), lambda config: config | {"eos_token_id": [1, 9]})
    Path("in/generation_config.json").unlink()
    assert config_in("in")["text_config"]["eos_token_id"] == 1
    streamvit.convert("in", "out/", part="language", strict=True)
    assert stops_of("out") == {1, 9}


def test_a_tower_has_no_stops_to_lose():
    with_tokenizer("gpt-2")
    streamvit.convert(folder_of(new_clip()), "open/", target="open-clip")
    assert Path("open/tokenizer.json").exists()
    assert not streamvit.convert("open", "out/", target="timm").omitted


def test_a_stop_that_is_written_as_a_float():
    stop = with_tokenizer("gpt-2").convert_tokens_to_ids("<tool>")
    put("in", {"generation_config.json": {"eos_token_id": [float(stop)]}})
    streamvit.convert("in", "out.gguf")
    streamvit.convert("out.gguf", "back/")
    assert stop in stops_of("back")
