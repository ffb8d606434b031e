"""Orbax: a folder whose `_METADATA` lists a tree, with a zarr array for each leaf.

The arrays lie in plain files, or in tensorstore's OCDBT store. An array's name there is its keys
joined by dots. Keys may hold dots themselves, so that name is never split.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NoReturn
from urllib.parse import unquote

from streamvit.errors import Error, listing
from streamvit.formats import Entry, Files, FolderFormat, FolderWriter, Keys, Segment, build_tree
from streamvit.formats.common import headers, zarr
from streamvit.formats.common.zarr_fallback import brief
from streamvit.io import documents, json_documents, limits
from streamvit.io.files import File, FileBytes, HeldBytes, Seekable
from streamvit.io.remote.paths import Location, is_listed
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor
from streamvit.tensor.dtypes import DType

_MANIFEST = "manifest.ocdbt"
_METADATA = "_METADATA"
_STEP_METADATA = "_CHECKPOINT_METADATA"
_COMMITTED = "commit_success.txt"
_TREE = "tree_metadata"
_ALL_CHUNKS_STORED = "store_array_data_equal_to_fill_value"
_STEP = re.compile(r"(?!.*-tmp)(?:.+_)?([0-9]+)")  # An unfinished step has "-tmp" in its name.
_OWN_FILES = re.compile(
    r"_METADATA|_CHECKPOINT_METADATA|_sharding|_strings\.json|commit_success\.txt"
    r"|array_metadatas|manifest\.ocdbt|ocdbt\.process_\w+"
)
_OCDBT_DATA = "d"
_NOT_ARRAYS = ("string", "None", "Dict", "List", "Tuple", "NamedTuple")
_DICT_KEY = 2
_LONGEST_FILE_NAME = 255


def recognise(folder: Location) -> bool:
    return bool(_items(folder) or _steps(folder))


def _is_tree(folder: Location) -> bool:
    return (folder / _METADATA).is_file() or (folder / _MANIFEST).is_file()


def _items(folder: Location) -> list[Location]:
    """List the trees of one checkpoint: the folder itself, or those in a manager's step."""
    if _is_tree(folder):
        return [folder]
    return list(filter(_is_tree, _sorted(folder))) if _is_step(folder) else []


def _sorted(folder: Location) -> list[Location]:
    return [folder / name for name in sorted(path.name for path in folder.iterdir())]


def _is_step(folder: Location) -> bool:
    is_numbered = _STEP.fullmatch(folder.absolute().name) is not None
    return folder.is_dir() and (is_numbered or (folder / _STEP_METADATA).exists())


def _steps(folder: Location) -> dict[int, Location]:
    numbered = ((_STEP.fullmatch(path.name), path) for path in _sorted(folder))
    return {int(match[1]): path for match, path in numbered if match and _items(path)}


def choose_step(folder: Location, ledger: Ledger) -> Location:
    if not _items(folder):
        folder = _latest(_steps(folder), ledger)
        ledger.note(f"Took the latest step, {folder}. For another, name its folder.")
    if _was_never_committed(folder):
        ledger.doubt(
            "unfinished-save",
            f"Orbax did not finish saving {folder}, so it may lack values. Name an earlier step.",
        )
    items = _items(folder)
    return items[0] if len(items) == 1 else folder


def _latest(steps: Mapping[int, Location], ledger: Ledger) -> Location:
    """Choose the latest step that is finished.

    On an object store a step has its name from the start, and a last file commits it. A folder may
    have been copied to or from one, so its own steps tell whether that file is due.
    """
    newest_first = [steps[number] for number in sorted(steps, reverse=True)]
    latest = next((step for step in newest_first if (step / _COMMITTED).is_file()), newest_first[0])
    if unfinished := listing(step.name for step in newest_first[: newest_first.index(latest)]):
        ledger.note(f"Passed over {unfinished}: without a {_COMMITTED}, a step is unfinished.")
    return latest


