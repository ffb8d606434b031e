"""Real llama.cpp, which `make test-all` installs from conda-forge. Its tests are marked `conda`."""

import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import torch

HOME = Path(__file__).parents[2] / ".llama"


def run(program, *arguments):
    """Its standard output."""
    command = [HOME / "bin" / program, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=300)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return result.stdout.decode(errors="replace")


@cache
def _built():
    folder, library = tempfile.TemporaryDirectory(), HOME / "lib"
    flags = [f"-I{HOME}/include", f"-L{library}", f"-Wl,-rpath,{library}", "-lllama", "-lmtmd"]
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", source, "-o", f"{folder.name}/runner", *flags], check=True)
    return folder


def _floats(*arguments):
    run(Path(_built().name, "runner"), "floats.bin", *arguments)
    return torch.from_numpy(np.fromfile("floats.bin", np.float32))


def logits(model, ids):
    return _floats(model, *ids[0].tolist()).reshape(*ids.shape, -1)


def stops(model):
    """The ids that end its generation."""
    return set(map(int, _floats(model).tolist()))


def pooled(model, text):
    """The one vector that an embedding model makes of a text."""
    return _floats(model, "-", text)


def completed(model, prompt, count, *options):
    """The ids of the prompt, and so many that llama-completion draws after them.

    They come from its session's file, since it may exit before it has printed all its text.
    """
    Path("session").unlink(missing_ok=True)
    saving = ["--prompt-cache", "session", "--prompt-cache-all", "-no-cnv", "-fa", "off", "-t", 1]
    run("llama-completion", "-m", model, "-p", prompt, "-n", count + 1, *saving, *options)
    _, _, length, *rest = np.fromfile("session", np.int32).tolist()
    return rest[:length]


def embeddings(model, picture):
    """Of bytes by row, column and channel. Those of all its tiles come in one run."""
    picture.tofile("picture.bin")
    return _floats(model, f"./mmproj-{model}", len(picture), "picture.bin")
