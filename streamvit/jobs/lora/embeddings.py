"""What an adapter does to the embedding and the head: it may untie them, or change their size."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from streamvit.checkpoint.adapters import Adapter, Change, Role
from streamvit.checkpoint.source import Source
from streamvit.dialects.configs import Config, model_types
from streamvit.dialects.configs.template import Field
from streamvit.dialects.names import Names
from streamvit.errors import Error, listing
from streamvit.jobs import ties
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor

Changes = Mapping[str, Change]

_CLASSIFIER = re.compile(r"(.*\.)?(classifier|score|out_proj)\.(weight|bias)")
# The changes to the embedding that a tied head sees too.
_SHARED: tuple[Role, ...] = ("base", "tokens")


def untie(
    source: Source, changes: Changes, adapter: Adapter, names: Names, ledger: Ledger
) -> tuple[Source, Changes]:
    """Give a tied head a table of its own, if the adapter may make it differ from the embedding.

    Unmerged, peft gives each table its own change. Its own merge gives both changes to both.
    """
    pair = ties.tied_pair(source.side_files.config, names)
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

    _check_unknown_model(source, names, adapter, head in tensors or bool(second.parts), ledger)
    for name, twin in (pair, pair[::-1]):
        if name not in tensors:
            how = f"a copy of {twin}, to which it was tied"
            tensors[name] = ledger.make(replace(tensors[twin], name=name, changed=how))
    return replace(source, tensors=list(tensors.values())), changes


def _check_unknown_model(
    source: Source, names: Names, adapter: Adapter, is_named: bool, ledger: Ledger
) -> None:
    config = source.side_files.config
    if not ties.can_untie(config, names):
        raise Error(
            f"The base's head is tied to its embedding, and {adapter} makes them differ. streamvit "
            f"does not know how to untie them in a {config.get('architectures')!s:.80}. Keep the "
            "adapter unmerged."
        )
    if not (names.table or is_named):
        ledger.warn(
            f"The untied head is written as {ties.USUAL_HEAD!r}. Check that this model calls it so."
        )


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
            nodes = model_types.language_nodes(config)
            paths = [path for path in nodes if "vocab_size" in nodes[path]] + [*nodes][-1:]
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
