"""A recipe's [rewrite] rules, from a source's own names to others, with no model between them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import cycle, islice, product
from math import gcd

from streamvit.dialects import apply
from streamvit.dialects.layout import Layout
from streamvit.dialects.parse import action_of, addend_of
from streamvit.dialects.syntax import Document
from streamvit.errors import Error, UsageError, listing, nearest
from streamvit.io.toml_documents import MistakeError, line_of
from streamvit.ledger import Ledger
from streamvit.models import patterns
from streamvit.models.patterns import Matcher, Numbers
from streamvit.tensor import Tensor
from streamvit.tensor.dtypes import DType

_MOST_NAMES = 10_000
_MOST_WARNINGS = 10
_MOST_COMPARED = 500

_Member = tuple[Numbers, int, Tensor]  # With the numbers in its name, and its place in the rule.


@dataclass(frozen=True, eq=False)
class Written:
    """A rule as the user wrote it, which may stand for several."""

    pattern: str
    file: str
    text: str

    @cached_property
    def place(self) -> str:
        return f"line {line_of(['rewrite', self.pattern], self.text)} of {self.file}"


@dataclass(frozen=True, eq=False)
class Rewrite(apply.Arrangement):
    """A rule between one tensor, the whole, and its members. Either side may be the source's."""

    written: Written
    whole: str
    members: tuple[str, ...]  # None at all, for a tensor that is dropped.
    is_joining: bool  # The members are the source's. Otherwise the whole is.
    shares: tuple[int, ...] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)
    reason: str = ""

    @property
    def sources(self) -> tuple[str, ...]:
        return self.members if self.is_joining else (self.whole,)


def parse_rewrites(rules: Document, file: str, text: str) -> list[Rewrite]:
    rewrites: list[Rewrite] = []
    for pattern, value in rules.items():
        try:
            rule = {"is": value} if isinstance(value, str) else value
            rewrites += _parse(Written(pattern, file, text), rule)
            if len(rewrites) > _MOST_NAMES:
                raise Error(f"the rules come to stand for more than {_MOST_NAMES:,} names")
        except Error as error:
            message = f"in the rule for {pattern!r}, {error}"
            raise MistakeError(message, ["rewrite", pattern]) from None
    _check_once(rewrites)
    return rewrites


def _parse(written: Written, rule: Document) -> Iterator[Rewrite]:
    action, stack = action_of(rule, ("is", "fuse", "split", "drop")), rule.get("stack", "")
    if action == "drop":
        if others := rule.keys() - {"drop"}:
            raise Error(f"{min(others)!r} does not go with 'drop'")
        for [name] in patterns.expand(written.pattern):
            patterns.check(name)
            yield Rewrite(written, name, (), is_joining=False, reason=rule["drop"])
        return

    if stack and patterns.letters(f"{{{stack}}}") != [stack]:
        raise Error('`stack` takes the letter of a number, as stack = "e" for {e}')
    left, right = [written.pattern], rule[action] if action == "fuse" else [rule[action]]
    if action == "split" and len(left := patterns.expand_first(written.pattern)) == 1:
        raise Error("`split` needs a list on the left, as {q,k,v}, with a word for each part")
    is_joining = action == "fuse" or (action == "is" and stack not in patterns.letters(left[0]))
    [whole], members = (left, right) if is_joining else (right, left)
    layout = Layout.parse(rule["layout"]) if "layout" in rule else None
    shares, sizes = tuple(rule.get("shares", ())), rule.get("sizes", {})
    if shares and len(shares) != len(members):
        raise Error(f"`shares` must have a number for each of the {len(members)} parts")
    if unused := sizes.keys() - set(layout.factors if layout else ()):
        raise Error(f"`sizes` has {min(unused)!r}, which is not in its layout")
    if min([1, *shares, *sizes.values()]) < 1:
        raise Error("`shares` and `sizes` must be above zero")
    addend = addend_of(rule)
    if not is_joining:  # They are written from the source to the output.
        layout, addend = layout and layout.reverse(), -addend
    rewrite = partial(Rewrite, written, layout=layout, addend=addend, stack=stack)
    for one, *many in patterns.expand(whole, *members):
        _check_sides(one, many, stack)
        yield rewrite(one, tuple(many), is_joining, shares, sizes)


def _check_sides(whole: str, members: Sequence[str], stack: str) -> None:
    for name in (whole, *members):
        patterns.check_writable(name)
        if "*" in name:
            raise Error("only `drop` takes a *; for a number, write {i}")
        if patterns.runs_together(name):
            raise Error(f"in {name!r} a number touches another digit, so it could not be read")
    if len(set(members)) < len(members):
        raise Error("its parts must have different names")
    for name in members:
        odd = sorted(set(patterns.letters(whole)) ^ set(patterns.letters(name)))
        if stack and (odd != [stack] or stack in patterns.letters(whole)):
            raise Error(
                f"{name!r} must have the numbers of {whole!r}, and the one to stack over besides"
            )
        if odd and not stack:
            raise Error(
                f"only one side has the number {{{odd[0]}}}. Add it to the other, or stack over it "
                f'with stack = "{odd[0]}"'
            )


