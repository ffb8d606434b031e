"""The options of a conversion, each declared once for the commands, batch files and Python."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from streamvit.dialects.catalogue import Catalogue, Dialect, built_in, targets
from streamvit.dialects.recipe import Recipe, read_recipe
from streamvit.dialects.rewrite import Rewrite, backwards
from streamvit.errors import UsageError, choose
from streamvit.formats import Format
from streamvit.formats.registry import WRITABLE
from streamvit.io.remote.paths import Location
from streamvit.models import frames
from streamvit.models.family import PARTS
from streamvit.models.pipeline import Division
from streamvit.models.positions import Pair
from streamvit.options.values import (
    parse_count,
    parse_device,
    parse_division,
    parse_factors,
    parse_heads,
    parse_location,
    parse_locations,
    parse_names,
    parse_pairs,
    parse_path,
    parse_renamings,
    parse_settings,
    parse_sides,
    parse_texts,
)
from streamvit.quantization import Scheme
from streamvit.quantization.registry import WRITTEN, choose_written
from streamvit.sizes import parse_size
from streamvit.tensor.dtypes import DType
from streamvit.tensor.resampling import LONGEST_AXIS, METHODS

_DTYPES = {
    "float32": DType.FLOAT32,
    "float16": DType.FLOAT16,
    "bfloat16": DType.BFLOAT16,
    "fp32": DType.FLOAT32,
    "fp16": DType.FLOAT16,
    "bf16": DType.BFLOAT16,
}
_INFLATIONS = {name: name for name in frames.INFLATIONS} | {"interp": "nearest"}  # TimeSformer's.
_MOST_THREADS = 256


@dataclass(frozen=True)
class Value:
    """What an option takes."""

    parse: Callable[[str, Any], Any]  # From the option's flag, and what was given.
    types: tuple[type, ...] = (str,)  # Those that a batch file may give.
    choices: Callable[[], Iterable[str]] = tuple  # For a shell to complete.
    is_repeatable: bool = False
    is_path: bool = False  # In a batch file, it starts from the file's folder.


def _one_of(choices: Mapping[str, Any]) -> Value:
    return Value(lambda flag, given: choices[choose(flag, given, choices)], choices=choices.keys)


def _word(*words: str) -> Value:
    return _one_of({word: word for word in words})


def _count(most: int) -> Value:
    return Value(partial(parse_count, most=most), (int, str))


def _parse_dtype(flag: str, given: str) -> DType:
    spelled = str(given).strip().lower()
    if re.match(r"(float|fp|f|u?int|nf)[48]|e\dm\d|i?q\d", spelled):
        raise UsageError(
            f"{flag} takes float32, float16 or bfloat16, not {given!r}. Fewer bits need scales: "
            "for those, write a GGUF with --quantize q8_0, or use --target mlx --quantize q8."
        )
    return _DTYPES[choose(flag, given, _DTYPES)]


def _parse_quantize(flag: str, given: str) -> str:
    spelled = str(given).strip().lower()
    if dtype := (_DTYPES | {"f16": DType.FLOAT16, "f32": DType.FLOAT32}).get(spelled):
        raise UsageError(f"{given!r} needs no quantizing. Give --dtype {dtype} in place of {flag}.")
    return choose_written(flag, given)


_TEXT = Value(lambda flag, given: given)
_SWITCH = Value(lambda flag, given: bool(given), (bool,))
_SIZE = Value(parse_size, (int, str))
_SIDES = Value(parse_sides, (int, str, list))
_TEXTS = Value(parse_texts, (str, list), is_repeatable=True)
_PAIRS = Value(parse_pairs, (str, list, dict), is_repeatable=True)
_RECIPE = Value(lambda flag, given: read_recipe(parse_path("recipe", given)), is_path=True)
_LOCATION = Value(lambda flag, given: parse_location(f"path of {flag}", given), is_path=True)
_LOCATIONS = Value(parse_locations, (str, list), is_repeatable=True, is_path=True)


@dataclass(frozen=True)
class Option:
    value: Value
    metavar: str
    help: str
    needs: str = ""  # Another option, without which this one would do nothing.
    flag: str = ""  # By default its name, with hyphens.


def _option(value: Value, metavar: str, help: str, default: Any = None, **details: str) -> Any:
    option = Option(value, metavar, help, **details)
    return field(default_factory=lambda: default, metadata={Option: option})


@dataclass(frozen=True)
class TensorOptions:
    """The options that decide which tensors come out. `stream` and `load_into` take just these."""

    target: Dialect | None = _option(
        replace(_TEXT, choices=lambda: targets(built_in())),
        "NAME",
        "The dialect to write. Left out, names are unchanged.",
    )
    source_dialect: Dialect | None = _option(
        replace(_TEXT, choices=built_in),
        "NAME",
        "The source's dialect, if its names leave it open.",
        flag="--source",
    )
    dtype: DType | None = _option(
        replace(_one_of(_DTYPES), parse=_parse_dtype),
        "TYPE",
        "Cast floats to float32, float16 or bfloat16.",
    )
    key: str | None = _option(_TEXT, "PATH", "Which weights of a training checkpoint; . for all.")
    config: Location | None = _option(
        _LOCATION, "PATH", "The config, tokenizer and preprocessing that the source lacks."
    )
    add: Sequence[Location] = _option(
        _LOCATIONS, "SOURCE", "A further source, for a part that the first lacks.", default=()
    )
    lora: Sequence[Location] = _option(_LOCATIONS, "ADAPTER", "Merge a LoRA adapter.", default=())
    lora_scale: Sequence[float] = _option(
        Value(parse_factors, (int, float, str, list), is_repeatable=True),
        "X",
        "The strength of all adapters, or of each. By default, 1.",
        needs="lora",
        default=(),
    )
    dequantize: bool = _option(_SWITCH, "", "Turn quantized weights into floats.", default=False)
    quantize: str | None = _option(
        Value(_parse_quantize, choices=WRITTEN.keys),
        "TYPE",
        "For GGUF, q8_0, q4_k_m and their kin. For MLX, q4 or q8.",
    )
    ggml: Path | None = _option(
        Value(lambda flag, given: parse_path(f"path of {flag}", given), is_path=True),
        "PATH",
        "llama.cpp's libggml-base, if llama-quantize is not on the PATH.",
        needs="quantize",
    )
    part: str | None = _option(_word(*PARTS), "NAME", "Take one part as a whole model.")
    recipe: Recipe | None = _option(_RECIPE, "FILE", "Your own rules, or a dialect of your own.")
    reverse: bool = _option(
        _SWITCH, "", "Run the recipe's [rewrite] rules backwards.", needs="recipe", default=False
    )
    rename: Sequence[tuple[str, str]] = _option(
        replace(_PAIRS, parse=parse_renamings), "OLD=NEW", "Edit the source's names.", default=()
    )
    only: Sequence[str] = _option(_TEXTS, "GLOB", "Take only these tensors.", default=())
    drop: Sequence[str] = _option(_TEXTS, "GLOB", "Leave these tensors out.", default=())
    unmapped: str | None = _option(
        _word("error", "keep", "drop"),
        "error|keep|drop",
        "For tensors without a rule. By default, error.",
    )
    heads: Mapping[str, int] = _option(
        Value(parse_heads, (int, str, dict)),
        "N",
        "Attention heads; by part, vision=12,text=8.",
        default={},
    )
    image_size: Pair | None = _option(_SIDES, "N|HxW", "Resize the position embeddings.")
    grid: Pair | None = _option(_SIDES, "HxW", "The source's patches, if they are no square.")
    resize: str | None = _option(
        _word(*METHODS), "METHOD", "By default the target's own method.", needs="image_size"
    )
    frames: int | None = _option(_count(LONGEST_AXIS), "N", "Resize or generate temporal weights.")
    inflate: str | None = _option(
        _one_of(_INFLATIONS),
        "METHOD",
        "For more frames: bilinear (default), nearest, zeros.",
        needs="frames",
    )
    global_pool: bool = _option(
        _SWITCH, "", "For a model that averages its patch tokens.", needs="target", default=False
    )
    set: Mapping[str, Any] = _option(
        _PAIRS, "KEY=VALUE", "A setting that `targets` lists.", needs="target", default={}
    )
    accept: Sequence[str] = _option(
        replace(_TEXTS, parse=parse_names),
        "NAME",
        "Go on in spite of the doubt that a refusal names.",
        default=(),
    )
    strict: bool = _option(
        _SWITCH, "", "Stop at a warning, before any byte is written.", default=False
    )

    @property
    def catalogue(self) -> Catalogue:
        return self.recipe.catalogue if self.recipe else built_in()

    @property
    def rewrites(self) -> Sequence[Rewrite]:
        rules = self.recipe.rewrites if self.recipe else ()
        return backwards(rules) if self.reverse else rules

    @property
    def scheme(self) -> Scheme | None:
        return WRITTEN[self.quantize] if self.quantize else None

    def is_for(self, target: str) -> bool:
        return self.target is not None and self.target.name == target

    def implying(self, target: str) -> Self:
        """Return the options with this target, unless one is given."""
        if self.target:
            return self
        dialect = replace(self.catalogue[target], is_implied=True)
        return replace(self, target=dialect, set=dialect.default_settings)

    def dtype_for(self, target: Dialect | None) -> DType | None:
        """Return the dtype that floats are cast to, if there is one."""
        return self.dtype or (target.dtype if target else None)

    @property
    def output_dtype(self) -> DType | None:
        return self.dtype_for(self.target)


@dataclass(frozen=True)
class OutputOptions(TensorOptions):
    """All the options that decide the output's bytes."""

    format: Format | None = _option(
        _one_of(WRITABLE), "NAME", "The format to write, whatever the suffix."
    )
    pipeline: Division | None = _option(
        Value(parse_division, (int, str, list)),
        "3,3|auto:2",
        "One shard for each stage, by its blocks.",
    )
    max_shard_size: int | None = _option(
        _SIZE, "SIZE", "For a folder, 5GB by default. It also splits a GGUF."
    )


