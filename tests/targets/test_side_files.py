"""What is copied beside the weights, and what goes with an older checkpoint."""

import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import streamvit
from tests.support import processes
from tests.support.checkpoints import save, timm_vit
from tests.support.transformers import (
    config_in,
    edit_config,
    folder_of,
    new_language_model,
    new_vit,
)

pytestmark = pytest.mark.slow


SIDE_FILES = ["tekken.json", "LICENSE", "1_Pooling/config.json", "modules.json", "modeling_x.py"]


@pytest.mark.parametrize("has_own_code", [False, True])
def test_each_side_file_is_copied_or_named(has_own_code):
    folder_of(new_language_model())
    edit_config(
        "in", lambda config: config | {"auto_map": {"A": "modeling_x.X"} if has_own_code else {}}
    )
    others = ["README.md", "optimizer.pt", "adapter_config.json", "runs/log"]
    for name in SIDE_FILES + others:
        Path("in", name).parent.mkdir(exist_ok=True)
        Path("in", name).write_text(name)
    Path("in/modules.json").write_text('[{"path": "1_Pooling"}]')
    fates = streamvit.convert("in", "out/", dtype="bf16").side_files
    assert fates.keys() == set(os.listdir("in")) - {"model.safetensors"}
    for name in SIDE_FILES + others:
        is_copied = name in SIDE_FILES and (has_own_code or not name.endswith(".py"))
        assert (fates[name.partition("/")[0]] == "copied") == is_copied
        assert Path("out", name).exists() == is_copied
        assert not is_copied or Path("out", name).read_text() == Path("in", name).read_text()
    assert set(streamvit.convert("in", "out.pth").side_files) == set(fates)
    Path("out/1_Pooling/config.json").write_text("other")
    result = processes.streamvit("verify", "in", "out/", "--dtype", "bf16")
    assert (result.returncode, "1_Pooling/config.json is not as" in result.stdout) == (1, True)


def test_an_adapter_stays_an_adapter():
    weights = {
        f"base_model.model.q_proj.lora_{each}.weight": np.ones((2, 2), "f4") for each in "AB"
    }
    save(weights, "in/adapter_model.safetensors")
    Path("in/adapter_config.json").write_text('{"r": 2, "peft_type": "LORA"}')
    streamvit.convert("in", "out/", dtype="fp16", strict=True)
    assert sorted(os.listdir("out")) == sorted(os.listdir("in"))
    assert config_in("out", "adapter_config.json") == config_in("in", "adapter_config.json")
    assert load_file("out/adapter_model.safetensors").keys() == weights.keys()


def test_nothing_stale_stays_and_verify_would_see_it():
    folder_of(new_language_model())
    Path("in/tokenizer.json").write_text("{}")
    streamvit.convert("in", "out/")
    mine = {"notes.txt", "LICENSE", "params.json", "processing_x.py", "adapter_model.safetensors"}
    for name in mine:
        Path("out", name).write_text("mine")
    Path("out/01_Data").mkdir()
    report = streamvit.convert(save(timm_vit()), "out/", overwrite=True)
    assert set(os.listdir("out")) == {*mine, "01_Data", *(Path(each).name for each in report.files)}
    assert "'config.json', 'generation_config.json', 'tokenizer.json'" in report.warnings[0]
    assert processes.streamvit("verify", "in.safetensors", "out/").returncode == 0
    Path("out/tokenizer.json").write_text("{}")
    result = processes.streamvit("verify", "in.safetensors", "out/")
    assert (result.returncode, "tokenizer.json is left from" in result.stdout) == (1, True)


def test_the_code_and_the_modules_of_an_older_checkpoint_go_with_it():
    edit_config(folder_of(new_vit()), lambda old: old | {"auto_map": {"A": "modeling_x.X"}})
    Path("in/1_Pooling").mkdir()
    for name in ("modeling_x.py", "1_Pooling/config.json", "modules.json"):
        Path("in", name).write_text('[{"path": "1_Pooling"}]')
    for source in ("in", "in", folder_of(new_vit(), "plain")):
        report = streamvit.convert(source, "out/", overwrite=True, strict=True)
    assert set(os.listdir("out")) == {Path(each).name for each in report.files}
