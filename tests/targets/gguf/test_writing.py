"""What needs no llama.cpp: its Python library reads the files, and quantizes as a reference."""

import signal
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import streamvit
from bench.samples import Stack, write_llama_and_adapter
from streamvit.cli.commands import app
from streamvit.quantization.ggml import blocks
from streamvit.tensor import Tensor, in_memory
from streamvit.tensor.block_types import BLOCK_TYPES
from tests.support import families, faults
from tests.support.adapters import adapted
from tests.support.batches import batch, statuses, write_jobs
from tests.support.checkpoints import interrupt, refusal, save, timm_vit
from tests.support.gguf import language, tensors_in
from tests.support.models import saved
from tests.support.processes import peak_mebibytes
from tests.support.transformers import folder_of

_WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}


@pytest.fixture(autouse=True)
def _without_llama_cpp(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")


def _awkward_blocks():
    random = np.random.default_rng(0)
    halves = random.integers(-254, 255, (200, 32)) / 2
    halves[:, 0] = 127
    tied = random.normal(size=(200, 32)).clip(-1, 1)
    scaled = random.normal(size=(200, 32)) * 10.0 ** random.integers(-12, 5, (200, 1))
    return np.concatenate([halves, tied, scaled, np.zeros((8, 32))]).astype("f4").reshape(-1, 256)


@pytest.mark.parametrize("name", blocks.OWN_TYPES)
def test_our_kernels_equal_the_reference_on_ties_halves_and_zeros(name):
    values = _awkward_blocks()
    ours = blocks.quantized(Tensor("w", in_memory.held(values), ("w",)), BLOCK_TYPES[name], None)
    expected = gguf.quantize(values, gguf.GGMLQuantizationType[name.upper()])
    np.testing.assert_array_equal(ours.numpy(), expected)
    np.testing.assert_array_equal(ours[3:5, 7:50].numpy(), expected[3:5, 7:50])


def test_every_type_has_the_size_that_llama_cpp_gives_it():
    for each in (BLOCK_TYPES[name] for name in BLOCK_TYPES.keys() - {"q2_0"}):  # Newer than gguf.
        theirs = gguf.GGMLQuantizationType(each.number)
        assert theirs.name.lower() == each.name
        assert gguf.GGML_QUANT_SIZES[theirs] == (each.values, each.size)


@pytest.mark.parametrize(
    ("dtype", "expected"), [(None, "BF16"), ("fp16", "F16"), ("fp32", "F32"), ("bf16", "BF16")]
)
def test_matrices_take_the_dtype_and_vectors_are_float32(dtype, expected):
    streamvit.convert(folder_of(language("qwen2").bfloat16()), "out.gguf", dtype=dtype)
    kinds = {(len(shape), kind) for kind, shape, _ in tensors_in("out.gguf").values()}
    assert kinds == {(1, "F32"), (2, expected)}


def test_without_the_library_k_quants_are_refused_and_q4_0_falls_back():
    source = folder_of(language("llama", **_WIDE))
    assert "conda install" in refusal(source, "out.gguf", quantize="q4_k_m")
    assert "no libggml-base" in refusal(source, "out.gguf", quantize="q4_k_m", ggml="in")
    assert "Cannot load" in refusal(source, "out.gguf", quantize="q6_k", ggml="in/config.json")
    report = streamvit.convert(source, "out.gguf", quantize="q4_0")
    assert "output.weight is q8_0" in str(report.notes)
    kinds = {name: each[0] for name, each in tensors_in("out.gguf").items()}
    assert (kinds["output.weight"], kinds["blk.0.ffn_up.weight"]) == ("Q8_0", "Q4_0")


@pytest.mark.parametrize("mix", ["q8_0", "q4_0"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
def test_a_weight_that_is_not_finite_is_refused_by_name(name, value, mix):
    model = language("llama")
    model.get_parameter(name).view(-1)[17] = value
    assert f"{name!r} holds a NaN" in refusal(folder_of(model), "out.gguf", quantize=mix)


@pytest.mark.parametrize(
    ("name", "settings", "word"),
    [
        ("gemma3_text", {"query_pre_attn_scalar": 11}, "query_pre_attn_scalar"),
        ("gemma3_text", {"attn_logit_softcapping": 3.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("gemma2", {"final_logit_softcapping": None}, "final_logit_softcapping"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "no place"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "beta_fast": 8}},
            "beta_fast",
        ),
    ],
)
def test_a_setting_that_llama_cpp_lacks_is_refused(name, settings, word):
    assert word in refusal(folder_of(language(name, **settings)), "out.gguf")


def test_a_recipe_with_architectures_is_refused():
    Path("mine.toml").write_text('extends = "gguf"\n[architectures.mine]\nmodel_type = "llama"')
    source = folder_of(language("llama"))
    assert "only a built-in dialect" in refusal(source, "out.gguf", recipe="mine.toml")


def test_what_cannot_be_a_gguf_is_refused_with_a_remedy():
    model = language("llama")
    assert "--config" in refusal(saved(model), "out.gguf")
    assert "vit" in refusal(save(timm_vit()), "out.gguf")
    assert "NAME.gguf" in refusal(folder_of(model), "out/", target="gguf")
    assert "Leave --target hf out" in refusal("in", "out.gguf", target="hf")
    assert "--target gguf" in refusal("in", "out/", quantize="q8_0")


def test_older_splits_and_an_older_mmproj_leave_with_their_model():
    streamvit.convert(folder_of(families.smolvlm(), "vlm"), "out/m.gguf", max_shard_size=40_000)
    Path("out/other.gguf").touch()
    splits = [f"m-0000{number}-of-00002.gguf" for number in (1, 2)]
    assert sorted(each.name for each in Path("out").iterdir()) == [
        *splits,
        "mmproj-m.gguf",
        "other.gguf",
    ]
    assert "--overwrite" in refusal(folder_of(language("llama")), "out/m.gguf")
    report = streamvit.convert("in", "out/m.gguf", overwrite=True)
    assert "mmproj-m.gguf" in str(report.notes)
    assert sorted(each.name for each in Path("out").iterdir()) == ["m.gguf", "other.gguf"]


@pytest.mark.slow
@pytest.mark.parametrize("has_older", [False, True])
def test_a_model_and_its_mmproj_appear_together_whenever_the_run_is_killed(has_older):
    def pair():
        paths = map(Path, ["m.gguf", "mmproj-m.gguf"])
        return [path.exists() and path.read_bytes() for path in paths]

    def start():
        streamvit.convert("in", "m.gguf", dtype="fp16", overwrite=True)
        for path in () if has_older else Path().glob("*.gguf"):
            path.unlink()
        return pair()

    job = {"source": folder_of(families.smolvlm()), "output": "m.gguf", "overwrite": True}
    older, steps, newer = start(), faults.steps_of(job), pair()
    assert all(newer)
    for step in (n for n, call in enumerate(steps, 1) if call in ("symlink", "exchange", "rename")):
        assert start() == older
        assert faults.run_with("kill", step, job) == -signal.SIGKILL
        assert pair() in (older, newer), step


@pytest.mark.usefixtures("small_units")
def test_a_merged_and_quantized_job_resumes_verifies_and_runs_in_a_batch():
    model = language("llama", **_WIDE)
    base, options = folder_of(model), {"lora": "adapter", "quantize": "q8_0"}
    adapted(model)
    streamvit.convert(base, "whole.gguf", **options)
    interrupt(base, "out.gguf", **options)
    assert streamvit.convert(base, "out.gguf", **options).bytes_resumed > 0
    assert Path("out.gguf").read_bytes() == Path("whole.gguf").read_bytes()

    verify = ["verify", base, "out.gguf", "--quantize", "q8_0"]
    assert CliRunner().invoke(app, [*verify, "--lora", "adapter"]).exit_code == 0
    assert CliRunner().invoke(app, verify).exit_code == 1

    write_jobs([{"source": base, "output": "job.gguf", "max_shard_size": 400_000, **options}])
    assert [*statuses(batch()).values(), *statuses(batch()).values()] == ["converted", "skipped"]


@pytest.mark.slow
def test_the_layers_of_a_7b_are_merged_and_quantized_in_100_mebibytes():
    write_llama_and_adapter(Path("base"), Stack(1, 4096, 11008, 32), vocabulary=1000)
    assert peak_mebibytes("base", "out.gguf", "--lora", "adapter", "--quantize", "q8_0") < 100
