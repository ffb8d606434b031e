"""Real quantizers make the sources, and say what their values are. GPTQ and AWQ are packed here."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file as load_numpy
from safetensors.torch import load_file, save_file

import streamvit
from streamvit.quantization import unpacking
from streamvit.tensor import Tensor, boxes
from streamvit.tensor.in_memory import held
from tests.support import llama_cpp, mlx, processes
from tests.support.adapters import adapted
from tests.support.batches import batch, statuses, write_jobs
from tests.support.checkpoints import assert_same, interrupt, read, refusal
from tests.support.doubts import accepting
from tests.support.models import assert_close, randomised
from tests.support.quantized import in_four_bits, packed, quantized_folder, with_leftover_settings
from tests.support.transformers import (
    WORDS,
    config_in,
    edit_config,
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
    quantized_folder(parts, quant_method="bitsandbytes")
    assert_close(torch.tensor(weight_of()), int8_vectorwise_dequant(codes, largest), 1e-6)


@pytest.mark.parametrize("scale_type", [torch.float32, torch.uint8])
def test_float8_in_blocks(scale_type):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes = (torch.randn(256, 384) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (torch.rand(2, 3) * 20 + 110).to(scale_type)
    expected = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    # transformers would take the blocks of this one to be 96 by 100.
    parts = {"weight": codes[:192, :300].clone(), "weight_scale_inv": scales}
    quantized_folder(parts | {"input_scale": torch.ones(1)}, quant_method="fp8")
    assert np.array_equal(weight_of(), expected[:192, :300])
    report = streamvit.convert("in", "out/", dequantize=True, dtype="bf16")
    assert list(report.dropped) == ["layer.input_scale"]
    assert torch.equal(load_file(WRITTEN)["layer.weight"], expected[:192, :300].bfloat16())
    quantized_folder(parts, quant_method="fp8", weight_block_size=[64, 64])
    assert "how scales of [2, 3] cover [192, 300]" in refusal("in", dequantize=True)


@pytest.mark.parametrize(
    ("grid", "stated"),
    [
        ((), {}),
        ((64,), {}),
        ((2, 4), {"weight_block_size": [32, 16]}),
        (
            (4, 2),
            {"weight_block_size": [32, 16], "dynamic": {"l.*": {"weight_block_size": [16, 32]}}},
        ),
    ],
    ids=["tensor", "row", "block", "own block"],
)
def test_the_float8_of_gptqmodel_has_divisors(grid, stated):
    codes = (torch.randn(64, 64) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    divisors = torch.rand(grid) * 1000 + 500
    parts = {"weight": codes, "weight_scale_inv": divisors}
    quantized_folder(parts, quant_method="fp8", weight_scale_semantics="inverse", **stated)
    rows, columns = (*grid, 1, 1)[:2]
    spread = torch.kron(divisors.reshape(rows, columns), torch.ones(64 // rows, 64 // columns))
    assert np.array_equal(weight_of(), codes.float() / spread)

    Path("in/model.safetensors").rename("lone.safetensors")
    assert "with --config" in refusal("lone.safetensors", dequantize=True)
    assert np.array_equal(weight_of("lone.safetensors", config="in"), codes.float() / spread)


def as_modelopt(algorithm):
    """A layer's tensors as ModelOpt exports them, and its weight."""
    if algorithm == "NVFP4":
        import mlx.core as mx

        words, scales = mx.quantize(mx.array(torch.randn(256, 256).numpy()), mode="nvfp4")
        weight = mx.dequantize(words, scales, mode="nvfp4", dtype=mx.float32)
        words, scales, weight = (torch.tensor(np.array(each)) for each in (words, scales, weight))
        parts = {"weight": words.view(torch.uint8), "weight_scale_2": torch.tensor(0.25)}
        return parts | {"weight_scale": scales.view(torch.float8_e4m3fn)}, weight / 4
    codes = (torch.randn(256, 256) * 30).clamp(-127, 127)
    codes = codes.to(torch.int8 if algorithm == "W8A16" else torch.float8_e4m3fn)
    shape, grid = {
        "FP8": ((), (1, 1)),
        "fp8_pb_wo": ((2, 1, 2, 1), (2, 2)),
        "MXFP8": ((256, 8), (256, 8)),
    }.get(algorithm, ((256,), (256, 1)))
    powers = torch.randint(-9, -2, shape)
    scales = (powers + 127).to(torch.uint8) if algorithm == "MXFP8" else 2.0**powers
    spread = torch.kron(2.0 ** powers.reshape(grid), torch.ones(256 // grid[0], 256 // grid[1]))
    return {"weight": codes, "weight_scale": scales}, codes.float() * spread


@pytest.mark.parametrize(
    "algorithm", ["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "fp8_pb_wo", "MXFP8", "W8A16", "NVFP4"]
)
def test_modelopt(algorithm):
    parts, weight = as_modelopt(algorithm)
    parts["input_scale"] = torch.tensor(0.5)
    producer = {"producer": {"name": "modelopt", "version": "0.47.0"}}
    quantized_folder(parts, quant_method="modelopt", quant_algo=algorithm, **producer)
    assert np.array_equal(weight_of(strict=True), weight)

    quantized_folder(parts)
    stated = {"quantization": {"quant_algo": algorithm, "exclude_modules": ["lm_head"]}}
    Path("in/hf_quant_config.json").write_text(json.dumps(producer | stated))
    assert np.array_equal(weight_of(strict=True), weight)
    report = streamvit.convert("in", "out/", dequantize=True)
    assert report.side_files["hf_quant_config.json"] == "the output has floats"
    assert not Path("out/hf_quant_config.json").exists()


def packed_by_mlx(kind="llama", **options):
    """A folder as mlx-lm quantizes and saves it."""
    import mlx_lm.utils

    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
    streamvit.convert(
        folder_of(new_language_model(kind, **WIDE | sizes), "plain"), "in/", target="mlx"
    )
    model = mlx.loaded("in")
    if recipe := options.pop("recipe", None):
        from mlx_lm.convert import mixed_quant_predicate_builder

        options["quant_predicate"] = mixed_quant_predicate_builder(recipe, model, None)
    model, config = mlx_lm.utils.quantize_model(model, config_in("in"), None, None, **options)
    for path in Path("in").glob("model*"):
        path.unlink()
    mlx_lm.utils.save_model("in", model)
    Path("in/config.json").write_text(json.dumps(config))


def assert_dequantizes_as_mlx_computes():
    streamvit.convert("in", "out/", dequantize=True, target="hf", strict=True)
    assert_close(loaded_as_it_says()(WORDS).logits, mlx.logits("in", WORDS), 1e-4)


def without_entries(config):
    stated = {key: each for key, each in config["quantization"].items() if type(each) is not dict}
    return config | {"quantization": stated, "quantization_config": stated}


@pytest.mark.slow
def test_a_mixed_recipe_of_mlx_leaves_its_group_size_open():
    packed_by_mlx(recipe="mixed_4_6")
    assert config_in("in")["quantization"]["lm_head"]["group_size"] is None
    assert_dequantizes_as_mlx_computes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "bits", "size"),
    [("llama", 8, 32), ("phi3", 2, 128), ("qwen3", 6, 64), ("llama", 5, 32)],
)
def test_layers_that_the_config_of_mlx_does_not_name(kind, bits, size):
    packed_by_mlx(kind, quant_predicate=lambda *_: {"bits": bits, "group_size": size})
    edit_config("in", without_entries)
    assert_dequantizes_as_mlx_computes()


@pytest.mark.slow
def test_such_layers_of_an_unknown_architecture_are_a_doubt():
    packed_by_mlx(quant_predicate=lambda *_: {"bits": 8, "group_size": 32})
    edit_config("in", lambda config: config | {"model_type": "other"})
    expected = read("in", dequantize=True, strict=True)
    edit_config("in", without_entries)
    assert "has no entry for" in accepting("quantizer-setting", "in", dequantize=True)[0]
    name = "model.layers.0.mlp.down_proj.weight"
    assert np.array_equal(load_numpy(WRITTEN)[name], expected[name])


def test_mxfp4():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(0, 256, (3, 20, 5, 16), dtype=torch.uint8)
    scales = torch.randint(110, 135, (3, 20, 5), dtype=torch.uint8)
    quantized_folder({"down_proj_blocks": blocks, "down_proj_scales": scales}, quant_method="mxfp4")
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
    quantized_folder(parts, quant_method="gptq", checkpoint_format=version, desc_act=True)
    return parts, weight


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq(bits, version):
    _, weight = gptq(bits, version)
    assert np.array_equal(weight_of(), weight)


@pytest.mark.parametrize(
    ("bits", "release", "subtracted"),
    [
        (2, "7.7.0", [0x55555555]),
        (4, "1.4.0", [0x11111111]),
        (8, "7.7.0", [0x01010101]),
        (3, "6.0.3", [0x24924924, 0x92492492, 0x49249249]),
        (3, "7.0.0", None),
    ],
)
def test_gptqmodel_subtracts_from_whole_words_of_zero_points(bits, release, subtracted):
    parts, weight = gptq(bits, "gptq_v2" if subtracted else "gptq", rows=640, columns=256)
    if subtracted:
        words = parts["qzeros"].view("u4")
        words -= np.resize(np.array(subtracted, "u4"), words.shape)
    meta = {"quantizer": ["optimum:1.24.0", f"gptqmodel:{release}"]}
    quantized_folder(parts, quant_method="gptq", checkpoint_format="gptq", sym=False, meta=meta)
    assert np.array_equal(weight_of(), weight)


def by_autogptq(model):
    """Round the model's projections, and save them as AutoGPTQ does: each with a bias."""
    tensors = load_file(f"{folder_of(model)}/model.safetensors")
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            codes, zeros, scales, groups, _ = grouped(4, *layer.weight.shape[::-1])
            scales /= 64
            layer.weight.data = torch.tensor(
                ((codes - zeros.astype("f4")[groups]) * scales[groups]).T
            )
            parts = {"qweight": packed(codes, 4, 0), "qzeros": packed((zeros - 1) % 16, 4, 1)}
            parts |= {"scales": scales, "g_idx": groups}
            parts["bias"] = tensors.get(f"{name}.bias", torch.zeros(len(layer.weight)))
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{key}": torch.as_tensor(each) for key, each in parts.items()}
    save_file(tensors, "in/model.safetensors")
    stated = transformers.GPTQConfig(4, group_size=32).to_dict()
    edit_config("in", lambda config: config | {"quantization_config": stated})


@pytest.mark.parametrize("target", [None, "hf"])
@pytest.mark.parametrize(
    ("kind", "stated"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True}),
        ("mistral", {}),
        ("qwen2", {}),
        ("phi3", {}),
    ],
)
def test_the_biases_of_zeros_that_autogptq_adds_are_dropped(kind, stated, target):
    model = new_language_model(kind, **WIDE | stated)
    if getattr(model.model.layers[0].self_attn, "k_proj", model.lm_head).bias is not None:
        model.model.layers[0].self_attn.k_proj.bias.data *= 0  # The model's own stays.
    by_autogptq(model)
    report = streamvit.convert("in", "out/", dequantize=True, target=target, strict=True)
    assert "model.layers.0.mlp.down_proj.bias" in report.dropped
    assert load_file(WRITTEN).keys() == model.state_dict().keys()
    assert_close(loaded_as_it_says()(WORDS).logits, model(WORDS).logits, 1e-5)


