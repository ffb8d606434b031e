"""Tell a source's dialect and model from its names and shapes, and check that it is whole."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from streamvit.dialects import apply, read
from streamvit.dialects.configs import Documents, Stated, model_types, registry
from streamvit.dialects.configs.check import learn_config
from streamvit.dialects.misfit import Misfit, required, trial
from streamvit.dialects.read import Detected, Recognised, Tie, unwrap
from streamvit.dialects.recognise import WAY_OUT, nearest_rule, recognise_names, unknown_model_error
from streamvit.dialects.table import Aside, Found, Rule, Table
from streamvit.errors import ConfigError, DamagedError, Error, UsageError, listing
from streamvit.ledger import Ledger
from streamvit.models import positions
from streamvit.models.model import Facts, Geometry, Header, Model, split_fact
from streamvit.models.patterns import Numbers
from streamvit.tensor import Tensor, stages
from streamvit.tensor.wrappers import WRAPPERS

_GUESSED = ("activation", "epsilon", "head_width", "rope_theta")


@dataclass(frozen=True)
class Hints:
    """What is known of a source beyond its tensors, and how strictly to read them."""

    documents: Documents
    heads: Mapping[str, int] = field(default_factory=dict)  # By part, where "" is the main one.
    grid: tuple[int, int] | None = None
    allow_unmapped: bool = True
    allow_absent_parts: bool = False
    is_edited: bool = False  # The user has left tensors out, which the config still counts.
    as_plainer_family: bool = False  # The user will do without what the config's family adds.
    keep_padding: bool = False  # To tell it from weights, some values must be read.
    way_out: str = WAY_OUT
    allow_keeping: bool = True  # The output could hold tensors under the source's own names.
    recognised: Recognised | None = None  # By an earlier step, whose names may since have changed.


def detect_model(tensors: Sequence[Tensor], tables: Sequence[Table], hints: Hints) -> Detected:
    """Find the model that the tensors make, or refuse them."""
    return required(find_model(tensors, tables, hints))


def find_model(
    tensors: Sequence[Tensor], tables: Sequence[Table], hints: Hints
) -> Detected | Misfit:
    """Find the model that the tensors make, or the reason that they make none."""
    found, tried = _among(tensors, tables, hints)
    if isinstance(found, Detected):
        return found
    # A dialect that adds a few names to another's may have won by a chance likeness.
    others = [table for table in tables if table not in tried]
    if tried and others and hints.allow_unmapped and all(table.borrows for table in tried):
        second, _ = _among(tensors, others, replace(hints, recognised=None))
        if isinstance(second, Detected):
            return second
    error = found.refusal
    if error.kind != "usage":  # A mistake in the options is one whatever the model is.
        error = naming_the_model(error, hints.documents, hints.way_out)
    return Misfit(error, tried[0] if tried else None)


def naming_the_model(error: Error, documents: Documents, way_out: str) -> Error:
    """Make a refusal name the model, if the config says that it is an unknown one."""
    nodes = model_types.nodes_of(documents.config).values()
    foreign = next(filter(model_types.is_foreign, nodes), None)
    if foreign is None or registry.form_of(documents.config) is not registry.TRANSFORMERS:
        return error
    model = f"{documents.name} says that this is a {foreign['model_type']!r:.80}"
    if isinstance(error, ConfigError):
        return ConfigError(f"{model}, which streamvit does not know. {error}")
    return Error(
        f"{model}, which streamvit does not know: {way_out} to convert it with its names "
        "unchanged, or give it the rules of a known model with --recipe."
    )


def _among(
    tensors: Sequence[Tensor], tables: Sequence[Table], hints: Hints
) -> tuple[Detected | Misfit, Sequence[Table]]:
    """Try the tables whose names fit, and return the outcome with those tables."""
    names, config = [tensor.name for tensor in tensors], hints.documents.translated
    earlier, is_edited = hints.recognised, hints.is_edited or hints.as_plainer_family
    known = trial(lambda: recognise_names(names, tables, config(), earlier, is_edited=is_edited))
    if isinstance(known, Misfit):  # The config cannot be read.
        return known, ()
    if not known.is_known:
        return Misfit(unknown_model_error(known, tables, hints.way_out)), ()
    return _choose(tensors, known, hints), known.closest


def _choose(tensors: Sequence[Tensor], known: Recognised, hints: Hints) -> Detected | Misfit:
    """Take the first of the closest tables that the shapes fit, unless another dialect differs."""
    first, ours, misfits = None, {}, []
    for table in known.closest:
        match trial(partial(_measured, tensors, table, known, hints)):
            case Misfit() as misfit:
                misfits.append(misfit)
            case (other, theirs):
                if first is None:
                    first, ours = other, theirs
                is_same = table.dialect == first.table.dialect
                if not is_same and (other.ties, theirs) != (first.ties, ours):
                    both = f"These names fit both {first.table.dialect} and {table.dialect}"
                    remedy = "Say which it is with --source."
                    return Misfit(UsageError(f"{both}, which read them differently. {remedy}"))
                del other, theirs  # They hold a record for every tensor.
    return first or misfits[0]


def wrappers_of(source: Detected) -> str:
    """List, for a message, the prefix and the wrappers that are taken off the model's names."""
    origins = (header.origin for header in source.model.headers.values())
    found = (wrapper[0] for origin in origins for wrapper in WRAPPERS.finditer(origin))
    return listing(filter(None, dict.fromkeys([source.prefix, *found])))


