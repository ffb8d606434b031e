"""Open a LoRA adapter of peft's, as the changes that it makes to a model's parameters."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from streamvit.checkpoint import diagnosis, side_files
from streamvit.checkpoint.side_files import Config, SideFiles
from streamvit.checkpoint.source import Source, open_source
from streamvit.errors import ConfigError, DamagedError, Error, NotFoundError, explaining, listing
from streamvit.io.remote.paths import Location
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor
from streamvit.tensor.low_rank import HIGHEST_RANK

CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

# "base" is the parameter as it was before training, and "saved" as it was after.
Role = Literal["base", "saved", "A", "B", "table A", "table B", "lengths", "bias", "tokens"]
# How a name ends. A raw state dict also has the adapter's own name in it.
_ENDINGS: Mapping[Role, str] = {
    "A": r"lora_A(\.\w+)?\.weight",
    "B": r"lora_B(\.\w+)?\.weight",
    "bias": r"lora_B(\.\w+)?\.bias",
    "table A": r"lora_embedding_A(\.\w+)?",
    "table B": r"lora_embedding_B(\.\w+)?",
    "lengths": r"lora_magnitude_vector(\.\w+)?(\.weight)?",
    "tokens": r"trainable_tokens_delta(\.\w+)?",
}
_PATTERNS = {role: re.compile(rf"(?<=\.){ending}\Z") for role, ending in _ENDINGS.items()}
_UNTRAINED = re.compile(r"(?<![^.])(base_layer|original_module)\.")
_WRAPPERS = re.compile(
    r"^base_model\.model\.|(?<![^.])"
    r"(base_layer|original_module|token_adapter|modules_to_save(\.default)?|_orig_mod)\."
)

_READ = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("fan_in_fan_out", "init_lora_weights", "modules_to_save", "trainable_token_indices"),
}
# These say how it was made, or only what its tensors show too.
_IDLE = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type"),
    *("inference_mode", "runtime_config", "lora_dropout", "bias", "lora_bias", "merge_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("ensure_weight_tying", "megatron_core", "qalora_group_size", "eva_config", "velora_config"),
}
# The others, such as "pissa", also change the weights of the base.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
# Python's regular expressions can take exponential time, with repeats that are many or nested.
_RISKY = re.compile(r"\)[*+{]|(?:[^*+{?|]*[*+{?]){4}|(?:[^(]*\(){5}")
_LONGEST_PATTERN = 300


@dataclass(frozen=True)
class Change:
    """All that an adapter has for one parameter."""

    name: str  # As the model has it in memory.
    parts: Mapping[Role, Tensor]
    scale: float = 1.0
    tokens: Sequence[int] = ()  # The rows that "tokens" replaces.
    is_saved_module: bool = False

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def origin(self) -> str:
        return next(iter(self.parts.values())).name


@dataclass(frozen=True)
class Adapter:
    source: Source
    config: Config
    changes: Sequence[Change]

    def __str__(self) -> str:
        return f"the adapter {self.source.name!r}"


def open_adapter(path: Location, strength: float, ledger: Ledger) -> Adapter:
    weights = _weights_at(path)
    config = side_files.read(weights.parent / CONFIG)
    _check_settings(config, path)
    source = open_source(weights, ".", Ledger())
    tensors = [replace(each, origins=(f"{each.name} in {path}",)) for each in source.tensors]
    ledger.read.extend(replace(each, name=each.origin) for each in tensors)

    changes = _completed(_changes(tensors, path, ledger), config, strength, path)
    files = [weights, weights.parent / CONFIG]
    side = SideFiles(weights.parent, weights.name)
    source = replace(source, name=str(path), tensors=tensors, files=files, side_files=side)
    return Adapter(source, config, list(changes))


def _weights_at(path: Location) -> Location:
    diagnosis.check_present(path)
    with explaining(f"read {path}"):
        named = [path / name for name in _WEIGHTS] if path.is_dir() else [path]
        weights = next((each for each in named if each.is_file()), None)
        if weights and (weights.parent / CONFIG).is_file():
            return weights
    raise NotFoundError(
        f"{path} is no adapter of peft's, which is a folder with {CONFIG} and {_WEIGHTS[0]}. "
        "Give --lora the folder that the adapter's save_pretrained wrote."
    )


def _check_settings(config: Config, path: Location) -> None:
    unknown = [key for key in config if config[key] and key not in _READ and key not in _IDLE]
    remedy = "Merge this one with peft's merge_and_unload."
    if config.get("peft_type") != "LORA":
        unknown = ["peft_type"]
    elif config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        unknown = ["init_lora_weights"]
        remedy = (
            "Such a start may change the base model too. Save it as a plain LoRA, with peft's "
            "path_initial_model_for_weight_conversion, or merge it with peft."
        )
    if unknown:
        said = " and ".join(f"{key}={config.get(key)!r:.80}" for key in unknown[:5])
        raise Error(f"The adapter {path} has {said}, which streamvit cannot merge. {remedy}")


def _changes(tensors: Sequence[Tensor], path: Location, ledger: Ledger) -> Iterator[Change]:
    found: dict[str, dict[Role, Tensor]] = {}
    for tensor in sorted(tensors, key=lambda each: "modules_to_save" in each.name):
        name, role = _parameter_of(tensor.name)
        first = found.setdefault(name, {}).setdefault(role, tensor)
        if first is not tensor and "modules_to_save" in tensor.name:
            ledger.drop(tensor, "peft saves it twice")
        elif first is not tensor:
            raise Error(
                f"{path} has both {first.name!r} and {tensor.name!r}, so it holds more than one "
                "adapter. Save each in a folder of its own, and give --lora once for each."
            )
    return (Change(name, parts) for name, parts in found.items())


def _parameter_of(name: str) -> tuple[str, Role]:
    plain = _WRAPPERS.sub("", name)
    for role, pattern in _PATTERNS.items():
        if match := pattern.search(plain):
            return plain[: match.start()] + ("bias" if role == "bias" else "weight"), role
    return plain, "base" if _UNTRAINED.search(name) else "saved"


def _completed(
    changes: Iterator[Change], config: Config, strength: float, path: Location
) -> Iterator[Change]:
    """With what the config says of each."""
    rank_of = _by_module(config, "r", "rank_pattern", path)
    alpha_of = _by_module(config, "lora_alpha", "alpha_pattern", path)
    saved = _setting(config, "modules_to_save", list, path) or []
    for change in changes:
        rank, module = rank_of(change.module), change.module
        _check_parts(change, rank, bool(config.get("use_dora")), path)
        yield replace(
            change,
            scale=strength * alpha_of(module) / (rank**0.5 if config.get("use_rslora") else rank),
            tokens=_tokens(change, config, path) if "tokens" in change.parts else (),
            is_saved_module=any(f"{each}." in change.name for each in saved),
        )


def _setting(config: Config, key: str, kind: Any, path: Location) -> Any:
    if isinstance(value := config.get(key), kind) or value is None:
        return value
    raise ConfigError(f"The {key} in the {CONFIG} of {path} cannot be {value!r:.60}. Correct it.")


def _by_module(config: Config, key: str, exceptions: str, path: Location) -> Callable[[str], float]:
    """Each exception is a regular expression for the end of a module's path. The first wins."""
    values = _setting(config, exceptions, dict, path) or {}
    usual, where = config.get(key, 8), f"in the {CONFIG} of {path}"
    for value in (usual, *values.values()):
        if type(value) not in (int, float) or not (1 if key == "r" else 0) <= value < 1e9:
            raise ConfigError(f"The {key} {where} cannot be {value!r:.60}. Correct it.")
    patterns = []
    for text, value in values.items():
        try:
            if len(text) > _LONGEST_PATTERN or _RISKY.search(text):
                raise re.error("it is too long, or has too many repeats")
            patterns.append((re.compile(rf"(?<![^.])({text})$"), value))
        except re.error as error:
            raise ConfigError(
                f"The {exceptions} {where} has {text!r:.80}, and {error.msg}. Name the modules."
            ) from None
    return lambda module: next((value for each, value in patterns if each.search(module)), usual)


