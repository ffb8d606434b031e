"""What an adapter does to the embedding and the head: it may untie them, or change their size."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from streamvit.checkpoint.adapters import Adapter, Change, Role
from streamvit.checkpoint.source import Source
from streamvit.dialects.configs import Config, model_types
from streamvit.dialects.configs.template import Field, overlaid
from streamvit.dialects.table import Table
from streamvit.errors import Error, listing
from streamvit.jobs.lora.places import Names
from streamvit.ledger import Ledger
from streamvit.models import patterns
from streamvit.tensor import Tensor

Changes = Mapping[str, Change]

_TIED = "tie_word_embeddings"
_HEAD = "lm_head.weight"
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|word_embeddings|embed_in|shared)\.weight")
_CLASSIFIER = re.compile(r"(.*\.)?(classifier|score|out_proj)\.(weight|bias)")
_WITH_HEAD = re.compile(r"For(CausalLM|MaskedLM|ConditionalGeneration|PreTraining)|LMHead")
# In other classes the tie also changes the arithmetic, or joins more than two tensors.
_WITH_PLAIN_HEAD = re.compile(r"ForCausalLM|GPT2LMHead")
# The changes to the embedding that a tied head sees too.
_SHARED: tuple[Role, ...] = ("base", "tokens")


def untie(
    source: Source, changes: Changes, adapter: Adapter, names: Names, ledger: Ledger
) -> tuple[Source, Changes]:
    """Unmerged, peft gives each table its own change. Its own merge gives both changes to both."""
    pair = _tied_pair(source, names)
    if pair is None:
        return source, changes
    embedding, head = pair
    canonical = names.canonical(head)
    own = next((name for name in changes if canonical and names.canonical(name) == canonical), head)
    changes = {head if name == own else name: change for name, change in changes.items()}
    first, second = (changes.get(name, Change(name, {})) for name in pair)
    tensors = {tensor.name: tensor for tensor in source.tensors}

    shared = {role: first.parts[role] for role in _SHARED if role in first.parts}
    must_part = bool(second.parts) or first.parts.keys() != shared.keys()
    if "base" in second.parts:
        changes[embedding] = replace(first, parts={"base": second.parts["base"], **first.parts})
    if shared and (must_part or head in tensors):
        tokens = second.tokens or first.tokens
        changes[head] = replace(second, parts={**shared, **second.parts}, tokens=tokens)
    if not must_part:
        return source, changes

    if names.table is None:
        _check_unknown_model(source, adapter, head in tensors or bool(second.parts), ledger)
    for name, twin in (pair, pair[::-1]):
        tensors.setdefault(name, replace(tensors.get(twin) or tensors[name], name=name))
    ledger.note(f"The head is no longer tied to the embedding, as {adapter} makes them differ.")
    side = source.side_files
    fields = {(*path, _TIED): False for path in _language_nodes(side.config)}
    side = side.edited(partial(overlaid, fields=fields))
    return replace(source, tensors=list(tensors.values()), side_files=side), changes


def _tied_pair(source: Source, names: Names) -> tuple[str, str] | None:
    """The names of the embedding and the head, of which the source may lack one."""
    config = source.side_files.config
    pair = _pair_of_family(names.table, names) if names.table else _likely_pair(config, names)
    if pair is None:
        return None
    config = model_types.resolved(config)
    stated = [
        node.get(_TIED, model_types.defaults_of(node).get(_TIED))
        for node in map(model_types.nodes_of(config).get, _language_nodes(config))
        if node
    ]
    held = [name in names.own.values() for name in pair]
    return pair if any(held) and (any(stated) or not (all(held) or False in stated)) else None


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
    return (embedding, names.find(_HEAD) or _HEAD) if embedding and has_head else None


def _check_unknown_model(source: Source, adapter: Adapter, is_named: bool, ledger: Ledger) -> None:
    classes = str(source.side_files.config.get("architectures"))
    if not _WITH_PLAIN_HEAD.search(classes):
        raise Error(
            f"The base's head is tied to its embedding, and {adapter} makes them differ. streamvit "
            f"does not know how to untie them in a {classes:.80}. Keep the adapter unmerged."
        )
    if not is_named:
        ledger.warn(f"The untied head is written as {_HEAD!r}. Check that this model calls it so.")


def _language_nodes(config: Config) -> list[Field]:
    return [path for path in model_types.nodes_of(config) if path in ((), ("text_config",))]


def new_sizes(
    before: Mapping[str, Tensor],
    after: Mapping[str, Tensor],
    config: Config,
    adapter: Adapter,
    ledger: Ledger,
) -> dict[Field, Any]:
    """The config's fields for another number of tokens or of classes."""
    fields: dict[Field, Any] = {}
    for name, tensor in after.items():
        old = before[name].shape if name in before else None
        if old == tensor.shape:
            continue
        if _CLASSIFIER.fullmatch(name) and tensor.shape:
            fields |= _labels(tensor.shape[0], config)
            ledger.note(f"{adapter.source.name} does not name its classes, so they are numbered.")
        elif old is not None:
            _check_vocabulary(name, before, after, config, adapter)
            nodes = model_types.nodes_of(config)
            paths = [path for path in _language_nodes(config) if "vocab_size" in nodes[path]]
            paths += _language_nodes(config)[-1:]
            fields |= {(*path, "vocab_size"): tensor.shape[0] for path in paths}
            ledger.note(f"The vocabulary has {tensor.shape[0]:,} tokens, where it had {old[0]:,}.")
    return fields


def _labels(count: int, config: Config) -> dict[Field, Any]:
    labels = {str(number): f"LABEL_{number}" for number in range(count)}
    numbers = {label: int(number) for number, label in labels.items()}
    fields: dict[Field, Any] = {("id2label",): labels, ("label2id",): numbers}
    return fields | ({("num_labels",): count} if "num_labels" in config else {})


def _check_vocabulary(
    name: str,
    before: Mapping[str, Tensor],
    after: Mapping[str, Tensor],
    config: Config,
    adapter: Adapter,
) -> None:
    """Only the tables may change their size, and then all of them."""
    old, new = before[name].shape[0], after[name].shape[0]
    nodes = model_types.nodes_of(model_types.resolved(config)).values()
    stated = [(model_types.defaults_of(node) | dict(node)).get("vocab_size") for node in nodes]
    if config and old not in stated:
        raise Error(
            f"{before[name].origin!r} has {old:,} rows in the base, and {new:,} in {adapter}. "
            "Check that the adapter was trained on this base."
        )
    # A block's matrix, or a tower's, may have as many rows by chance.
    tables = (
        each for each in after if len(after[each].shape) == 2 and not re.search(r"\d|vis", each)
    )
    if left := listing(each for each in tables if after[each].shape[0] == old):
        raise Error(
            f"{adapter.source.name} was trained with {new:,} tokens, and the base has {old:,}. The "
            f"adapter lacks {left} in the new size. Resize the base first, as the training did."
        )
