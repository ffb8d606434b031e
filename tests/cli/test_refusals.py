"""The form of a refusal."""

import numpy as np
import pytest

from tests.support.bad_files import ONNX, POINTER, cut, only_text, shards_in, written
from tests.support.checkpoints import filled, llava, save, snapshot, without
from tests.support.processes import streamvit as command
from tests.support.quantized import quantized_llava

pytestmark = pytest.mark.slow

WEIGHTS = filled({"weight": (3, 4), "bias": (3,), "scalar": ()})
ONES = np.ones(8, np.float32)
TOWER = "vision_tower.vision_model."


SIGLIP = without(llava(), "class_embedding", "pre_layrnorm") | filled(
    {f"{TOWER}embeddings.patch_embedding.bias": (8,)}
)


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (lambda: written(POINTER), "", "git lfs pull"),
        (lambda: cut(save(WEIGHTS)), "", "truncated"),
        (lambda: shards_in("torch")[0].unlink() or "in", "", "missing"),
        (lambda: save({"x": np.array([1, 70_000], "f4")}), "--dtype fp16", "bfloat16"),
        (lambda: save(llava() | {"stray": ONES}), "--target hf", "--unmapped"),
        (lambda: save(SIGLIP), "--target mindspore", "MindNLP"),
        (lambda: save(quantized_llava("GPTQ")), "--target mindspore", "GPTQ"),
        (lambda: written(ONNX), "", "ONNX"),
        (lambda: written(b"older", "out.ckpt") and save(WEIGHTS), "", "--overwrite"),
    ],
    ids=only_text,
)
def test_the_command_exits_with_2_and_one_message_and_leaves_nothing(make, options, cause):
    source = make()
    before = snapshot()
    result = command("run", source, "out.ckpt", *options.split())
    assert (result.returncode, result.stdout) == (2, "")
    [message] = result.stderr.splitlines()
    assert cause in message
    assert snapshot() == before
