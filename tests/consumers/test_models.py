"""Whole models, saved by transformers and loaded by MindSpore and by transformers again."""

import shutil
from pathlib import Path

import ml_dtypes
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import streamvit
from tests.support import expected
from tests.support.checkpoints import LAYOUTS, assert_same, in_layout, llava, save_shards
from tests.support.frameworks import from_torch, load_in_mindspore
from tests.support.models import download

pytestmark = pytest.mark.slow

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMAGE_TOKEN = 3


def new_llava(text_config):
    torch.manual_seed(0)
    vision_config = transformers.CLIPVisionConfig(
        hidden_size=16,
        intermediate_size=64,
        num_hidden_layers=3,
        num_attention_heads=2,
        image_size=8,
        patch_size=4,
    )
    config = transformers.LlavaConfig(
        vision_config=vision_config,
        text_config=text_config,
        image_token_index=IMAGE_TOKEN,
        tie_word_embeddings=text_config.tie_word_embeddings,
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    for parameter in model.parameters():  # Fresh norms and biases are all alike.
        parameter.data.normal_(0, 0.2)
    return model


def layout_a(model):
    state = {name: from_torch(tensor) for name, tensor in model.state_dict().items()}
    return in_layout(state, "A", given_in="C")


def logits(model_class, folder, **inputs):
    model, problems = model_class.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values())
    # Weights are mapped in place, and the last bits of a product depend on their alignment.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model(**inputs).logits


def assert_same_logits(model_class, source, output, **inputs):
    shutil.copy(Path(source, "config.json"), output)
    before = logits(model_class, source, **inputs)
    assert before.std() > 0.1
    assert torch.equal(logits(model_class, output, **inputs), before)


def assert_there_and_back(model, **save_options):
    model.save_pretrained("saved", **save_options)
    streamvit.convert("saved", "out.ckpt", target="mindspore")
    assert_same(load_in_mindspore("out.ckpt"), expected.mindformers_llava(layout_a(model)))

    report = streamvit.convert("out.ckpt", "back/", target="hf", max_shard_size="100MB")
    assert "No config was written" in report.notes[0]
    inputs = {
        "input_ids": torch.tensor([[1, *[IMAGE_TOKEN] * 4, 17, 25, 9]]),
        "pixel_values": torch.randn(1, 3, 8, 8).to(model.dtype),
    }
    assert_same_logits(type(model), "saved", "back", **inputs)


@pytest.mark.parametrize("config", [None, {"tie_word_embeddings": False}])
@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_with_q_k_and_v_in_different_shards(layout, dtype, config):
    source = save_shards(in_layout(llava(dtype), layout), config=config)
    report = streamvit.convert(source, "out.ckpt", target="mindspore")
    assert_same(load_in_mindspore("out.ckpt"), expected.mindformers_llava(llava(dtype)))
    assert (report.fused, report.tensors_read - report.tensors_written) == (6, 12)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("original_format", [False, True])
def test_a_llava_that_transformers_saved(original_format, tied):
    text_config = transformers.LlamaConfig(
        vocab_size=40,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=tied,
    )
    model = new_llava(text_config)
    assert_there_and_back(model, max_shard_size="20KB", save_original_format=original_format)


@pytest.mark.network
def test_smollm():
    source = download(SMOLLM)
    state = transformers.LlamaForCausalLM.from_pretrained(source).state_dict()
    report = streamvit.convert(source, "out.ckpt", target="mindspore")
    weights = {name: from_torch(tensor) for name, tensor in state.items()}
    assert_same(load_in_mindspore("out.ckpt"), expected.mindformers_llama(weights))
    assert list(report.generated) == ["lm_head.weight"]


@pytest.mark.network
def test_a_llava_around_smollm():
    language_model = transformers.LlamaForCausalLM.from_pretrained(download(SMOLLM))
    model = new_llava(language_model.config).to(torch.bfloat16)
    model.model.language_model.load_state_dict(language_model.model.state_dict())
    assert_there_and_back(model, max_shard_size="100MB")


@pytest.mark.network
@pytest.mark.parametrize("format", ["safetensors", "torch"])
def test_vit_base_keeps_its_names(format):
    source = download("google/vit-base-patch16-224")
    streamvit.convert(source, "out.ckpt")
    assert_same(load_in_mindspore("out.ckpt"), load_file(source / "model.safetensors"))

    streamvit.convert("out.ckpt", "back/", format=format, max_shard_size="100MB")
    image = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    assert_same_logits(transformers.ViTForImageClassification, source, "back", pixel_values=image)
