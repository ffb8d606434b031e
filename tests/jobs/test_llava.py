"""LLaVA as its authors release it, against the function that their code computes."""

import json
import shlex
import shutil
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import streamvit
from streamvit.checkpoint.side_files import SideFiles
from streamvit.checkpoint.tokenizers import with_special_tokens
from streamvit.cli.commands import app
from streamvit.errors import DamagedError
from tests.support.batches import batch, files_in, statuses, write_jobs
from tests.support.checkpoints import assert_same, interrupt, read, refusal, save, timm_vit
from tests.support.llava import PICTURE, PROMPT, ROWS, Release, write_json
from tests.support.processes import peak_mebibytes

pytestmark = pytest.mark.slow

WHOLE = "llava-v1.5-7b"
FORMS = {
    "whole": (WHOLE, {"add": ["clip"]}),
    "projector": ("vicuna", {"add": ["llava-projector", "clip"]}),
    "lora": ("vicuna", {"add": ["clip"], "lora": ["llava-lora"]}),
}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("llava"))


@pytest.fixture(autouse=True)
def _folders(released, _work_in_a_temporary_folder):
    shutil.copytree(released.root, ".", dirs_exist_ok=True)


def edit(path, **fields):
    write_json(path, json.loads(Path(path).read_text()) | fields)


def command(line):
    return CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)