def _measured(
    tensors: Sequence[Tensor], table: Table, known: Recognised, hints: Hints
) -> tuple[Detected, dict[str, Tensor]] | Misfit:
    """Read the model by this table. Its canonical tensors serve to tell two tables apart."""
    remarks, prefix = Ledger(), known.prefix
    stated = _stated(table, hints, remarks)
    found = [(each, table.by_name.find(unwrap(each.name, prefix))) for each in tensors]
    geometry, measured, unmapped = _measure_all(found, table, stated, hints)
    if unmapped and not hints.allow_unmapped:
        return Misfit(_unmapped_error(table, unmapped, prefix, hints))

    canonical = {tensor.name: tensor for tensor in stages.distinct(each for each, _ in measured)}
    headers = {tensor.name: header for tensor, header in measured}
    parts = table.family.parts if hints.allow_absent_parts and table.family.tower else ()
    absent = tuple(part for part in parts if not any(name.startswith(part) for name in headers))
    model = Model(table.family, headers, {}, absent)
    for part, heads in hints.heads.items():
        if (scope := _scope_of(part, model)) in absent:
            remarks.warn(f"--heads does nothing for the {part} part, which is left out.")
        else:
            geometry.learn(f"{scope}heads", heads, "--heads", UsageError)
    learn_config(stated, hints.documents.name, model, geometry, remarks, is_edited=hints.is_edited)
    guesses = dict.fromkeys(_guessed(table, geometry), table.dialect)
    model = replace(model, facts=geometry.conclude(headers), guesses=guesses)

    ties = list(_ties(model, may_assume=not hints.is_edited))
    slots = table.family.slots
    copies = {tie.name: replace(headers[tie.twin], slot=slots[tie.name]) for tie in ties}
    model = model.holding(copies)
    if missing := listing(table.missing(model)):
        remedy = "Convert a checkpoint that has every part, name the parts that it has with --only"
        return Misfit(
            Error(f"This {table} is incomplete: it lacks {missing}. {remedy}, or {hints.way_out}.")
        )
    _enter_assumptions(canonical.values(), ties, stated, remarks)
    model = positions.with_grid(model, table.positions, hints.grid)
    detected = Detected(
        known, table, prefix, model, ties, unmapped, hints.documents, stated.unknown, remarks
    )
    return detected, canonical


def _stated(table: Table, hints: Hints, remarks: Ledger) -> Stated:
    """Read what the config says of the table's model, with a remark where it is of another."""
    documents, name = hints.documents, hints.documents.name
    stated = registry.stated_by(documents.translated(), documents.processors, table)
    is_asked_for = hints.is_edited or hints.as_plainer_family
    if stated and not stated.others:
        return stated
    if documents.is_supplied and not (stated and is_asked_for):
        raise ConfigError(f"{name} is not of a {table.family}. Check --config.")
    if stated is None:
        remarks.warn(f"{name} is not of a {table.family}, and is not read.")
        return Stated()
    for kind, family in stated.others.items():
        said = f"{name} says that this is a {kind}, and the tensors make a {family}"
        if is_asked_for:
            remarks.warn(f"{said}, which may compute something else.")
        else:
            remarks.doubt("wrong-config", f"{said}. Give the model's own file with --config.")
    return stated


def _measure_all(
    found: Sequence[tuple[Tensor, Found]], table: Table, stated: Stated, hints: Hints
) -> tuple[Geometry, list[tuple[Tensor, Header]], list[Tensor]]:
    """Return the sizes that the tensors show, the canonical ones, and those without a rule."""
    for tensor, entry in found:
        if entry and isinstance(entry[0], Aside) and entry[0].action == "refuse":
            raise Error(
                f"{tensor.name!r} belongs to {entry[0].reason}, which no target can hold. To "
                f"convert the checkpoint with its names unchanged, {hints.way_out}."
            )
    geometry = Geometry(table.family, table.facts)
    measured, unmapped = list[tuple[Tensor, Header]](), []
    # A flat patch shows only the product of its sizes.
    defaults = {**table.facts, **stated.defaults}
    usual = {fact: defaults[fact] for fact in defaults if split_fact(fact)[1] == "patch_size"}
    facts = usual | dict(stated.facts)
    # The sizes of unequal members are learned from the other tensors, so those come first.
    for tensor, entry in sorted(found, key=lambda pair: _is_unequal(pair[1])):
        match entry:
            case (Rule() as rule, numbers) if not read.is_void(tensor, rule):
                for layer, place in apply.layers_of(tensor, rule, numbers):
                    measured += _measure(layer, rule, place, geometry, facts, hints)
            case None | (Aside(action="unmapped"), _):
                unmapped.append(tensor)
    geometry.count()
    return geometry, measured, unmapped


