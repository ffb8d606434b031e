"""An adapter as the changes that it makes to a model's parameters, whichever library saved it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from streamvit.checkpoint import Checkpoint
from streamvit.checkpoint.side_files import ADAPTER_CONFIG, Config
from streamvit.errors import ConfigError, DamagedError, Error, listing
from streamvit.io.remote.paths import Location
from streamvit.tensor import Tensor
from streamvit.tensor.low_rank import HIGHEST_RANK

Role = Literal[
    "base",  # The parameter as it was before training.
    "saved",  # The parameter as it was after.
    "A",  # [rank, in]
    "B",  # [out, rank]
    "table A",  # [rank, tokens]
    "table B",  # [width, rank]
    "stack A",  # [experts, rank, in]
    "stack B",  # [experts, out, rank]
    "lengths",  # DoRA's, one for each output.
    "bias",
    "tokens",
]
WHOLE: tuple[Role, ...] = ("saved", "base")  # Of the two, the first counts.
FIRST_FACTORS: tuple[Role, ...] = ("A", "table A", "stack A")

_PAIRS = ({"A", "B"}, {"table A", "table B"}, {"stack A", "stack B"})


@dataclass(frozen=True, slots=True)
class Change:
    """All that an adapter has for one parameter."""

    name: str  # As the model has it in memory.
    by_role: Mapping[Role, Tensor]
    scale: float = 1.0
    tokens: Sequence[int] = ()  # The rows that "tokens" replaces.
    is_saved_module: bool = False
    # What else the same tensors may be, where they do not name their parameter. The base decides.
    rivals: Sequence["Change"] = ()

    @property
    def origin(self) -> str:
        return next(iter(self.by_role.values())).name

    @property
    def whole(self) -> Tensor | None:
        return next((self.by_role[role] for role in WHOLE if role in self.by_role), None)

    @property
    def has_factors(self) -> bool:
        return not self.by_role.keys().isdisjoint(FIRST_FACTORS)


@dataclass(frozen=True)
class Training:
    """What an adapter's config says of the model that it was trained in."""

    dialect: str  # Of that model's names and shapes.
    base: object = None
    model_class: str = ""
    task: str = ""  # How the name of that class ends, such as "ForSequenceClassification".
    has_head: bool = True  # Of a language model, whatever class the base's config names.
    blocks: Literal["every block", "the last blocks"] | None = None  # That it adapts.
    is_transposed: bool = False  # Its layers are [in, out].
    # A stack's "stack A" is for each expert's input, unless the model keeps them as [in, out].
    has_stacks_upright: bool = False
    keeps_experts_upright: bool = False  # Its library has them as [out, in] in every model.
    ties_every_change: bool = False  # A tied head sees every change to the embedding.
    # What merges whole layers of a model without a table, if the library alters them as it loads.
    merger_of_whole_layers: str = ""


@dataclass(frozen=True)
class Adapter:
    source: Checkpoint
    training: Training
    changes: Sequence[Change]
    strength: float  # From --lora-scale. It multiplies the scale of each change.

    def __str__(self) -> str:
        return f"the adapter {self.source.name!r}"


@dataclass(frozen=True)
class Settings:
    """An adapter's config, with the checks that every library's needs."""

    config: Config
    path: Location  # Of the adapter, for messages.

    def get(self, key: str, kind: Any) -> Any:
        """Get a list or a dict, as `kind` says. One that is absent is empty."""
        if isinstance(value := self.config.get(key), kind) or value is None:
            return value or kind()
        raise self.error(key, value)

    def number(self, key: str, value: Any, least: float = 0) -> float:
        """Check that a setting is a number of a sane size."""
        if type(value) not in (int, float) or not least <= value < 1e9:
            raise self.error(key, value)
        return float(value)

    def error(self, key: str, value: object) -> Error:
        return ConfigError(
            f"The {key} in the {ADAPTER_CONFIG} of {self.path} cannot be {value!r:.60}. Correct it."
        )

    def check_roles(self, by_role: Mapping[Role, Tensor], is_dora: bool) -> None:
        """Refuse a layer that lacks one of its factors, or has more than its method saves."""
        roles = by_role.keys() - {*WHOLE, "tokens", "bias"}
        if roles and roles not in [{*pair, *["lengths"] * is_dora} for pair in _PAIRS]:
            raise DamagedError(
                f"For one layer, {self.path} has {listing(each.name for each in by_role.values())}"
                f", which is not what {'DoRA' if is_dora else 'LoRA'} saves. Check that the "
                f"adapter is complete, and has its own {ADAPTER_CONFIG}."
            )

    def check_rank(self, by_role: Mapping[Role, Tensor], rank: float) -> None:
        """Refuse factors of another rank than the config's, which their scale may depend on."""
        for role in by_role.keys() & FIRST_FACTORS:
            first = by_role[role]
            if len(first.shape) < 2 or first.shape[role == "stack A"] != rank:
                raise DamagedError(
                    f"{first.name!r} in {self.path} has the shape {list(first.shape)}, and "
                    f"{ADAPTER_CONFIG} gives it the rank {rank:g}. Check that the two belong "
                    "together, and that the trainer gathered the adapter from all its ranks."
                )
            if rank > HIGHEST_RANK:
                raise Error(
                    f"The adapter {self.path} has the rank {rank:g}, and streamvit merges up to "
                    f"{HIGHEST_RANK}. Merge this one with the library that trained it."
                )
