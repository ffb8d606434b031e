"""Look up a checkpoint's tensors by another spelling of their names, before it is surveyed."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

from streamvit.dialects.configs import Config
from streamvit.dialects.read import unwrap
from streamvit.dialects.recognise import recognise
from streamvit.dialects.table import Rule, Table
from streamvit.errors import Error
from streamvit.tensor import Tensor


@dataclass(frozen=True)
class Names:
    """A checkpoint's names, each under its plain one and, in a known family, its canonical one."""

    own: Mapping[str, str]  # By the plain name.
    table: Table | None = None
    by_canonical: Mapping[tuple[str, ...], str] = field(default_factory=dict)

    @classmethod
    def of(cls, tensors: Sequence[Tensor], tables: Sequence[Table], config: Config) -> Self:
        names = [tensor.name for tensor in tensors]
        plain = cls({unwrap(name, ""): name for name in names})
        with suppress(Error):
            (table, *_), prefix = recognise(names, tables, config)
            found = {_canonical(table, unwrap(name, prefix)): name for name in names}
            found.pop((), None)
            return replace(plain, table=table, by_canonical=found)
        return plain

    def find(self, name: str) -> str | None:
        # torch's MultiheadAttention has Q, K and V in one parameter.
        for each in (name, name.removesuffix("weight") + "in_proj_weight"):
            if found := self.own.get(each) or self.by_canonical.get(self.canonical(each)):
                return found
        return None

    def canonical(self, name: str) -> tuple[str, ...]:
        return _canonical(self.table, name) if self.table else ()


def _canonical(table: Table, name: str) -> tuple[str, ...]:
    match table.by_name.find(name):
        case (Rule(stack="") as rule, numbers):
            return tuple(rule.canonical_names(numbers))
    return ()
