"""Change canonical tensors inside those of the base, which keep their names and their form."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from math import prod

from streamvit.checkpoint.adapters.changes import WHOLE, Adapter, Change
from streamvit.dialects import apply
from streamvit.dialects.layout import Layout
from streamvit.dialects.names import Piece
from streamvit.dialects.read import sizes_for, to_canonical
from streamvit.dialects.table import Rule
from streamvit.steps.lora import experts, layers
from streamvit.steps.lora.base import Base, Place, Spread
from streamvit.tensor import Tensor, stages
from streamvit.tensor.arrays import widened
from streamvit.tensor.boxes import Shape
from streamvit.tensor.dtypes import CASTABLE, DType


class Pieces:
    """The base's tensors, of which each is taken apart when a piece of it is first wanted."""

    def __init__(self, tensors: Mapping[str, Tensor], base: Base, dtype: DType | None) -> None:
        self._tensors, self._base, self._adapter, self._dtype = tensors, base, base.adapter, dtype
        self._apart: dict[str, list[list[Tensor]]] = {}  # By layer, and then by slot.
        self._changed: dict[str, Tensor] = {}  # Of one that is apart, the last changed piece.

    def shape_of(self, place: Place) -> Shape:
        """Give the shape of a parameter, or that of one expert in a stack that is spread."""
        if isinstance(place, str):
            return self._tensors[place].shape
        shapes = [self._get(piece).shape for piece in place.of_expert(0)]
        return (sum(prod(each[:1]) for each in shapes), *shapes[0][1:])

    def hosts_of(self, change: Change, spread: Spread) -> list[str]:
        """List the tensors that hold a parameter, and check that it has the change's experts."""
        count = experts.count_in(change) if spread.is_stack else 1
        found = [spread.of_expert(number) for number in range(count + 1)]
        are_held = [bool(each) and all(map(self._holds, each)) for each in found]
        is_wrong = are_held[-1] if spread.is_stack else experts.is_stacked(change)
        if is_wrong or not all(are_held[:-1]):
            host = self._tensors[found[0][0].host]
            what = f"the number of experts of {change.origin!r}"
            raise layers.misfit_error(what, host, self._adapter)
        return list(dict.fromkeys(piece.host for each in found[:-1] for piece in each))

    def apply(self, change: Change, spread: Spread) -> None:
        if spread.is_conv1d:
            change = _with_wholes_transposed(change)
        for number, own in enumerate(experts.each_of(change) if spread.is_stack else [change]):
            pieces = spread.of_expert(number)
            tensors = [self._get(piece) for piece in pieces]
            cuts = _cut(own, tensors, self._adapter) if len(pieces) > 1 else [own]
            for piece, tensor, cut in zip(pieces, tensors, cuts, strict=True):
                self._put(piece, self._with(tensor, cut, piece, spread.layout))

    def changed(self) -> dict[str, Tensor]:
        """Put the tensors together again that have a changed piece."""
        return self._changed | {
            host: self._together(host) for host in self._changed if host in self._apart
        }

    def _with(self, tensor: Tensor, change: Change, piece: Piece, layout: Layout | None) -> Tensor:
        rule, adapter = self._base.names.rule_of(piece.host), self._adapter
        if rule and rule.layout and _reorders_rows(rule):
            sizes = self._sizes(rule)
            change = _with_rows_reordered(change, tensor, rule.layout, sizes, adapter)
        if not (rule and layout):
            return layers.changed(tensor, change, adapter, False, DType.FLOAT32)
        sizes = self._sizes(rule)
        theirs = layers.changed(layout.apply(tensor, sizes), change, adapter, False, DType.FLOAT32)
        return layout.reverse().apply(theirs, sizes)

    def _holds(self, piece: Piece) -> bool:
        return not piece.layer or piece.layer < prod(self._tensors[piece.host].shape[:1])

    def _get(self, piece: Piece) -> Tensor:
        host, rule = piece.host, self._base.names.rule_of(piece.host)
        if rule is None or _is_as_it_is(rule):
            return self._changed.get(host) or self._tensors[host]
        if host not in self._apart:
            self._apart[host] = list(self._taken_apart(self._tensors[host], rule))
        return self._apart[host][piece.layer][piece.member]

    def _put(self, piece: Piece, tensor: Tensor) -> None:
        if piece.host in self._apart:
            self._apart[piece.host][piece.layer][piece.member] = tensor
            self._changed[piece.host] = tensor
        else:
            dtype = self._dtype or self._tensors[piece.host].dtype
            self._changed[piece.host] = layers.in_dtype(tensor, dtype)

    def _taken_apart(self, host: Tensor, rule: Rule) -> Iterator[list[Tensor]]:
        """Yield each layer's pieces in float32, so that they can be joined and rounded once."""
        rule = _without_row_order(rule)
        facts = self._base.facts() if rule.layout or rule.is_unequal else {}
        for layer, _ in apply.layers_of(host, rule, {}):
            yield [
                replace(each, array=widened(each.array)) if each.dtype in CASTABLE else each
                for each in to_canonical(layer, rule, {}, facts, keep_padding=True)
            ]

    def _together(self, name: str) -> Tensor:
        host, rule = self._tensors[name], self._base.names.rule_of(name)
        assert rule
        rule = replace(_without_row_order(rule), padding=None)  # Its pieces have kept theirs.
        pieces = [piece for layer in self._apart.pop(name) for piece in layer]
        # A constant is taken off again later, and rounding must not come before that.
        pieces = pieces if rule.addend else [*stages.cast(pieces, self._dtype or host.dtype)]
        sizes = self._sizes(rule) if rule.layout else {}
        whole = apply.forwards(rule, name, pieces, len(rule.slots), sizes, None)
        whole = layers.in_dtype(whole, host.dtype) if rule.addend else whole
        return replace(host, array=whole.array, changed=self._changed[name].changed)

    def _sizes(self, rule: Rule) -> Mapping[str, int]:
        return sizes_for(rule, self._base.facts())


