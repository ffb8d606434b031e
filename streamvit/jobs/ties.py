"""Decide whether a model's head is tied to its embedding, once and for every target.

A config's word is not enough: a trainer or an adapter may part the two tables and leave the config
as it was. transformers then loads both, so they are tied only if every value agrees.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from streamvit.checkpoint.source import Source
from streamvit.dialects.configs import Config, model_types, registry
from streamvit.dialects.configs.template import Field, overlaid
from streamvit.dialects.fit import Fit
from streamvit.dialects.names import Names
from streamvit.dialects.table import Table
from streamvit.errors import Error
from streamvit.ledger import Ledger
from streamvit.models import patterns
from streamvit.models.model import within
from streamvit.tensor import Tensor
from streamvit.tensor.equality import are_equal

USUAL_HEAD = "lm_head.weight"

_TIED = "tie_word_embeddings"
_OTHER_FIELDS = ("tied_embeddings", "tied")  # In Meta's params.json, and in a GGUF's settings.
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|word_embeddings|embed_in|shared)\.weight")
_WITH_HEAD = re.compile(r"For(CausalLM|MaskedLM|ConditionalGeneration|PreTraining)|LMHead")
# In other classes the tie also changes the arithmetic, or joins more than two tensors.
_WITH_PLAIN_HEAD = re.compile(r"ForCausalLM|GPT2LMHead")


def settle(source: Source, tables: Sequence[Table], ledger: Ledger, *, drop: bool) -> Source:
    """Compare the two tables of a source that holds both, and whose config ties them.

    If they differ, the config comes to say so. If not, `drop` leaves the head out.
    """
    config = source.side_files.config
    if not any(_statements(config)):
        return source
    names = Names.of(source.tensors, tables, config)
    pair = tied_pair(config, names) or ()
    held = {tensor.name: tensor for tensor in source.tensors if tensor.name in pair}
    if len(held) < 2 or not can_untie(config, names):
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


def untied(source: Source) -> Source:
    """The source with a config which says that its head is not tied."""
    side = source.side_files.edited(lambda config: stating(config, is_tied=False))
    return replace(source, side_files=side)


def stating(config: Config, *, is_tied: bool) -> Config:
    """The config with the tie stated in every place where a loader looks for it."""
    own: list[Field] = [(key,) for key in _OTHER_FIELDS if key in config]
    paths = own or [(*path, _TIED) for path in model_types.language_nodes(config)]
    return overlaid(config, dict.fromkeys(paths, is_tied))


def tied_pair(config: Config, names: Names) -> tuple[str, str] | None:
    """The names of an embedding and a head that may be tied, of which the source may lack one."""
    pair = _pair_of_family(names.table, names) if names.table else _likely_pair(config, names)
    if pair is None:
        return None
    stated, held = _statements(config), [name in names.own.values() for name in pair]
    return pair if any(held) and (any(stated) or not (all(held) or False in stated)) else None


def can_untie(config: Config, names: Names) -> bool:
    """Does the model compute the same with a copy of the embedding for its head?"""
    return bool(names.table or _WITH_PLAIN_HEAD.search(str(config.get("architectures"))))


def _statements(given: Config) -> list[object]:
    """What the config and its language model's say of the tie, or else their defaults."""
    config = model_types.resolved(registry.in_transformers_form(given)[0])
    nodes = model_types.language_nodes(config).values()
    return [node.get(_TIED, model_types.defaults_of(node).get(_TIED)) for node in nodes if node]


def _pair_of_family(table: Table, names: Names) -> tuple[str, str] | None:
    spelled = {rule.slots[0].name: patterns.spell(rule.pattern, {}) for rule in table.rules}
    for slot in table.family.slots.values():
        if slot.shares and slot.name in spelled:
            embedding, head = (
                names.by_canonical.get((each,), spelled[each]) for each in (slot.shares, slot.name)
            )
            return embedding, head
    return None


def _likely_pair(config: Config, names: Names) -> tuple[str, str] | None:
    embedding = next(filter(_EMBEDDING.fullmatch, names.own.values()), None)
    has_head = _WITH_HEAD.search(str(config.get("architectures")))
    return (embedding, names.find(USUAL_HEAD) or USUAL_HEAD) if embedding and has_head else None


def for_target(tensors: Iterable[Tensor], fit: Fit, *, loader_ties: bool) -> Iterator[Tensor]:
    """The stage that leaves a tied head out of the canonical tensors, if its loader ties it."""
    scope = fit.model.family.stack
    facts = {*fit.table.facts, *within(scope, fit.table.facts)}
    head, embedding = f"{scope}head", f"{scope}embedding"
    if "needs_tie" in facts and not fit.is_tied:
        raise Error(
            f"{fit.table.dialect} takes this model's embedding for its head, and "
            f"{fit.model.headers[head].origin!r} is not tied to it. Choose another target."
        )
    is_stored_once = fit.is_tied and loader_ties and "needs_head" not in facts
    for tensor in tensors:
        if is_stored_once and tensor.name == embedding:
            yield replace(tensor, generated="")  # The source may have had only the head.
        elif not (is_stored_once and tensor.name == head):
            yield tensor
