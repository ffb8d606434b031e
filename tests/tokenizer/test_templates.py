"""The chat templates that a folder's loaders take."""

import json
import shutil
from itertools import combinations
from pathlib import Path

import pytest
import transformers

import streamvit
from streamvit.checkpoint.side_files import SideFiles
from streamvit.tokenizer import Tokenizer
from tests.support.adapters import adapted
from tests.support.gguf import values_in
from tests.support.transformers import edit_config, loaded_as_it_says
from tests.support.vocabularies import with_tokenizer

PLACES = ["chat_template.jinja", "tokenizer_config.json", "chat_template.json"]
PLACES += ["processor_config.json"]


def put_template(folder, place, text):
    path = Path(folder, place)
    if path.suffix == ".jinja":
        path.write_text(text)
    elif path.exists():
        edit_config(folder, lambda config: config | {"chat_template": text}, place)
    else:
        path.write_text(json.dumps({"chat_template": text}))


def loaded_templates(folder):
    """The processor's and the tokenizer's."""
    processor, _ = transformers.ProcessorMixin.get_processor_dict(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return processor.get("chat_template"), tokenizer.chat_template


def without_template():
    tokenizer = with_tokenizer("gpt-2")
    Path("in/chat_template.jinja").unlink()
    tokenizer.chat_template = None
    return tokenizer


@pytest.mark.parametrize("places", [*combinations(PLACES, 2)], ids=" ".join)
def test_of_two_places_the_one_counts_that_transformers_prefers(places):
    without_template()
    assert Tokenizer(SideFiles(Path("in"))).chat_templates == {}
    for place in places:
        put_template("in", place, place)
    of_processor, of_tokenizer = loaded_templates("in")
    assert Tokenizer(SideFiles(Path("in"))).chat_templates == {
        "default": of_processor or of_tokenizer
    }


def _with_adapter(place):
    """A base with its template there, and an adapter with a tokenizer and a processor but none."""
    tokenizer = without_template()
    adapted(loaded_as_it_says("in"))
    tokenizer.save_pretrained("adapter")
    Path("adapter/processor_config.json").write_text("{}")
    put_template("in", place, "base")


def _in_a_gguf():
    streamvit.convert("in", "out.gguf", lora="adapter")
    return values_in("out.gguf")["tokenizer.chat_template"]


@pytest.mark.parametrize("place", PLACES)
def test_an_adapter_without_a_template_keeps_that_of_the_base(place):
    _with_adapter(place)
    for target in (None, "mlx"):
        streamvit.convert("in", f"{target}/", lora="adapter", target=target)
        assert loaded_templates(str(target)) == loaded_templates("in")
    assert _in_a_gguf() == "base"


@pytest.mark.parametrize("own", PLACES[:3])
@pytest.mark.parametrize("place", PLACES)
def test_the_template_of_an_adapter_takes_the_place_of_any_of_the_base(place, own):
    _with_adapter(place)
    Path("adapter/processor_config.json").unlink()
    put_template("adapter", own, "tuned")
    streamvit.convert("in", "out/", lora="adapter")
    of_processor, of_tokenizer = loaded_templates("out")
    assert of_tokenizer == _in_a_gguf() == "tuned"
    assert of_processor == "tuned" or (of_processor is None and place in PLACES[:2])


def test_a_tokenizer_that_was_saved_unchanged_leaves_the_template_of_the_processor():
    _with_adapter("chat_template.json")
    for folder in ("in", "adapter"):
        put_template(folder, "tokenizer_config.json", "for text")
    streamvit.convert("in", "out/", lora="adapter")
    assert loaded_templates("out") == ("base", "for text")


def test_of_several_adapters_the_last_template_counts():
    _with_adapter("tokenizer_config.json")
    for name in ("second", "third"):
        shutil.copytree("adapter", name)
    put_template("second", "tokenizer_config.json", "second")
    streamvit.convert("in", "out/", lora=["adapter", "second", "third"])
    assert loaded_templates("out")[1] == "second"


@pytest.mark.parametrize("given", ["tokenizer*", "chat_template.jinja", "generation_config.json"])
def test_a_folder_takes_from_a_gguf_what_config_does_not_supply(given):
    tokenizer = with_tokenizer()
    streamvit.convert("in", "m.gguf")
    Path("in/chat_template.jinja").write_text("given")
    Path("some").mkdir()
    for path in ("in/config.json", *Path("in").glob(given)):
        shutil.copy(path, "some")
    streamvit.convert("m.gguf", "out/", config="some")
    found = transformers.AutoTokenizer.from_pretrained("out")
    assert found.get_vocab() == tokenizer.get_vocab()
    assert found.chat_template == ("given" if "jinja" in given else tokenizer.chat_template)
    assert found.eos_token_id in transformers.GenerationConfig.from_pretrained("out").eos_token_id
