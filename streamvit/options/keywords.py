"""The options as keywords of the Python functions, in the form that type checkers read.

A keyword takes the command line's text, or the natural value. None leaves it out.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

from streamvit.options.values import Pairs, Texts

_Path = str | os.PathLike[str]
_Numbers = int | str | Iterable[int]


class LoadKeywords(TypedDict, total=False):
    """Those of `load_into`, whose `strict` is torch's."""

    target: str | None
    source_dialect: str | None
    dtype: str | None
    key: str | None
    config: _Path | None
    add: _Path | Sequence[_Path] | None
    lora: _Path | Sequence[_Path] | None
    lora_scale: float | str | Iterable[float | str] | None
    dequantize: bool | None
    quantize: str | None
    ggml: _Path | None
    part: str | None
    recipe: _Path | None
    reverse: bool | None
    rename: Pairs | None
    only: Texts | None
    drop: Texts | None
    unmapped: str | None
    heads: int | str | Mapping[str, int] | None
    image_size: _Numbers | None
    grid: _Numbers | None
    resize: str | None
    frames: int | str | None
    inflate: str | None
    global_pool: bool | None
    set: Pairs | None
    accept: Texts | None


class StreamKeywords(LoadKeywords, total=False):
    strict: bool | None


class ConvertKeywords(StreamKeywords, total=False):
    format: str | None
    pipeline: _Numbers | None
    max_shard_size: int | str | None
    device: str | None
    cluster: str | None
    like: _Path | None
    dry_run: bool | None
    overwrite: bool | None
    max_memory: int | str | None
    threads: int | str | None
