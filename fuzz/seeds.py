"""Small valid inputs for each target, saved by the real libraries.

python -m fuzz.seeds FOLDER
"""

import io
import pickle
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import flax.serialization
import gguf
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import torch

import streamvit
from fuzz import bundles
from fuzz.targets import tiny_vit
from tests.support.checkpoints import filled, save_shards
from tests.support.formats import saved, with_zarr
from tests.support.gguf import add_tokenizer, language, written_by_the_library

_WEIGHTS = filled({"w": (2, 3), "b": (2,), "s": ()})
_SMALL = filled({"w": (2, 3)})
_DOCS = Path(__file__).parent.parent / "docs"
_TABLES = Path(streamvit.__file__).parent / "dialects" / "tables"


def _taken(location: Path | str) -> bytes:
    """Read a file, or a folder as a bundle, and free its path for the next."""
    path = Path(location)
    content = bundles.of_folder(path) if path.is_dir() else path.read_bytes()
    (shutil.rmtree if path.is_dir() else Path.unlink)(path)
    return content


def _torch_files(as_zip: bool) -> Iterator[bytes]:
    matrix = torch.arange(6.0).reshape(2, 3)
    for value in [
        {"model": {"t": matrix.T[1:], "p": torch.nn.Parameter(matrix)}, "epoch": 3, "rng": matrix},
        {"c": torch.ones(2, dtype=torch.complex64).conj(), "n": np.ones(2), "l": [matrix, {1, 2}]},
        {"u": torch.ones(2, dtype=torch.uint16)} if as_zip else matrix,
        torch.nn.Sequential(torch.nn.Linear(1, 2)),
    ]:
        torch.save(value, "in", _use_new_zipfile_serialization=as_zip)
        yield _taken("in")


def _pickles() -> Iterator[bytes]:
    yield from _torch_files(as_zip=False)
    cube = np.arange(8, dtype=">i2").reshape(2, 2, 2)
    for protocol in (2, 4, 5):
        yield pickle.dumps({"f": cube.T, "k": cube.transpose(1, 0, 2), 1: np.int8(1)}, protocol)
        yield pickle.dumps([np.ones(2, ml_dtypes.bfloat16), np.array(["a"]), np.ones(0)], protocol)
    yield pickle.dumps({"params": {"j": jnp.ones(2)}, "opt": (1 << 70, 0.5, b"x")})
    streamvit.convert(saved("safetensors", _SMALL), "out.pkl")
    yield _taken("out.pkl")


def _archives() -> Iterator[bytes]:
    weights = {"f": np.ones((2, 3), ">f4").T, "t": np.array(["a"])}
    archives = [_taken(saved(saver, weights)) for saver in ("npz", "npz deflated")]
    archives += [_taken(saved("torchscript", _SMALL)), *_torch_files(as_zip=True)]
    streamvit.convert(saved("safetensors", _SMALL), "out.pth")
    for archive in [*archives, _taken("out.pth")]:
        yield archive
        with zipfile.ZipFile(io.BytesIO(archive)) as reader:
            yield bundles.pack({name: reader.read(name) for name in reader.namelist()})


def _orbax() -> Iterator[bytes]:
    for saver in ("orbax plain", "orbax plain zarr3"):
        yield _taken(saved(saver, {"params/w": _SMALL["w"]}))
    values = np.arange(12, dtype="i2").reshape(3, 4)
    for compressor in (None, {"id": "zlib"}, {"id": "blosc"}):
        yield _taken(with_zarr(values, "zarr", chunks=[2, 3], order="F", compressor=compressor))
    grid = {"name": "regular", "configuration": {"chunk_shape": [2, 4]}}
    big_endian = {"name": "bytes", "configuration": {"endian": "big"}}
    for codecs in [
        [big_endian, {"name": "gzip"}],
        [{"name": "transpose", "configuration": {"order": [1, 0]}}, big_endian],
        [{"name": "sharding_indexed", "configuration": {"chunk_shape": [1, 2]}}],
    ]:
        yield _taken(with_zarr(values, "zarr3", chunk_grid=grid, codecs=codecs))


def _recipes() -> Iterator[bytes]:
    for example in re.findall(r"```toml\n(.*?)```", (_DOCS / "recipes.md").read_text(), re.DOTALL):
        if 'extends = "gguf"' not in example:  # The target has no model that it could hold.
            yield example.encode()
    for name in ("timm", "aitemplate", "torchvision", "mmseg", "jax"):
        yield (_TABLES / f"{name}.toml").read_bytes()


def _distributed() -> Iterator[bytes]:
    yield _taken(saved("distributed", _SMALL))
    state = {"model": {"b": torch.ones(2), "e": torch.ones(0)}, "step": 1}
    torch.distributed.checkpoint.save(state, checkpoint_id="in", no_dist=True)
    yield _taken("in")


def _flax() -> Iterator[bytes]:
    yield _taken(saved("flax", _WEIGHTS))
    tree = {"params": {"s": np.float32(1)}, "list": [1, -200, 0.5, None, "text", b"x", 1j]}
    yield flax.serialization.msgpack_serialize(tree)
    with patch.object(flax.serialization, "MAX_CHUNK_SIZE", 16):
        yield _taken(saved("flax", _SMALL))


def _safetensors() -> Iterator[bytes]:
    for weights in (_WEIGHTS, {"e": np.ones((0, 2), "i1")}):
        content = _taken(saved("safetensors", weights))
        end = 8 + int.from_bytes(content[:8], "little")
        for form in (content, content[8:end] + b"\0" + content[end:]):
            yield bundles.pack({"model.safetensors": form})
    yield _taken(save_shards(_WEIGHTS))
    streamvit.convert(saved("safetensors", tiny_vit()), "out/", target="hf", heads=2)
    yield _taken("out")


def _mindspore() -> Iterator[bytes]:
    import mindspore

    yield _taken(saved("mindspore", _WEIGHTS))
    entries = [{"name": "w", "data": mindspore.Tensor(_SMALL["w"])}]
    mindspore.save_checkpoint(entries, "in.ckpt", append_dict={"text": "a"}, crc_check=True)
    yield _taken("in.ckpt")


def _gguf() -> Iterator[bytes]:
    blocks = np.ones((2, 34), "u1"), gguf.GGMLQuantizationType.Q8_0
    yield _taken(written_by_the_library("in.gguf", {"w": (_SMALL["w"], None), "q": blocks}))
    sizes = {"hidden_size": 8, "intermediate_size": 2, "num_hidden_layers": 2, "head_dim": 16}
    for name in ("llama, llama3", "qwen3_moe", "gemma3_text"):
        language(name, **sizes).save_pretrained("in")
        add_tokenizer("in")
        streamvit.convert("in", "out.gguf", dtype="float16")
        yield _taken("out.gguf")


_SEEDS: dict[str, Callable[[], Iterator[bytes]]] = {
    "pickle": _pickles,
    "zip": _archives,
    "orbax": _orbax,
    "recipe": _recipes,
    "distributed": _distributed,
    "flax": _flax,
    "safetensors": _safetensors,
    "mindspore": _mindspore,
    "gguf": _gguf,
}


def seeds(target: str) -> list[bytes]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        return list(_SEEDS[target]())


if __name__ == "__main__":
    for target in _SEEDS:
        corpus = Path(sys.argv[1], target, "corpus")
        corpus.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(seeds(target)):
            (corpus / f"seed-{number}").write_bytes(seed)
