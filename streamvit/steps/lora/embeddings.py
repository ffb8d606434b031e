"""What an adapter does to the embedding and the head: it may untie them, or change their size."""

import re
from dataclasses import replace
from typing import Any

from streamvit.checkpoint import Checkpoint
from streamvit.checkpoint.adapters.changes import Adapter, Change, Role
from streamvit.dialects.configs import Config, model_types, registry
from streamvit.dialects.configs.template import Field
from streamvit.errors import Error, listing
from streamvit.ledger import Ledger
from streamvit.steps import ties
from streamvit.steps.lora.base import Base, Changes, Tensors
from streamvit.tensor import Tensor

_CLASSIFIER = re.compile(r"(.*\.)?(classifier|score|out_proj)\.(weight|bias)")
# The changes to the embedding that a tied head sees too.
_SHARED: tuple[Role, ...] = ("base", "tokens")


def untie(
    source: Checkpoint, base: Base, changes: Changes, ledger: Ledger
) -> tuple[Checkpoint, Changes]:
    """Give a tied head a table of its own, if the adapter may make it differ from the embedding.

    Unmerged, peft gives each table its own change. Its own merge gives both changes to both.
    """
    adapter, names = base.adapter, base.names
    pair = ties.tied_pair(base.stated, names)
    if pair is None:
        return source, changes
    embedding, head = pair
    canonical = names.canonical(head)
    own = next((name for name in changes if canonical and names.canonical(name) == canonical), head)
    changes = {head if name == own else name: change for name, change in changes.items()}
    first, second = (changes.get(name, Change(name, {})) for name in pair)
    tensors = {tensor.name: tensor for tensor in source.tensors}
    has_head = adapter.training.has_head or head in tensors or second.by_role
    if not has_head and ties.is_headless(base.stated.config):
        return source, changes

    if not ties.tied_pair(source.side_files, names):
        # The tables differ, and peft still gives trained tokens to a head that is said to be tied.
        if rows := first.by_role.get("tokens"):
            by_role: dict[Role, Tensor] = {"tokens": rows, **second.by_role}
            changes[head] = replace(second, by_role=by_role, tokens=second.tokens or first.tokens)
        return source, changes
    if adapter.training.ties_every_change and not second.by_role:
        return source, changes | ({head: first} if first.by_role and head in tensors else {})

    shared = {role: first.by_role[role] for role in _SHARED if role in first.by_role}
    must_untie = bool(second.by_role) or first.by_role.keys() != shared.keys()
    if "base" in second.by_role:
        by_role = {"base": second.by_role["base"], **first.by_role}
        changes[embedding] = replace(first, by_role=by_role)
    if shared and (must_untie or head in tensors):
        tokens = second.tokens or first.tokens
        changes[head] = replace(second, by_role={**shared, **second.by_role}, tokens=tokens)
    if not must_untie:
        return source, changes

    config = source.side_files.config
    if not ties.can_untie(config, names):
        raise Error(
            f"The base's head is tied to its embedding, and {adapter} makes them differ. streamvit "
            f"does not know how to untie them in a {config.get('architectures')!s:.80}. Keep the "
            "adapter unmerged."
        )
    is_named = names.table or head in tensors or second.by_role
    if not (is_named or ties.has_usual_head(embedding, config)):
        ledger.doubt(
            "head-name",
            f"The head is no longer tied, and streamvit does not know its name in this model, so "
            f"it is written as {head!r}. For another name, add --rename {head}=NAME.",
        )
        source = ties.untied(source)  # Under another name, nothing would find it to compare it.
    for name, twin in (pair, pair[::-1]):
        if name not in tensors:
            how = f"a copy of {twin}, to which it was tied"
            tensors[name] = ledger.make(replace(tensors[twin], name=name, changed=how))
    return replace(source, tensors=list(tensors.values())), changes


def new_sizes(
    before: Tensors, after: Tensors, config: Config, adapter: Adapter, ledger: Ledger
) -> dict[Field, Any]:
    """Return the config's fields for another number of tokens or of classes."""
    fields: dict[Field, Any] = {}
    for name, tensor in after.items():
        old = before[name].shape if name in before else None
        if old == tensor.shape:
            continue
        if _CLASSIFIER.fullmatch(name) and tensor.shape:
            fields |= _labels(tensor.shape[0], config)
            ledger.note(f"{adapter.source.name} does not name its classes, so they are numbered.")
        elif old is not None:
            _check_vocabulary(before[name], after, config, adapter)
            nodes = model_types.language_nodes(config)
            paths = [path for path in nodes if "vocab_size" in nodes[path]] + [*nodes][-1:]
            fields |= {(*path, "vocab_size"): tensor.shape[0] for path in paths}
            # A GGUF has it after the name of its architecture.
            fields |= {(key,): tensor.shape[0] for key in config if key.endswith(".vocab_size")}
            ledger.note(f"The vocabulary has {tensor.shape[0]:,} tokens, where it had {old[0]:,}.")
    return fields


def _labels(count: int, config: Config) -> dict[Field, Any]:
    labels = {str(number): f"LABEL_{number}" for number in range(count)}
    numbers = {label: int(number) for number, label in labels.items()}
    fields: dict[Field, Any] = {("id2label",): labels, ("label2id",): numbers}
    return fields | ({("num_labels",): count} if "num_labels" in config else {})


def _check_vocabulary(table: Tensor, after: Tensors, config: Config, adapter: Adapter) -> None:
    """Refuse a change of size, unless it is to the embedding and the head alike."""
    old, new = table.shape[0], after[table.name].shape[0]
    translated = registry.in_transformers_form(config)
    nodes = model_types.nodes_of(model_types.resolved(translated)).values()
    stated = [(model_types.defaults_of(node) | dict(node)).get("vocab_size") for node in nodes]
    # Other forms of config may leave the size to the tensors.
    is_stated = bool(config) and (translated is config or "vocab_size" in translated)
    if is_stated and old not in stated:
        raise Error(
            f"{table.origin!r} has {old:,} rows in the base, and {new:,} in {adapter}. "
            "Check that the adapter was trained on this base."
        )
    # A block's matrix, or a tower's, may have as many rows by chance.
    tables = (name for name in after if not re.search(r"\d|vis", name))
    if left := listing(each for each in tables if after[each].shape[:-1] == (old,)):
        raise Error(
            f"{adapter.source.name} was trained with {new:,} tokens, and the base has {old:,}. The "
            f"adapter lacks {left} in the new size. Resize the base first, as the training did."
        )
