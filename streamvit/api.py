"""The public functions."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self, Unpack

from streamvit import conversion, loading
from streamvit.formats import mappings
from streamvit.formats.selection import Selection, select
from streamvit.formats.sources import Source, open_source
from streamvit.loading import LoadReport
from streamvit.options import Job, TensorKeywords, TensorOptions
from streamvit.pipeline.building import Pipeline, build_pipeline
from streamvit.pipeline.describing import describe
from streamvit.report import Report
from streamvit.tensor import Tensor
from streamvit.values import parse_location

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
    return Checkpoint(_open(source, key).tensors)


def stream(
    source: _Location | Mapping[str, Any], **keywords: Unpack[TensorKeywords]
) -> Iterator[Tensor]:
    """The converted tensors, lazy and one at a time, with no file between."""
    options = TensorOptions.parse(**keywords)
    return iter(_pipeline(_open(source, options.key), options).tensors)


def load_into(
    model: Any,
    source: _Location | Mapping[str, Any],
    *,
    strict: bool = True,
    device: Any = "cpu",
    **keywords: Unpack[TensorKeywords],
) -> LoadReport:
    """Stream a checkpoint into a torch module, whose names are those of `target`.

    Its tensors are filled where they are. Those on the meta device are first made on `device`.
    """
    parameters = loading.parameters_of(model)
    options = TensorOptions.parse(**keywords)
    if options.target:
        options = replace(
            options, target=loading.in_the_models_spelling(options.target, parameters)
        )
    opened = _open(source, options.key)
    pipeline = _pipeline(opened, options)
    notes = describe(pipeline.translation, None, options).notes
    missing, unexpected = loading.load(model, parameters, pipeline.tensors, strict, device)
    return LoadReport(
        missing_keys=missing,
        unexpected_keys=unexpected,
        generated=pipeline.generated,
        changed=pipeline.changed,
        dropped={**opened.left_out, **pipeline.ledger.dropped},
        notes=[*opened.notes, *pipeline.ledger.notes, *notes, *loading.left_on_meta(model)],
    )


def convert(
    source: _Location,
    output: _Location,
    *,
    format: str | None = None,
    max_shard_size: int | str | None = None,
    pipeline: str | Iterable[int] | None = None,
    max_memory: int | str | None = None,
    threads: int | None = None,
    device: str | None = None,
    overwrite: bool = False,
    like: _Location | None = None,
    dry_run: bool = False,
    **keywords: Unpack[TensorKeywords],
) -> Report:
    """Convert a checkpoint. The keywords are the options of `streamvit run`."""
    job = Job.parse(
        source,
        output,
        format=format,
        max_shard_size=max_shard_size,
        pipeline=pipeline,
        overwrite=overwrite,
        max_memory=max_memory,
        threads=threads,
        device=device,
        like=like,
        dry_run=dry_run,
        **keywords,
    )
    return conversion.run(job)


def _open(source: _Location | Mapping[str, Any], key: str | None) -> Source | Selection:
    if isinstance(source, Mapping):
        entries = list(mappings.mapping_entries(source))
        return select(mappings.SOURCE_NAME, entries, key, is_tree=False)
    return open_source(parse_location("source", source), key)


def _pipeline(source: Source | Selection, options: TensorOptions) -> Pipeline:
    read_config = source.read_config if isinstance(source, Source) else dict
    return build_pipeline(source.tensors, read_config, options)
