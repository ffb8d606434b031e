"""What the headers tell of a model: its canonical tensors' shapes, and the facts that follow."""

import re
from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any, Self

from streamvit.errors import ConfigError, DamagedError, Error, UsageError
from streamvit.models.family import Family, Slot
from streamvit.models.patterns import Numbers
from streamvit.tensor import Tensor
from streamvit.tensor.boxes import Shape
from streamvit.tensor.dtypes import CASTABLE, DType

# Such as "vision.width" or "heads". The values are JSON's.
Facts = Mapping[str, Any]

# As notes, remedies and config templates name one: "{width}".
QUOTED_FACT = re.compile(r"\{([\w.]+)\}")

_COUNTS = ("depth", "heads", "head_width", "width")
# Where two witnesses disagree, an option is blamed before a config, and that before the tensors.
_BLAME = (UsageError, ConfigError, DamagedError)


@dataclass(frozen=True, slots=True)
class Header:
    """What is known of a canonical tensor before any stage has made it."""

    slot: Slot
    numbers: Numbers  # Those in its name.
    origin: str  # The name by which a message calls it.
    dtype: DType
    shape: Shape

    @classmethod
    def of(cls, tensor: Tensor, slot: Slot, numbers: Numbers) -> Self:
        return cls(slot, numbers, tensor.origin, tensor.dtype, tensor.shape)


@dataclass(frozen=True)
class Model:
    family: Family
    headers: Mapping[str, Header]  # By canonical name, in the source's order.
    facts: Facts
    absent: tuple[str, ...] = ()  # The prefixes of the parts that the user left out.
    # The facts that nothing states, each with the dialect whose usual value it has.
    guesses: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def truths(self) -> set[str]:
        """The terms that hold in a condition: its tensors, its facts, and each "fact=value"."""
        plain = (each for each in self.facts.items() if isinstance(each[1], str | int | float))
        values = (f"{fact}={value}" for fact, value in plain)
        return {*self.headers, *self.facts, *values}

    @cached_property
    def weight_dtype(self) -> DType:
        floats = (header for header in self.headers.values() if header.dtype in CASTABLE)
        largest = max(floats, key=lambda header: prod(header.shape), default=None)
        return largest.dtype if largest else DType.FLOAT32

    @cached_property
    def scopes(self) -> set[str]:
        """The prefixes of the whole, and of the parts that it has tensors of."""
        return {"", *(header.slot.scope for header in self.headers.values())}

    @property
    def classes(self) -> int:
        heads = (self.headers.get(name) for name in ("head.weight", "joined_head.weight"))
        return next((head.shape[0] for head in heads if head), 0)

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the classes, if they are known for this head."""
        labels: tuple[str, ...] = self.facts.get("labels", ())
        return labels if len(labels) == self.classes else ()

    def implied_pooling(self, scope: str) -> str:
        """Tell how a model with these tensors usually makes one vector of its tokens."""
        signs = {"pool.latent": "map", "pool_norm.weight": "avg", "class_token": "token"}
        signs |= {"projection_bias": "last", "embedding": "argmax"}
        return next((each for name, each in signs.items() if scope + name in self.headers), "avg")

    def depth(self, scope: str) -> int:
        return self.count(f"{scope}depth")

    def count(self, fact: str) -> int:
        count = self.facts.get(fact)
        return count if type(count) is int else 1

    def of_tower(self, fact: str) -> Any:
        """Get a fact of its vision tower, or None."""
        return self.facts.get(f"{self.family.tower}{fact}")

    def knowing(self, facts: Facts) -> "Model":
        guesses = {fact: each for fact, each in self.guesses.items() if fact not in facts}
        return replace(self, facts={**self.facts, **facts}, guesses=guesses)

    def knowing_everywhere(self, facts: Facts) -> "Model":
        """Return the model with these facts, for the whole and for each of its parts."""
        scopes = self.family.scopes
        return self.knowing({each + fact: facts[fact] for each in scopes for fact in facts})

    def holding(self, headers: Mapping[str, Header]) -> "Model":
        return replace(self, headers={**self.headers, **headers})

    def without(self, names: Container[str]) -> "Model":
        kept = {name: header for name, header in self.headers.items() if name not in names}
        return replace(self, headers=kept)

    def part(self, prefix: str) -> "Model":
        """Return one part as a model of its own."""
        family = self.family.parts[prefix]
        headers = {
            name: replace(header, slot=family.slots[header.slot.name.removeprefix(prefix)])
            for name, header in within(prefix, self.headers).items()
        }
        return Model(family, headers, within(prefix, self.facts), (), within(prefix, self.guesses))


def within(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Take the entries whose names have the prefix, without it."""
    return {name.removeprefix(prefix): values[name] for name in values if name.startswith(prefix)}


def split_fact(fact: str) -> tuple[str, str]:
    """Split a fact into the prefix of its part and its own name."""
    name = fact.rpartition(".")[2]
    return fact.removesuffix(name), name