def _is_unequal(entry: Found) -> bool:
    return entry is not None and isinstance(entry[0], Rule) and entry[0].is_unequal


def _guessed(table: Table, geometry: Geometry) -> Iterator[str]:
    """Yield the facts that nothing states, so that they get the dialect's usual values."""
    for fact in table.facts:
        scope, kind = split_fact(fact)
        is_known = geometry.get(fact) or (kind == "head_width" and geometry.get(f"{scope}heads"))
        if kind in _GUESSED and not (is_known or fact in table.fixed):
            yield fact


def _enter_assumptions(
    canonical: Iterable[Tensor], ties: Sequence[Tie], stated: Stated, remarks: Ledger
) -> None:
    said = {**stated.defaults, **stated.facts}
    for tie in ties:
        if not any(value for fact, value in said.items() if fact.endswith("tied")):
            remarks.doubt(
                "missing-head",
                f"The source has no {tie.name.rpartition('.')[2]}, and no config says that it is "
                "tied to the embedding. Give a config that does with --config.",
            )
    for tensor in canonical:
        if "stripped of zeros" in tensor.changed and "channels" not in stated.facts:
            remarks.warn(
                f"{tensor.origin!r} is {tensor.changed}, which are taken for padding. If the model "
                'has more channels, give --config a JSON file with their number as "num_channels".'
            )


def _scope_of(part: str, model: Model) -> str:
    family = model.family
    if not part:
        main = family.stack if family.tower is None else family.tower
        left = (each for each in (main, family.stack, *family.parts) if each not in model.absent)
        return next(left, main)
    if f"{part}." in family.parts:
        return f"{part}."
    if part == family.kind:
        return ""
    parts = ", ".join(prefix.removesuffix(".") for prefix in family.parts) or "none"
    raise UsageError(f"--heads names the part {part!r}, and a {family} has these: {parts}.")


def _measure(
    tensor: Tensor, rule: Rule, numbers: Numbers, geometry: Geometry, stated: Facts, hints: Hints
) -> Iterator[tuple[Tensor, Header]]:
    if rule.is_unequal:
        sizes = (slot.sizes[0] for slot in rule.slots)
        stated = {**stated, **{size: geometry.get(size) for size in sizes}}
    if rule.layout and rule.layout.keeps_shape:
        rule = replace(rule, layout=None)  # Its sizes are known only once all is measured.
    elif rule.layout:
        merged = rule.layout.reverse().merged_sizes(tensor, read.sizes_for(rule, stated))
        for factor, size in merged.items():
            geometry.learn(rule.scope + factor, size, f"the shape of {tensor.name!r}", DamagedError)
    members = read.to_canonical(tensor, rule, numbers, stated, keep_padding=hints.keep_padding)
    for member, slot in zip(members, rule.slots, strict=True):
        header = Header.of(member, slot, numbers)
        geometry.measure(header, rule.padding.axis if rule.padding and hints.keep_padding else None)
        yield member, header


def _ties(model: Model, *, may_assume: bool) -> Iterator[Tie]:
    """Name each table that the source lacks because it is tied. steps/ties.py settles the rest."""
    for slot in model.family.slots.values():
        if slot.tied_to is None:
            continue
        tied = model.facts.get(f"{slot.scope}tied")
        how = "tied" if tied else "taken to be tied: the source lacks it, and no config says"
        # transformers saves the embedding alone, and its config may omit a tie that is on.
        # safetensors' save_model keeps whichever name sorts first.
        for name, twin, allowed in [
            (slot.name, slot.tied_to, tied or (tied is None and may_assume)),
            (slot.tied_to, slot.name, tied),
        ]:
            if allowed and name not in model.headers and twin in model.headers:
                reason = f"a copy of {model.headers[twin].origin}, to which it is {how}"
                yield Tie(name, twin, reason)


def _unmapped_error(table: Table, unmapped: Sequence[Tensor], prefix: str, hints: Hints) -> Error:
    first = unwrap(unmapped[0].name, prefix)
    match table.by_name.find(first):
        case (Aside(reason=reason), _):
            hint = f"{unmapped[0].name!r} is {reason}."
        case _ if not first:
            hint = f"The model is under {prefix!r}."
        case _:
            hint = f"The nearest rule is {nearest_rule(table, first)!r}."
    return Error(
        f"No rule for {table} knows {listing(tensor.name for tensor in unmapped)}. {hint} "
        "Without such tensors the model may compute something else. Give them rules with "
        f"--recipe, or {hints.way_out}."
        # The names of a part change, so those that are kept would fit no class.
        + " For a consumer that knows them under these names, use --unmapped keep."
        * (hints.allow_keeping and not hints.allow_absent_parts)
    )
