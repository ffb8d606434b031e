"""An adapter that lies only in a trainer's ranks is joined as a model is, and merged."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import streamvit
from tests.support import adapters
from tests.support.checkpoints import refusal
from tests.support.gguf import language
from tests.support.models import assert_close, frozen
from tests.support.transformers import WORDS, loaded_as_it_says

pytestmark = pytest.mark.slow


def logits_of(folder):
    """What peft computes with the weights that the live ranks had."""
    import peft

    config = peft.LoraConfig.from_pretrained(folder)
    model = peft.get_peft_model(loaded_as_it_says("base"), config)
    assert not model.load_state_dict(torch.load(f"{folder}.truth"), strict=False).unexpected_keys
    return frozen(model)(WORDS).logits


def assert_merges(adapter, truth):
    report = streamvit.convert("base", "out/", lora=adapter, strict=True, overwrite=True)
    assert_close(loaded_as_it_says()(WORDS).logits, logits_of(truth), 1e-4)
    return report


def test_an_adapter_in_each_trainers_ranks():
    """One test, since the ranks take long to start."""
    language("qwen3_moe", tie_word_embeddings=True).save_pretrained("base")
    script = Path(adapters.__file__).with_name("adapter_trainers.py")
    # Without -P, the transformers.py beside it would hide the library.
    subprocess.run([sys.executable, "-P", script, "."], check=True, timeout=600)

    for adapter in ("fsdp", "fsdp/pytorch_model_fsdp_0", "zero2", "zero3/global_step1"):
        report = assert_merges(adapter, truth=adapter.partition("/")[0])
    assert any("Joined the float32 weights of 2 ranks" in note for note in report.notes)

    shutil.copy("stub/adapter_model.safetensors", "zero3")
    assert any("without gathering" in note for note in assert_merges("zero3", "zero3").notes)
    assert "is a stub" in refusal("base", lora="stub")

    for folder in ("fsdp", "zero3"):
        streamvit.convert(folder, f"joined-{folder}/")
        assert_merges(f"joined-{folder}", truth=folder)

    Path("fsdp/adapter_config.json").unlink()
    assert "LoraConfig.save_pretrained" in refusal("base", lora="fsdp")
