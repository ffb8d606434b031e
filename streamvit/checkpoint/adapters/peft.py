"""Read the tensors of an adapter of peft's, as it saves them or as a raw state dict has them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from streamvit.checkpoint.adapters import peft_settings
from streamvit.checkpoint.adapters.changes import Change, Role, Settings, Training
from streamvit.checkpoint.side_files import ADAPTER_CONFIG
from streamvit.errors import ConfigError, Error, listing
from streamvit.io.remote.paths import Location
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor
from streamvit.tensor.wrappers import WRAPPERS

WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

ByRole = dict[Role, Tensor]
Grouped = Iterator[tuple[str, ByRole]]  # Each with the name of its parameter.

# How a name ends. A raw state dict also has the adapter's own name in it.
_ENDINGS: Mapping[Role, str] = {
    "A": r"lora_A(\.[\w-]+)?\.weight",
    "B": r"lora_B(\.[\w-]+)?\.weight",
    "bias": r"lora_B(\.[\w-]+)?\.bias",
    "table A": r"lora_embedding_A(\.[\w-]+)?",
    "table B": r"lora_embedding_B(\.[\w-]+)?",
    "lengths": r"lora_magnitude_vector(\.[\w-]+)?(\.weight)?",
    "tokens": r"trainable_tokens_delta(\.[\w-]+)?",
}
_PATTERNS = {role: re.compile(rf"(?<=\.){ending}\Z") for role, ending in _ENDINGS.items()}
_FOR_TRAINING = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
_UNTRAINED = re.compile(r"(?<![^.])(base_layer|original_module)\.")
_OWN_LEVELS = re.compile(
    r"^base_model\.model\.|(?<![^.])"
    r"(base_layer|original_module|token_adapter|modules_to_save(\.default)?)\."
)
# Whatever holds peft's model, such as DataParallel, comes before its prefix.
_HOLDER = re.compile(r"(?:[^.]+\.){0,8}?(?=base_model\.model\.)|(?:module\.)*")
_NESTING = re.compile(r"((?:base_layer\.){1,8})lora_")


def read(
    tensors: Sequence[Tensor], settings: Settings, ledger: Ledger
) -> tuple[Training, list[Change]]:
    changes = _changes(_by_parameter(tensors, settings.path, ledger), settings)
    return peft_settings.training(settings.config), list(changes)


def _by_parameter(tensors: Sequence[Tensor], path: Location, ledger: Ledger) -> Grouped:
    """Group the tensors. A module with several adapted parameters has a nested layer for each."""
    found: dict[tuple[str, str], ByRole] = {}
    wrappers: dict[str, None] = {}
    for tensor in sorted(tensors, key=lambda each: "modules_to_save" in each.name):
        if _FOR_TRAINING.search(tensor.name):
            ledger.drop(tensor, "only the training uses it")
            continue
        plain, taken = _unwrapped(tensor.name)
        wrappers |= dict.fromkeys(taken)
        (name, role), nesting = _parameter_of(plain), _NESTING.search(plain)
        by_role = found.setdefault((name, nesting[1] if nesting else ""), {})
        first = by_role.setdefault(role, tensor)
        if first is not tensor and "modules_to_save" in tensor.name:
            ledger.drop(tensor, "peft saves it twice")
        elif first is not tensor:
            raise Error(
                f"{path} has both {first.name!r} and {tensor.name!r}, so it holds more than one "
                "adapter. Save each in a folder of its own, and give --lora once for each."
            )
    if wrappers:
        ledger.note(f"Took {listing(wrappers)} off the names in {path}.")
    return ((name, by_role) for (name, _), by_role in found.items())


def _unwrapped(name: str) -> tuple[str, list[str]]:
    """Take a trainer's wrappers off a name, and list them."""
    inner, plain = [each[0] for each in WRAPPERS.finditer(name)], WRAPPERS.sub("", name)
    holder = match[0] if (match := _HOLDER.match(plain)) else ""
    return plain.removeprefix(holder), [holder, *inner] if holder else inner


