"""Put LLaVA together from the pieces that its authors release, under their names.

Their loader takes a language model, lays what was trained over it, and fetches the tower.
"""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from streamvit.checkpoint.source import Source
from streamvit.dialects.configs import get, llava_original, without
from streamvit.errors import UsageError, listing
from streamvit.io.remote.paths import Location
from streamvit.jobs.llava import tower
from streamvit.jobs.llava.added import joined, open_added
from streamvit.jobs.options import Options
from streamvit.ledger import Ledger

_PROJECTOR = "model.mm_projector."
_ATTENTION = "model.layers.0.self_attn."
_BESIDE_ADAPTER = "non_lora_trainables.bin"
_PEFT_PREFIX = "base_model.model."
_ON_THE_HUB = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)


def assemble(source: Source, options: Options, ledger: Ledger) -> Source:
    """With the sources of --add, and with what lies beside each adapter of --lora."""
    added = [open_added(path, ledger) for path in options.add]
    projectors = [each for each in added if _is_projector(each)]
    towers = [each for each in added if not _is_projector(each)]
    needs_all = options.target and not (options.part or options.only or options.drop)
    if _is_projector(source) and (added or needs_all):
        raise _base_error(source, added, options)
    if len(projectors) > 1 or len(towers) > 1:
        raise UsageError(
            f"--add gives {listing(each.name for each in added)}, and a model has room for one "
            "projector and one tower. Name the language model first, and give each part once."
        )
    for each in [*projectors, *(open_added(path, ledger) for path in _beside(options.lora))]:
        source = _overlaid(source, each, ledger)

    if towers and not _has(source, _PROJECTOR):
        raise UsageError(
            f"{source.name} has no gap for {towers[0].name}. --add gives a projector or a tower "
            f"to LLaVA as its authors release it, and there is no {_PROJECTOR}* here. Add the "
            "folder that has mm_projector.bin too, or leave --add out."
        )
    if towers:
        return tower.add(source, towers[0], options, ledger)
    if needs_all and _has(source, _PROJECTOR) and not _has(source, tower.PREFIX):
        raise _tower_error(source, options)
    return source


def _has(source: Source, prefix: str) -> bool:
    return any(each.name.removeprefix(_PEFT_PREFIX).startswith(prefix) for each in source.tensors)


def _is_projector(source: Source) -> bool:
    return _has(source, _PROJECTOR) and not _has(source, _ATTENTION)


def _beside(adapters: Sequence[Location]) -> Iterator[Location]:
    folders = (path if path.is_dir() else path.parent for path in adapters)
    return (each / _BESIDE_ADAPTER for each in folders if (each / _BESIDE_ADAPTER).is_file())


def _overlaid(base: Source, trained: Source, ledger: Ledger) -> Source:
    """The trained tensors and their config take the place of the base's."""
    config = trained.files[0].parent / "config.json"
    side = replace(base.side_files, taken={**base.side_files.taken, "config.json": config})
    if not (config.is_file() and llava_original.recognise(side.config)):
        raise UsageError(
            f"{trained.name} needs the config.json of LLaVA's authors beside it, with its mm_ "
            "fields. Copy it there from the folder that the trainer wrote."
        )
    if not _has(base, _ATTENTION):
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


def _tower_error(source: Source, options: Options) -> UsageError:
    place, said = _named(source, "mm_vision_tower", "CLIP")
    command = _command(source.name, [*map(str, options.add), place], options)
    return UsageError(
        f"{source.name} lacks '{tower.PREFIX}*': LLaVA's authors fetch the tower from "
        f"elsewhere.{said} Run: {command}"
    )


def _base_error(projector: Source, added: Sequence[Source], options: Options) -> UsageError:
    bases = [each.name for each in added if _has(each, _ATTENTION)]
    towers = [each.name for each in added if each.name not in bases]
    base, said = (bases[0], "") if bases else _named(projector, "_name_or_path", "BASE")
    towers = towers or [_named(projector, "mm_vision_tower", "CLIP")[0]]
    return UsageError(
        f"{projector.name} is a projector alone, and the language model that it was trained with "
        f"comes first.{said} Run: {_command(base, [projector.name, *towers], options)}"
    )


def _named(source: Source, key: str, placeholder: str) -> tuple[str, str]:
    """Where the config says that a part is, for a command, and a sentence that quotes it."""
    name = get(source.side_files.config, key, str) or ""
    place = f"hf://{name}" if _ON_THE_HUB.fullmatch(name) else placeholder
    return place, name and f" The config names {name!r:.200}."


def _command(source: str, added: Sequence[str], options: Options) -> str:
    flags = [("--lora", str(each)) for each in options.lora] + [("--add", each) for each in added]
    flags += [("--target", options.target.name)] if options.target else []
    return shlex.join(["streamvit", "run", source, "OUTPUT", *(x for pair in flags for x in pair)])
