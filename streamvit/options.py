"""The options of a conversion, checked once for the command line and the API alike."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

from streamvit import values
from streamvit.dialects.catalogue import Catalogue, Dialect, built_in, targets
from streamvit.dialects.recipes import with_recipe
from streamvit.dialects.settings import parse_settings
from streamvit.dtypes import DType
from streamvit.errors import Error, choose, explaining
from streamvit.formats.base import FileFormat, FolderFormat, FolderWriter, Format
from streamvit.formats.registry import SUFFIXES, WRITABLE, folder_format, format_by_suffix
from streamvit.frames import INFLATIONS
from streamvit.lazy.interpolation import LONGEST_AXIS, METHODS
from streamvit.partition import Division
from streamvit.remote.paths import Location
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
# Each of these would do nothing without the other.
_NEEDS = {
    "set": "target",
    "global_pool": "target",
    "resize": "image_size",
    "inflate": "frames",
}


class TensorKeywords(TypedDict, total=False):
    """The keywords that say which tensors come out."""

    key: str | None
    target: str | None
    source_dialect: str | None
    dtype: str | None
    recipe: str | os.PathLike[str] | None
    rename: values.Pairs | None
    only: values.Texts | None
    drop: values.Texts | None
    unmapped: str
    heads: int | str | Mapping[str, int] | None
    image_size: int | str | Iterable[int] | None
    grid: int | str | Iterable[int] | None
    resize: str | None
    frames: int | None
    inflate: str | None
    global_pool: bool
    set: values.Pairs | None


@dataclass(frozen=True)
class TensorOptions:
    key: str | None
    recipe: Catalogue | None
    target: Dialect | None
    source: Dialect | None
    dtype: DType | None
    rename: Sequence[tuple[str, str]]
    only: Sequence[str]
    drop: Sequence[str]
    unmapped: str
    heads: Mapping[str, int]
    image_size: tuple[int, int] | None
    grid: tuple[int, int] | None
    resize: str | None
    frames: int | None
    inflate: str
    global_pool: bool
    settings: Mapping[str, Any]

    @property
    def catalogue(self) -> Catalogue:
        return self.recipe or built_in()

    @property
    def output_dtype(self) -> DType | None:
        return self.dtype or (self.target.dtype if self.target else None)

    @classmethod
    def parse(cls, **keywords: Unpack[TensorKeywords]) -> Self:
        if unknown := keywords.keys() - TensorKeywords.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        given: dict[str, Any] = {key: each for key, each in keywords.items() if each is not None}
        for option, needed in _NEEDS.items():
            if given.get(option) and needed not in given:
                raise Error(f"{_flag(option)} needs {_flag(needed)}. Add that, or leave it out.")

        def parsed(option: str, parse: Any, *arguments: Any) -> Any:
            return parse(_flag(option), given[option], *arguments) if option in given else None

        recipe = source = target = None
        if "recipe" in given:
            recipe = with_recipe(values.parse_path("recipe", given["recipe"]))
        if "source_dialect" in given:
            catalogue = recipe or built_in()
            source = catalogue[choose("--source", given["source_dialect"], catalogue)]
        settings: Mapping[str, Any] = {}
        if "target" in given:
            target, settings = _target(given["target"], given.get("set"), recipe or built_in())
        inflations = [*INFLATIONS, "interp"]  # TimeSformer's word for nearest.
        return cls(
            key=given.get("key"),
            recipe=recipe,
            target=target,
            source=source,
            dtype=_DTYPES.get(parsed("dtype", choose, _DTYPES)),
            rename=values.parse_renamings(given.get("rename")),
            only=values.parse_texts(given.get("only")),
            drop=values.parse_texts(given.get("drop")),
            unmapped=parsed("unmapped", choose, ["error", "keep", "drop"]) or "error",
            heads=values.parse_heads(given.get("heads")),
            image_size=parsed("image_size", values.parse_sides),
            grid=parsed("grid", values.parse_sides),
            resize=parsed("resize", choose, METHODS),
            frames=parsed("frames", values.parse_count, LONGEST_AXIS),
            inflate=(parsed("inflate", choose, inflations) or "bilinear").replace(
                "interp", "nearest"
            ),
            global_pool=bool(given.get("global_pool")),
            settings=settings,
        )


def _flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def _target(
    name: str, given: values.Pairs | None, catalogue: Catalogue
) -> tuple[Dialect, Mapping[str, Any]]:
    dialect = catalogue[choose("--target", name, targets(catalogue))]
    settings = parse_settings(dialect, dict(values.parse_pairs("--set", given)))
    if "prefix" in settings:
        dialect = dialect.with_prefix(str(settings["prefix"]))
    return dialect, settings


@dataclass(frozen=True)
class OutputOptions:
    """Where the tensors go, and in what form."""

    path: Path
    format: Format
    writer: FileFormat | FolderWriter
    overwrite: bool
    max_shard_size: int | None = None  # Not None for a folder of shards.
    pipeline: Division | None = None

    @property
    def is_folder(self) -> bool:
        return self.max_shard_size is not None or isinstance(self.writer, FolderWriter)

    @classmethod
    def parse(
        cls,
        output: str | os.PathLike[str],
        format: str | None,
        max_shard_size: int | str | None,
        pipeline: str | Iterable[int] | None,
        overwrite: bool,
    ) -> Self:
        path = values.parse_path("output", output)
        chosen = None if format is None else WRITABLE[choose("--format", format, WRITABLE)]
        division = None if pipeline is None else values.parse_division(pipeline)
        if division and max_shard_size is not None:
            raise Error("--pipeline makes one shard for each stage. Leave --max-shard-size out.")
        sharding = "--pipeline" if division else max_shard_size is not None and "--max-shard-size"
        if isinstance(chosen, FolderFormat):
            if sharding or chosen.writer is None:
                raise Error(f"{chosen.name} has no shards. Leave {sharding} out.")
            _check_folder(path, chosen)
            return cls(path, chosen, chosen.writer, overwrite)

        # Path drops a trailing slash, so a folder that exists must count without one.
        exists_as_folder = os.path.isdir(path) and format_by_suffix(path) is None
        if os.fspath(output).endswith(os.sep) or not path.suffix or exists_as_folder:
            given = _DEFAULT_SHARD_SIZE if max_shard_size is None else max_shard_size
            chosen = chosen or SUFFIXES[".safetensors"]
            size = parse_size("--max-shard-size", given)
            _check_folder(path, chosen)
            return cls(path, chosen, chosen, overwrite, size, division)

        chosen = chosen or format_by_suffix(path)
        if chosen is None:
            raise Error(
                f"The suffix of {path} names no format ({', '.join(SUFFIXES)}). Choose one with "
                "--format, or end the name with a slash for a folder of shards."
            )
        if sharding:
            raise Error(
                f"{sharding} is for folders, and {path} is one file. For shards, write to "
                f"{path.with_suffix('')}/ with --format {chosen.name}."
            )
        return cls(path, chosen, chosen, overwrite)


@dataclass(frozen=True)
class ResourceOptions:
    """What the work may use. They never change the output."""

    max_memory: int | None
    threads: int | None
    device: str | None = None  # torch's name for it. Without one, NumPy does the work.

    @classmethod
    def parse(
        cls, max_memory: int | str | None, threads: int | None, device: str | None = None
    ) -> Self:
        return cls(
            None if max_memory is None else parse_size("--max-memory", max_memory),
            None if threads is None else values.parse_count("--threads", threads, _MOST_THREADS),
            None if device is None else values.parse_device(device),
        )


@dataclass(frozen=True)
class Job:
    source: Location
    tensors: TensorOptions
    output: OutputOptions
    resources: ResourceOptions
    like: Location | None
    dry_run: bool

    @classmethod
    def parse(
        cls,
        source: str | os.PathLike[str],
        output: str | os.PathLike[str],
        *,
        format: str | None = None,
        max_shard_size: int | str | None = None,
        pipeline: str | Iterable[int] | None = None,
        overwrite: bool = False,
        max_memory: int | str | None = None,
        threads: int | None = None,
        device: str | None = None,
        like: str | os.PathLike[str] | None = None,
        dry_run: bool = False,
        **keywords: Unpack[TensorKeywords],
    ) -> Self:
        return cls(
            values.parse_location("source", source),
            TensorOptions.parse(**keywords),
            OutputOptions.parse(output, format, max_shard_size, pipeline, overwrite),
            ResourceOptions.parse(max_memory, threads, device),
            None if like is None else values.parse_location("checkpoint of --like", like),
            dry_run,
        )


def _check_folder(path: Path, format: Format) -> None:
    """A checkpoint that is a whole folder can be replaced, but cannot share it."""
    with explaining(f"write {path}"):
        found = folder_format(path) if path.is_dir() else None
        if found and not (found is format and found.writer and found.writer.older(path)):
            raise Error(
                f"{path} holds a checkpoint ({found.name}) that the output would mix with, and "
                "not replace. Choose another output."
            )
