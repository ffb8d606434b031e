"""The chat templates that a folder's loaders take."""

import json
from itertools import combinations
from pathlib import Path

import pytest
import transformers

from streamvit.checkpoint.side_files import SideFiles
from streamvit.checkpoint.vocabulary import chat_templates
from tests.support.transformers import edit_config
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
    assert chat_templates(SideFiles(Path("in"))) == {}
    for place in places:
        put_template("in", place, place)
    of_processor, of_tokenizer = loaded_templates("in")
    assert chat_templates(SideFiles(Path("in"))) == {"default": of_processor or of_tokenizer}
