"""Only what a loader would read goes beside the weights."""

import os
from pathlib import Path

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import streamvit
from streamvit.checkpoint import named_files
from streamvit.checkpoint.side_files import role_of
from tests.support.batches import files_in
from tests.support.checkpoints import refusal
from tests.support.folders import adapter_folder, model_folder, put
from tests.support.hub import serving_hub
from tests.support.servers import serving

_LIBRARY = "sentence_transformers.models"
# The files that sentence-transformers 6.3 saves and loads, for a Router among other modules.
MODULES = {
    "modules.json": [
        {"path": "", "type": f"{_LIBRARY}.Transformer"},
        {"path": "1_Pooling", "type": f"{_LIBRARY}.Pooling"},
        {"path": "head", "type": f"{_LIBRARY}.Dense"},
        {"path": "3_Router", "type": f"{_LIBRARY}.Router"},
        {"path": "4_Normalize", "type": "custom_st.Normalize"},
    ],
    "sentence_xlm-roberta_config.json": {},
    "custom_st.py": "",
    "1_Pooling/config.json": {},
    "head/config.json": {},
    "head/model.safetensors": "weights",
    "3_Router/router_config.json": {"types": {"query_0_Dense": f"{_LIBRARY}.Dense"}},
    "3_Router/query_0_Dense/pytorch_model.bin": "weights",
}
PRIVATE = dict.fromkeys(
    [
        *("01_Data/patients.csv", "01_Data/.env", "2_Dense/config.json", "license_key.txt"),
        *("1_Pooling/.env", "1_Pooling/notes.txt", "head/logs/config.json", "._qwen.tiktoken"),
        *("NOTICE/staff.txt", "vocab.txt/words", "train.py", "modeling_unused.py"),
        *("additional_chat_templates/keys.txt", "additional_chat_templates/.draft.jinja"),
    ],
    "PRIVATE",
)


def beside(folder="out"):
    return {name for name in files_in(folder) if not name.startswith(("model", "config.json"))}


@pytest.mark.parametrize("place", ["base", "adapter", "other", "hub"])
def test_modules_are_copied_as_their_list_names_them_and_nothing_private_is(place, monkeypatch):
    files = MODULES | {"additional_chat_templates/tools.jinja": "a"}
    source = model_folder()
    options = {"lora": adapter_folder(), "config": model_folder("other")}
    put(place.replace("hub", "base"), files | PRIVATE)
    with serving_hub(monkeypatch, main="base"):
        source = "hf://org/model" if place == "hub" else source
        fates = streamvit.convert(source, "out/", **options).side_files
    assert beside() == files.keys()
    assert not any(b"PRIVATE" in content for content in files_in("out").values())
    assert (fates["head"], "no loader" in fates["1_Pooling/notes.txt"]) == ("copied", True)


def test_the_usual_modules_are_found_on_a_server_that_lists_nothing():
    model_folder(files=MODULES)
    with serving() as web:
        streamvit.convert(f"{web.url}/base/model.safetensors", "out/")
    assert beside() == MODULES.keys() - {"sentence_xlm-roberta_config.json"}


@pytest.mark.parametrize("path", ["../private", "a/../../private", "ABSOLUTE", ".hidden", "a\0"])
def test_a_module_lies_within_the_folder_and_in_sight(path):
    for folder in ("private", "base/.hidden", "base/a"):
        put(folder, {"config.json": {}})
    listed = [{"path": path.replace("ABSOLUTE", os.path.abspath("private"))}]
    streamvit.convert(model_folder(files={"modules.json": listed}), "out/")
    assert beside() == {"modules.json"}


@pytest.mark.slow
def test_transformers_finds_all_the_code_that_it_needs_and_no_more_is_copied(monkeypatch):
    code = {
        "own_config.py": "from transformers import PretrainedConfig\nfrom .sizes import WIDTH\n"
        "class Own(PretrainedConfig):\n    model_type = 'mine'\n    width = WIDTH\n",
        "sizes.py": "if True:\n    from .units import ONE\nWIDTH = 7 * ONE\n",
        "units.py": "ONE = 1\ndef later():\n    from .sizes import WIDTH\n",
    }
    classes = {"AutoConfig": "own_config.Own", "AutoModel": "org/other--train.Model"}
    streamvit.convert(model_folder(files=code | {"train.py": "KEY = 1"}, auto_map=classes), "out/")
    assert beside() == code.keys()
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", os.path.abspath("m"))
    monkeypatch.syspath_prepend("m")
    assert transformers.AutoConfig.from_pretrained("out", trust_remote_code=True).width == 7


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["own.Slow", None]}}),
        ("tokenizer_config.json", {"auto_map": [None, "own.Fast"]}),
        ("preprocessor_config.json", {"auto_map": {"AutoImageProcessor": "own.Images"}}),
        ("config.json", {"custom_pipelines": {"task": {"impl": "own.Pipeline"}}}),
        ("config.json", {"model_file": "own.py"}),
    ],
)
def test_each_way_to_name_code(name, fields):
    streamvit.convert(model_folder(files={name: fields, "own.py": "", "train.py": ""}), "out/")
    assert [path.name for path in Path("out").glob("*.py")] == ["own.py"]


def test_an_adapters_tokenizer_brings_its_own_code():
    files = {"tokenizer_config.json": {"auto_map": ["own.Slow"]}, "own.py": "newer"}
    lora = adapter_folder(files=files)
    streamvit.convert(model_folder(files=files | {"own.py": "older"}), "out/", lora=lora)
    assert Path("out/own.py").read_text() == "newer"


_TEXTS = st.sampled_from(
    ["auto_map", "path", "type", "types", "a.B", "../a.B", "a", "..", "/", "", "\0"]
)
_JSON = st.recursive(
    st.none() | st.integers() | _TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXTS, inner, max_size=3),
    max_leaves=8,
)


def test_whatever_the_files_say_all_that_they_name_is_inside():
    put(".", dict.fromkeys(["a.py", "config.json", "in/a.py", "in/a/config.json"], "{}"))

    @given(_JSON, st.sampled_from(["modules.json", "config.json"]))
    def check(document, name):
        put("in", {name: document, "router_config.json": document})
        named = named_files.named_by({name: Path("in", name)})
        assert named.needed.keys() <= {"a.py", "a/config.json"}
        assert all(path == Path("in", name) for name, path in named.needed.items())

    check()


def test_only_what_is_plainly_a_licence_is_taken_for_one():
    licences = ["LICENSE", "Licence.txt", "LICENSE-MODEL", "MODEL_LICENSE", "LICENSE-APACHE-2.0.md"]
    licences += ["NOTICE", "USE_POLICY.md", "COPYING", "THIRD_PARTY_NOTICES.txt"]
    others = ["license_key.txt", "LICENSE.key", "license-server", "notice_to_staff.md", ".license"]
    assert [name for name in licences + others if role_of(name) == "licence"] == licences


def test_an_older_checkpoint_takes_its_modules_along_unless_they_hold_the_users_files():
    streamvit.convert(model_folder(files=MODULES), "out/")
    streamvit.convert("base", "out/", overwrite=True, strict=True)
    for mine in ("head/notes.txt", "head/logs/run.txt"):
        put("out", {mine: "mine"})
        assert "head is in the way" in refusal("base", "out/", overwrite=True)
        Path("out", mine).rename("moved")
    put("out", {"head/notes.txt": "mine"})
    streamvit.convert(model_folder("plain"), "out/", overwrite=True)
    assert beside() == {"head/config.json", "head/model.safetensors", "head/notes.txt"}
