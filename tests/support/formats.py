"""Every format, saved and loaded by its own library."""

import json
import pickle
import shutil
from functools import partial
from pathlib import Path

import flax.serialization
import ml_dtypes
import numpy as np
import orbax.checkpoint as orbax
import safetensors.torch
import tensorstore
import torch
import torch.distributed.checkpoint as distributed
from flax.traverse_util import flatten_dict, unflatten_dict

from tests.support.checkpoints import save
from tests.support.frameworks import from_torch, load_in_mindspore, load_in_torch, to_torch


def _tensors(weights):
    """Tensors stay as they are, nesting is kept, and one array under two names is one tensor."""
    made = {}

    def converted(value):
        if isinstance(value, dict):
            return {name: converted(each) for name, each in value.items()}
        if id(value) not in made:
            made[id(value)] = value if isinstance(value, torch.Tensor) else to_torch(value)
        return made[id(value)]

    return converted(weights)


def _save_mindspore(weights, path):
    import mindspore

    def tensor(value):
        if value.dtype == ml_dtypes.bfloat16:
            return mindspore.Tensor(value.astype(np.float32)).astype(mindspore.bfloat16)
        return mindspore.Tensor(value)

    entries = [{"name": name, "data": tensor(value)} for name, value in weights.items()]
    mindspore.save_checkpoint(entries, f"{path}.ckpt")
    Path(f"{path}.ckpt").rename(path)


def _save_npz(savez, weights, path):
    with path.open("wb") as file:
        savez(file, **weights)


def _save_torch(weights, path, **options):
    torch.save(_tensors(weights), path, **options)


def _save_torchscript(weights, path):
    module = torch.nn.Module()
    module._buffers.update(_tensors(weights))
    torch.jit.script(module).save(path)


def _save_distributed(weights, path):
    distributed.save(_tensors(weights), checkpoint_id=path, no_dist=True)


def _save_flax(weights, path):
    path.write_bytes(flax.serialization.to_bytes(unflatten_dict(weights, sep="/")))


def _save_pickle(weights, path, protocol):
    path.write_bytes(pickle.dumps(weights, protocol))


def _save_orbax(weights, path, **options):
    checkpointer = orbax.Checkpointer(orbax.PyTreeCheckpointHandler(**options))
    checkpointer.save(path.absolute(), unflatten_dict(weights, sep="/"))


SAVERS = {
    "safetensors": save,
    "mindspore": _save_mindspore,
    "npz": partial(_save_npz, np.savez),
    "npz deflated": partial(_save_npz, np.savez_compressed),
    "torch": _save_torch,
    "torch legacy": partial(_save_torch, _use_new_zipfile_serialization=False),
    "torchscript": _save_torchscript,
    "distributed": _save_distributed,
    "flax": _save_flax,
    **{f"pickle {number}": partial(_save_pickle, protocol=number) for number in (2, 4, 5)},
    "orbax": _save_orbax,
    "orbax zarr3": partial(_save_orbax, use_zarr3=True),
    "orbax plain": partial(_save_orbax, use_ocdbt=False),
    "orbax plain zarr3": partial(_save_orbax, use_ocdbt=False, use_zarr3=True),
}
FILE_SAVERS = [name for name in SAVERS if not name.startswith(("orbax", "distributed"))]
ONE_OF_EACH = [
    "safetensors",
    "mindspore",
    "npz",
    "torch",
    "distributed",
    "flax",
    "pickle 5",
    "orbax",
]
CANNOT_SAVE_EMPTY = [name for name in SAVERS if name.startswith(("mindspore", "orbax"))]


def saved(saver, weights, path="in"):
    SAVERS[saver](weights, Path(path))
    return Path(path)


def saved_as_model(saver, weights, config=None):
    """A model folder, whose one file has its format's suffix."""
    if saver in FILE_SAVERS:
        Path("in").mkdir()
        suffix, _ = LOADERS[saver.split()[0].removesuffix("script")]
        saved(saver, weights, f"in/model{suffix}")
    else:
        saved(saver, weights)
    if config is not None:
        Path("in/config.json").write_text(json.dumps(config))
    return Path("in")


def with_zarr(values, driver, **metadata):
    """An Orbax folder whose one array tensorstore has written in this form."""
    saved("orbax plain", {"w": np.ones(1)})
    shutil.rmtree("in/w")
    kvstore = {"driver": "file", "path": str(Path("in/w").absolute())}
    spec = {"driver": driver, "kvstore": kvstore, "metadata": metadata}
    tensorstore.open(spec, create=True, dtype=values.dtype, shape=values.shape).result()[...] = (
        values
    )
    return "in"


def _load_npz(path):
    with np.load(path) as loaded:
        return {k: v.view(ml_dtypes.bfloat16) if v.dtype == "V2" else v for k, v in loaded.items()}


def _load_safetensors(path):
    return {name: from_torch(value) for name, value in safetensors.torch.load_file(path).items()}


def _load_flax(path):
    return flatten_dict(flax.serialization.msgpack_restore(Path(path).read_bytes()), sep="/")


def _load_orbax(path):
    return flatten_dict(orbax.PyTreeCheckpointer().restore(Path(path).absolute()), sep="/")


# Each with its suffix.
LOADERS = {
    "safetensors": (".safetensors", _load_safetensors),
    "mindspore": (".ckpt", load_in_mindspore),
    "npz": (".npz", _load_npz),
    "torch": (".pth", load_in_torch),
    "flax": (".msgpack", _load_flax),
    "pickle": (".pkl", lambda path: pickle.loads(Path(path).read_bytes())),
    "orbax": ("", _load_orbax),
}
