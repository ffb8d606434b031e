"""A GGUF as the source."""

import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
import transformers
from typer.testing import CliRunner

import streamvit
from streamvit.cli.commands import app
from streamvit.jobs.inspect import inspect
from streamvit.options import Options
from tests.support import families
from tests.support.checkpoints import assert_same, read, refusal
from tests.support.doubts import accepting
from tests.support.gguf import LANGUAGES, language, with_keys, written_by_the_library
from tests.support.models import assert_close
from tests.support.transformers import WORDS, config_in, folder_of, loaded_as_it_says


@pytest.mark.parametrize("name", LANGUAGES)
def test_it_goes_back_to_the_same_model(name):
    """llama.cpp's own logits show that the way there is right."""
    model = language(name)
    streamvit.convert(folder_of(model), "m.gguf")
    streamvit.convert("m.gguf", "out/")
    assert_close(loaded_as_it_says()(WORDS).logits, model(WORDS).logits, 1e-4)


@pytest.mark.parametrize(
    ("there", "back", "expected"),
    [
        ({"dtype": "bf16"}, {}, "bfloat16"),
        ({"dtype": "bf16"}, {"dtype": "fp16"}, "float16"),
        ({"quantize": "q8_0"}, {"dequantize": True}, "float32"),
    ],
)
def test_the_config_has_the_dtype_of_the_matrices(there, back, expected):
    streamvit.convert(folder_of(language("llama")), "m.gguf", **there)
    streamvit.convert("m.gguf", "out/", **back)
    assert config_in("out")["dtype"] == expected


def test_a_rope_strength_is_a_doubt_unless_it_goes_with_long_factors():
    streamvit.convert(folder_of(language("phi3, longrope")), "long.gguf")
    assert "attn_factor" not in str(streamvit.convert("long.gguf", "out/").warnings)
    streamvit.convert(folder_of(language("llama"), "plain"), "m.gguf")
    source = with_keys("m.gguf", {"llama.rope.scaling.attn_factor": 1.2})
    assert "attn_factor" in accepting("lost-settings", source, "back/")[0]


def test_a_key_of_another_architecture_is_a_doubt():
    streamvit.convert(folder_of(language("llama")), "m.gguf")
    source = with_keys("m.gguf", {"llama.final_logit_softcapping": 30.0})
    assert "final_logit_softcapping" in accepting("lost-settings", source, "back/")[0]


def test_its_names_without_its_architecture_are_a_doubt():
    streamvit.convert(folder_of(language("qwen2")), "m.gguf")
    streamvit.convert("m.gguf", "bare.safetensors")
    said, _ = accepting("row-order", "bare.safetensors", "guess.safetensors", target="hf", heads=4)
    assert "wrong for a Qwen2" in said
    assert not streamvit.convert("bare.safetensors", "out/", target="hf", config="in").warnings
    assert_same(read("out"), read("in"))


def test_a_quantized_one_needs_dequantize_and_then_has_the_values_that_its_library_gives():
    streamvit.convert(folder_of(language("qwen3")), "m.gguf", quantize="q4_0")
    assert "Add --dequantize" in refusal("m.gguf", "out/")
    expected = {
        each.name: gguf.dequantize(each.data, each.tensor_type)
        for each in gguf.GGUFReader("m.gguf").tensors
    }
    assert_same(read("m.gguf", dequantize=True, dtype="float32"), expected)
    streamvit.convert("m.gguf", "out/", dequantize=True)
    assert isinstance(loaded_as_it_says(), transformers.Qwen3ForCausalLM)


@pytest.mark.parametrize("kind", ["Q4_K", "Q5_K", "Q6_K", "Q2_K", "Q5_1", "IQ4_NL"])
def test_the_blocks_that_others_write_are_decoded(kind):
    kind = gguf.GGMLQuantizationType[kind]
    stored = np.random.default_rng(0).integers(0, 60, (5, 2 * gguf.GGML_QUANT_SIZES[kind][1]), "u1")
    written_by_the_library("m.gguf", {"w": (stored, kind)}, alignment=64)
    [tensor] = streamvit.stream("m.gguf", dequantize=True, dtype="float32")
    np.testing.assert_array_equal(tensor[1:, 9:].numpy(), gguf.dequantize(stored, kind)[1:, 9:])


def test_any_split_gives_the_whole_and_a_missing_one_is_named():
    source = folder_of(language("llama"))
    streamvit.convert(source, "whole.gguf")
    first, second = sorted(streamvit.convert(source, "m.gguf", max_shard_size=40_000).files)
    assert_same(read(second), read("whole.gguf"))
    Path(second).unlink()
    assert Path(second).name in refusal(first, "out/")


def test_inspect_and_diff_see_the_model_behind_the_names():
    streamvit.convert(folder_of(language("llama")), "m.gguf")
    found = inspect("m.gguf", Options())
    assert (found.format, found.model, found.dialect) == ("gguf", "llama", "gguf")
    streamvit.convert("in", "q.gguf", quantize="q8_0")
    for pair, status in [(["in", "m.gguf"], 0), (["m.gguf", "q.gguf"], 1)]:
        result = CliRunner().invoke(app, ["diff", *pair], catch_exceptions=False)
        assert result.exit_code == status, result.output


def test_verify_looks_at_the_mmproj_too():
    streamvit.convert(folder_of(families.smolvlm()), "m.gguf")
    assert CliRunner().invoke(app, ["verify", "in", "m.gguf"]).exit_code == 0
    Path("mmproj-m.gguf").unlink()
    assert CliRunner().invoke(app, ["verify", "in", "m.gguf"]).exit_code == 1


def test_an_unknown_architecture_converts_only_by_its_own_names():
    weights = {"token_embd.weight": np.ones((4, 2), "f4")}
    written_by_the_library("m.gguf", {n: (v, None) for n, v in weights.items()}, "mamba")
    assert "'mamba'" in refusal("m.gguf", "out/")
    streamvit.convert("m.gguf", "out.safetensors")
    assert_same(read("out.safetensors"), weights)


def _text(text):
    return struct.pack("<Q", len(text)) + text


def _start(tensors, keys, version=3):
    return struct.pack("<4sIQQ", b"GGUF", version, tensors, keys)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (_start(0, 0, version=1), "version 1"),
        (_start(0, 10_001), "10,000"),
        (_start(1 << 40, 0), "tensors"),
        (_start(0, 1) + struct.pack("<Q", 1 << 60), "truncated"),
        (_start(0, 1) + _text(b"a") + struct.pack("<IIQ", 9, 8, 1 << 40), "4,000,000"),
        (_start(0, 1) + _text(b"a") + struct.pack("<IIQ", 9, 9, 1), "type 9"),
        (_start(0, 2) + (_text(b"a") + struct.pack("<II", 4, 1)) * 2, "key twice"),
        (_start(0, 1) + _text(b"general.alignment") + struct.pack("<II", 4, 0), "alignment"),
        (_start(1, 0) + _text(b"w") + struct.pack("<I", 5), "axes"),
        (_start(1, 0) + _text(b"w") + struct.pack("<IQIQ", 1, 31, 8, 0), "whole blocks"),
        (_start(1, 0) + _text(b"w") + struct.pack("<IQIQ", 1, 32, 99, 0), "99"),
        (_start(1, 0) + _text(b"w") + struct.pack("<IQIQ", 1, 32, 0, 0), "truncated"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_header_is_refused(content, words):
    Path("m.gguf").write_bytes(content)
    assert words in refusal("m.gguf")
