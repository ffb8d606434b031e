"""Refuse a LLaVA that lacks a part, with the command that brings it from where its config says."""

import re
import shlex
from collections.abc import Sequence

from streamvit.checkpoint import Checkpoint, side_files
from streamvit.checkpoint.side_files import Config
from streamvit.dialects.configs import get
from streamvit.errors import UsageError
from streamvit.io.remote.secrets import scrubbed
from streamvit.options import Options
from streamvit.steps.llava import tower

_ON_THE_HUB = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)

Flag = tuple[str, str]


def tower_error(source: Checkpoint, options: Options) -> UsageError:
    place, said = _named(source.side_files.config, "mm_vision_tower", "CLIP")
    added = [("--add", str(each)) for each in (*options.add, place)]
    return UsageError(
        f"{source.name} lacks '{tower.PREFIX}*': LLaVA's authors fetch the tower from "
        f"elsewhere.{said} {_to_run(source.name, added, options)}"
    )


def base_error(
    piece: Checkpoint, flag: str, base: Checkpoint | None, options: Options
) -> UsageError:
    """Refuse a `piece` that was named first and belongs after `flag`. --add gave the `base`."""
    # An adapter has a config of its own too.
    path = piece.side_files.entries.get("config.json")
    config = side_files.read(path) if path else {}
    first, said = (base.name, "") if base else _named(config, "_name_or_path", "BASE")
    towers = [str(each) for each in options.add if str(each) != first]
    towers = towers or [_named(config, "mm_vision_tower", "CLIP")[0]]
    flags = [(flag, piece.name), *(("--add", each) for each in towers)]
    return UsageError(
        f"{piece.name} has only what was trained, and the language model that it was trained over "
        f"comes first.{said} {_to_run(first, flags, options)}"
    )


def _named(config: Config, key: str, placeholder: str) -> tuple[str, str]:
    """Return where the config says that a part is, for a command, and a sentence that quotes it."""
    name = scrubbed(get(config, key, str) or "")
    place = f"hf://{name}" if _ON_THE_HUB.fullmatch(name) else placeholder
    return place, name and f" The config names {name!r:.200}."


def _to_run(source: str, parts: Sequence[Flag], options: Options) -> str:
    flags = [*(("--lora", str(each)) for each in options.lora), *parts]
    flags += [("--target", options.target.name)] if options.target else []
    words = ["streamvit", "run", source, "OUTPUT", *(word for flag in flags for word in flag)]
    return f"Keep any other options, and run: {shlex.join(words)}"
