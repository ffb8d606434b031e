"""Real llama.cpp runs what we write, and computes what transformers does."""

import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

import streamvit
from tests.support import families, llama_cpp
from tests.support.adapters import adapted
from tests.support.gguf import LANGUAGES, add_tokenizer, language, qwen2_5_vl, tensors_in
from tests.support.models import assert_close
from tests.support.transformers import IMAGE_TOKEN, VISION, WORDS, edit_config, folder_of

pytestmark = pytest.mark.conda

LIBRARY = llama_cpp.HOME
_STATISTICS = '{"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25], "size": %s}'


@pytest.mark.parametrize("name", LANGUAGES)
def test_the_logits_of_a_language_model(name):
    model = language(name)
    streamvit.convert(folder_of(model), "out.gguf")
    # ggml looks GELU up in a table of float16.
    tolerance = 5e-3 if "gemma" in name else 1e-4
    assert_close(llama_cpp.logits("out.gguf", WORDS), model(WORDS).logits, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.02), ("bfloat16", 0.1)])
def test_halves_in_splits_with_an_adapter(dtype, tolerance):
    base = folder_of(model := language("qwen2"))
    expected = adapted(model)(WORDS).logits
    report = streamvit.convert(base, "out.gguf", lora="adapter", dtype=dtype, max_shard_size=20_000)
    assert len(report.files) > 1
    assert_close(llama_cpp.logits(min(report.files), WORDS), expected, tolerance)


def _llava(tower, text, **settings):
    parts = {"vision_config": families.tower(tower), "text_config": LANGUAGES[text]}
    fields = {"image_token_index": IMAGE_TOKEN, **settings}
    return families.build("LlavaForConditionalGeneration", **parts, **fields)


def _with_the_class_token_last(model):
    """As llama.cpp has it: the token follows the patches, and the positions do not move."""
    layer = model.model.vision_tower.embeddings

    def forward(pixel_values, **options):
        patches = layer.patch_embedding(pixel_values).flatten(2).transpose(1, 2)
        tokens = torch.cat([patches, layer.class_embedding.expand(1, 1, -1)], dim=1)
        return tokens + layer.position_embedding.weight

    layer.forward = forward


def _gemma3():
    vision = families.tower("siglip_vision_model", image_size=16)
    parts = {"vision_config": vision, "text_config": LANGUAGES["gemma3_text"]}
    fields = {"image_token_index": IMAGE_TOKEN, "mm_tokens_per_image": 4}
    return families.build("Gemma3ForConditionalGeneration", **parts, **fields)


def _features(model, pixels):
    side = pixels.shape[-1]
    if model.config.model_type == "smolvlm":
        found = model.get_image_features(pixels[None])
    elif model.config.model_type == "qwen2_5_vl":
        pairs = side // 28
        cut = pixels.expand(2, -1, -1, -1).reshape(2, 3, pairs, 2, 14, pairs, 2, 14)
        flat = cut.permute(2, 5, 3, 6, 1, 0, 4, 7).reshape(4 * pairs**2, -1)
        found = model.get_image_features(flat, torch.tensor([[1, 2 * pairs, 2 * pairs]]))
    else:
        found = model.get_image_features(pixels)
    return found.pooler_output[0].flatten()


# Each with the side of its picture. Qwen's is larger than a window of its attention.
VLMS = {
    "llava with CLIP": (lambda: _llava("clip_vision_model", "llama"), VISION["image_size"]),
    "llava with SigLIP": (
        lambda: _llava(
            "siglip_vision_model",
            "qwen2",
            vision_feature_layer=-1,
            vision_feature_select_strategy="full",
        ),
        VISION["image_size"],
    ),
    "smolvlm": (families.smolvlm, VISION["image_size"]),
    "gemma3": (_gemma3, 16),
    "qwen2_5_vl": (qwen2_5_vl, 168),
}


