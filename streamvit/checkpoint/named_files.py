"""The side files that count only because another one names them: code, and modules.

A damaged file names nothing. No loader would get past it either.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from streamvit.checkpoint import diagnosis, pooling, side_files
from streamvit.checkpoint.side_files import Config
from streamvit.errors import DamagedError
from streamvit.io import limits
from streamvit.io.files import File
from streamvit.io.remote.paths import Location, is_listed
from streamvit.sizes import MIB

_ROUTES = "router_config.json"
# What sentence-transformers reads in a module's folder, beside a model's usual side files.
_OF_A_MODULE = re.compile(
    r"(lstm|cnn|wordembedding|(whitespace|phrase)tokenizer)_config\.json|idf\.json"
    r"|((adapter_)?model(-\d+-of-\d+)?\.safetensors|(pytorch|adapter)_model(-\d+-of-\d+)?\.bin)"
    r"(\.index\.json)?"
)
# The files and the keys in which a loader looks for classes of the model's own.
_NAMING_CODE = re.compile(r"((tokenizer|(video_)?(pre)?processor)_)?config\.json")
_KEYS = ("auto_map", "custom_pipelines", "model_file")
_CLASS = re.compile(r"(?!.*--)([\w-]+)\.\w+")  # Before "--" stands another repository.
_RELATIVE_IMPORT = re.compile(rb"^[ \t]*(?:from|import)[ \t]+\.(\w+)\s", re.MULTILINE)
_LONGEST_CODE = 4 * MIB
_MOST_NAMED = 1000


@dataclass(frozen=True)
class Named:
    """Files by their names in a model's folder, which may have slashes."""

    needed: dict[str, Location] = field(default_factory=dict)
    others: set[str] = field(default_factory=set)  # They only lie in a module's folder.


def named_by(files: Mapping[str, Location], home: Location | None = None) -> Named:
    """Find what these side files name. It lies beside each of them, or else in `home`."""
    named = Named()
    for name, path in files.items():
        folders = [path.parent, home] if home else [path.parent]
        if _NAMING_CODE.fullmatch(name):
            named.needed.update(code_for(side_files.read_if_whole(path), folders))
        elif name == pooling.MODULES:
            modules = []
            with suppress(DamagedError):
                modules = pooling.modules_in(File.at(path))
            named.needed.update(_code((kind for kind, _ in modules), folders))
            _add_modules(named, path.parent, [place for _, place in modules])
    return named


def code_for(config: Config, folders: Sequence[Location]) -> dict[str, Location]:
    """Find the Python files that a config names, with all that they import from their folder."""
    return _code(_texts([config.get(key) for key in _KEYS]), folders)


def _texts(node: Any) -> Iterator[str]:
    if isinstance(node, str):
        yield node
    elif isinstance(node, dict | list):
        for each in node.values() if isinstance(node, dict) else node:
            yield from _texts(each)


def _code(classes: Iterable[str], folders: Sequence[Location]) -> dict[str, Location]:
    found: dict[str, Location] = {}
    waiting = sorted({match[1] for match in map(_CLASS.fullmatch, classes) if match})
    seen = set(waiting)
    while waiting:
        limits.check_limit(folders[0], "Python files that it needs", len(seen), _MOST_NAMED)
        name = f"{waiting.pop()}.py"
        if path := next(filter(is_listed, (folder / name for folder in folders)), None):
            found[name] = path
            text = diagnosis.head_of(File.at(path), _LONGEST_CODE)
            imported = {each.decode() for each in _RELATIVE_IMPORT.findall(text)}
            waiting += sorted(imported - seen)
            seen |= imported
    return found


def _add_modules(named: Named, root: Location, waiting: list[PurePosixPath]) -> None:
    seen: set[PurePosixPath] = set()
    while waiting:
        place = waiting.pop()
        if place in seen or not _is_inside(place):
            continue
        seen.add(place)
        limits.check_limit(root, "modules", len(seen), _MOST_NAMED)
        files = _files_of_module(root / str(place)) if place.parts else {}
        read = {name: path for name, path in files.items() if _is_read_in_a_module(name)}
        for name in filter(_NAMING_CODE.fullmatch, list(read)):
            read |= code_for(side_files.read_if_whole(read[name]), [root / str(place)])
        named.needed.update({f"{place}/{name}": path for name, path in read.items()})
        named.others.update(f"{place}/{name}" for name in files.keys() - read)
        waiting += (place / route for route in _routes_in(root / str(place)))


def _files_of_module(folder: Location) -> dict[str, Location]:
    """List a module's files. A web server lists nothing, so it is asked for the usual ones."""
    usual = ("config.json", _ROUTES, "model.safetensors", "pytorch_model.bin")
    listed = side_files.files_of(folder)
    return listed or {name: folder / name for name in usual if (folder / name).is_file()}


def _is_inside(place: PurePosixPath) -> bool:
    is_hidden = any(name.startswith(".") for name in place.parts)  # So is "..".
    return str(place).isprintable() and not (place.is_absolute() or is_hidden)


def _is_read_in_a_module(name: str) -> bool:
    return side_files.is_loaded(name) or bool(_OF_A_MODULE.fullmatch(name))


def _routes_in(folder: Location) -> list[str]:
    """List the modules within a Router's folder. An older one has them in its config.json."""
    path = next(filter(is_listed, (folder / _ROUTES, folder / "config.json")), None)
    routes = side_files.read_if_whole(path).get("types") if path else None
    return list(routes) if isinstance(routes, dict) else []
