"""The files that decide an output: none may change midway, or be a link to a stranger."""

import os
import shutil
from pathlib import Path

import pytest

import streamvit
from streamvit.jobs.convert import convert
from streamvit.options import parse_options
from tests.support.batches import files_in
from tests.support.checkpoints import refusal
from tests.support.doubts import accepting
from tests.support.folders import adapter_folder, model_folder, put
from tests.support.gguf import add_tokenizer, language
from tests.support.servers import serving
from tests.support.transformers import folder_of

MODULES = {"modules.json": [{"path": "1_Pooling"}], "1_Pooling/config.json": {"of": "a module"}}


def stopped_by_editing(path, source, output, after_edit=lambda: None, **options):
    def edit(progress):
        if progress.done == progress.total:
            Path(path).write_text(Path(path).read_text() + "\n")
            after_edit()

    with pytest.raises(streamvit.Error, match=f"{path} changed while"):
        convert(source, output, parse_options(options), edit)
    assert not Path(output).exists()


@pytest.mark.parametrize(
    "path", ["base/config.json", "adapter/adapter_config.json", "other/preprocessor_config.json"]
)
def test_a_config_that_changes_midway_stops_the_run(path):
    other = put("other", {"preprocessor_config.json": {}})
    stopped_by_editing(path, model_folder(), "out/", lora=adapter_folder(), config=other)


def test_so_does_a_recipe():
    Path("rules.toml").write_text('[rewrite]\n"layer.weight" = "w"\n')
    stopped_by_editing(
        "rules.toml", model_folder(), "out.pth", recipe="rules.toml", unmapped="keep"
    )


def tiny_llama():
    add_tokenizer(folder_of(language("llama")))
    return put("in", {"chat_template.jinja": "Hello", "additional_chat_templates/b.jinja": "Bye"})


OF_A_GGUF = ["config.json", "tokenizer.json", "chat_template.jinja"]


@pytest.mark.parametrize("name", [*OF_A_GGUF, "generation_config.json"])
def test_so_does_a_file_that_a_gguf_holds(name):
    stopped_by_editing(f"in/{name}", tiny_llama(), "out.gguf")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_so_does_one_on_a_server(name):
    model_folder(files={"tokenizer.json": {}})
    with serving() as web:
        stopped_by_editing(f"base/{name}", f"{web.url}/base/model.safetensors", "out/")


@pytest.mark.conda
def test_so_does_one_for_an_output_in_a_bucket(s3):
    there = s3.put(Path(model_folder()))
    path = Path("base/config.json")
    stopped_by_editing(path, there, s3.address("out/"), lambda: s3.put(path))
    assert (s3.names("out/"), s3.open_uploads()) == ([], [])


def moved(path, place):
    """Leave a link where the file or the folder was."""
    Path(place).parent.mkdir(parents=True, exist_ok=True)
    Path(path).rename(place)
    Path(path).symlink_to(os.path.relpath(place, Path(path).parent))


@pytest.mark.parametrize(
    "path",
    [
        *("base/config.json", "base/tokenizer.json", "base/modeling_x.py", "base/1_Pooling"),
        *("base/1_Pooling/config.json", "adapter/adapter_config.json", "adapter/merges.txt"),
        "other/generation_config.json",
    ],
)
@pytest.mark.parametrize("place", ["private/file", "base/.secrets/file"])
def test_a_link_that_leads_out_is_neither_followed_nor_lost(path, place):
    model_folder(
        files={**MODULES, "tokenizer.json": {}, "modeling_x.py": ""}, auto_map={"A": "modeling_x.A"}
    )
    options = {"lora": adapter_folder(files={"merges.txt": "a"})}
    options["config"] = put("other", {"generation_config.json": {}})
    streamvit.convert("base", "expected/", **options)
    moved(path, place)
    message, _ = accepting("outside-links", "base", "accepted/", **options)
    assert (path in message, place in message, "put a copy" in message) == (True, True, True)
    Path(path).unlink()
    shutil.move(place, path)
    streamvit.convert("base", "out/", **options)
    assert files_in("out") == files_in("accepted") == files_in("expected")


@pytest.mark.parametrize("name", [*OF_A_GGUF, "additional_chat_templates"])
def test_nor_does_it_reach_a_gguf(name):
    source = tiny_llama()
    moved(f"in/{name}", "private/file")
    assert "--accept outside-links" in refusal(source, "out.gguf")


def test_links_that_do_no_harm():
    model_folder(files={"LICENSE": "private", "tokenizer.json": {}, "vocab.txt": "a"})
    moved("base/model.safetensors", "store/weights")
    moved("base/LICENSE", "store/licence")
    moved("base/tokenizer.json", "base/.git/annex/objects/0a/1b")
    moved("base/vocab.txt", "base/words/latest")
    moved(f"{put('own', {'config.json': {'model_type': 'x'}})}/config.json", "store/config")
    Path("alias").symlink_to("base")
    fates = streamvit.convert("alias", "out/", config="own/config.json", strict=True).side_files
    assert (fates["tokenizer.json"], fates["vocab.txt"]) == ("copied", "copied")
    assert ("link" in fates["LICENSE"], Path("out/LICENSE").exists()) == (True, False)

    moved("base/words/latest", "store/words")  # One file has no place for a tokenizer.
    streamvit.convert("base", "out.safetensors", strict=True)


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("within", ["", "/subfolder"])
def test_links_are_followed_within_the_hubs_cache(is_shared, within):
    snapshot = model_folder(f"hub/models--a--b/snapshots/0f3a{within}", {**MODULES, "LICENSE": "a"})
    streamvit.convert(snapshot, "expected/")
    for number, name in enumerate(files_in(snapshot)):
        moved(f"{snapshot}/{name}", f"hub/models--a--b/blobs/{number}")
        if is_shared:
            moved(f"hub/models--a--b/blobs/{number}", f"hub/blobs/0a/{number}")
    streamvit.convert(snapshot, "out/", strict=True)
    assert files_in("out") == files_in("expected")

    Path(put(".", {"token": "private"}), snapshot, "vocab.txt").symlink_to(Path("token").absolute())
    assert "--accept outside-links" in refusal(snapshot, "leak/")
