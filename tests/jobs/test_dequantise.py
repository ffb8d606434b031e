"""Real quantisers make the sources, and say what their values are. GPTQ and AWQ are packed here."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file as load_numpy
from safetensors.torch import load_file

import streamvit
from streamvit.tensor import Tensor, boxes, unpacking
from streamvit.tensor.in_memory import held
from tests.support import processes
from tests.support.adapters import adapted
from tests.support.batches import batch, statuses, write_jobs
from tests.support.checkpoints import assert_same, interrupt, read, refusal
from tests.support.models import assert_close, randomised
from tests.support.quantised import in_four_bits, packed, quantised_folder
from tests.support.transformers import (
    WORDS,
    config_in,
    folder_of,
    loaded_as_it_says,
    new_language_model,
)

WRITTEN = "out/model-00001-of-00001.safetensors"
WIDE = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
WIDE |= {"num_key_value_heads": 1}


def weight_of(source="in", name="layer.weight", **options):
    return read(source, dequantize=True, **options)[name]


@given(st.integers(1, 8), st.sampled_from(["u1", "u4"]), st.integers(0, 1), st.data())
@settings(max_examples=60)
def test_any_region_of_packed_codes(bits, word, axis, data):
    shape = data.draw(st.tuples(st.integers(1, 150), st.integers(1, 150)))
    block = data.draw(st.tuples(st.integers(1, 40), st.integers(1, 40)))
    random = np.random.default_rng(bits)
    codes = random.integers(0, 1 << bits, shape)
    scales = random.normal(size=boxes.grid_of(shape, block)).astype("f4")
    words = held(packed(codes, bits, axis, word))
    values = unpacking.as_floats(unpacking.unpacked(words, axis, bits, shape[axis]))
    array = unpacking.by_blocks(values, "multiply", held(scales), block).permute((1, 0))
    expected = (
        codes.astype("f4") * np.kron(scales, np.ones(block, "f4"))[: shape[0], : shape[1]]
    ).T
    region = tuple(
        data.draw(st.slices(size).filter(lambda s: (s.step or 1) > 0)) for size in shape[::-1]
    )
    assert np.array_equal(Tensor("x", array, ())[region].numpy(), expected[region])


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        {"bnb_4bit_quant_type": "nf4"},
        {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": torch.float32},
    ],
    ids=["nf4", "nested", "fp4 for FSDP"],
)
def test_bitsandbytes(kind):
    from bitsandbytes.functional import dequantize_4bit

    model = in_four_bits(folder_of(new_language_model(**WIDE), "plain"), "in", **kind)
    report = streamvit.convert("in", "out/", dequantize=True, strict=True)
    found = load_file(WRITTEN)
    assert found.keys() == load_file("plain/model.safetensors").keys()
    for name, stored in model.named_parameters():
        state = getattr(stored, "quant_state", None)
        assert torch.equal(found[name], dequantize_4bit(stored.data, state) if state else stored)
    assert "quantization_config" not in config_in()
    assert report.merged == len(load_file("in/model.safetensors")) - len(found)


@pytest.mark.slow
def test_a_qlora_merges_in_one_pass():
    plain = new_language_model(**WIDE)
    kind = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    model = in_four_bits(folder_of(plain, "plain"), "in", **kind)
    assert any(getattr(each, "quant_state", None) for each in model.parameters())
    expected = adapted(model).train()(WORDS).logits  # In eval mode, a CPU may take bfloat16.
    assert "Add --dequantize" in refusal("in", lora="adapter")
    streamvit.convert("in", "out/", dequantize=True, lora="adapter", target="hf", strict=True)
    assert_close(loaded_as_it_says()(WORDS).logits, expected, 1e-4)


@pytest.mark.slow
def test_the_layers_of_gpt2_are_transposed_back():
    config = transformers.GPT2Config(vocab_size=40, n_embd=64, n_layer=1, n_head=2)
    config.update(dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0))
    plain = folder_of(randomised(transformers.GPT2LMHeadModel(config)), "plain")
    expected = in_four_bits(plain, "in").train()(WORDS).logits
    streamvit.convert("in", "out/", dequantize=True)
    assert_close(loaded_as_it_says()(WORDS).logits, expected, 1e-4)


@pytest.mark.slow
def test_bitsandbytes_in_8_bits():
    from bitsandbytes.functional import int8_vectorwise_dequant, int8_vectorwise_quant

    codes, largest, _ = int8_vectorwise_quant(torch.randn(40, 24).half())
    parts = {"weight": codes, "SCB": largest, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    quantised_folder(parts, quant_method="bitsandbytes")
    assert_close(torch.tensor(weight_of()), int8_vectorwise_dequant(codes, largest), 1e-6)


@pytest.mark.parametrize("scale_type", [torch.float32, torch.uint8])
def test_float8_in_blocks(scale_type):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes = (torch.randn(256, 384) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (torch.rand(2, 3) * 20 + 110).to(scale_type)
    expected = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    # transformers would take the blocks of this one to be 96 by 100.
    parts = {"weight": codes[:192, :300].clone(), "weight_scale_inv": scales}
    quantised_folder(parts | {"input_scale": torch.ones(1)}, quant_method="fp8")
    assert np.array_equal(weight_of(), expected[:192, :300])
    report = streamvit.convert("in", "out/", dequantize=True, dtype="bf16")
    assert list(report.dropped) == ["layer.input_scale"]
    assert torch.equal(load_file(WRITTEN)["layer.weight"], expected[:192, :300].bfloat16())
    quantised_folder(parts, quant_method="fp8", weight_block_size=[64, 64])
    assert "how scales of [2, 3] cover [192, 300]" in refusal("in", dequantize=True)


def test_mxfp4():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(0, 256, (3, 20, 5, 16), dtype=torch.uint8)
    scales = torch.randint(110, 135, (3, 20, 5), dtype=torch.uint8)
    quantised_folder({"down_proj_blocks": blocks, "down_proj_scales": scales}, quant_method="mxfp4")
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    assert np.array_equal(weight_of(name="layer.down_proj"), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "preset",
    [
        "W4A16",
        "W4A16_ASYM",
        "W8A16",
        "W8A8",
        "FP8",
        "FP8_DYNAMIC",
        "FP8_BLOCK",
        "NVFP4A16",
        "MXFP4A16",
    ],
)
def test_compressed_tensors(preset):
    from compressed_tensors import ModelCompressor, quantization

    model = new_language_model(**WIDE | {"hidden_size": 128, "intermediate_size": 256})
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):  # Powers of two, which every type of scale holds.
            parameter.data = (2.0 ** torch.randint(-6, -2, parameter.shape)).to(parameter.dtype)
        elif name.endswith("zero_point"):
            parameter.data = (
                torch.randint(-3, 3, parameter.shape).to(parameter.dtype)
                if "ASYM" in preset
                else torch.zeros_like(parameter)
            )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained("in")
    compressor.update_config("in")
    compressor.decompress_model(model)

    streamvit.convert("in", "out/", dequantize=True, target="hf", strict=True)
    expected = model.state_dict()
    for name, found in loaded_as_it_says().state_dict().items():
        assert torch.equal(found, expected[name].float()), name
    assert "quantization_config" not in config_in()


def grouped(bits, rows=96, columns=64, size=32, shuffled=False):
    """The parts of a weight as plain integers, by [in, out], and the weight."""
    random = np.random.default_rng(bits)
    groups = np.arange(rows, dtype="i4") // size
    groups = random.permutation(groups) if shuffled else groups
    codes = random.integers(0, 1 << bits, (rows, columns), "u1")
    zeros = random.integers(0, 1 << bits, (rows // size, columns))
    scales = random.uniform(0.01, 1, zeros.shape).astype("f2")
    weight = (codes - zeros.astype("f4")[groups]) * scales[groups]
    return codes, zeros, scales, groups, weight.T


def gptq(bits=4, version="gptq", **sizes):
    codes, zeros, scales, groups, weight = grouped(bits, shuffled=True, **sizes)
    stored = (zeros - (version == "gptq")) % (1 << bits)
    parts = {"qweight": packed(codes, bits, 0), "qzeros": packed(stored, bits, 1)}
    parts |= {"scales": scales, "g_idx": groups}
    quantised_folder(parts, quant_method="gptq", checkpoint_format=version, desc_act=True)
    return parts, weight


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq(bits, version):
    _, weight = gptq(bits, version)
    assert np.array_equal(weight_of(), weight)


def test_awq_with_its_settings_in_a_file_of_their_own():
    codes, zeros, scales, _, weight = grouped(4)
    qweight, qzeros = (
        packed(
            each.reshape(len(each), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(each.shape), 4, 1
        )
        for each in (codes, zeros)
    )
    quantised_folder({"qweight": qweight, "qzeros": qzeros, "scales": scales})
    assert "--config" in refusal("in", dequantize=True)
    Path("in/quant_config.json").write_text(json.dumps({"q_group_size": 32, "version": "GEMM"}))
    assert np.array_equal(weight_of(), weight)
    report = streamvit.convert("in", "out/", dequantize=True)
    assert report.side_files["quant_config.json"] == "the output has floats"


def test_compressed_tensors_with_its_columns_in_any_order():
    codes, _, scales, groups, _ = grouped(4, shuffled=True)
    parts = {"weight_packed": packed(codes.T, 4, 1), "weight_scale": scales.T.copy()}
    parts |= {"weight_g_idx": groups, "weight_shape": np.array([64, 96])}
    rules = {"a": {"weights": {"num_bits": 4, "group_size": 32}}}
    quantised_folder(parts, quant_method="compressed-tensors", config_groups=rules)
    assert np.array_equal(weight_of(), ((codes - np.float32(8)) * scales[groups]).T)


@pytest.mark.parametrize(
    ("change", "stated", "said"),
    [
        ({}, {"quant_method": "hqq"}, "the quant_method 'hqq'"),
        ({}, {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ({}, {"quant_method": "awq", "version": "gemv"}, "version='gemv'"),
        ({}, {"quant_method": "awq"}, "do not fit"),
        ({}, {"quant_method": "fp8"}, "holds quantised weights (GPTQ"),
        ({"g_idx": None}, {"desc_act": True}, "'layer.g_idx' is missing"),
        ({"g_idx": np.full(96, -1, "i4")}, {}, "outside 0 to 2"),
        ({"g_idx": np.zeros(95, "i4")}, {}, "cannot be int32 [95]"),
        ({"smoothing": np.ones(96, "f2")}, {}, "how 'layer.smoothing'"),
        ({"act.scales": np.ones(96, "f2")}, {}, "how 'layer.act.scales'"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_is_not_understood_is_refused(change, stated, said):
    parts = {name: each for name, each in (gptq()[0] | change).items() if each is not None}
    quantised_folder(parts, **{"quant_method": "gptq"} | stated)
    assert said in refusal("in", dequantize=True)


def test_the_option_is_named_where_it_helps_and_where_it_does_nothing():
    gptq()
    assert "Add --dequantize" in refusal("in", dtype="bf16")
    folder_of(new_language_model(), "plain")
    assert "does nothing" in refusal("plain", dequantize=True, strict=True)


def test_it_resumes_and_works_in_verify_a_dry_run_and_a_batch(small_units):
    _, weight = gptq(rows=640, columns=512)
    interrupt("in", "out.safetensors", dequantize=True)
    assert streamvit.convert("in", "out.safetensors", dequantize=True).bytes_resumed
    assert_same(load_numpy("out.safetensors"), {"layer.weight": weight})
    assert processes.streamvit("verify", "in", "out.safetensors", "--dequantize").returncode == 0
    plan = streamvit.convert("in", "out/", dequantize=True, dry_run=True).plan
    assert {tuple(each.outputs) for each in plan.sources} == {("layer.weight",)}
    jobs = write_jobs([{"source": "in", "output": "out/", "dequantize": True}])
    assert [*statuses(batch(jobs)).values(), *statuses(batch(jobs)).values()] == [
        "converted",
        "skipped",
    ]


@pytest.mark.slow
def test_memory():
    parts = {"qweight": np.ones((512, 8192), "i4"), "qzeros": np.ones((64, 1024), "i4")}
    parts |= {"scales": np.ones((64, 8192), "f2"), "g_idx": np.arange(4096, dtype="i4") % 64}
    quantised_folder(parts, quant_method="gptq")
    assert processes.peak_mebibytes("in", "out/", "--dequantize", "--dtype", "bf16") <= 100
