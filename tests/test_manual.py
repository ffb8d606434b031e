"""The manual's examples run, on small checkpoints under the names that they use."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

import streamvit
from bench.samples import Llava, Stack, jax_vit_shapes, llava_shapes, timm_vit_shapes, write_zero
from streamvit.cli.commands import app
from tests.support import llama_cpp
from tests.support.adapters import adapted
from tests.support.checkpoints import clip, filled, mae_pretraining, save, save_shards
from tests.support.llava import Release
from tests.support.quantized import in_four_bits
from tests.support.recipes import mixture
from tests.support.transformers import folder_of, new_language_model

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path.read_text() for path in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
}

_COMMAND = re.compile(r"(?:^    |`|- run: )streamvit ([^`\n]+)", re.M)
_NAME_ALONE = {"run", "inspect", "verify", "diff", "batch"}  # A sentence may name a command.
_SCHEDULER, _BUCKET = "tcp://scheduler:8786", "s3://bucket/"

# The commands that have a test of their own, for what they need.
_NEEDS = {
    "llama.cpp": re.compile(r"--quantize q\d_k|run tuned\.gguf"),  # Or what that has written.
    "a cluster": re.compile("tcp://"),
    "S3": re.compile("s3://"),
    "a shell": re.compile("-completion"),
}


def commands(page, needing=None):
    def need(line):
        return next((name for name, sign in _NEEDS.items() if sign.search(line)), None)

    lines = _COMMAND.findall(PAGES[page])
    return [line for line in lines if line not in _NAME_ALONE and need(line) == needing]


def commands_that_need(what):
    lines = [line for page in PAGES for line in commands(page, what)]
    assert lines
    return lines


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.S)


def to_torch(weights):
    return {name: torch.from_numpy(values) for name, values in weights.items()}


def module_like(source, **options):
    """A stand-in for a model, which has the tensors that these options give."""
    root = torch.nn.Module()
    for tensor in streamvit.stream(source, **options):
        *path, last = tensor.name.split(".")
        module = root
        for name in path:
            module = module._modules.setdefault(name, torch.nn.Module())
        module.register_buffer(last, torch.zeros(tensor.shape))
    return root


def _base_and_adapter():
    model = new_language_model(
        hidden_size=64, intermediate_size=128, num_attention_heads=2, num_key_value_heads=1
    )
    in_four_bits(folder_of(model, "base"), "quantized", bnb_4bit_quant_type="nf4")
    adapted(model)


# These take longer, so each is made only for the pages that name it.
_TRAINED = {
    "base/": _base_and_adapter,
    "quantized/": _base_and_adapter,
    "llama.pth": lambda: torch.save(new_language_model().state_dict(), "llama.pth"),
    "checkpoint-5000": lambda: write_zero(
        Path("checkpoint-5000"), Stack(2, 8, 16, 2), vocabulary=40, ranks=2
    ),
    "llava-v1.5-7b": lambda: Release("."),
}


@pytest.fixture
def checkpoints(request):
    cases = request.node.callspec.params.values() if hasattr(request.node, "callspec") else []
    wanted = str([commands(each) if each in PAGES else each for each in cases])
    stack = Stack(12, 24, 48, 12)
    vit = filled(timm_vit_shapes(stack, image=64, patch=16, classes=5))
    llava = Llava(Stack(8, 16, 24, 2), Stack(3, 8, 32, 2), vocabulary=40, image=8, patch=4)
    heads = {part: {"num_attention_heads": 2} for part in ("vision_config", "text_config")}
    save_shards(filled(llava_shapes(llava)), "llava-hf", config={"model_type": "llava", **heads})
    save(vit, "vit.safetensors")
    torch.save(to_torch(vit), "vit.pth")
    torch.save({"model": to_torch(vit), "model_ema": to_torch(vit)}, "last.pth")
    torch.save({"model": to_torch(vit)}, "mae_finetuned_vit_base.pth")
    torch.save({"model": to_torch(mae_pretraining())}, "mae_pretrain_vit_base.pth")
    torch.save(to_torch(clip()), "ViT-B-16.pt")
    save(mixture(), "trained.safetensors")
    swin = transformers.SwinConfig(embed_dim=4, depths=[1] * 4, num_heads=[1] * 4)
    transformers.SwinForImageClassification(swin).save_pretrained("swin-hf")
    Path("jax").mkdir()
    for name, patch in [("ViT-B_16", 16), ("jax/ViT-B_16", 16), ("ViT-H_14", 14)]:
        np.savez(f"{name}.npz", **filled(jax_vit_shapes(stack, image=4 * patch, patch=patch)))
    streamvit.convert("vit.pth", "vit-hf/", target="hf", heads=12)
    streamvit.convert("vit.pth", "model.ckpt")
    streamvit.convert("ViT-B-16.pt", "lavila-4-frames.pth", target="timesformer", frames=4)
    for name, make in _TRAINED.items():
        if name in wanted:
            make()
    for page in PAGES:
        for block in blocks(page, "toml"):
            Path(block[2:].partition("\n")[0] if block.startswith("#") else "jobs.toml").write_text(
                block
            )


@pytest.mark.usefixtures("checkpoints")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.network] * ("hf://" in str(commands(page))))
        for page in PAGES
        if commands(page)
    ],
)
def test_commands(page, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "no-cache")  # The Hub itself.
    _run(commands(page))


@pytest.mark.conda
def test_commands_that_need_llama_cpp(monkeypatch):
    monkeypatch.setenv("PATH", str(llama_cpp.HOME / "bin"), prepend=os.pathsep)
    _base_and_adapter()
    _run(commands_that_need("llama.cpp"))


@pytest.mark.usefixtures("checkpoints")
def test_commands_that_need_a_cluster(two_workers):
    lines = commands_that_need("a cluster")
    assert all(_SCHEDULER in line for line in lines)
    _run(line.replace(_SCHEDULER, two_workers.scheduler.address) for line in lines)


@pytest.mark.conda
@pytest.mark.usefixtures("checkpoints")
def test_commands_that_need_s3(s3):
    lines = commands_that_need("S3")
    assert all(line.count("://") == line.count(_BUCKET) for line in lines)
    _run(line.replace(_BUCKET, s3.address("")) for line in lines)
    assert s3.names()


def test_commands_that_need_a_shell():
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "HOME": str(Path.cwd())}
    for line in commands_that_need("a shell"):
        # typer asks which shell is its parent, so bash must not hand its process over.
        subprocess.run(["bash", "-c", f"streamvit {line} && true"], env=environment, check=True)
    assert "streamvit" in Path(".bashrc").read_text()


def _run(lines):
    for line in lines:
        arguments = shlex.split(line, comments=True)
        if arguments[0] == "run":  # A page's examples stand alone, and share their names.
            arguments.append("--overwrite")
        if arguments[0] == "verify" and "://" not in line and not Path(arguments[2]).exists():
            CliRunner().invoke(app, ["run", *arguments[1:]])
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, f"{line}\n{result.output}"


@pytest.mark.usefixtures("checkpoints")
@pytest.mark.parametrize(
    "block", [block for page in PAGES for block in blocks(page, "python")], ids=lambda block: ""
)
def test_python(block):
    loaded = re.search(r"load_into\(model, (.*)\)", block)
    model = eval(f"module_like({loaded[1] if loaded else repr('vit.pth')})")
    exec(block, {"streamvit": streamvit, "model": model})
    assert any(each.any() for each in model.buffers()) == bool(loaded)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    folder = "" if (ROOT / page).exists() else "docs"
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        assert not target or (ROOT / folder / target).exists(), target
        headings = re.findall(r"^#+ (.*)", PAGES.get(Path(target).name or page, ""), re.M)
        slugs = [re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings]
        assert anchor in ["", *slugs], (target, anchor)
    assert page == "README.md" or f"({Path(folder, page)})" in PAGES["README.md"]