def _check_parts(change: Change, rank: float, is_dora: bool, path: Location) -> None:
    roles = change.parts.keys() - {"base", "saved", "tokens", "bias"}
    whole = [{*pair, *["lengths"] * is_dora} for pair in (("A", "B"), ("table A", "table B"))]
    if roles and roles not in whole:
        names = listing(each.name for each in change.parts.values())
        raise DamagedError(
            f"For one layer, {path} has {names}, which is not what {'DoRA' if is_dora else 'LoRA'} "
            f"saves. Check that the adapter is complete, and has its own {CONFIG}."
        )
    first = change.parts.get("A") or change.parts.get("table A")
    if first and (len(first.shape) < 2 or first.shape[0] != rank):
        raise DamagedError(
            f"{first.name!r} in {path} has the shape {list(first.shape)}, and {CONFIG} gives it "
            f"the rank {rank:g}. Check that the two belong together, and that the trainer "
            "gathered the adapter from all its ranks."
        )
    if first and rank > HIGHEST_RANK:
        raise Error(
            f"The adapter {path} has the rank {rank:g}, and streamvit merges up to "
            f"{HIGHEST_RANK}. Merge this one with peft's merge_and_unload."
        )


def _tokens(change: Change, config: Config, path: Location) -> Sequence[int]:
    indices: Any = config.get("trainable_token_indices")
    if isinstance(indices, dict):
        # A tied head that the config does not name follows the embedding.
        named = [each for name, each in indices.items() if change.module.endswith(name)]
        indices = next(iter(named or indices.values()), None)
    fits = isinstance(indices, list) and change.parts["tokens"].shape[:1] == (len(indices),)
    if fits and all(type(each) is int and each >= 0 for each in indices):
        return list(indices)
    raise ConfigError(
        f"The trainable_token_indices in the {CONFIG} of {path} do not name the rows of "
        f"{change.parts['tokens'].name!r}. Check that the two belong together."
    )
