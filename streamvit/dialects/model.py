"""A model in canonical form: its tensors, and what is known of it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from streamvit.dialects.canonical import Kind, kind_of
from streamvit.tensor import Tensor

# Such as "vision.width" or "heads". The values are JSON's.
Facts = Mapping[str, Any]

# As notes, remedies and config templates name one: "{width}".
QUOTED_FACT = re.compile(r"\{([\w.]+)\}")


@dataclass(frozen=True)
class Model:
    kind: Kind
    tensors: Mapping[str, Tensor]  # By canonical name, in the source's order.
    facts: Facts
    absent: tuple[str, ...] = ()  # The prefixes of the parts that the user left out.

    @cached_property
    def truths(self) -> set[str]:
        """What a condition may ask for: a tensor, a known fact, or a fact with its value."""
        values = (f"{fact}={value}" for fact, value in self.facts.items())
        return {*self.tensors, *self.facts, *values}

    def depth(self, scope: str) -> int:
        return int(self.facts.get(f"{scope}depth", 1))

    def knowing(self, facts: Facts) -> "Model":
        return replace(self, facts={**self.facts, **facts})

    def holding(self, *tensors: Tensor) -> "Model":
        return replace(self, tensors={**self.tensors, **{each.name: each for each in tensors}})

    def without(self, *names: str) -> "Model":
        unwanted = set(names)
        kept = {name: tensor for name, tensor in self.tensors.items() if name not in unwanted}
        return replace(self, tensors=kept)

    def part(self, prefix: str) -> "Model":
        """One part as a model of its own."""
        tensors = within(prefix, self.tensors)
        renamed = {name: replace(tensor, name=name) for name, tensor in tensors.items()}
        return Model(kind_of(self.kind.parts[prefix]), renamed, within(prefix, self.facts))


def within(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name.removeprefix(prefix): value
        for name, value in values.items()
        if name.startswith(prefix)
    }
