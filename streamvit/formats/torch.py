"""torch's files: a pickle that describes the tensors, and the data of each storage.

Since torch 1.6 they are members of a zip archive, as in TorchScript. Before, they followed each
other in one stream.
"""

import re
from collections.abc import Collection, Mapping, Sequence

from streamvit.errors import Error
from streamvit.formats import Entry, FileFormat, Segment
from streamvit.formats.common import pickled_tensors, pickles, zip
from streamvit.formats.common.pickled_tensors import Contents as Contents
from streamvit.io import documents
from streamvit.io.compression import Blob
from streamvit.io.files import File, FileBytes
from streamvit.tensor import Tensor
from streamvit.tensor.dtypes import DType

# A pickle, perhaps with a frame, of torch's magic number.
_LEGACY = re.compile(
    rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19", re.S
)
_SCRIPTED_CLASS = re.compile(
    r"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\]\n(?:  __buffers__ = \[(.*)\]\n)?", re.M
)


def recognise(head: bytes) -> bool:
    first = zip.first_name(head)
    return bool((first and not first.endswith(b".npy")) or _LEGACY.match(head))


def read(file: File) -> list[Entry]:
    return open_contents(file).entries()


def open_contents(file: File) -> Contents:
    data = FileBytes.whole(file)
    is_legacy = _LEGACY.match(documents.head(data, 32))
    return _open_legacy(data) if is_legacy else open_archive(data)


def open_archive(data: FileBytes) -> Contents:
    file = data.file
    members: Mapping[str, Blob] = zip.members(data)
    root = next((name for name in members if re.fullmatch(r"[^/]*/data\.pkl", name)), None)
    if root is None:
        raise Error(f"{file} is a zip archive, but not torch's or NumPy's. Unpack it first.")
    members = _under(root.removesuffix("data.pkl"), members)

    description = members["data.pkl"]
    if isinstance(description, FileBytes) and description.checksum:
        description.checksum.verify()
    big_endian = "byteorder" in members and documents.load(members["byteorder"]) == b"big"
    value = pickles.load(description).value
    return Contents(file, value, _under("data/", members), big_endian, _scripted_classes(members))


def _under(prefix: str, members: Mapping[str, Blob]) -> dict[str, Blob]:
    return {
        name.removeprefix(prefix): data for name, data in members.items() if name.startswith(prefix)
    }


def _scripted_classes(members: Mapping[str, Blob]) -> dict[str, Collection[str]]:
    """Find in a TorchScript archive's code which tensors are weights. It is searched, never run."""
    classes: dict[str, Collection[str]] = {}
    for path, code in _under("code/", members).items():
        if path.endswith(".py"):
            module = path.removesuffix(".py").replace("/", ".")
            source = documents.load(code).decode(errors="replace")
            for name, parameters, buffers in _SCRIPTED_CLASS.findall(source):
                classes[f"{module}.{name}"] = set(re.findall(r'"([^"]*)"', parameters + buffers))
    return classes


def _open_legacy(data: FileBytes) -> Contents:
    file = data.file
    position = 0
    for _ in ("magic number", "protocol version", "system information"):
        position = pickles.load(data, position).end
    contents = pickles.load(data, position)
    keys = pickles.load(data, contents.end)

    # A storage's length counts elements, whose size only the references to it tell.
    element_sizes = {}
    for reference in contents.persistent:
        match reference.identity:
            case ["storage", kind, str(key), *_]:
                element_sizes[key] = pickled_tensors.dtype_of(file, key, kind).size
    if not isinstance(keys.value, list):
        raise file.damaged("it has no list of its storages")
    storages = {}
    position = keys.end
    for key in keys.value:
        if not (isinstance(key, str) and key in element_sizes):
            raise file.damaged("it lists a storage that no tensor uses")
        count = int.from_bytes(documents.load(data.section(position, 8)), "little")
        storages[key] = data.section(position + 8, count * element_sizes[key])
        position += 8 + storages[key].size
    return Contents(file, contents.value, storages)


def lay_out(tensors: Sequence[Tensor], wrapper: str | None = None) -> list[Segment]:
    state = pickles.dictionary(
        (tensor.name, pickled_tensors.pickled(tensor, str(key)))
        for key, tensor in enumerate(tensors)
    )
    if wrapper is not None:
        state = pickles.dictionary([(wrapper, state)])
    # Protocol 2 is the one that loads with weights_only=True. There is no .format_version: with
    # one, torch may predict offsets from its own writer's layout.
    members = [
        zip.Member("archive/data.pkl", pickles.protocol(2) + state + pickles.STOP),
        zip.Member("archive/byteorder", b"little"),
        *(zip.Member(f"archive/data/{key}", tensor=each) for key, each in enumerate(tensors)),
        zip.Member("archive/version", b"3\n"),
    ]
    return zip.lay_out(members)


FORMAT = FileFormat(
    "torch",
    (".bin", ".pth", ".pt"),
    tuple(DType),
    recognise,
    read,
    lay_out,
    shard_stem="pytorch_model",
    lay_out_under=lambda wrapper, tensors: lay_out(tensors, wrapper),
)
