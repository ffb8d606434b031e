"""A digest of all that decides an output's bytes: the layout, each tensor's making, the sources."""

from _blake2 import blake2b  # hashlib's own, without the 4 MiB of OpenSSL that it would load.
from collections.abc import Iterator, Mapping
from dataclasses import fields
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from streamvit.engine.plan import Plan, sources_of
from streamvit.lazy.files import File
from streamvit.lazy.storage import files_of

Stamps = Mapping[File, str]


def stamp_sources(plan: Plan) -> Stamps:
    return {file: file.stamp() for file in files_of(sources_of(plan))}


def check_unchanged(stamps: Stamps) -> None:
    for file, stamp in stamps.items():
        if file.stamp() != stamp:
            raise file.changed()


def fingerprint(plan: Plan, stamps: Stamps) -> str:
    digest = blake2b(digest_size=32)
    for file in plan:
        placed = [(each.tensor.name, each.tensor.array, each.extents) for each in file.placements]
        for token in _tokens((file.name, file.size, file.literals, placed), stamps):
            digest.update(b"%d:%s" % (len(token), token))
    return digest.hexdigest()


def _tokens(node: Any, stamps: Stamps) -> Iterator[bytes]:
    """Values alone, and no name of a class or a module, so that a journal outlives a renaming."""
    match node:
        case bytes():
            yield node
        case str() | int() | float() | None:
            yield str(node).encode(errors="surrogatepass")
        case tuple() | list():
            yield b"%d" % len(node)
            for item in node:
                yield from _tokens(item, stamps)
        case File():
            yield from _tokens(stamps.get(node), stamps)
        case dict():
            yield from _tokens(list(node.items()), stamps)
        case np.ndarray():
            yield from _tokens((node.shape, node.tobytes()), stamps)
        case partial() | FunctionType():
            pass  # A codec, which the source decides.
        case _:
            yield from _tokens([getattr(node, field.name) for field in fields(node)], stamps)
