"""The options of a conversion, checked once for the command line and the API alike."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from streamvit.dialects.catalogue import targets
from streamvit.dtypes import DType
from streamvit.errors import Error, choose, explaining
from streamvit.formats.base import FileFormat, FolderFormat, FolderWriter, Format
from streamvit.formats.registry import SUFFIXES, WRITABLE, folder_format, format_by_suffix
from streamvit.formats.shards import sharding
from streamvit.sizes import parse_size

_DTYPES = {
    "float32": DType.FLOAT32,
    "float16": DType.FLOAT16,
    "bfloat16": DType.BFLOAT16,
    "fp32": DType.FLOAT32,
    "fp16": DType.FLOAT16,
    "bf16": DType.BFLOAT16,
}
_DEFAULT_SHARD_SIZE = "5GB"
_MOST_THREADS = 256


@dataclass(frozen=True)
class TensorOptions:
    """Which tensors come out."""

    key: str | None
    target: str | None
    dtype: DType | None
    heads: int | None
    unmapped: str

    @classmethod
    def parse(
        cls,
        key: str | None,
        target: str | None,
        dtype: str | None,
        heads: int | None,
        unmapped: str,
    ) -> Self:
        return cls(
            key,
            None if target is None else choose("--target", target, targets()),
            None if dtype is None else _DTYPES[choose("--dtype", dtype, _DTYPES)],
            _count("--heads", heads, most=1 << 20),
            choose("--unmapped", unmapped, ["error", "keep", "drop"]),
        )


@dataclass(frozen=True)
class OutputOptions:
    """Where they go, and in what form."""

    path: Path
    format: Format
    writer: FileFormat | FolderWriter  # Of one file, or of a folder.
    overwrite: bool

    @classmethod
    def parse(
        cls,
        output: str | os.PathLike[str],
        format: str | None,
        max_shard_size: int | str | None,
        overwrite: bool,
    ) -> Self:
        path = parse_path("output", output)
        chosen = None if format is None else WRITABLE[choose("--format", format, WRITABLE)]
        if isinstance(chosen, FolderFormat):
            if max_shard_size is not None or chosen.writer is None:
                raise Error(f"{chosen.name} has no shards. Leave --max-shard-size out.")
            _check_folder(path, chosen, chosen.writer)
            return cls(path, chosen, chosen.writer, overwrite)

        # Path drops a trailing slash, so a folder that exists must count without one.
        exists_as_folder = os.path.isdir(path) and format_by_suffix(path) is None
        if os.fspath(output).endswith(os.sep) or not path.suffix or exists_as_folder:
            given = _DEFAULT_SHARD_SIZE if max_shard_size is None else max_shard_size
            chosen = chosen or SUFFIXES[".safetensors"]
            writer = sharding(chosen, parse_size("--max-shard-size", given))
            _check_folder(path, chosen, writer)
            return cls(path, chosen, writer, overwrite)

        chosen = chosen or format_by_suffix(path)
        if chosen is None:
            raise Error(
                f"The suffix of {path} names no format ({', '.join(SUFFIXES)}). Choose one with "
                "--format, or end the name with a slash for a folder of shards."
            )
        if max_shard_size is not None:
            raise Error(
                f"--max-shard-size is for folders, and {path} is one file. For shards, write to "
                f"{path.with_suffix('')}/ with --format {chosen.name}."
            )
        return cls(path, chosen, chosen, overwrite)


@dataclass(frozen=True)
class ResourceOptions:
    """What the work may use. They never change the output."""

    max_memory: int | None
    threads: int | None

    @classmethod
    def parse(cls, max_memory: int | str | None, threads: int | None) -> Self:
        ceiling = None if max_memory is None else parse_size("--max-memory", max_memory)
        return cls(ceiling, _count("--threads", threads, most=_MOST_THREADS))


def _check_folder(path: Path, format: Format, writer: FolderWriter) -> None:
    """A checkpoint that is a whole folder can be replaced, but cannot share it."""
    with explaining(f"write {path}"):
        found = folder_format(path) if path.is_dir() else None
        if found and not (found is format and writer.older(path)):
            raise Error(
                f"{path} holds a checkpoint ({found.name}) that the output would mix with, and "
                "not replace. Choose another output."
            )


def parse_path(role: str, given: str | os.PathLike[str]) -> Path:
    text = os.fspath(given)
    # An unset shell variable leaves "" or ".ckpt", and "-" asks for a pipe.
    if text in ("", "-") or Path(text).name.lower() in SUFFIXES or "\0" in text:
        raise Error(f"The {role} cannot be {text!r}. Name a file or a folder.")
    return Path(text)


def _count(option: str, given: int | None, most: int) -> int | None:
    if given is None or (isinstance(given, int) and 1 <= given <= most):
        return given
    raise Error(f"{option} takes a whole number from 1 to {most:,}, not {given!r}.")
