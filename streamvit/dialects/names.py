"""Look up a checkpoint's tensors by another spelling of their names, without reading any shape."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from streamvit.dialects.read import unwrap
from streamvit.dialects.table import Rule, Table
from streamvit.models import patterns
from streamvit.models.patterns import Numbers
from streamvit.tensor import Tensor

# transformers adds or takes off these levels as it loads a model, and each version others.
_MOVED_LEVELS = re.compile(r"^(?:model\.|language_model\.)+|(?<=_tower\.)vision_model\.")


@dataclass(frozen=True, slots=True)
class Piece:
    """Where a canonical tensor lies in one of a checkpoint's, which may be a stack, or fused."""

    host: str
    layer: int = 0
    member: int = 0


@dataclass(frozen=True)
class Names:
    """A checkpoint's names, each under its plain one and, in a known family, its canonical one."""

    own: Mapping[str, str]  # By the plain name.
    table: Table | None = None
    prefix: str = ""  # What comes before the table's names.
    by_canonical: Mapping[tuple[str, ...], str] = field(default_factory=dict)
    # Of the fused and the stacked, by canonical name. A stack is under that of its first layer.
    hosts: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, tensors: Sequence[Tensor], table: Table | None, prefix: str) -> Self:
        by_canonical, hosts = {}, dict[str, str]()
        for name in (tensor.name for tensor in tensors):
            if found := rule_for(table, unwrap(name, prefix)):
                rule, canonical = found[0], tuple(found[0].canonical_names(found[1]))
                if not rule.stack:
                    by_canonical[canonical] = name
                if rule.stack or len(canonical) > 1:
                    hosts |= dict.fromkeys(canonical, name)
        own = {unwrap(each.name, ""): each.name for each in tensors}
        return cls(own, table, prefix, by_canonical, hosts)

    def find(self, name: str) -> str | None:
        """Find the tensor that a name in the checkpoint's own dialect stands for."""
        # torch's MultiheadAttention has Q, K and V in one parameter.
        for each in (name, name.removesuffix("weight") + "in_proj_weight"):
            if found := self.own.get(each) or self.by_canonical.get(self.canonical(each)):
                return found
        return self._by_bare_name.get(bare(name))

    def canonical(self, name: str) -> tuple[str, ...]:
        found = rule_for(self.table, name)
        return tuple(found[0].canonical_names(found[1])) if found and not found[0].stack else ()

    def rule_of(self, own: str) -> Rule | None:
        """Get the rule that reads one of the checkpoint's own tensors."""
        found = rule_for(self.table, unwrap(own, self.prefix))
        return found[0] if found else None

    def piece(self, slot: str, numbers: Numbers) -> Piece | None:
        """Find a canonical tensor, however the checkpoint has fused or stacked it."""
        name = patterns.spell(slot, numbers)
        if host := self.by_canonical.get((name,)):
            return Piece(host)
        for letter in ("", *numbers):
            host = self.hosts.get(patterns.spell(slot, {**numbers, letter: 0}))
            if host and (rule := self.rule_of(host)) and rule.stack == letter:
                member = [each.name for each in rule.slots].index(slot)
                return Piece(host, numbers.get(letter, 0), member)
        return None

    @cached_property
    def _by_bare_name(self) -> Mapping[str, str | None]:
        """Index the tensors by their bare names, with None for a name that several have."""
        found: dict[str, str | None] = {}
        for plain, name in self.own.items():
            key = bare(plain)
            found[key] = None if key in found else name
        return found


def rule_for(table: Table | None, name: str) -> tuple[Rule, Numbers] | None:
    match table and table.by_name.find(name):
        case (Rule() as rule, numbers):
            return rule, numbers
    return None


def bare(name: str) -> str:
    """Reduce a name to what it has both on disk and in transformers' memory."""
    return _MOVED_LEVELS.sub("", name).replace(".block_sparse_moe.", ".mlp.")