def _check_once(rewrites: Sequence[Rewrite]) -> None:
    """Refuse two rules for one name, in either direction, since only the first would act."""
    seen: dict[tuple[bool, str], Written] = {}
    for rewrite in rewrites:
        sides = {rewrite.is_joining: rewrite.members, not rewrite.is_joining: (rewrite.whole,)}
        for is_source, name in ((side, name) for side, names in sides.items() for name in names):
            if earlier := seen.get((is_source, name)):
                message = f"{name!r} has a rule already, on {earlier.place}"
                raise MistakeError(message, ["rewrite", rewrite.written.pattern])
            seen[is_source, name] = rewrite.written


def backwards(rewrites: Sequence[Rewrite]) -> list[Rewrite]:
    return [replace(each, is_joining=not each.is_joining) for each in rewrites]


def rewrite(
    tensors: Sequence[Tensor], rewrites: Sequence[Rewrite], dtype: DType | None, ledger: Ledger
) -> Iterator[Tensor]:
    """Yield the tensors as the rules make them. `dtype` is what a later stage will cast to.

    This stage takes all the headers at once, since only they tell how high a stack is.
    """
    matcher = Matcher(
        (name, (rule, position)) for rule in rewrites for position, name in enumerate(rule.sources)
    )
    found = [(tensor, matcher.find(tensor.name)) for tensor in tensors]
    ledger.warn(*_idle(rewrites, {match[0][0].written for _, match in found if match}, tensors))
    if lost := listing(rule.whole for rule in rewrites if not rule.sources):
        ledger.note(f"--reverse cannot bring back what the recipe drops: {lost}.")
    if all(match and not match[0][0].members for _, match in found):
        raise UsageError("The recipe drops every tensor. Check its `drop` rules.")
    arriving = Counter(_group(match[0][0], match[1]) for _, match in found if match)
    groups: dict[tuple[Rewrite, str], list[_Member]] = defaultdict(list)
    for tensor, match in found:
        if match is None:
            yield tensor
            continue
        (rule, position), numbers = match
        if not rule.members:
            ledger.drop(tensor, rule.reason)
            continue
        try:
            _check_sizes(rule)
            if not rule.is_joining:
                for layer, place in apply.layers_of(tensor, rule, numbers):
                    names = [patterns.spell(name, place) for name in rule.members]
                    yield from apply.backwards(rule, layer, names, rule.shares, rule.sizes, dtype)
                continue
            groups[key := _group(rule, numbers)].append((numbers, position, tensor))
            if len(groups[key]) == arriving[key]:
                yield _joined(key[1], groups.pop(key), rule, dtype)
        except Error as error:
            raise UsageError(f"The rule on {rule.written.place} does not fit. {error}") from None


def _group(rule: Rewrite, numbers: Numbers) -> tuple[Rewrite, str]:
    return rule, patterns.spell(rule.whole, numbers)


def _joined(name: str, found: Sequence[_Member], rule: Rewrite, dtype: DType | None) -> Tensor:
    held = {(numbers.get(rule.stack, 0), position): each for numbers, position, each in found}
    if len(held) < len(found):
        raise Error(f"The source has a part of {name!r} under two of its aliases. Use --drop.")
    places = product(range(max(held)[0] + 1), range(len(rule.members)))
    lacking = (
        patterns.spell(rule.members[position], {**found[0][0], rule.stack: layer})
        for layer, position in places
        if (layer, position) not in held
    )
    if names := listing(lacking):
        raise Error(f"For {name!r}, the source lacks {names}. Check the names.")
    members = [held[place] for place in sorted(held)]
    whole = apply.forwards(rule, name, members, len(rule.members), rule.sizes, dtype)
    if len(rule.members) > 1:
        _check_shares([each.shape[0] for each in members], rule)
    return whole


def _check_shares(rows: Sequence[int], rule: Rewrite) -> None:
    """Refuse members that are out of proportion, since --reverse would cut in other places."""
    shares = rule.shares or [1] * len(rule.members)
    if any(each * shares[0] != rows[0] * share for each, share in zip(rows, cycle(shares))):
        own = rows[: len(shares)]
        fitting = [each // max(gcd(*own), 1) for each in own]
        raise Error(f"Its parts have {own} rows. Give it shares = {fitting}.")


def _check_sizes(rule: Rewrite) -> None:
    layout = rule.layout if rule.is_joining else rule.layout and rule.layout.reverse()
    if layout and (unknown := layout.open_factors(rule.sizes)):
        raise Error(f"Its layout needs a size. Give it one, as sizes = {{ {unknown[0]} = N }}.")


def _idle(rules: Sequence[Rewrite], used: Set[Written], tensors: Sequence[Tensor]) -> Iterator[str]:
    idle: dict[Written, str] = {}
    for rule in rules:
        if rule.sources and rule.written not in used:
            idle.setdefault(rule.written, rule.sources[0])
    names = [tensor.name for tensor in tensors[:_MOST_COMPARED]]
    for written, pattern in islice(idle.items(), _MOST_WARNINGS):
        closest = nearest(patterns.spell(pattern, {}), names, cutoff=0)
        yield (
            f"The rule on {written.place} matches no tensor: it looks for {pattern!r}, and the "
            f"nearest name is {closest!r}."
        )
    if len(idle) > _MOST_WARNINGS:
        yield f"{len(idle) - _MOST_WARNINGS} more rules match no tensor."
