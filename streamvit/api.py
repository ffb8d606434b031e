"""The public functions. Their keywords are the options that `jobs/options.py` declares."""

import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, Self

from streamvit.checkpoint.source import open_source
from streamvit.io.remote.paths import Location
from streamvit.jobs import convert as conversion
from streamvit.jobs.load import LoadReport, load
from streamvit.jobs.options import TensorOptions, parse_location, parse_options
from streamvit.jobs.report import Report
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor

__all__ = ["Checkpoint", "LoadReport", "Report", "Tensor", "convert", "load_into", "open", "stream"]

_Location = str | os.PathLike[str]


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
        """Files are open only during a read, so there is nothing to release."""


def open(source: _Location | Mapping[str, Any], *, key: str | None = None) -> Checkpoint:
    """Open a file, a folder or an index of shards, or wrap a mapping of arrays or tensors.

    Only headers are read, and nothing is copied.
    """
    return Checkpoint(open_source(_located(source), key, Ledger()).tensors)


def stream(source: _Location | Mapping[str, Any], **keywords: Any) -> Generator[Tensor, None, None]:
    """Generate the converted tensors, lazy and one at a time, with no file between.

    The keywords are those options of `streamvit run` that say which tensors come out.
    """
    options, ledger = parse_options(keywords, TensorOptions), Ledger()
    opened = open_source(_located(source), options.key, ledger)
    converted, _ = conversion.convert_tensors(opened, options, ledger)
    # The handles pass the stages now, so that a refusal comes at the call and not midway.
    tensors = list(converted)
    return (tensor for tensor in tensors)


def load_into(
    model: Any,
    source: _Location | Mapping[str, Any],
    *,
    strict: bool = True,
    device: Any = "cpu",
    **keywords: Any,
) -> LoadReport:
    """Stream a checkpoint into a torch module, whose names are those of `target`.

    Its tensors are filled where they are. Those on the meta device are first made on `device`.
    The other keywords are those of `stream`.
    """
    return load(model, _located(source), parse_options(keywords, TensorOptions), strict, device)


def convert(source: _Location, output: _Location, **keywords: Any) -> Report:
    """Convert a checkpoint. The keywords are the options of `streamvit run`."""
    return conversion.convert(source, output, parse_options(keywords))


def _located(source: _Location | Mapping[str, Any]) -> Location | Mapping[str, Any]:
    return source if isinstance(source, Mapping) else parse_location("source", source)
