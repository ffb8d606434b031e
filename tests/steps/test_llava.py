"""LLaVA as its authors release it, against the function that their code computes."""

import json
import shlex
import shutil
import signal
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
from streamvit.cli.commands import app
from streamvit.errors import DamagedError
from streamvit.tokenizer.added_tokens import with_special_tokens
from tests.support import faults
from tests.support.batches import batch, files_in, statuses, write_jobs
from tests.support.checkpoints import assert_same, read, refusal, save, timm_vit, within
from tests.support.doubts import accepting
from tests.support.hub import serving_hub
from tests.support.llava import PICTURE, PROMPT, ROWS, Release, write_json
from tests.support.processes import peak_mebibytes

pytestmark = pytest.mark.slow

WHOLE = "llava-v1.5-7b"
TRAINED = "llava-lora/non_lora_trainables.bin"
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


def clip_config(part):
    return json.loads(Path("clip/config.json").read_text())[part]


def command(line):
    return CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)


def flags(options):
    return " ".join(f"--{name} {each}" for name, paths in options.items() for each in paths)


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
    assert command(f"verify {source} out/ --target hf {flags(options)}").exit_code == 0

    old, new = map(transformers.AutoTokenizer.from_pretrained, ["vicuna", "out"])
    assert new("a quick fox").input_ids == old("a quick fox").input_ids
    assert new.decode(new.encode(PROMPT)) == f"<s> {PROMPT}"
    assert (new.pad_token_id, new.eos_token_id, len(new)) == (ROWS + 1, 2, ROWS + 2)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_for_mindspore(form):
    source, options = FORMS[form]
    usual = {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
    edit("clip/config.json", vision_config=clip_config("vision_config") | usual)
    streamvit.convert(source, "out/", target="hf", **options)
    grown = read("out", target="mindspore")
    expected = {
        name: each[:ROWS] if each.shape[:1] == (320,) else each for name, each in grown.items()
    }
    assert_same(read(source, target="mindspore", **options), expected)


@pytest.mark.parametrize("how", [{"part": "vision"}, {"target": "open-clip"}])
def test_a_tower_in_another_form(released, how):
    edit("clip/config.json", text_config=clip_config("text_config") | {"hidden_act": "gelu"})
    streamvit.convert("clip", "other/", **how)
    streamvit.convert(WHOLE, "out/", target="hf", add="other")
    assert_computes(released)


def test_an_added_tower_is_dequantized_too(released):
    streamvit.convert("clip", "tower/", target="hf", part="vision")
    stored = {name: torch.tensor(each) for name, each in read("tower").items()}
    tower = deepcopy(released.tower)
    [name] = [each for each in stored if each.endswith("layers.0.mlp.fc1.weight")]
    codes = (stored[name] * 4).to(torch.float8_e4m3fn)
    tower.encoder.layers[0].mlp.fc1.weight.data = codes.float() / 4
    [path] = Path("tower").glob("*.safetensors")
    save_file(stored | {name: codes, f"{name}_scale": torch.tensor(0.25)}, path)
    assert "Add --dequantize" in refusal(WHOLE, target="hf", add="tower")
    streamvit.convert(WHOLE, "out/", target="hf", add="tower", dequantize=True, strict=True)
    assert_computes(released, tower=tower)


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


def test_a_stored_tower_under_other_names(released):
    tower = {f"eyes.{name}": each.numpy() for name, each in released.tower.state_dict().items()}
    save(read(WHOLE) | tower, "other.safetensors")
    renaming = {"eyes.": "model.vision_tower.vision_tower."}
    found = read("other.safetensors", target="hf", rename=renaming, heads=2)
    stored = {name.removeprefix("eyes."): each for name, each in tower.items()}
    assert_same(within("vision_tower.vision_model.", found), stored)


def test_what_was_trained_takes_the_place_of_the_base(released):
    language, path = deepcopy(released.language), "llava-projector/mm_projector.bin"
    language.model.embed_tokens.weight.data *= 2
    torch.save(
        torch.load(path) | {"model.embed_tokens.weight": language.model.embed_tokens.weight}, path
    )
    # Training may have quantized the base, which is stored plainly.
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
    warnings = accepting("image-token", WHOLE, target="hf", add="clip")[1].warnings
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
        (WHOLE, {}, f"run {WHOLE} OUTPUT --add hf://org/model --target hf"),
        ("vicuna", {"lora": "llava-lora"}, "OUTPUT --lora llava-lora --add hf://org/model"),
        ("llava-projector", {}, "run hf://lmsys/vicuna-7b-v1.5 OUTPUT --add llava-projector --add"),
        (
            "llava-projector",
            {"add": ["clip", "vicuna"]},
            "vicuna OUTPUT --add llava-projector --add clip",
        ),
        ("llava-lora", {}, "run hf://lmsys/vicuna-7b-v1.5 OUTPUT --lora llava-lora --add hf://org"),
        ("vicuna", {"add": ["llava-lora", "clip"]}, "Give it with --lora"),
        ("vicuna", {"add": "clip"}, "has no gap for clip"),
        (WHOLE, {"add": ["clip", "clip"]}, "give each part once"),
        (WHOLE, {"add": "vicuna"}, "vicuna gives neither"),
        ("clip", {"add": "llava-projector"}, "goes over a language model"),
    ],
)
def test_refusals(source, options, advice):
    assert advice in refusal(source, "out/", target="hf", **options)


@pytest.mark.parametrize(
    "line", [WHOLE, "vicuna --lora llava-lora", "llava-projector --add vicuna"]
)
def test_the_command_in_a_refusal_works(released, line, monkeypatch):
    refused = command(f"run {line} out/ --target hf")
    advised = refused.stderr.partition("run: streamvit ")[2].replace("OUTPUT", "out/")
    with serving_hub(monkeypatch, main="clip"):
        assert (refused.exit_code, command(advised).exit_code) == (2, 0)
    assert_computes(released, language=released.adapted if "lora" in line else None)


