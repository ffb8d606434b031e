"""Hold a model's settings against a target's table: refuse, warn, or say what to set."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from streamvit.dialects.table import Note, Table
from streamvit.ledger import Ledger
from streamvit.models.model import QUOTED_FACT, Model, split_fact, within

OTHER_ARCHITECTURE = "the architecture "  # How an option starts that is a whole `model_type`.
# transformers and timm have these under the same names.
SHARED_ACTIVATIONS = (
    *("gelu", "gelu_tanh", "quick_gelu", "silu", "relu"),
    *("relu6", "leaky_relu", "mish", "sigmoid", "tanh"),
)

_GELUS = ("gelu", "gelu_tanh")  # The second approximates the first.
_SMALL_EPSILON = 1e-5

# The values that need no word from a table. For any other, it must hold the setting.
_USUAL: dict[str, tuple[str, ...]] = {
    "activation": (*_GELUS, "quick_gelu"),
    "gate_activation": ("silu",),
    "projector_activation": _GELUS,
    **dict.fromkeys(["window", "rope_type"], ()),
    **dict.fromkeys(["transformers_options", "timm_options", "open_clip_options"], ()),
}
_AFTER_POOLING = ("head.weight", "pre_logits.weight", "pool_norm.weight", "projection")


def objections(model: Model, table: Table) -> Iterator[str]:
    """Object to each setting that is known to change the function, and that the target lacks."""
    for fact, value in _settings(model):
        scope, name = split_fact(fact)
        if fact in table.fixed:
            is_lost = fact not in model.guesses and not is_close(value, table.facts[fact])
        else:
            is_lost = _is_unusual(model, fact, value) and not _holds(table, fact, value)
        if name == "pooling":
            is_lost = is_lost and any(scope + each in model.headers for each in _AFTER_POOLING)
        if is_lost and str(value).startswith(OTHER_ARCHITECTURE):
            yield (
                f"streamvit does not know how to write {value} for {table.dialect}. Choose "
                "--target hf, which carries its config whole."
            )
        elif is_lost:
            yield objection(table.dialect, _shown(fact, value))


def objection(target: str, setting: str) -> str:
    return (
        f"{target} has no place for the source's {setting}, and without that the model would "
        "compute something else. Choose another target."
    )


def warnings(model: Model, table: Table, *, configured: bool) -> Iterator[str]:
    """Name the usual values that were taken, and those that the user must pass to the library."""
    settings = dict(_settings(model))
    for fact, value in settings.items():
        _, name = split_fact(fact)
        if name == "pooling" and _is_unusual(model, fact, value):
            if value != "none" and not _holds(table, fact, value):
                yield (
                    f"The source has {_shown(fact, value)}, which {table.dialect} has no place "
                    "for. Its tokens are the same, so pool them yourself."
                )
        elif name == "head_width" and fact in model.guesses:
            yield (
                f"The source does not state its heads, which are taken to be {value} wide, as in "
                f"every released {model.guesses[fact]}. To be sure, give --heads."
            )
        elif name == "rope_theta" and fact in model.guesses:
            yield (
                "The source does not state how it rotates Q and K, which is taken to be as in "
                f"DINOv3, with a base of {value}. To be sure, give its config with --config."
            )

    for fact, remedy in table.remedies.items():
        scope, name = split_fact(fact)
        if not applies(model, fact):
            continue
        value, usual, words = settings.get(fact), table.facts.get(fact), name.replace("_", " ")
        if name == "activation" and value is None and (configured or fact in table.fixed):
            continue  # That is a doubt.
        if configured:
            if name in ("activation", "epsilon") and (value is None or fact in model.guesses):
                yield (
                    f"The source does not state its {words}, and {table.dialect} takes "
                    f"{value or usual or 'its default'}. Give its config with --config, or the "
                    f"value with --set {name}=..."
                )
        elif value is None:
            if usual is not None:
                yield (
                    f"The source does not state its {words}, and {table.dialect} takes {usual}. "
                    "Check that it is right, or give the source's config with --config."
                )
        elif value != usual and (name != "pooling" or _is_unusual(model, fact, value)):
            contrast = f", and the default in {table.dialect} is {usual}" if usual else ""
            if filled := _fill(remedy, scope, model, table):
                yield f"The source's {words} is {value}{contrast}. {filled}"


def notes(model: Model, table: Table) -> Iterator[Note]:
    """Yield the table's notes that hold for this model, with their facts filled in."""
    for note in table.notes:
        is_due = not note.scope.startswith(model.absent) and note.condition.holds(model)
        if is_due and (text := _fill(note.text, note.scope, model, table)):
            yield replace(note, text=text)