def _was_never_committed(step: Location) -> bool:
    if (step / _COMMITTED).is_file() or not (step / _STEP_METADATA).is_file():
        return False
    metadata = json_documents.read_file(File.at(step / _STEP_METADATA))
    return metadata.get("commit_timestamp_nsecs", "not recorded") is None


def read(folder: Location) -> Iterator[Entry]:
    items, chunks = _items(folder), zarr.Chunks(str(folder))
    for item in items:
        for entry in _read_tree(item, chunks):
            yield Entry((item.name, *entry.keys), entry.make_array) if len(items) > 1 else entry


def _read_tree(folder: Location, chunks: zarr.Chunks) -> Iterator[Entry]:
    values = _ocdbt_values(folder) if (folder / _MANIFEST).exists() else None
    by_array = cache(lambda: Counter(key.partition("/")[0] for key in values or ()))

    def count_stored(name: str) -> int:
        if values is None:
            return _count_files(folder / name, limits.MOST_AXES + 1)
        return by_array()[name.partition("/")[0]]

    def entry(keys: Keys, store: zarr.KeyValues, listed_by: File, all_stored: bool) -> Entry:
        array = zarr.Listed(store, ".".join(keys), listed_by, all_stored, count_stored)
        chunks.arrays.append(array)
        return Entry(keys, partial(zarr.array_of, array, chunks))

    if values is not None and not (folder / _METADATA).exists():  # Older releases wrote none.
        manifest = File.at(folder / _MANIFEST)
        for name, _, last in (key.rpartition("/") for key in values):
            if last in zarr.METADATA_NAMES:
                limits.check_name(manifest, name)
                yield entry((name,), values.get, manifest, False)
        return

    file = File.at(folder / _METADATA)
    metadata = _settings(file)
    if values is None and metadata.get("use_ocdbt"):
        raise file.damaged(f"the {_MANIFEST} that should be beside it is missing")
    store = _plain_store(folder, file) if values is None else values.get
    for keys, value in _leaves(file):
        if value["value_type"] in _NOT_ARRAYS:
            yield Entry(keys, None)
        elif value.get("skip_deserialize"):
            yield Entry(keys, partial(_refuse_aggregated, folder, ".".join(keys)))
        else:
            yield entry(keys, store, file, bool(metadata.get(_ALL_CHUNKS_STORED)))


def _count_files(path: Location, levels: int) -> int:
    if levels and path.is_dir():
        return sum(_count_files(each, levels - 1) for each in path.iterdir())
    return 1


def _settings(file: File) -> dict[str, Any]:
    members = json_documents.members(FileBytes.whole(file), _TREE)
    found = {key: each for key, each in members if key in (_TREE, "use_ocdbt", _ALL_CHUNKS_STORED)}
    if not isinstance(found.pop(_TREE, None), Iterator):
        raise file.damaged(f"it has no {_TREE}")
    return found


def _leaves(file: File) -> Iterator[tuple[Keys, Mapping[str, Any]]]:
    for _, leaf in json_documents.members_under(FileBytes.whole(file), _TREE):
        match leaf:
            case {"key_metadata": list(steps), "value_metadata": {"value_type": _} as value}:
                yield tuple(_key(file, step) for step in steps), value
            case _:
                raise file.damaged("one of its leaves is not valid")


def _key(file: File, step: Any) -> str:
    match step:
        case {"key": str(key) | int(key)}:
            limits.check_name(file, str(key))
            return str(key)
    raise file.damaged("one of its keys is not valid")


def _refuse_aggregated(folder: Location, name: str) -> NoReturn:
    raise Error(
        f"{name!r} is not among the arrays of {folder}: older releases kept some in a separate "
        "file. Restore the checkpoint and save it again with a current Orbax."
    )


def _plain_store(folder: Location, listed_by: File) -> zarr.KeyValues:
    def get(key: str) -> Seekable | None:
        path = headers.path_inside(folder, key, listed_by)
        return FileBytes.whole(File.at(path)) if is_listed(path) else None

    return get