def test_an_adapter_over_a_whole_model_with_nothing_else_trained(released):
    torch.save({}, TRAINED)
    streamvit.convert(WHOLE, "out/", target="hf", add="clip", lora="llava-lora", strict=True)
    assert_computes(released, language=released.adapted)


def test_nothing_that_was_trained_is_lost_in_silence():
    options = {"target": "hf", "add": "clip", "lora": "llava-lora"}
    plan = streamvit.convert("vicuna", "out/", dry_run=True, **options).plan
    files = ["clip/pytorch_model.bin", TRAINED, "llava-lora/adapter_model.safetensors", "vicuna"]
    assert len(plan.sources) == sum(len(read(each)) for each in files)

    torch.save(torch.load(TRAINED) | {"base_model.model.model.gate": torch.ones(3)}, TRAINED)
    assert "'model.gate'" in refusal("vicuna", "out/", **options)
    Path(TRAINED).unlink()
    assert "lacks non_lora_trainables.bin" in refusal("vicuna", "out/", lora="llava-lora")


def test_a_name_from_the_config_stays_out_of_the_command():
    edit(f"{WHOLE}/config.json", mm_vision_tower="../x; rm -r y")
    assert refusal(WHOLE, "out/", target="hf").endswith("OUTPUT --add CLIP --target hf")


def test_another_tower_than_the_one_named():
    assert "tower is a CLIP" in refusal(WHOLE, target="hf", add=save(timm_vit()), heads=2)
    edit(f"{WHOLE}/config.json", mm_vision_tower="openai/clip-vit-large-patch14-336")
    assert (
        "image_size=8, so it is not" in accepting("wrong-tower", WHOLE, target="hf", add="clip")[0]
    )
    narrow = {"model.mm_projector.0.weight": torch.ones(16, 8)}
    torch.save(narrow, "llava-projector/mm_projector.bin")
    assert "width 8" in refusal("vicuna", target="hf", add=["llava-projector", "clip"])


def test_an_added_source_is_not_overwritten():
    assert "clip" in refusal(WHOLE, "clip/", target="hf", add="clip", overwrite=True)


def double(path, name):
    weights = torch.load(path)
    torch.save(weights | {name: weights[name] * 2}, path)


def test_verify_a_dry_run_and_a_batch():
    rest = "vicuna out/ --lora llava-lora --add clip --target hf"
    assert command(f"run {rest} --dry-run").exit_code == 0
    assert not Path("out").exists()
    write_jobs([{"source": "vicuna", "output": "out/", "target": "hf", **FORMS["lora"][1]}])
    assert [statuses(batch())["out/"] for _ in range(2)] == ["converted", "skipped"]

    for change, verdict in [
        (lambda: double("clip/pytorch_model.bin", "vision_model.pre_layrnorm.bias"), 1),
        (lambda: double(TRAINED, "base_model.model.model.mm_projector.2.bias"), 1),
        (lambda: edit("clip/preprocessor_config.json", image_std=[0.3] * 3), None),
        (lambda: edit("llava-lora/config.json", mm_vision_select_layer=-1), None),
    ]:
        before = files_in("out")
        change()
        assert verdict is None or command(f"verify {rest}").exit_code == verdict
        assert statuses(batch()) == {"out/": "converted"}
        assert files_in("out") != before


def with_rows(rows, width=16, folder=WHOLE):
    """A model whose tables are large, and whose tokenizer fills them."""
    weights = read(folder)
    for name, each in weights.items():
        is_wide = "bias" not in name or "mm_projector" in name
        shape = [{ROWS: rows, 16: width if is_wide else 16}.get(size, size) for size in each.shape]
        weights[name] = np.resize(each.astype("f2"), shape)
    save(weights, f"{folder}/model.safetensors")
    for each in (folder, "llava-projector", "llava-lora"):
        edit(f"{each}/config.json", vocab_size=rows, hidden_size=width, head_dim=width // 2)
    Path(folder, "tokenizer.model").write_bytes(b"\n\x08\n\x06%06d" * rows % (*range(rows),))


@pytest.mark.usefixtures("small_units")
@pytest.mark.parametrize("form", FORMS)
def test_it_resumes_after_a_kill(form):
    source, options = FORMS[form]
    with_rows(8000, folder=source)
    job = {"source": source, "target": "hf", "threads": 1, **options}

    steps = faults.steps_of(job | {"output": "unbroken/"})
    writes = [number for number, name in enumerate(steps) if name == "pwrite"]
    status = faults.run_with("kill", writes[len(writes) // 2], job | {"output": "out/"})
    assert status == -signal.SIGKILL
    assert streamvit.convert(**job, output="out/").bytes_resumed
    assert files_in("out") == files_in("unbroken")


def test_the_tables_grow_in_bounded_memory():
    with_rows(32000, 2048)  # Each is 125 MiB.
    assert peak_mebibytes(WHOLE, "out/", "--add", "clip", "--target", "hf") < 100
    assert json.loads(Path("out/config.json").read_text())["text_config"]["vocab_size"] == 32064


def test_no_credential_in_the_name_of_the_tower_is_shown():
    edit(f"{WHOLE}/config.json", mm_vision_tower="https://me:PRIVATE@host.invalid/t?key=PRIVATE")
    said = [refusal(WHOLE, target="hf"), *streamvit.convert(WHOLE, "out/", add="clip").notes]
    assert ("".join(said).count("host.invalid/t"), "PRIVATE" in "".join(said)) == (2, False)