@dataclass(frozen=True)
class Options(OutputOptions):
    """All options, with those that say how the work is done and never change the output."""

    device: str | None = _option(
        Value(parse_device, choices=lambda: ("cpu", "cuda")),
        "cpu|cuda[:N]",
        "Where the arithmetic runs.",
    )
    cluster: str | None = _option(
        _TEXT, "ADDRESS|local", "Have Dask's workers write the output's shards."
    )
    like: Location | None = _option(
        _LOCATION, "CHECKPOINT", "The output must have these names and shapes."
    )
    dry_run: bool = _option(_SWITCH, "", "Show the plan, and write nothing.", default=False)
    overwrite: bool = _option(_SWITCH, "", "Replace an older output.", default=False)
    max_memory: int | None = _option(_SIZE, "SIZE", "A ceiling on peak memory, such as 80MiB.")
    threads: int | None = _option(
        _count(_MOST_THREADS), "N", "By default one a processor, up to 4."
    )

    to_folder: bool = False  # No option: the output's name says that it is a folder of shards.


def _declared(each: Field[Any]) -> Option:
    option: Option = each.metadata[Option]
    return replace(option, flag=option.flag or "--" + each.name.replace("_", "-"))


OPTIONS = {each.name: _declared(each) for each in fields(Options) if each.metadata}