@pytest.mark.conda
@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_a_model_of_autogptq_runs_in_llama_cpp_and_in_mlx(kind):
    by_autogptq(model := new_language_model(kind, **WIDE))
    streamvit.convert("in", "out.gguf", dequantize=True, dtype="float32")
    assert_close(llama_cpp.logits("out.gguf", WORDS), model(WORDS).logits, 5e-3)
    streamvit.convert("in", "out/", dequantize=True, target="mlx")
    assert_close(mlx.logits("out", WORDS), model(WORDS).logits, 1e-4)


def test_a_bias_that_is_not_zeros_is_never_dropped():
    by_autogptq(new_language_model(**WIDE | {"mlp_bias": True}))
    edit_config("in", lambda config: config | {"mlp_bias": False})
    assert "model.layers.0.mlp.up_proj.bias" in read("in", dequantize=True)


@pytest.mark.parametrize(
    "stated", [{"smoothing": "online"}, {"dynamic": {"+:lm_head": {"bits": 4, "smoothing": 2}}}]
)
def test_an_unknown_setting_is_a_doubt(stated):
    parts, weight = gptq()
    quantized_folder(parts, quant_method="gptq", unset=None, meta={"any": "thing"})
    assert np.array_equal(weight_of(strict=True), weight)
    quantized_folder(parts, quant_method="gptq", **stated)
    assert "with 'smoothing', which" in accepting("quantizer-setting", "in", dequantize=True)[0]