def _parameter_of(name: str) -> tuple[str, Role]:
    plain = _OWN_LEVELS.sub("", name)
    for role, pattern in _PATTERNS.items():
        if match := pattern.search(plain):
            return plain[: match.start()] + ("bias" if role == "bias" else "weight"), role
    is_untrained = _UNTRAINED.search(name) and "modules_to_save" not in name
    return plain, "base" if is_untrained else "saved"


def _changes(grouped: Grouped, settings: Settings) -> Iterator[Change]:
    rank_of = peft_settings.by_layer(settings, "r", "rank_pattern")
    alpha_of = peft_settings.by_layer(settings, "lora_alpha", "alpha_pattern")
    config, saved = settings.config, settings.get("modules_to_save", list)
    targets = [*map(str, settings.get("target_parameters", list))]

    def reading(name: str, by_role: ByRole, layer: str) -> Change:
        rank = rank_of(layer)
        settings.check_rank(by_role, rank)
        return Change(
            name,
            by_role,
            scale=alpha_of(layer) / (rank**0.5 if config.get("use_rslora") else rank),
            tokens=_tokens(layer, by_role["tokens"], settings) if "tokens" in by_role else (),
            is_saved_module=any(f"{each}." in name for each in saved),
        )

    for name, by_role in grouped:
        settings.check_roles(by_role, bool(config.get("use_dora")))
        module = name.rpartition(".")[0]
        # peft's patterns match a targeted parameter by its own path, and any other by its module's.
        readings = {
            parameter: reading(parameter, factors, parameter)
            for parameter in (_targeted(module, targets) if "A" in by_role else ())
            if (factors := _of_parameter(by_role, rank_of(parameter), is_weight=parameter == name))
        }
        if not readings or by_role["A"].shape[0] == rank_of(module):
            readings.setdefault(name, reading(name, by_role, module))
        first = readings.pop(name if name in readings else next(iter(readings)))
        yield replace(first, rivals=[*readings.values()]) if readings else first


def _targeted(module: str, targets: Sequence[str]) -> list[str]:
    """List the parameters that `target_parameters` would select, if the module has them."""
    paths = ((f"{module}.{target.rpartition('.')[2]}", target) for target in targets)
    return sorted({path for path, target in paths if f".{path}".endswith(f".{target}")})


def _of_parameter(by_role: ByRole, rank: float, *, is_weight: bool) -> ByRole | None:
    """Read the factors as a parameter's own, which may be a stack. None if the rank forbids it."""
    a, b = by_role["A"], by_role["B"]
    if len(a.shape) != 2 or b.shape[1:] != a.shape[:1] or 0 in a.shape or a.shape[0] % rank:
        return None
    factors: ByRole = {"A": a, "B": b}
    if (experts := int(a.shape[0] // rank)) > 1:
        # A has the experts one after another, and B has them interleaved.
        each = a.shape[0] // experts
        stacked = b.array.reshape((b.shape[0], each, experts)).permute((2, 0, 1))
        factors = {
            "stack A": replace(a, array=a.array.reshape((experts, each, a.shape[1]))),
            "stack B": replace(b, array=stacked),
        }
    rest = {role: member for role, member in by_role.items() if role not in ("A", "B")}
    return rest | factors if is_weight or not rest else None


def _tokens(module: str, rows: Tensor, settings: Settings) -> Sequence[int]:
    indices: Any = settings.config.get("trainable_token_indices")
    if isinstance(indices, dict):
        # A tied head that the config does not name follows the embedding.
        named = [each for name, each in indices.items() if module.endswith(name)]
        indices = next(iter(named or indices.values()), None)
    fits = isinstance(indices, list) and rows.shape[:1] == (len(indices),)
    if fits and all(type(each) is int and each >= 0 for each in indices):
        return list(indices)
    raise ConfigError(
        f"The trainable_token_indices in the {ADAPTER_CONFIG} of {settings.path} do not name the "
        f"rows of {rows.name!r}. Check that the two belong together."
    )
