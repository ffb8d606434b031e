"""Files as Windows saves them, and names as people type them."""

import json
from pathlib import Path

import pytest

import streamvit
from tests.support.checkpoints import assert_same, llava, read, save, save_shards, timm_vit, without
from tests.support.formats import LOADERS

HEAD, EMBEDDING = "language_model.lm_head.weight", "language_model.model.embed_tokens.weight"


INDEX = Path("in/model.safetensors.index.json")
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]


def save_on_windows(path, text, encoding):
    mark = "\ufeff" if encoding == "utf-16-be" else ""
    Path(path).write_text(mark + text, encoding, newline="\r\n")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_an_index_and_a_config_saved_on_windows(encoding):
    config = {"tie_word_embeddings": True, "_name_or_path": "C:\\modèles"}
    folder = save_shards(without(llava(), "embed_tokens"), config=config)
    for path in (INDEX, folder / "config.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
        save_on_windows(path, f"{text}\n", encoding)
    assert_same(read(folder, target="hf"), llava() | {EMBEDDING: llava()[HEAD]})
    streamvit.convert(folder, "out/")
    assert json.loads(Path("out/config.json").read_text("utf-8")) == config


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_recipe_saved_on_windows(encoding):
    save_on_windows("Mine É.TOML", 'extends = "TIMM"\n# é\n', encoding)
    assert_same(read(timm_vit(), target="mine é", recipe="Mine É.TOML"), timm_vit())


@pytest.mark.parametrize("format", LOADERS)
def test_any_letter_case_and_spaces_and_accents(format):
    suffix, _ = LOADERS[format]
    source = save(timm_vit(), "mes modèles/Poids d'été.SafeTensors").parent
    clean, typed = Path(f"clean{suffix}"), Path(f"à moi [1]/Sortie 1{suffix.upper()}")
    options = {"target": "mmseg", "dtype": "fp16", "unmapped": "drop", "resize": "bilinear"}
    options |= {"source_dialect": "timm"} | ({} if suffix else {"format": format})
    shouted = {option: value.upper() for option, value in options.items()}
    assert streamvit.convert(source, typed, image_size="8X8", **shouted).format == format
    streamvit.convert(source, clean, image_size="8x8", **options)
    assert_same(read(typed), read(clean))
