"""Decide whether a model's head is tied to its embedding, once and for every target.

A config's word is not enough: a trainer or an adapter may part the two tables and leave the config
as it was. transformers then loads both, so they are tied only if every value agrees.

After `tie`, the checkpoint itself shows the decision: a tied model has one table, and one with two
has a config that says so. `Fit.is_tied` only reads that off, and the targets follow the fit.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from streamvit.checkpoint import Checkpoint
from streamvit.checkpoint.side_files import SideFiles
from streamvit.dialects.configs import Config, model_types
from streamvit.dialects.configs.tied import TIED, stating
from streamvit.dialects.fit import Fit
from streamvit.dialects.names import Names
from streamvit.dialects.table import Table
from streamvit.errors import Error
from streamvit.ledger import Ledger
from streamvit.models import patterns
from streamvit.models.model import within
from streamvit.options import Options
from streamvit.steps.hints import recognise, tables_for
from streamvit.targets.registry import target_of
from streamvit.tensor import Tensor
from streamvit.tensor.equality import are_equal

USUAL_HEAD = "lm_head.weight"

_USUAL = "embed_tokens|wte|word_embeddings"
_EMBEDDING = re.compile(rf"(.*\.)?({_USUAL}|embed_in|shared)\.weight")
# A class of transformers with such an embedding has the usual name for its head, but for these two.
_USUAL_EMBEDDING = re.compile(rf"((model|language_model|transformer|decoder)\.)*({_USUAL})\.weight")
_WITH_OTHER_HEADS = ("trocr", "whisper")
_WITH_HEAD = re.compile(r"For(CausalLM|MaskedLM|ConditionalGeneration|PreTraining)|LMHead")
# In other classes the tie also changes the arithmetic, or joins more than two tensors.
_WITH_PLAIN_HEAD = re.compile(r"ForCausalLM|GPT2LMHead")


def tie(checkpoint: Checkpoint, options: Options, ledger: Ledger) -> Checkpoint:
    """Settle the tie for a target or an adapter. With no target, a stored head stays as it is."""
    if not (checkpoint.target or options.lora):
        return checkpoint
    drop, is_edited = bool(checkpoint.target or ledger.made), bool(options.only or options.drop)
    tables = tables_for(checkpoint, options)
    return settle(checkpoint, tables, ledger, drop=drop, is_edited=is_edited)


def settle(
    source: Checkpoint,
    tables: Sequence[Table],
    ledger: Ledger,
    *,
    drop: bool,
    is_edited: bool = False,
) -> Checkpoint:
    """Compare the two tables of a source that holds both, and whose config ties them.

    If they differ, the config comes to say so. If not, `drop` leaves the head out.
    """
    side = source.side_files
    if not any(_statements(side)):
        return source
    found = recognise(source, tables, is_edited=is_edited)
    source = replace(source, recognised=found)
    names = Names.of(source.tensors, found.table, found.prefix)
    pair = tied_pair(side, names) or ()
    held = {tensor.name: tensor for tensor in source.tensors if tensor.name in pair}
    if len(held) < 2 or not can_untie(side.config, names):
        return source
    embedding, head = (held[name] for name in pair)
    if not are_equal(embedding.array, head.array):
        ledger.note(f"The head is not tied to the embedding, since {head.name!r} differs from it.")
        return untied(source)
    if drop:
        ledger.drop(head, "it equals the embedding, to which it is tied")
        return replace(source, tensors=[each for each in source.tensors if each is not head])
    # With one array for both, a later call need not read them again.
    twin = replace(head, array=embedding.array) if head.dtype is embedding.dtype else head
    return replace(source, tensors=[twin if each is head else each for each in source.tensors])


def untied(source: Checkpoint) -> Checkpoint:
    """Return the source with a config which says that its head is not tied."""
    side = source.side_files.edited(lambda config: stating(config, is_tied=False))
    return replace(source, side_files=side)


def tied_pair(side: SideFiles, names: Names) -> tuple[str, str] | None:
    """Name an embedding and a head that may be tied, of which the source may lack one."""
    pair = _pair_of_family(names.table, names) if names.table else _likely_pair(side.config, names)
    if pair is None:
        return None
    stated, held = _statements(side), [name in names.own.values() for name in pair]
    return pair if any(held) and (any(stated) or not (all(held) or False in stated)) else None


def can_untie(config: Config, names: Names) -> bool:
    """Does the model compute the same with a copy of the embedding for its head?"""
    return bool(names.table or _WITH_PLAIN_HEAD.search(str(config.get("architectures"))))


def is_headless(config: Config) -> bool:
    """Does the config name a class that has no head?"""
    return bool(classes := config.get("architectures")) and not _WITH_HEAD.search(str(classes))


def has_usual_head(embedding: str, config: Config) -> bool:
    """Is USUAL_HEAD the head's name in a model without a table, judging by its embedding's?"""
    is_unusual = "auto_map" in config or config.get("model_type") in _WITH_OTHER_HEADS
    return bool(_USUAL_EMBEDDING.fullmatch(embedding)) and not is_unusual


def _statements(side: SideFiles) -> list[object]:
    """List what the config and its language model's say of the tie, or else their defaults."""
    nodes = model_types.language_nodes(model_types.resolved(side.translated)).values()
    return [node.get(TIED, model_types.defaults_of(node).get(TIED)) for node in nodes if node]


