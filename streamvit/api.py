"""The public functions."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from streamvit import conversion
from streamvit.formats import mappings
from streamvit.formats.selection import select
from streamvit.formats.sources import open_source
from streamvit.options import OutputOptions, ResourceOptions, TensorOptions, parse_path
from streamvit.pipeline import build_pipeline
from streamvit.report import Report
from streamvit.tensor import Tensor

__all__ = ["Checkpoint", "Report", "Tensor", "convert", "open", "stream"]


class Checkpoint(Mapping[str, Tensor]):
    """A checkpoint's lazy tensors by name, in the order in which they are stored."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = {tensor.name: tensor for tensor in tensors}

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<Checkpoint of {len(self)} tensors>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Local files are open only during a read, so there is nothing to release."""


def open(
    source: str | os.PathLike[str] | Mapping[str, Any], *, key: str | None = None
) -> Checkpoint:
    """Open a file, a folder or an index of shards, or wrap a mapping of arrays or tensors.

    Only headers are read, and nothing is copied.
    """
    if isinstance(source, Mapping):
        entries = list(mappings.mapping_entries(source))
        return Checkpoint(select(mappings.SOURCE_NAME, entries, key, is_tree=False).tensors)
    return Checkpoint(open_source(parse_path("source", source), key).tensors)


def stream(
    source: str | os.PathLike[str],
    *,
    key: str | None = None,
    target: str | None = None,
    dtype: str | None = None,
    heads: int | None = None,
    unmapped: str = "error",
) -> Iterator[Tensor]:
    """The converted tensors, lazy and one at a time, with no file between."""
    options = TensorOptions.parse(key, target, dtype, heads, unmapped)
    pipeline = build_pipeline(open_source(parse_path("source", source), key), options)
    # Draining costs only handles, and brings every refusal before the first tensor.
    return iter(list(pipeline.tensors))


def convert(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    key: str | None = None,
    target: str | None = None,
    format: str | None = None,
    dtype: str | None = None,
    heads: int | None = None,
    unmapped: str = "error",
    max_shard_size: int | str | None = None,
    max_memory: int | str | None = None,
    threads: int | None = None,
    overwrite: bool = False,
) -> Report:
    """Convert a checkpoint. The keywords are the options of `streamvit run`."""
    return conversion.run(
        source,
        TensorOptions.parse(key, target, dtype, heads, unmapped),
        OutputOptions.parse(output, format, max_shard_size, overwrite),
        ResourceOptions.parse(max_memory, threads),
    )