@pytest.mark.parametrize("name", VLMS)
def test_the_embeddings_of_a_picture_and_the_logits_of_a_text(name, tmp_path):
    make, side = VLMS[name]
    folder = folder_of(model := make())
    add_tokenizer(folder)
    size = f'{{"longest_edge": {side}}}' if name == "smolvlm" else side
    (tmp_path / folder / "preprocessor_config.json").write_text(_STATISTICS % size)
    report = streamvit.convert(folder, "out.gguf")
    assert ("class token" in str(report.warnings)) == ("CLIP" in name)
    if "CLIP" in name:
        _with_the_class_token_last(model)

    picture = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    scaled = (picture / 255 - [0.4, 0.5, 0.6]) / [0.2, 0.3, 0.25]
    expected = _features(model, torch.from_numpy(scaled).float().permute(2, 0, 1)[None])
    # SmolVLM also sees the picture as its own one tile.
    for found in llama_cpp.embeddings("out.gguf", picture).reshape(-1, len(expected)):
        assert_close(found / expected.abs().max(), expected / expected.abs().max(), 3e-3)
    assert_close(llama_cpp.logits("out.gguf", WORDS), model(input_ids=WORDS).logits, 5e-3)


def assert_as_llama_quantize(source, mix):
    streamvit.convert(source, "ours.gguf", quantize=mix, ggml=LIBRARY, overwrite=True)
    llama_cpp.run("llama-quantize", "whole.gguf", "theirs.gguf", mix, 2)
    ours, theirs = tensors_in("ours.gguf"), tensors_in("theirs.gguf")
    assert {name: each[0] for name, each in ours.items()} == {n: t[0] for n, t in theirs.items()}
    assert [name for name in ours if ours[name] != theirs[name]] == []


_WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 9}
_WIDE |= {"num_attention_heads": 4, "num_key_value_heads": 1}
_EXPERTS = _WIDE | {"num_hidden_layers": 2, "num_local_experts": 8}
_MIXES = ["q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_0", "q4_k_m", "q4_k_s", "q4_0"]


@pytest.mark.parametrize(
    ("name", "settings", "mixes"),
    [
        ("llama", _WIDE, _MIXES),
        ("llama", _WIDE | {"intermediate_size": 96}, ["q4_k_m", "q5_k_m"]),
        ("llama", {"hidden_size": 64, "num_hidden_layers": 80}, ["q4_k_m"]),
        ("gemma3_text", _WIDE | {"num_hidden_layers": 2}, ["q4_k_m", "q4_0"]),
        ("phi3", _WIDE, ["q4_k_m", "q4_k_s", "q5_k_m"]),
        ("mixtral", _EXPERTS, ["q4_k_m", "q8_0"]),
        ("qwen3_moe", _WIDE | {"moe_intermediate_size": 32}, ["q4_k_m"]),
    ],
)
def test_each_tensor_is_quantized_as_by_llama_quantize(name, settings, mixes):
    source = folder_of(language(name, **settings).bfloat16())
    streamvit.convert(source, "whole.gguf")
    for mix in mixes:
        assert_as_llama_quantize(source, mix)


def _real(name):
    return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])


@pytest.mark.network
def test_the_real_smollm2_is_quantized_as_by_llama_quantize():
    source = _real("HuggingFaceTB/SmolLM2-135M-Instruct")
    streamvit.convert(source, "whole.gguf", strict=True)
    for mix in ("q8_0", "q4_0", "q4_k_m"):
        assert_as_llama_quantize(source, mix)
    asked = ["-p", "What is the capital of France?", "-n", 10, "--temp", 0, "--single-turn"]
    assert "Paris" in llama_cpp.run("llama-completion", "-m", "ours.gguf", *asked)


@pytest.mark.network
def test_the_real_smolvlm_describes_a_picture():
    shutil.copytree(_real("HuggingFaceTB/SmolVLM-256M-Instruct"), "in")
    # With one tile in the place of sixteen, and in float32, it takes the least time.
    edit_config("in", lambda it: it | {"do_image_splitting": False}, "preprocessor_config.json")
    streamvit.convert("in", "out.gguf", dtype="float32")
    picture = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(picture).ellipse((96, 96, 416, 416), "red")
    picture.save("circle.png")
    files = ["-m", "out.gguf", "--mmproj", "mmproj-out.gguf", "--image", "circle.png"]
    asked = ["-p", "Describe the picture.", "-n", 16, "--temp", 0, "--no-warmup"]
    words = llama_cpp.run("llama-mtmd-cli", *files, *asked).lower()
    assert "red" in words
    assert any(each in words for each in ("circle", "circular", "round"))