class Geometry:
    """Gathers facts from the tensors, the config and the user, and holds them to agree."""

    def __init__(self, family: Family, defaults: Facts) -> None:
        self._family = family
        self._defaults = defaults
        self._facts: dict[str, Any] = {}
        self._witnesses: dict[str, tuple[str, type[Error]]] = {}
        self._counts: dict[str, int] = {}

    def learn(self, fact: str, value: Any, witness: str, blame: type[Error] = ConfigError) -> None:
        """Enter a fact, or refuse one that is known to be otherwise.

        `blame` is the error if this witness is wrong: by default it is a config.
        """
        is_count = split_fact(fact)[1] in _COUNTS
        if is_count and isinstance(value, float) and value.is_integer():
            value = int(value)
        if is_count and not (type(value) is int and value > 0):
            raise blame(
                f"The model's {fact} is {value!r} according to {witness}, and must be a whole "
                "number above zero. Check that it belongs to this model."
            )
        known = self._facts.setdefault(fact, value)
        first_witness, first_blame = self._witnesses.setdefault(fact, (witness, blame))
        if known is not value and known != value:
            raise min(first_blame, blame, key=_BLAME.index)(
                f"The model's {fact} is {known!r} according to {first_witness}, but {value!r} "
                f"according to {witness}. Check that they belong to one model."
            )

    def get(self, fact: str) -> Any:
        return self._facts.get(fact)

    def measure(self, header: Header, padded_axis: int | None = None) -> None:
        """Learn from a canonical tensor, but for an axis that may still have its padding."""
        slot = header.slot
        if len(header.shape) != len(slot.sizes) or 0 in header.shape:
            raise Error(
                f"{header.origin!r} has the shape {list(header.shape)}, where "
                f"[{', '.join(slot.sizes)}] is expected. Check that it belongs to this model."
            )
        for axis, (size, value) in enumerate(zip(slot.sizes, header.shape, strict=True)):
            if axis != padded_axis:
                self.learn(size, value, f"the shape of {header.origin!r}", DamagedError)
        for letter, fact in slot.counts:
            self._counts[fact] = max(header.numbers[letter] + 1, self._counts.get(fact, 0))

    def count(self) -> None:
        """Learn how many blocks and experts there are, once all tensors are measured."""
        for fact, count in self._counts.items():
            self.learn(fact, count, "its tensors", DamagedError)

    def conclude(self, names: Collection[str]) -> Facts:
        """Return what was learned, the dialect's own defaults, and what follows from both."""
        for scope in self._family.scopes:
            self._divide_into_heads(scope)
        facts = {**self._defaults, **self._facts}
        for scope in self._family.scopes:
            derived = _derived(within(scope, facts), f"{scope}block.0.gate.weight" in names)
            for fact, value in derived:
                if self.get(scope + fact) not in (None, [value, value]):
                    self.learn(scope + fact, value, "its tensors", DamagedError)
                facts[scope + fact] = value
            if f"{scope}experts" in self._counts:
                blocks = range(min(self._counts.get(f"{scope}depth", 0), len(names)))
                plain = [each for each in blocks if f"{scope}block.{each}.router" not in names]
                facts.setdefault(f"{scope}plain_blocks", plain)
        return facts

    def _divide_into_heads(self, scope: str) -> None:
        facts = within(scope, {**self._defaults, **self._facts})
        width = facts.get("query_width", facts.get("width"))
        if "heads" in facts and isinstance(width, int):
            witness, blame = self._witnesses.get(f"{scope}heads", ("its dialect", DamagedError))
            self.learn(f"{scope}heads", facts["heads"], witness, blame)
            if width % facts["heads"]:
                raise blame(
                    f"The model's {scope}width of {width} does not divide into {facts['heads']} "
                    f"heads, as {witness} has it. Check the number."
                )
            self.learn(f"{scope}head_width", width // facts["heads"], witness, blame)
        elif _divides(facts.get("head_width"), width):
            self._facts[f"{scope}heads"] = facts.get("query_width", width) // facts["head_width"]


def _divides(part: object, whole: object) -> bool:
    return isinstance(part, int) and isinstance(whole, int) and part > 0 and whole % part == 0


def _derived(facts: Mapping[str, Any], is_gated: bool) -> Iterator[tuple[str, Any]]:
    """Derive the facts that configs state in place of the sizes, such as `mlp_ratio`."""
    if "patch_height" in facts and "patch_width" in facts:
        yield "patch_size", square_or_pair(facts["patch_height"], facts["patch_width"])
    if _divides(facts.get("head_width"), facts.get("key_width")):
        yield "key_heads", facts["key_width"] // facts["head_width"]
    if _divides(2, facts.get("head_width")):
        yield "half_head", facts["head_width"] // 2
    if facts.get("query_width") not in (None, facts.get("width")):
        yield "own_head_width", True
    width, mlp_width = facts.get("width"), facts.get("mlp_width")
    if facts.get("pool_mlp_width") not in (None, mlp_width):
        yield "own_pool_width", True
    if isinstance(width, int) and isinstance(mlp_width, int):
        ratio = (mlp_width * 3 // 2 if is_gated else mlp_width) // width
        # DINOv2's SwiGLU has two thirds of the nominal width, rounded up to a multiple of 8.
        if mlp_width == ((ratio * width * 2 // 3 + 7) // 8 * 8 if is_gated else ratio * width):
            yield "mlp_ratio", ratio


def square_or_pair(height: int, width: int) -> int | list[int]:
    return height if height == width else [height, width]