def assert_computes(released, **parts):
    model, info = transformers.LlavaForConditionalGeneration.from_pretrained(
        "out", output_loading_info=True
    )
    assert not any(info.values())
    inputs = transformers.AutoProcessor.from_pretrained("out")(
        images=PICTURE, text=PROMPT, return_tensors="pt"
    )
    assert (inputs.input_ids == ROWS).sum() == 4
    logits, expected = model(**inputs).logits, released.logits(inputs.input_ids, **parts)
    torch.testing.assert_close(logits[..., :ROWS], expected, atol=1e-4, rtol=1e-4)
    means = expected.mean(-1, keepdim=True).expand(-1, -1, 320 - ROWS)
    torch.testing.assert_close(logits[..., ROWS:], means, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_runs_in_transformers(released, form):
    source, options = FORMS[form]
    report = streamvit.convert(source, "out/", target="hf", strict=True, **options)
    assert_computes(released, language=released.adapted if form == "lora" else None)
    assert "only the tower" in report.dropped["logit_scale in clip"]
    assert streamvit.verify(source, "out/", target="hf", **options).same

    old, new = map(transformers.AutoTokenizer.from_pretrained, ["vicuna", "out"])
    assert new("a quick fox").input_ids == old("a quick fox").input_ids
    assert (new.pad_token_id, new.eos_token_id, len(new)) == (ROWS + 1, 2, ROWS + 2)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_for_mindspore(form):
    source, options = FORMS[form]
    streamvit.convert(source, "out/", target="hf", **options)
    grown = read("out", target="mindspore")
    expected = {
        name: each[:ROWS] if each.shape[:1] == (320,) else each for name, each in grown.items()
    }
    assert_same(read(source, target="mindspore", **options), expected)


@pytest.mark.parametrize("how", [{"part": "vision"}, {"target": "open-clip"}])
def test_a_tower_in_another_form(released, how):
    edit("clip/config.json", text_config=released_text_config() | {"hidden_act": "gelu"})
    streamvit.convert("clip", "other/", **how)
    streamvit.convert(WHOLE, "out/", target="hf", add="other")
    assert_computes(released)


def released_text_config():
    return json.loads(Path("clip/config.json").read_text())["text_config"]


@pytest.mark.parametrize("was_trained", [False, True])
def test_a_stored_tower_counts_only_if_it_was_trained(released, was_trained):
    stored = deepcopy(released.tower)
    for parameter in stored.parameters():
        parameter.data *= 1.5
    weights = f"{WHOLE}/model.safetensors"
    tower = stored.state_dict(prefix="model.vision_tower.vision_tower.")
    save_file({name: each.clone() for name, each in load_file(weights).items()} | tower, weights)
    edit(f"{WHOLE}/config.json", unfreeze_mm_vision_tower=was_trained)
    streamvit.convert(WHOLE, "out/", target="hf", add="clip", strict=True)
    assert_computes(released, tower=stored if was_trained else None)


def test_what_was_trained_takes_the_place_of_the_base(released):
    language, path = deepcopy(released.language), "llava-projector/mm_projector.bin"
    language.model.embed_tokens.weight.data *= 2
    torch.save(
        torch.load(path) | {"model.embed_tokens.weight": language.model.embed_tokens.weight}, path
    )
    # Training may have quantised the base, which is stored plainly.
    edit("llava-projector/config.json", quantization_config={"load_in_4bit": True})
    report = streamvit.convert("vicuna", "out/", target="hf", add=["clip", path])
    assert "model.embed_tokens.weight" in report.dropped
    assert_computes(released, language=language)


@pytest.mark.parametrize("is_older", [False, True])
def test_a_tokenizer_with_added_tokens_and_rows_to_spare(is_older):
    vocabulary = {f"w{number}": number for number in range(200)}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_tokens(["<own>"])
    for name in ("tokenizer.model", "special_tokens_map.json"):
        Path(WHOLE, name).unlink()
    tokenizer.save_pretrained(WHOLE)
    if is_older:
        listed = {n: each.__getstate__() for n, each in tokenizer.added_tokens_decoder.items()}
        edit(f"{WHOLE}/tokenizer_config.json", added_tokens_decoder=listed)
    streamvit.convert(WHOLE, "out/", target="hf", add="clip", strict=True)
    config, new = transformers.AutoConfig.from_pretrained("out"), tokenizer.from_pretrained("out")
    assert new.encode("<own><image>") == [len(tokenizer) - 1, config.image_token_index]
    assert config.text_config.vocab_size == ROWS


def test_a_damaged_tokenizer_gets_no_token():
    Path(WHOLE, "tokenizer.model").write_text("version https://git-lfs")
    warnings = streamvit.convert(WHOLE, "out/", target="hf", add="clip").warnings
    assert "gets no image token" in warnings[0]
    assert "an id outside the vocabulary" in warnings[1]


def test_any_bytes_as_a_tokenizer(released):
    whole = (released.root / "vicuna/tokenizer.model").read_bytes()

    @settings(max_examples=60)
    @given(st.integers(0, 400), st.binary(max_size=8), st.integers(0, len(whole)))
    def check(at, noise, end):
        Path("vicuna/tokenizer.model").write_bytes((whole[:at] + noise + whole[at:])[:end])
        try:
            ids, _ = with_special_tokens(
                SideFiles(Path("vicuna")), {"image_token": "<image>"}, ROWS
            )
        except DamagedError:
            return
        assert 0 < ids["<image>"] <= ROWS + 4

    check()


@pytest.mark.parametrize(
    ("source", "options", "advice"),
    [
        (WHOLE, {}, f"run {WHOLE} OUTPUT --add hf://someone/clip-tiny --target hf"),
        ("vicuna", {"lora": "llava-lora"}, "OUTPUT --lora llava-lora --add hf://someone/clip-tiny"),
        ("llava-projector", {}, "run hf://lmsys/vicuna-7b-v1.5 OUTPUT --add llava-projector --add"),
        (
            "llava-projector",
            {"add": ["clip", "vicuna"]},
            "vicuna OUTPUT --add llava-projector --add clip",
        ),
        ("vicuna", {"add": "clip"}, "has no gap for clip"),
        (WHOLE, {"add": ["clip", "clip"]}, "give each part once"),
        (WHOLE, {"add": "vicuna"}, "vicuna gives neither"),
        ("clip", {"add": "llava-projector"}, "goes over a language model"),
    ],
)
def test_refusals(source, options, advice):
    assert advice in refusal(source, "out/", target="hf", **options)


def test_a_name_from_the_config_stays_out_of_the_command():
    edit(f"{WHOLE}/config.json", mm_vision_tower="../x; rm -r y")
    assert refusal(WHOLE, "out/", target="hf").endswith("OUTPUT --add CLIP --target hf")


def test_another_tower_than_the_one_named():
    assert "tower is a CLIP" in refusal(WHOLE, target="hf", add=save(timm_vit()), heads=2)
    edit(f"{WHOLE}/config.json", mm_vision_tower="openai/clip-vit-large-patch14-336")
    assert "image_size=8, so it is not" in refusal(WHOLE, target="hf", add="clip", strict=True)
    narrow = {"model.mm_projector.0.weight": torch.ones(16, 8)}
    torch.save(narrow, "llava-projector/mm_projector.bin")
    assert "width 8" in refusal("vicuna", target="hf", add=["llava-projector", "clip"])


def test_an_added_source_is_not_overwritten():
    assert "clip" in refusal(WHOLE, "clip/", target="hf", add="clip", overwrite=True)


def test_a_dry_run_and_a_batch():
    assert command(f"run {WHOLE} out/ --add clip --target hf --dry-run").exit_code == 0
    assert not Path("out").exists()
    write_jobs([{"source": WHOLE, "output": "out/", "add": ["clip"], "target": "hf"}])
    first, second = (set(statuses(batch()).values()) for _ in range(2))
    edit("clip/preprocessor_config.json", image_std=[0.3] * 3)
    assert first != second
    assert set(statuses(batch("jobs.toml", "--overwrite")).values()) == first
    assert "0.3" in Path("out/preprocessor_config.json").read_text()


def with_rows(rows, width=16):
    """A whole model whose tables are large, and whose tokenizer fills them."""
    weights = read(WHOLE)
    for name, each in weights.items():
        is_wide = "bias" not in name or "mm_projector" in name
        shape = [{ROWS: rows, 16: width if is_wide else 16}.get(size, size) for size in each.shape]
        weights[name] = np.resize(each.astype("f2"), shape)
    save(weights, f"{WHOLE}/model.safetensors")
    edit(f"{WHOLE}/config.json", vocab_size=rows, hidden_size=width, head_dim=width // 2)
    Path(WHOLE, "tokenizer.model").write_bytes(b"\n\x08\n\x06%06d" * rows % (*range(rows),))


@pytest.mark.usefixtures("small_units")
def test_it_resumes():
    with_rows(32000)
    options = {"target": "hf", "add": "clip"}
    interrupt(WHOLE, "out/", **options)
    assert streamvit.convert(WHOLE, "out/", **options).resumed_bytes
    streamvit.convert(WHOLE, "again/", **options)
    assert files_in("out") == files_in("again")


def test_the_tables_grow_in_bounded_memory():
    with_rows(32000, 2048)  # Each is 125 MiB.
    assert peak_mebibytes(WHOLE, "out/", "--add", "clip", "--target", "hf") < 100
    assert json.loads(Path("out/config.json").read_text())["text_config"]["vocab_size"] == 32064
