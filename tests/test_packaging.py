"""The plain install, in a new environment and away from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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


@pytest.mark.network
@pytest.mark.parametrize("requirement", [wheel, git_url])
def test_the_plain_install_runs_the_main_job(requirement):
    shutil.copytree(ROOT / "streamvit", "project/streamvit")
    for name in ["pyproject.toml", "README.md", ".gitignore"]:
        shutil.copy(ROOT / name, "project")
    run(sys.executable, "-m", "venv", "environment")
    run("environment/bin/pip", "install", "--quiet", requirement())
    shutil.rmtree("project")

    installed = {line.split()[0] for line in run("environment/bin/pip", "list").splitlines()}
    assert installed & {"streamvit", "torch", "mindspore", "transformers"} == {"streamvit"}
    run(
        "environment/bin/streamvit",
        "run",
        save_shards(llava()),
        "out.ckpt",
        "--target",
        "mindspore",
    )
    assert_same(load_in_mindspore("out.ckpt"), expected.mindformers_llava(llava()))