@pytest.mark.parametrize(
    "name", ["AwqConfig", "FineGrainedFP8Config", "FbgemmFp8Config", "Mxfp4Config"]
)
def test_the_settings_that_transformers_writes_are_known(name):
    stated = getattr(transformers, name)(modules_to_not_convert=["lm_head"]).to_dict()
    quantized_folder({"weight": torch.ones(2, 2), "k_scale": torch.ones(1)}, **stated)
    assert read("in", dequantize=True, strict=True).keys() == {"layer.weight"}


def test_dequantizing_floats_takes_leftover_settings_out():
    with_leftover_settings(quant_method="hqq")
    report = streamvit.convert("in", "out/", dequantize=True, strict=True)
    assert "quantization_config" not in config_in()
    assert "The weights are floats" in report.notes[0]


def test_awq_with_its_settings_in_a_file_of_their_own():
    codes, zeros, scales, _, weight = grouped(4)
    qweight, qzeros = (
        packed(
            each.reshape(len(each), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(each.shape), 4, 1
        )
        for each in (codes, zeros)
    )
    quantized_folder({"qweight": qweight, "qzeros": qzeros, "scales": scales})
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
    quantized_folder(parts, quant_method="compressed-tensors", config_groups=rules)
    assert np.array_equal(weight_of(), ((codes - np.float32(8)) * scales[groups]).T)


@pytest.mark.parametrize(
    ("change", "stated", "said"),
    [
        ({}, {"quant_method": "hqq"}, "the quant_method 'hqq'"),
        ({}, {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ({}, {"quant_method": "awq", "version": "gemv"}, "version='gemv'"),
        ({}, {"rotation": "hadamard"}, "rotation='hadamard'"),
        ({}, {"pack_dtype": "int16"}, "pack_dtype='int16'"),
        ({}, {"dynamic": {"layer": {"bits": 5}}}, "bits=5"),
        ({}, {"quant_method": "fp8", "weight_scale_semantics": "log"}, "semantics='log'"),
        ({}, {"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "quant_algo='W4A16_AWQ'"),
        ({}, {"quant_method": "awq"}, "do not fit"),
        ({}, {"quant_method": "fp8"}, "holds quantized weights (GPTQ"),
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
    quantized_folder(parts, **{"quant_method": "gptq"} | stated)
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
    quantized_folder(parts, quant_method="gptq")
    assert processes.peak_mebibytes("in", "out/", "--dequantize", "--dtype", "bf16") <= 100