def _ocdbt_values(folder: Location) -> dict[str, Seekable]:
    """Have tensorstore find where each value of an OCDBT store lies.

    Reading is left to us: its own reads take threads and copies, cannot give a size, and would
    need their own way to each kind of server. So it sees one node at a time, in memory.
    """
    import tensorstore  # Its import takes 30 MiB and a second.

    manifest = File.at(folder / _MANIFEST)
    open_data = cache(lambda name: File.at(headers.path_inside(folder, name, manifest)))

    keys = limits.Tally(manifest, "keys", limits.MOST_CHUNKS_IN_ALL + limits.MOST_ENTRIES_IN_ALL)

    def locate(location: str) -> FileBytes:
        _, base, relative, offset, size = map(unquote, location.split(":"))
        return FileBytes.whole(open_data(base + relative)).section(int(offset), int(size))

    def walk(location: str, depth: int) -> Iterator[tuple[bytes, Seekable]]:
        limits.check_depth(manifest, depth)
        kind, base, relative, _, size = location.split(":")
        node = f"{kind}:{base}:{relative}:0:{size}"
        entries = dump(unquote(base + relative), locate(location), node)["entries"]
        keys.add(len(entries))
        for entry in entries:
            if "location" in entry:
                for key, value in walk(entry["location"], depth + 1):
                    yield entry["subtree_common_prefix"] + key, value
            elif "inline_value" in entry:
                yield entry["key"], HeldBytes(manifest, entry["inline_value"])
            else:
                yield entry["key"], locate(entry["indirect_value"])

    def dump(name: str, data: FileBytes, location: str | None) -> Any:
        memory = tensorstore.KvStore.open("memory://").result()
        memory[name] = documents.load(data)
        return tensorstore.ocdbt.dump(memory, location).result()

    try:
        versions = dump(_MANIFEST, FileBytes.whole(manifest), None)["versions"]
        root = versions[-1]["root"].get("location")
        return {key.decode(): value for key, value in walk(root, 0)} if root else {}
    except (ValueError, LookupError) as error:
        raise manifest.damaged(f"its store cannot be read ({brief(error)})") from None


def lay_out(tensors: Sequence[Tensor]) -> Files:
    build_tree(tensors)  # For its check that the names make one.
    files: dict[str, Sequence[Segment]] = {}
    leaves = {}
    for tensor in tensors:
        keys = tuple(tensor.name.split("/"))
        name = ".".join(keys)
        if f"{name}/.zarray" in files or not _can_name_a_folder(name):
            raise Error(
                f"Orbax would keep {tensor.name!r} in a folder called {name!r}, which is taken "
                "or is not a valid name. Choose another format."
            )
        metadata, chunk = zarr.plain_files(tensor.dtype, tensor.shape)
        files[f"{name}/.zarray"] = [metadata]
        if tensor.nbytes:
            files[f"{name}/{chunk}"] = [tensor]
        leaves[repr(keys)] = {
            "key_metadata": [{"key": key, "key_type": _DICT_KEY} for key in keys],
            # Some loaders fail on a jax.Array that has no sharding.
            "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
        }
    tree = {_TREE: leaves, "use_ocdbt": False, "use_zarr3": False, _ALL_CHUNKS_STORED: True}
    return files | {_METADATA: [json.dumps(tree).encode()]}


def _can_name_a_folder(name: str) -> bool:
    is_special = name.startswith(".") or name.endswith(".__lock") or "\\" in name
    fits = 0 < len(name.encode()) <= _LONGEST_FILE_NAME
    return fits and name.isprintable() and not (is_special or _OWN_FILES.fullmatch(name))


def older(folder: Location) -> list[Location]:
    if not _is_tree(folder):
        return []
    if (folder / _MANIFEST).exists():
        data = {_OCDBT_DATA}
    else:
        data = {".".join(keys) for keys, _ in _leaves(File.at(folder / _METADATA))}
    found = [it for it in folder.iterdir() if it.name in data or _OWN_FILES.fullmatch(it.name)]
    return sorted(found, key=lambda path: (path.name != _METADATA, path.name))


_WRITER = FolderWriter(tuple(DType), lay_out, older)
FORMAT = FolderFormat("orbax", recognise, read, _WRITER, is_tree=True, choose=choose_step)
