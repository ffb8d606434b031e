"""Find the tensors in a graph of unpickled objects, however deep in unknown classes they lie."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from streamvit.formats import headers
from streamvit.formats.base import Entry, Keys
from streamvit.formats.unpickler import Global, Instance
from streamvit.lazy.arrays import Array
from streamvit.lazy.storage import File

Describe = Callable[[str], Array]  # Given the tensor's name, for messages.
_Found = list[tuple[Keys, Describe | None]]

_NO_TENSOR: _Found = [((), None)]


@dataclass(frozen=True)
class _Module:
    """A whole torch module, scripted or not."""

    members: Iterable[tuple[Any, Any]]
    weights: Collection[str]  # Those of its own tensors that state_dict() has.


def find_entries(
    file: File,
    root: Any,
    recognise: Callable[[Any], Describe | None],
    scripted: Mapping[str, Collection[str]],
) -> list[Entry]:
    """`scripted` names the parameters and buffers of each TorchScript class."""
    # An object may be named many times over, or refer back to one that holds it.
    seen: dict[int, _Found] = {}
    most = min(headers.MOST_ENTRIES, file.size)

    def visit(node: Any, depth: int) -> _Found:
        if describe := recognise(node):
            return [((), describe)]
        if not isinstance(node, dict | list | tuple | Instance):
            return _NO_TENSOR
        if id(node) not in seen:
            headers.check_depth(file, depth)
            seen[id(node)] = _NO_TENSOR
            found = search(node, depth)
            seen[id(node)] = found if any(describe for _, describe in found) else _NO_TENSOR
        return seen[id(node)]

    def search(node: Any, depth: int) -> _Found:
        module = _as_module(node, scripted)
        found: _Found = []
        for label, child in module.members if module else _children(node):
            key, inside = _label(label), visit(child, depth + 1)
            if module is None:
                found += (((key, *keys), describe) for keys, describe in inside)
            elif inside is _NO_TENSOR:
                continue
            elif key in module.weights if recognise(child) else _holds_weights(child, scripted):
                # One key, as in state_dict(): a submodule called "model" is not a wrapper.
                found += (((".".join([key, *keys]),), each) for keys, each in inside)
            else:
                found.append(((key,), None))
            headers.check_limit(file, "entries or more", len(found), most)
        return found

    return [
        Entry(keys, describe and partial(describe, ".".join(keys)))
        for keys, describe in visit(root, 0)
    ]


def _label(key: Any) -> str:
    return str(key) if isinstance(key, str | int | float) else "object"


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    match node:
        case dict():
            return node.items()
        case list() | tuple():
            return enumerate(node)
        # Python 2 gives an OrderedDict its items as a list of pairs.
        case Instance(Global("collections.OrderedDict"), [list(pairs)]) if all(
            isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs
        ):
            return map(tuple, pairs)
        # Its attribute `_metadata` only lists the modules' versions.
        case Instance(Global("collections.OrderedDict"), []):
            return node.items.items()
    state = node.state if isinstance(node.state, dict) else {"state": node.state}
    arguments = node.arguments if isinstance(node.arguments, tuple) else [node.arguments]
    children = [*enumerate(arguments), *(state | node.items).items()]
    return [(key, child) for key, child in children if child is not None]


def _holds_weights(attribute: Any, scripted: Mapping[str, Collection[str]]) -> bool:
    """Is it a submodule, or the packed weights of a quantised one?"""
    match attribute:
        case Instance(Global(name)) if name.startswith(("__torch__.", "torch.ScriptObject")):
            return True
    return _as_module(attribute, scripted) is not None


def _as_module(node: Any, scripted: Mapping[str, Collection[str]]) -> _Module | None:
    match node:
        case Instance(Global(name), state=dict(state)) if name.startswith("__torch__."):
            return _Module(state.items(), scripted.get(name, state))
        case Instance(
            state={
                "_parameters": dict() | Instance() as parameters,
                "_buffers": dict() | Instance() as buffers,
                "_modules": dict() | Instance() as modules,
            } as state
        ):
            members = [*_children(parameters), *_children(buffers), *_children(modules)]
            match state.get("_non_persistent_buffers_set"):
                case list(transient) | Instance(arguments=[list(transient)]):
                    omitted = {name for name in transient if isinstance(name, str)}
                case _:
                    omitted = set()
            tables = (parameters, buffers, modules)
            others = [item for item in state.items() if not any(item[1] is each for each in tables)]
            return _Module([*members, *others], {_label(key) for key, _ in members} - omitted)
    return None
