"""The public functions. Their keywords are the options that `options/` declares."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from inspect import Parameter, signature
from typing import Any, Self, TypeVar, Unpack

from streamvit.checkpoint.source import check_values, open_source
from streamvit.errors import UsageError
from streamvit.jobs import convert as conversion
from streamvit.jobs import stream as streaming
from streamvit.jobs.load import LoadReport, load
from streamvit.jobs.report import Report
from streamvit.ledger import Ledger
from streamvit.options import Options, TensorOptions, names_of, parse_options
from streamvit.options.keywords import ConvertKeywords, LoadKeywords, StreamKeywords
from streamvit.options.values import Given, parse_source
from streamvit.tensor import Tensor

__all__ = ["Checkpoint", "LoadReport", "Report", "Tensor", "convert", "load_into", "open", "stream"]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _taking(group: type[TensorOptions]) -> Callable[[_Function], _Function]:
    """Show these options in the place of `**keywords`, to `help` and `inspect.signature`."""

    def sign(function: _Function) -> _Function:
        own = signature(function)
        named = [each for each in own.parameters.values() if each.kind is not each.VAR_KEYWORD]
        names = (name for name in names_of(group) if name not in own.parameters)
        options = (Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in names)
        vars(function)["__signature__"] = own.replace(parameters=[*named, *options])
        return function

    return sign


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
        """Release nothing, since files are open only during a read."""


def open(source: Given, *, key: str | None = None) -> Checkpoint:
    """Open a file, a folder or an index of shards, or wrap a mapping of arrays or tensors.

    Only headers are read, and nothing is copied.
    """
    return Checkpoint(open_source(parse_source(source), key, Ledger()).tensors)


@_taking(TensorOptions)
def stream(source: Given, **keywords: Unpack[StreamKeywords]) -> Generator[Tensor, None, None]:
    """Generate the converted tensors, lazy and one at a time, with no file between.

    The keywords are those options of `streamvit run` that say which tensors come out.
    """
    options = parse_options(keywords, TensorOptions)
    return streaming.stream(parse_source(source), options)


@_taking(TensorOptions)
def load_into(
    model: Any,
    source: Given,
    *,
    strict: bool = True,
    device: Any = None,
    **keywords: Unpack[LoadKeywords],
) -> LoadReport:
    """Stream a checkpoint into a torch module, whose names are those of `target`.

    Its tensors are filled where they are. Those on the meta device are first made on `device`.
    The other keywords are those of `stream`.
    """
    return load(model, parse_source(source), parse_options(keywords, TensorOptions), strict, device)


@_taking(Options)
def convert(
    source: Given, output: str | os.PathLike[str], **keywords: Unpack[ConvertKeywords]
) -> Report:
    """Convert a checkpoint, or what `open` and `stream` give, or a mapping of tensors and arrays.

    The keywords are the options of `streamvit run`.
    """
    if isinstance(source, Mapping):
        check_values(source)
    elif not isinstance(source, os.PathLike | Iterable):
        raise UsageError(
            f"The source is of the type {type(source).__name__}. Give a path, or a mapping from "
            "names to tensors, such as a module's state_dict()."
        )
    return conversion.convert(source, output, parse_options(keywords))