def names_of(group: type[TensorOptions]) -> list[str]:
    return [each.name for each in fields(group) if each.metadata]


def parse_options(keywords: Mapping[str, Any], group: type[TensorOptions] = Options) -> Options:
    """Check and parse the options of `group`. None stands for one that is left out."""
    if unknown := keywords.keys() - names_of(group):
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    values = {}
    for name, option in OPTIONS.items():
        if (given := keywords.get(name)) is None:
            continue
        if option.needs and keywords.get(option.needs) is None and given:
            needed = OPTIONS[option.needs].flag
            raise UsageError(f"{option.flag} needs {needed}. Add that, or leave it out.")
        values[name] = option.value.parse(option.flag, given)

    # A dialect's name may be the recipe's, and its settings are its own.
    recipe: Recipe | None = values.get("recipe")
    if recipe and values.get("reverse") and not recipe.rewrites:
        raise UsageError(
            "--reverse is for [rewrite] rules, and this recipe has none. A dialect runs the other "
            "way by itself: leave --reverse out, and name the --target."
        )
    if "source_dialect" in values:
        catalogue = Options(recipe=recipe).catalogue
        name = choose("--source", values["source_dialect"], catalogue)
        values["source_dialect"] = catalogue[name]
    if "target" in values:
        catalogue = Options(recipe=recipe).catalogue
        target = catalogue[choose("--target", values["target"], targets(catalogue))]
        values["set"] = settings = parse_settings(target, dict(values.get("set", ())))
        values["target"] = (
            target.with_prefix(str(settings["prefix"])) if "prefix" in settings else target
        )
    return Options(**values)
