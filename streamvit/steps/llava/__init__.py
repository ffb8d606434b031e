"""Put LLaVA together from the pieces that its authors release, under their names.

Their loader takes a language model, lays what was trained over it, and fetches the tower.
"""

from dataclasses import replace
from pathlib import Path

from streamvit.checkpoint import Checkpoint, diagnosis, side_files
from streamvit.checkpoint.added import joined, open_added
from streamvit.dialects.configs import llava_original, without
from streamvit.errors import NotFoundError, UsageError, explaining, listing
from streamvit.io.files import File
from streamvit.io.remote.paths import Location
from streamvit.ledger import Ledger
from streamvit.options import Options
from streamvit.steps.llava import advice, tower

_PROJECTOR = "model.mm_projector."
_ATTENTION = "model.layers.0.self_attn."
_BESIDE_ADAPTER = "non_lora_trainables.bin"
_PEFT_PREFIX = "base_model.model."


def add_sources(source: Checkpoint, options: Options, ledger: Ledger) -> Checkpoint:
    """Take in the sources of --add, and what lies beside each adapter of --lora."""
    added, source = source.added, replace(source, added=())
    projectors = [each for each in added if _is_projector(each)]
    towers = [each for each in added if not _is_projector(each)]
    # These may take a part alone, or find a missing one under other names.
    edits = (options.part, options.only, options.drop, options.rename, options.recipe)
    needs_all = options.target and not any(edits)
    if (_is_projector(source) or _is_adapter(source)) and (added or needs_all):
        bases = [each for each in added if _is_language_model(each)]
        flag = "--add" if _is_projector(source) else "--lora"
        raise advice.base_error(source, flag, next(iter(bases), None), options)
    if adapter := next(filter(_is_adapter, added), None):
        raise UsageError(f"{adapter.name} is an adapter. Give it with --lora, in place of --add.")
    if len(projectors) > 1 or len(towers) > 1:
        raise UsageError(
            f"--add gives {listing(each.name for each in added)}, and a model has room for one "
            "projector and one tower. Name the language model first, and give each part once."
        )
    for each in projectors:
        source = _overlaid(source, each, ledger)
    for path in options.lora:
        source = _with_the_rest_of(path.parent if path.is_file() else path, source, ledger)

    if towers and not _has(source, _PROJECTOR):
        raise UsageError(
            f"{source.name} has no gap for {towers[0].name}. --add gives a projector or a tower "
            f"to LLaVA as its authors release it, and there is no {_PROJECTOR}* here. Add the "
            "folder that has mm_projector.bin too, or leave --add out."
        )
    if towers:
        return tower.add(source, towers[0], options, ledger)
    if needs_all and _has(source, _PROJECTOR) and not _has(source, tower.PREFIX):
        raise advice.tower_error(source, options)
    return source


def _has(source: Checkpoint, prefix: str) -> bool:
    return any(each.name.removeprefix(_PEFT_PREFIX).startswith(prefix) for each in source.tensors)


def _is_language_model(source: Checkpoint) -> bool:
    return any(each.name.startswith(_ATTENTION) for each in source.tensors)


def _is_projector(source: Checkpoint) -> bool:
    return _has(source, _PROJECTOR) and not _has(source, _ATTENTION)


def _is_adapter(source: Checkpoint) -> bool:
    has_lora = any(".lora_A." in each.name for each in source.tensors)
    return has_lora and _BESIDE_ADAPTER in source.side_files.entries


def _with_the_rest_of(adapter: Location, source: Checkpoint, ledger: Ledger) -> Checkpoint:
    """Lay over the source what was trained besides the adapter in this folder."""
    trained, config = adapter / _BESIDE_ADAPTER, adapter / "config.json"
    if trained.is_file():
        return _overlaid(source, _open_trained(trained, ledger), ledger)
    may_lack = config.is_file() and not _has(source, _PROJECTOR)
    if may_lack and llava_original.recognise(side_files.read(config)):
        raise NotFoundError(
            f"{adapter} is an adapter of LLaVA's authors, and lacks {_BESIDE_ADAPTER}, which has "
            "the projector. Copy it there from the folder that the trainer wrote."
        )
    return source


def _open_trained(path: Location, ledger: Ledger) -> Checkpoint:
    """Open what was trained beside an adapter. The trainer writes the file even if it is empty."""
    with explaining(f"read {path}"):
        format = diagnosis.format_of(file := File.at(path))
        is_empty = not any(entry.make_array for entry in format.read(file))
    if not is_empty:
        return open_added(path, ledger)
    local = [path] if isinstance(path, Path) else []
    return Checkpoint(str(path), format.name, format.is_tree, [], "", local, [path])


def _overlaid(base: Checkpoint, trained: Checkpoint, ledger: Ledger) -> Checkpoint:
    """Put the trained tensors and their config in the place of the base's."""
    config = trained.files[0].parent / "config.json"
    side = replace(base.side_files, taken={**base.side_files.taken, "config.json": config})
    if not (config.is_file() and llava_original.recognise(side.config)):
        raise UsageError(
            f"{trained.name} needs the config.json of LLaVA's authors beside it, with its mm_ "
            "fields. Copy it there from the folder that the trainer wrote."
        )
    if not _is_language_model(base):
        raise UsageError(
            f"{trained.name} goes over a language model in transformers' names, and {base.name} "
            f"has no {_ATTENTION}*. Name that model first, after converting it with --target hf "
            "if it has other names."
        )
    # How the base is stored is for its own config to say, whatever it was in training.
    key, own = "quantization_config", base.side_files.config
    stored = {key: own[key]} if key in own else {}
    side = side.edited(lambda config: without(config, key) | stored)

    tensors = {tensor.name: tensor for tensor in base.tensors}
    for tensor in trained.tensors:
        name = tensor.name.removeprefix(_PEFT_PREFIX).replace(".base_layer.", ".")
        if name in tensors:
            ledger.drop(tensors[name], f"{trained.name} has it as it was trained")
        tensors[name] = replace(tensor, name=name)
    ledger.note(f"Took the config from {config}, as LLaVA's authors do.")
    base = replace(base, tensors=list(tensors.values()), side_files=side)
    return joined(base, trained, [config], ledger)