def remark(model: Model, table: Table, ledger: Ledger, *, configured: bool) -> None:
    """Enter what the consumer must be told. `configured` is for an output with a config."""
    for note in notes(model, table):
        if note.kind == "doubt":
            ledger.doubt(note.name, note.text)
        else:
            (ledger.warn if note.kind == "warn" else ledger.note)(note.text)
    ledger.doubt("unstated-settings", *_unstated_activations(model, table, configured))
    for fact in table.fixed if configured else ():
        if applies(model, fact) and model.facts.get(fact) not in (None, table.facts[fact]):
            ledger.omit("setting", fact, f"{table.dialect} has only {table.facts[fact]}")
    ledger.warn(*warnings(model, table, configured=configured))


def _unstated_activations(model: Model, table: Table, configured: bool) -> Iterator[str]:
    """Name each activation that has no usual value, and that the output would settle for good."""
    for fact in (*table.remedies, *table.fixed):
        is_unknown = split_fact(fact)[1] == "activation" and fact not in model.facts
        if is_unknown and applies(model, fact) and (configured or fact in table.fixed):
            remedy = "its dialect with --source" if fact in table.fixed else "--set activation=NAME"
            yield (
                "The source does not state its activation, and models with these names have "
                f"either GELU or quick GELU. Give its config with --config, or {remedy}."
            )


def _settings(model: Model) -> Iterator[tuple[str, Any]]:
    """Yield the facts that apply. A library's options come first: they name an architecture."""
    facts = sorted(model.facts, key=lambda fact: not fact.endswith("_options"))
    return ((fact, model.facts[fact]) for fact in facts if applies(model, fact))


def applies(model: Model, fact: str) -> bool:
    """Does the setting bear on what this model computes?"""
    scope, name = split_fact(fact)
    # A ViT's gate always has SiLU, whatever its config calls the activation.
    is_idle = name == "activation" and f"{scope}block.0.gate.weight" in model.headers
    return scope in model.scopes and not is_idle


def _is_unusual(model: Model, fact: str, value: object) -> bool:
    scope, name = split_fact(fact)
    if name == "pooling":
        return value != model.implied_pooling(scope)
    return name in _USUAL and value not in _USUAL[name]


def _holds(table: Table, fact: str, value: object) -> bool:
    """Has the table a place for this value? If it lists none, a remedy stands for them all."""
    terms = [term for term in table.holds if term.partition("=")[0] == fact]
    return bool({fact, f"{fact}={value}"}.intersection(terms)) if terms else fact in table.remedies


def is_close(value: object, other: object) -> bool:
    """Do two values of a setting give the same results, to within rounding?"""
    both = (value, other)
    are_small = all(isinstance(each, float) and each <= _SMALL_EPSILON for each in both)
    return value == other or are_small or all(each in _GELUS for each in both)


def _shown(fact: str, value: object) -> str:
    if fact.endswith("_options"):
        return str(value)
    return f"{fact.replace('.', ' ').replace('_', ' ')} of {value!r}"


def _fill(text: str, scope: str, model: Model, table: Table) -> str | None:
    """Fill in the facts that a text quotes, or return None if one is not known."""
    facts = within(scope, model.facts)
    if not all(fact in facts for fact in QUOTED_FACT.findall(text)):
        return None
    return QUOTED_FACT.sub(lambda fact: str(table.spelled(fact[1], facts[fact[1]])), text)
