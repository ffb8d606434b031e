"""The plain install, in a new environment and away from the checkout."""

import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import pytest

import streamvit
from bench.samples import Stack, write_tuned_llama
from tests.support import expected
from tests.support.checkpoints import assert_same, llava, save_shards
from tests.support.frameworks import load_in_mindspore

ROOT = Path(__file__).parent.parent


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def wheel():
    run(sys.executable, "-m", "build", "--outdir", "dist", "project")
    return next(Path("dist").glob("*.whl"))


def git_url():
    git = ["git", "-C", "project", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    run(*git, "init", "--quiet")
    run(*git, "add", ".")
    run(*git, "commit", "--quiet", "--no-gpg-sign", "--message", "The working tree")
    return f"git+{Path('project').absolute().as_uri()}"


def pip(*arguments):
    return run(sys.executable, "-m", "pip", "--python", "environment", *arguments)


@pytest.mark.network
def test_the_plain_install_runs_the_main_jobs():
    """From a wheel, and then from git. The second finds its dependencies installed."""
    shutil.copytree(ROOT / "streamvit", "project/streamvit")
    for name in ["pyproject.toml", "README.md", ".gitignore"]:
        shutil.copy(ROOT / name, "project")
    run(sys.executable, "-m", "venv", "--without-pip", "environment")
    for requirement in (wheel(), git_url()):
        pip("install", "--quiet", "--no-compile", requirement)
        installed = {line.split()[0] for line in pip("list").splitlines()}
        assert installed & {"streamvit", "torch", "mindspore", "transformers"} == {"streamvit"}
        with chdir(tempfile.mkdtemp(dir=".")):
            assert_runs_the_main_jobs("../environment/bin/streamvit")
        pip("uninstall", "--yes", "streamvit")


def assert_runs_the_main_jobs(command):
    run(command, "run", save_shards(llava()), "out.ckpt", "--target", "mindspore")
    assert_same(load_in_mindspore("out.ckpt"), expected.mindformers_llava(llava()))

    write_tuned_llama(Path("base"), Stack(1, 64, 128, 2), vocabulary=1000)
    options = ["--lora", "adapter", "--quantize", "q8_0"]
    run(command, "run", "base", "tuned.gguf", *options)
    streamvit.convert("base", "here.gguf", lora="adapter", quantize="q8_0")
    assert Path("tuned.gguf").read_bytes() == Path("here.gguf").read_bytes()