def _pair_of_family(table: Table, names: Names) -> tuple[str, str] | None:
    spelled = {rule.slots[0].name: patterns.spell(rule.pattern, {}) for rule in table.rules}
    for slot in table.family.slots.values():
        if slot.tied_to and slot.name in spelled:
            embedding, head = (
                names.by_canonical.get((each,), spelled[each]) for each in (slot.tied_to, slot.name)
            )
            return embedding, head
    return None


def _likely_pair(config: Config, names: Names) -> tuple[str, str] | None:
    embedding = next(filter(_EMBEDDING.fullmatch, names.own.values()), None)
    has_head = _WITH_HEAD.search(str(config.get("architectures")))
    return (embedding, names.find(USUAL_HEAD) or USUAL_HEAD) if embedding and has_head else None


def with_tie(checkpoint: Checkpoint, fit: Fit, options: Options) -> Fit:
    """Tell the target's model whether it is tied, and whether its head is to be left out."""
    scope, model = fit.model.family.stack, fit.model
    if f"{scope}head" in model.headers:
        model = model.knowing({f"{scope}tied": fit.is_tied})
    return replace(fit, model=model, omits_head=omits_head(checkpoint, fit, options))


def omits_head(checkpoint: Checkpoint, fit: Fit, options: Options) -> bool:
    """Will the output's loader tie the head itself? Refuse one of its own where it always does."""
    scope = fit.model.family.stack
    facts = {*fit.table.facts, *within(scope, fit.table.facts)}
    if "needs_tie" in facts and not fit.is_tied:
        head = fit.model.headers[f"{scope}head"]
        raise Error(
            f"{fit.table.dialect} takes this model's embedding for its head, and "
            f"{head.origin!r} is not tied to it. Choose another target."
        )
    # transformers ties by the config. Each stage of a pipeline loads its own shard, without that.
    # Of the loader of a recipe that extends `hf`, nothing is known, so that gets a copy.
    is_whole = bool(fit.source.documents.config) and not fit.model.absent
    by_config = (
        fit.table.dialect == "hf" and is_whole and options.to_folder and not options.pipeline
    )
    is_able = target_of(checkpoint.target).ties_heads or by_config
    return fit.is_tied and is_able and "needs_head" not in facts


def for_target(tensors: Iterable[Tensor], fit: Fit) -> Iterator[Tensor]:
    """Leave a tied head out of the canonical tensors, if the output's loader ties it."""
    head, embedding = (fit.model.family.stack + name for name in ("head", "embedding"))
    for tensor in tensors:
        if fit.omits_head and tensor.name == embedding:
            yield replace(tensor, generated="")  # The source may have had only the head.
        elif not (fit.omits_head and tensor.name == head):
            yield tensor