def _is_as_it_is(rule: Rule) -> bool:
    rule = _without_row_order(rule)
    return not (rule.stack or rule.layout or rule.addend or len(rule.slots) > 1)


def _reorders_rows(rule: Rule) -> bool:
    """Does the rule only reorder rows? Those of an adapter are far less work than a base's."""
    layout = rule.layout if len(rule.slots) == 1 else None
    return bool(layout and layout.keeps_shape and layout.before[1:] == layout.after[1:])


def _without_row_order(rule: Rule) -> Rule:
    return replace(rule, layout=None) if _reorders_rows(rule) else rule


def _with_wholes_transposed(change: Change) -> Change:
    by_role = dict(change.by_role)
    for role, each in change.by_role.items():
        if role in WHOLE and len(each.shape) == 2:
            by_role[role] = replace(each, array=each.array.permute((1, 0)))
    return replace(change, by_role=by_role)


def _with_rows_reordered(
    change: Change, base: Tensor, layout: Layout, sizes: Mapping[str, int], adapter: Adapter
) -> Change:
    of_matrix = Layout((layout.before[0], ("rest",)), (layout.after[0], ("rest",)))
    by_role = dict(change.by_role)
    for role, each in layers.by_output(change, base.shape[0], base, adapter).items():
        matrix = replace(each, array=each.array.reshape((each.shape[0], prod(each.shape[1:]))))
        reordered = of_matrix.apply(matrix, sizes).array
        by_role[role] = replace(each, array=reordered.reshape(each.shape))
    return replace(change, by_role=by_role)


def _cut(change: Change, tensors: list[Tensor], adapter: Adapter) -> list[Change]:
    """Cut a change to a fused layer into one for the rows of each tensor."""
    edges = list(accumulate((prod(each.shape[:1]) for each in tensors), initial=0))
    by_role = layers.by_output(change, edges[-1], tensors[0], adapter)
    cuts = ({role: each[a:b] for role, each in by_role.items()} for a, b in pairwise(edges))
    return [replace(change, by_role={**change.by_role, **cut}) for cut in cuts]
