"""Find the tensors in a graph of unpickled objects, however deep in unknown classes they lie.

An object may be named many times over, or refer back to one that holds it. So each is searched
once, for the branches that lead to tensors, and only then are those spelled out as entries.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from streamvit.errors import Error
from streamvit.formats import Entry, Keys, Share
from streamvit.formats.common import headers, pickle_census
from streamvit.formats.common.pickles import Global, Instance, Payload
from streamvit.io import limits
from streamvit.io.files import File
from streamvit.tensor.arrays import Array

MakeArray = Callable[[str], Array]  # Given the tensor's name, for messages.
Scripted = Mapping[str, Collection[str]]  # The parameters and buffers of each TorchScript class.
_Recognise = Callable[[Any], MakeArray | None]


@dataclass(frozen=True, slots=True)
class Divided:
    """Makes this rank's piece of a tensor that other ranks have pieces of."""

    file: File
    share: Callable[[str], Share]

    def __call__(self, name: str) -> Array:
        share = self.share(name)
        if len(share.pieces) > 1:
            raise Error(
                f"{self.file} has several pieces of {name!r}. Leave out --key to join them."
            )
        if not share.pieces:
            return headers.empty(self.file, share.dtype, (0,))
        return share.pieces[0].array


@dataclass(frozen=True, slots=True)
class _Branch:
    """An object with a tensor somewhere in it."""

    children: list[tuple[str, "_Found"]]
    entries: int
    is_module: bool


_Found = _Branch | MakeArray | None


@dataclass(frozen=True)
class _Module:
    """A whole torch module, scripted or not."""

    members: Iterable[tuple[Any, Any]]
    weights: Collection[str]  # Those of its own tensors that state_dict() has.


def find_entries(file: File, root: Any, recognise: _Recognise, scripted: Scripted) -> list[Entry]:
    """List what an unpickled object holds, at any depth."""
    # Many objects may share one large state, and each is searched on its own.
    # One that is not shared takes a byte at least.
    most = min(pickle_census.MOST_INSTRUCTIONS, limits.MOST_ENTRIES + file.size)
    members = limits.Tally(file, "members of objects", most)
    found = _Search(file, recognise, scripted, members).visit(root, 0)
    return headers.spelled_out(file, partial(_entries, file, found, (), 0, in_module=False))


def _entries(file: File, found: _Found, keys: Keys, depth: int, in_module: bool) -> Iterator[Entry]:
    if not isinstance(found, _Branch):
        name = ".".join(keys)
        share = partial(found.share, name) if isinstance(found, Divided) else None
        yield Entry(keys, found and partial(found, name), share)
        return
    limits.check_depth(file, depth)
    for key, child in found.children:
        # One key, as in state_dict(): a submodule called "model" is not a wrapper.
        inner = (*keys[:-1], f"{keys[-1]}.{key}") if in_module else (*keys, key)
        yield from _entries(file, child, inner, depth + 1, in_module or found.is_module)


@dataclass
class _Search:
    file: File
    recognise: _Recognise
    scripted: Scripted
    members: limits.Tally
    seen: dict[int, _Branch | None] = field(default_factory=dict)

    def visit(self, node: Any, depth: int) -> _Found:
        if make_array := self.recognise(node):
            return make_array
        if not isinstance(node, dict | list | tuple | Instance):
            return None
        if id(node) not in self.seen:
            limits.check_depth(self.file, depth)
            self.seen[id(node)] = None
            self.seen[id(node)] = self._search(node, depth)
        return self.seen[id(node)]

    def _search(self, node: Any, depth: int) -> _Branch | None:
        module = self._as_module(node)
        children = []
        entries = 0
        for label, child in module.members if module else self._children(node):
            key, inside = _label(label), self.visit(child, depth + 1)
            if inside and isinstance(label, Payload):  # A text too long to have been read.
                limit = limits.MOST_NAME_BYTES
                limits.check_limit(self.file, "bytes in a name", label.data.size, limit)
            if module and inside is None:
                continue
            if module and not (key in module.weights if callable(inside) else _is_submodule(child)):
                inside = None
            children.append((key, inside))
            entries += inside.entries if isinstance(inside, _Branch) else 1
        if not any(inside for _, inside in children):
            return None
        most = min(limits.MOST_ENTRIES, self.file.size)
        limits.check_limit(self.file, "entries or more", entries, most)
        return _Branch(children, entries, is_module=module is not None)

    def _children(self, node: Any) -> Iterable[tuple[Any, Any]]:
        match node:
            case dict() | list() | tuple():
                self.members.add(len(node))
                return node.items() if isinstance(node, dict) else enumerate(node)
            # Python 2 gives an OrderedDict its items as a list of pairs.
            case Instance(Global("collections.OrderedDict"), [list(pairs)]) if all(
                isinstance(pair, list | tuple) and len(pair) == 2
                for _, pair in self._children(pairs)
            ):
                return map(tuple, pairs)
            # Its attribute `_metadata` only lists the modules' versions.
            case Instance(Global("collections.OrderedDict"), []):
                return self._children(node.items)
        state = node.state if isinstance(node.state, dict) else {"state": node.state}
        arguments = node.arguments if isinstance(node.arguments, tuple) else [node.arguments]
        children = [*self._children(arguments), *self._children(state | node.items)]
        return [(key, child) for key, child in children if child is not None]

    def _as_module(self, node: Any) -> _Module | None:
        match node:
            case Instance(Global(name), state=dict(state)) if name.startswith("__torch__."):
                return _Module(self._children(state), self.scripted.get(name, state))
        if not (tables := _tables(node)):
            return None
        members = [member for table in tables for member in self._children(table)]
        match node.state.get("_non_persistent_buffers_set"):
            case list(transient) | Instance(arguments=[list(transient)]):
                omitted = {name for _, name in self._children(transient) if isinstance(name, str)}
            case _:
                omitted = set()
        attributes = self._children(node.state)
        others = [item for item in attributes if not any(item[1] is each for each in tables)]
        return _Module([*members, *others], {_label(key) for key, _ in members} - omitted)


def _label(key: Any) -> str:
    return str(key) if isinstance(key, str | int | float) else "object"


def _is_submodule(attribute: Any) -> bool:
    """Tell whether it is a submodule, or the packed weights of a quantized one."""
    match attribute:
        case Instance(Global(name)) if name.startswith(("__torch__.", "torch.ScriptObject")):
            return True
    return bool(_tables(attribute))


def _tables(node: Any) -> tuple[Any, ...]:
    """List the dicts in which a module that is not scripted keeps its members."""
    if isinstance(node, Instance) and isinstance(node.state, dict):
        tables = tuple(map(node.state.get, ("_parameters", "_buffers", "_modules")))
        if all(isinstance(each, dict | Instance) for each in tables):
            return tables
    return ()
