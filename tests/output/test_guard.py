"""What --overwrite never replaces: an adapter, and anything that the run reads."""

import shutil
from pathlib import Path

import pytest

import streamvit
from streamvit.jobs.convert import convert
from streamvit.options import parse_options
from tests.support.batches import batch, files_in, statuses, write_jobs
from tests.support.checkpoints import assert_same, read, refusal, save
from tests.support.folders import WEIGHTS, adapter_folder, model_folder, put

TOKENIZER = {"tokenizer.json": {"of": "the base"}}
BESIDE = {"accept": ["other-files"], "overwrite": True}


def refused_for(cause, source, output, **options):
    """With or without --overwrite, which is therefore never advised."""
    for overwrite in (False, True):
        message = refusal(source, output, **options | {"overwrite": overwrite})
        assert cause in message
        assert "--overwrite" not in message


def mlx_adapter(folder):
    for name in ("adapters", "0000100_adapters"):
        save(WEIGHTS, f"{folder}/{name}.safetensors")
    return put(folder, {"adapter_config.json": {"lora_parameters": {"scale": 20}}})


@pytest.mark.parametrize("make", [adapter_folder, mlx_adapter])
@pytest.mark.parametrize("format", ["safetensors", "torch"])
def test_an_adapter_outlasts_the_models_that_are_written_beside_it(make, format):
    before = files_in(make("out"))
    for _ in range(2):
        streamvit.convert(model_folder(), "out/", format=format, **BESIDE)
    assert before.items() < files_in("out").items()


@pytest.mark.parametrize("make", [adapter_folder, mlx_adapter])
def test_no_file_of_an_adapter_can_be_the_output(make):
    for path in Path(make("out")).iterdir():
        refused_for("part of an adapter", model_folder(), path, format="safetensors")


def test_the_tokenizer_that_was_saved_with_an_adapter_is_part_of_it():
    adapter_folder("out", {"tokenizer.json": {"of": "the adapter"}})
    refused_for("tokenizer.json is part of an adapter", model_folder(files=TOKENIZER), "out/")


def test_an_adapter_is_replaced_only_by_its_equal():
    streamvit.convert(adapter_folder(files=TOKENIZER), "out/", dtype="fp16")
    assert "--overwrite" in refusal("adapter", "out/", dtype="fp16")
    streamvit.convert("adapter", "out/", dtype="fp16", overwrite=True, strict=True)
    refused_for("move the adapter away", adapter_folder(times=2), "out/", dtype="fp16")
    Path("out").rename("older")
    streamvit.convert("adapter", "out/", dtype="fp16")


def test_an_adapter_replaces_no_model():
    before = files_in(model_folder("out"))
    assert "also holds 'model.safetensors'" in refusal(adapter_folder(), "out/", overwrite=True)
    streamvit.convert("adapter", "out/", **BESIDE)
    assert before.items() < files_in("out").items()


def test_an_adapter_that_a_trainer_saves_during_the_run_stays():
    options = parse_options({"overwrite": True})
    with pytest.raises(streamvit.Error, match="part of an adapter"):
        convert(adapter_folder(), "out/", options, lambda _: adapter_folder("out", times=2))
    assert_same(read("out"), read(adapter_folder("expected", times=2)))


def test_a_batch_knows_its_own_adapter_and_replaces_none():
    write_jobs([{"source": adapter_folder(), "output": "out/", "overwrite": True}])
    assert [statuses(batch())["out/"] for _ in range(2)] == ["converted", "skipped"]
    before = files_in("out")
    adapter_folder(times=2)
    assert "part of an adapter" in batch()["jobs"][0]["error"]
    assert files_in("out") == before


@pytest.mark.parametrize(
    ("output", "options"),
    [
        ("base/tokenizer.json", {}),
        ("base/config.json", {}),
        ("other/", {"config": "other"}),
        ("other/config.json", {"config": "other"}),
        ("other/vocab.txt", {"config": "other/config.json"}),
        ("adapter/vocab.txt", {"lora": "adapter"}),
        ("adapter/vocab.txt", {"lora": "adapter/adapter_model.safetensors"}),
        ("other/", {"like": "other"}),
        ("other/vocab.txt", {"like": "other"}),
        ("other/model.safetensors", {"like": "other/model.safetensors"}),
        ("alias/", {"like": "other"}),
    ],
)
def test_no_input_is_replaced(output, options):
    model_folder("other", {"vocab.txt": "a"})
    adapter_folder(files={"vocab.txt": "a"})
    Path("alias").symlink_to("other")
    source = model_folder(files=TOKENIZER)
    refused_for("another input", source, output, format="safetensors", **options)


RECIPE = {"rules.toml": '[rewrite]\n"layer.weight" = "w"\n'}


def test_nor_is_a_recipe():
    options = {"recipe": f"{put('.', RECIPE)}/rules.toml", "unmapped": "keep"}
    refused_for("another input", model_folder(), "rules.toml", format="safetensors", **options)


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("base/tokenizer.json", {}),
        ("other/vocab.txt", {"config": "other"}),
        ("other/model.safetensors", {"like": "other"}),
        ("rules.toml", {"recipe": "rules.toml", "unmapped": "keep"}),
    ],
)
def test_nor_is_what_another_job_of_the_batch_reads(path, options):
    model_folder("other", {"vocab.txt": "a"})
    put(".", RECIPE)
    writer = {"source": str(save(WEIGHTS)), "output": path, "format": "npz", "overwrite": True}
    write_jobs([writer, {"source": model_folder(files=TOKENIZER), "output": "b.pth", **options}])
    refused, done = batch()["jobs"]
    assert ("which the job for b.pth reads" in refused["error"], done["error"]) == (True, None)


def test_an_input_may_lie_in_the_outputs_folder_if_it_stays():
    streamvit.convert(model_folder(), "out/")
    shutil.copy("base/model.safetensors", "out/pattern.safetensors")
    streamvit.convert("base", "out/", like="out/pattern.safetensors", overwrite=True)
    assert_same(read("out/pattern.safetensors"), WEIGHTS)


@pytest.mark.conda
def test_the_same_holds_in_a_bucket(s3):
    def refused(cause, *job, **options):
        assert cause in refusal(*job, overwrite=True, **options)

    there = s3.put(Path(model_folder("other", {"vocab.txt": "a"})))
    trained = s3.put(Path(adapter_folder("trained", times=2)))
    source, before = model_folder(files=TOKENIZER), s3.files()
    refused("another input", source, f"{there}/", config=there)
    refused("another input", source, f"{there}/", like=there)
    refused("another input", there, f"{there}/vocab.txt", format="safetensors")
    refused("part of an adapter", adapter_folder(), f"{trained}/")
    refused("--accept other-files", source, f"{trained}/")
    streamvit.convert("trained", s3.address("copy/"))
    streamvit.convert("trained", s3.address("copy/"), overwrite=True)
    streamvit.convert(source, f"{trained}/", **BESIDE)
    assert before.items() < s3.files().items()
