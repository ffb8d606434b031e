"""Folders of `--target hf` compute the same in MindNLP, on MindSpore, as the source on torch.

MindNLP needs transformers 4 and NumPy 1, so it has an environment of its own: see the Makefile.
"""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import streamvit
from tests.support import families
from tests.support.models import assert_close, images, saved
from tests.support.transformers import IMAGE_TOKEN, WORDS

pytestmark = pytest.mark.mindnlp

PYTHON = Path(__file__).parents[2] / ".venv-mindnlp/bin/python"
# Unless it is given an endpoint, MindNLP sets a third party's mirror of the Hub.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_ENDPOINT": "http://127.0.0.1:9"}

MODELS = {
    "llava": lambda: families.llava("clip_vision_model", "llama"),
    "llava-qwen2": lambda: families.llava("clip_vision_model", "qwen2"),
    "qwen2": lambda: families.language("qwen2"),
    "qwen3": lambda: families.language("qwen3"),
}
# Each model as a trainer saves it, and those that `--target mindspore` holds as its files too.
CASES = [f"{name}.pth" for name in MODELS] + ["llava.ckpt", "qwen2.ckpt"]


def inputs_for(model):
    if model.config.model_type != "llava":
        return {"input_ids": WORDS}
    ids = torch.cat([WORDS[:, :1], torch.full((1, 4), IMAGE_TOKEN), WORDS[:, 1:]], dim=1)
    return {"input_ids": ids, "pixel_values": images(8)[:1]}


def prepare(source):
    """Convert the model, write its inputs beside the folder, and give its logits on torch."""
    model, base = MODELS[source.stem](), f"{source}-base"
    model.config.save_pretrained(base)
    weights = saved(model, source.with_suffix(".pth"))
    if source.suffix == ".ckpt":
        streamvit.convert(weights, source, target="mindspore", config=base)
    streamvit.convert(source, f"{source}-hf/", target="hf", config=base, strict=True)
    inputs = inputs_for(model)
    np.savez(f"{source}-hf.npz", **inputs)
    return model(**inputs).logits


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """All the cases share one process, since MindNLP is slow to import."""
    work = tmp_path_factory.mktemp("mindnlp")
    expected = {case: prepare(work / case) for case in CASES}
    command = [PYTHON, Path(__file__).with_name("mindnlp_forward.py")]
    command += [f"{case}-hf" for case in CASES]
    subprocess.run(command, cwd=work, env=os.environ | OFFLINE, check=True, timeout=600)
    return work, expected


@pytest.mark.parametrize("case", CASES)
def test_mindnlp_loads_the_folder_and_gives_the_same_logits(results, case):
    work, expected = results
    loading = json.loads((work / f"{case}-hf.json").read_text())
    assert loading["missing_keys"] == loading["unexpected_keys"] == loading["mismatched_keys"] == []
    assert_close(torch.from_numpy(np.load(work / f"{case}-hf.npy")), expected[case])
