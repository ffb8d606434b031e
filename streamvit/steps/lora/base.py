"""The base model as an adapter sees it: under the names that it had in the training.

The base may be in another dialect, with its layers fused, stacked or rearranged in other ways.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from streamvit.checkpoint import Checkpoint
from streamvit.checkpoint.adapters.changes import Adapter, Change
from streamvit.checkpoint.documents import documents_of
from streamvit.checkpoint.side_files import SideFiles
from streamvit.dialects.catalogue import built_in
from streamvit.dialects.detect import Hints, detect_model
from streamvit.dialects.layout import Layout
from streamvit.dialects.names import Names, Piece, bare, rule_for
from streamvit.dialects.read import Detected
from streamvit.dialects.table import Rule, Table
from streamvit.ledger import Ledger
from streamvit.models import patterns
from streamvit.models.model import Facts
from streamvit.models.patterns import Numbers
from streamvit.options import Options
from streamvit.steps.gguf_source import doubt_row_order
from streamvit.steps.hints import tables_for
from streamvit.tensor import Tensor

Changes = Mapping[str, Change]  # Both are by the name of a tensor of the base.
Tensors = Mapping[str, Tensor]

NUMBER = re.compile(r"\d+")
_TRANSPOSED = Layout.parse("out in -> in out")

# For families without a table: the stacks of transformers and of mlx-lm, with each spelling of the
# layers that one expert has on disk.
_USUAL_STACKS: Mapping[str, Sequence[Sequence[str]]] = {
    "experts.gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "experts.down_proj": [("down_proj",), ("w2",)],
    "switch_mlp.gate_proj.weight": [("gate_proj",), ("w1",)],
    "switch_mlp.up_proj.weight": [("up_proj",), ("w3",)],
    "switch_mlp.down_proj.weight": [("down_proj",), ("w2",)],
}


@dataclass(frozen=True)
class Spread:
    """A parameter that is no one tensor of the base, as the pieces that hold its rows."""

    pieces: Callable[[int], Sequence[Piece | None]]  # For the expert of this number, in a stack.
    is_stack: bool
    layout: Layout | None = None  # From the canonical form of its one piece to its own.
    is_conv1d: bool = False  # It is stored as [in, out], and yet its factors are as any layer's.

    def of_expert(self, number: int) -> list[Piece]:
        """List the pieces, or none unless the base has them all."""
        pieces = self.pieces(number)
        return list(filter(None, pieces)) if all(pieces) else []


Place = str | Spread  # A text is the name of a tensor that is the parameter as it stands.


@dataclass(frozen=True)
class Base:
    adapter: Adapter
    stated: SideFiles  # Its config as peft saw it, before its tie was settled.
    names: Names
    spelling: Table | None  # The same family in the adapter's dialect.
    facts: Callable[[], Facts]  # They take a survey, which only a whole model passes.

    def find(self, name: str) -> Place | None:
        if self.spelling is self.names.table and name in self.names.own:
            return self.names.own[name]
        found = _rule_in(self.spelling, name)
        return (found and self._by_rule(*found)) or self.names.find(name) or self._of_experts(name)

    def name_for(self, name: str) -> str:
        """Spell a parameter that the base lacks, such as a tied head, in the base's dialect."""
        found, table = _rule_in(self.spelling, name), self.names.table
        if found and table and table is not self.spelling:
            for rule in table.rules:
                if _slots(rule) == _slots(found[0]) and _are_alike(rule, found[0]):
                    return self.names.prefix + patterns.spell(rule.pattern, found[1])
        return name

    def _by_rule(self, rule: Rule, numbers: Numbers) -> Place | None:
        host = self.names.by_canonical.get(tuple(rule.canonical_names(numbers)))
        if host and not rule.stack and _are_alike(rule, self.names.rule_of(host)):
            return host

        def pieces(expert: int) -> list[Piece | None]:
            place = {**numbers, rule.stack: expert} if rule.stack else numbers
            return [self.names.piece(slot, place) for slot in _slots(rule)]

        is_conv1d = rule.layout == _TRANSPOSED and rule.pattern.endswith(".weight")
        layout = None if is_conv1d else rule.layout
        is_plain = not (rule.addend or rule.padding or (layout and len(rule.slots) > 1))
        spread = Spread(pieces, bool(rule.stack), layout, is_conv1d)
        return spread if is_plain and spread.of_expert(0) else None

    def _of_experts(self, name: str) -> Spread | None:
        spreads = (
            Spread(partial(self._expert, name.removesuffix(stack), layers), is_stack=True)
            for stack, spellings in _USUAL_STACKS.items()
            if name.endswith(f".{stack}")
            for layers in spellings
        )
        return next((each for each in spreads if each.of_expert(0)), None)

    def _expert(self, stem: str, layers: Sequence[str], number: int) -> list[Piece | None]:
        hosts = (self.names.find(f"{stem}experts.{number}.{each}.weight") for each in layers)
        return [Piece(host) if host else None for host in hosts]


def base_for(
    adapter: Adapter, source: Checkpoint, stated: SideFiles, options: Options, ledger: Ledger
) -> Base:
    """Index a base whose names are recognised, to find the adapter's layers in it."""

    @cache
    def detected() -> Detected:
        documents, tables = documents_of(source, ledger), tables_for(source, options)
        hints = Hints(documents, options.heads, allow_absent_parts=True, way_out="leave --lora out")
        found = detect_model(source.tensors, tables, replace(hints, recognised=source.recognised))
        doubt_row_order(source, found.table, ledger)
        return found

    assert source.recognised
    names = Names.of(source.tensors, source.recognised.table, source.recognised.prefix)
    spelling = names.table and _spelling(adapter, names.table)
    if names.table and spelling and _are_foreign(names.table, spelling):
        # Names alone may fit several tables, which arrange their values differently.
        names = Names.of(source.tensors, detected().table, detected().prefix)
        spelling = _spelling(adapter, detected().table)
    return Base(adapter, stated, names, spelling, lambda: detected().model.facts)


def _spelling(adapter: Adapter, own: Table) -> Table:
    """Choose the table that knows most of the adapter's names. That may be the base's own."""
    wanted = (each.name for change in adapter.changes for each in (change, *change.rivals))
    samples = {NUMBER.sub("", name): name for name in wanted}.values()

    def merit(table: Table) -> tuple[int, int]:
        shared = len(table.family.lineup.items() & own.family.lineup.items())
        return shared, sum(bool(_rule_in(table, name)) for name in samples)

    def candidates() -> Iterator[Table]:
        if own.dialect == adapter.training.dialect:
            yield own
        for table in built_in()[adapter.training.dialect].tables:
            if table.family.name == own.family.name:
                yield table.best_variant(merit)
        yield own

    return max(candidates(), key=merit)


def _rule_in(table: Table | None, name: str) -> tuple[Rule, Numbers] | None:
    """Find a name's rule, even where it calls a language model a part of a larger one."""
    spellings = (name, f"model.{bare(name)}", bare(name))
    return next(filter(None, (rule_for(table, each) for each in spellings)), None)


def _slots(rule: Rule) -> list[str]:
    return [slot.name for slot in rule.slots]


def _are_alike(rule: Rule, other: Rule | None) -> bool:
    """Do the two rules arrange the same canonical values in the same way?"""
    return other is not None and all(
        getattr(rule, each) == getattr(other, each) for each in ("layout", "addend", "padding")
    )


def _are_foreign(table: Table, other: Table) -> bool:
    return table.dialect != other.dialect and not (table.borrows or other.borrows)
