"""What lies in the output's folder already: which files go, and which would spoil the output."""

import os
from collections.abc import Iterator
from pathlib import Path

from streamvit.checkpoint import folders, older, side_files
from streamvit.checkpoint.side_files import ADAPTER_CONFIG
from streamvit.errors import explaining, listing
from streamvit.formats.registry import FILE_FORMATS, format_by_suffix
from streamvit.ledger import Ledger
from streamvit.output.conversion import Conversion

_DOUBT = "other-files"


def advise(conversion: Conversion) -> None:
    """Enter what is removed, and what stays. This refuses nothing, so that `verify` can look."""
    output, ledger = conversion.output, conversion.ledger
    if not _has_company(conversion):
        return
    with explaining(f"write {output.path}"):
        planned, leaving = _planned(conversion), _leaving(conversion)
        others = _other_weights(conversion) if output.is_folder else []
    if not output.is_folder:
        if stale := listing(sorted(leaving)):
            ledger.note(f"The older {stale} would be loaded with the new model, and is removed.")
    elif stale := listing(sorted(filter(side_files.role_of, leaving)), most=20):
        removal = f"The older checkpoint in {output.path} is removed with its {stale}."
        if leaving & side_files.CONFIGS.keys() and planned.isdisjoint(side_files.CONFIGS):
            ledger.warn(f"{removal} The new one has no config.")
        else:
            ledger.note(removal)
    if harmless := listing(name for name in others if not _is_preferred(name, conversion)):
        ledger.warn(f"{output.path} also holds {harmless}, which is no part of the output.")
    if _DOUBT in conversion.options.accept:
        ledger.doubt("other-files", *_rivals(conversion))


def insist(conversion: Conversion) -> None:
    """Refuse to write beside files that a loader would take, unless that is accepted."""
    if sentences := unaccepted(conversion):
        conversion.destination.check(conversion.plan)  # No --accept would help against these.
        ledger = Ledger()
        ledger.doubt("other-files", *sentences)
        ledger.insist((), strict=False)


def unaccepted(conversion: Conversion) -> list[str]:
    """Say which files would make a loader find another model in the output's folder."""
    return [] if _DOUBT in conversion.options.accept else list(_rivals(conversion))


def _rivals(conversion: Conversion) -> Iterator[str]:
    folder = conversion.output.path
    if not (conversion.output.has_shards and _has_company(conversion)):
        return
    with explaining(f"write {folder}"):
        planned = _planned(conversion)
        staying = {path.name for path in folder.iterdir()} - planned - _leaving(conversion)
        weights = [name for name in _other_weights(conversion) if _is_preferred(name, conversion)]
        config = side_files.config_in(folder, conversion.plan[-1].name)
    if weights:
        yield (
            f"{folder} also holds {listing(weights)}, which a loader may take in place of the "
            "output. Move that away, or choose another output."
        )
    if ADAPTER_CONFIG in staying:
        yield (
            f"{folder} holds an adapter, which transformers would apply to the output as it loads "
            "it. Move that away, or choose another output."
        )
        return  # The side files are the adapter's too.
    names = {
        name for name in staying if side_files.role_of(name) not in (None, "licence", "config")
    }
    if config and config.name in staying and planned.isdisjoint(side_files.CONFIGS):
        names.add(config.name)
    if names:
        yield (
            f"{folder} holds {listing(sorted(names))}, which this conversion does not write and a "
            "loader will take. Move that to a folder of its own, and name it with --config."
        )


def _is_preferred(name: str, conversion: Conversion) -> bool:
    """Would a loader take this file first? It goes by a few names, and prefers safetensors."""
    order = [each.name for each in FILE_FORMATS]
    theirs, ours = format_by_suffix(Path(name)), conversion.output.format
    if not (theirs and conversion.output.has_shards and older.is_model(name)):
        return False
    is_adapter = older.is_adapter(conversion.plan[-1].name)  # It would be applied to that model.
    return is_adapter or order.index(theirs.name) <= order.index(ours.name)


def _has_company(conversion: Conversion) -> bool:
    home = conversion.output.home
    return bool(conversion.files.older) and (not isinstance(home, Path) or os.path.isdir(home))


def _planned(conversion: Conversion) -> set[str]:
    return {Path(file.name).parts[0] for file in conversion.plan}


def _leaving(conversion: Conversion) -> set[str]:
    assert conversion.files.older
    names = {path.name for path in conversion.files.older(conversion.output.home)}
    return names - _planned(conversion)


def _other_weights(conversion: Conversion) -> list[str]:
    known = _planned(conversion) | _leaving(conversion)
    names = folders.other_weights(conversion.output.path, known)
    return [name for name in names if not older.is_adapter(name)]
