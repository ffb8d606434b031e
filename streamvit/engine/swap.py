"""Replace several entries of a folder with those of a stage inside it, and never mix the two.

Each name first becomes a link through the stage's `current`, which shows the older entries. One
rename then turns `current` to the new ones, and the links give way to them. So whenever the run
is killed, the folder reads as one whole checkpoint.

Where the system has no links or cannot exchange two names, the entries move one by one instead,
under a record from which the next run puts the older ones back.
"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from streamvit.engine import system
from streamvit.engine.system import sync_folder

_RECORD = "swap.json"


def swap(stage: Path, leaving: Sequence[str], arriving: Sequence[str]) -> None:
    """The entry that lists the others must be the first to leave and the last to arrive."""
    (stage / "old").mkdir()
    # A link that is relative would lead nowhere from inside the stage.
    has_links = any((stage.parent / name).is_symlink() for name in leaving)
    if leaving and not has_links and _can_exchange(stage):
        _swap_at_once(stage, leaving, arriving)
    else:
        _swap_in_steps(stage, leaving, arriving)


def settle(stage: Path) -> None:
    """Finish or undo a swap that broke off."""
    if (stage / "current").is_symlink():
        _replace_links(stage)
    if (stage / _RECORD).exists():
        moves = _moves(stage, *json.loads((stage / _RECORD).read_text()))
        # Backwards, so that a name is free again by the time that its older file returns.
        for origin, destination in reversed(moves):
            if os.path.lexists(destination) and not os.path.lexists(origin):
                destination.rename(origin)
        sync_folder(stage.parent)
        (stage / _RECORD).unlink()


def _can_exchange(stage: Path) -> bool:
    """This leaves `current` as a link to the older entries, and `next` to the new."""
    with suppress(OSError):
        (stage / "next").symlink_to("old")
        (stage / "current").symlink_to("new")
        return system.exchange(stage / "current", stage / "next")
    return False


def _swap_at_once(stage: Path, leaving: Sequence[str], arriving: Sequence[str]) -> None:
    home = stage.parent
    sync_folder(stage)
    for name in leaving:
        (stage / "old" / name).symlink_to(_link(stage, name))
        _exchange(stage / "old" / name, home / name)
    for name in set(arriving).difference(leaving):
        (home / name).symlink_to(_link(stage, name))
    sync_folder(stage / "old")
    sync_folder(home)
    (stage / "next").replace(stage / "current")
    sync_folder(stage)
    _replace_links(stage)


def _replace_links(stage: Path) -> None:
    for path in sorted(stage.parent.iterdir()):
        if path.is_symlink() and path.readlink() == _link(stage, path.name):
            if path.exists():
                _exchange(stage / "current" / path.name, path)
            else:
                path.unlink()
    sync_folder(stage.parent)


def _link(stage: Path, name: str) -> Path:
    return Path(stage.name, "current", name)


def _exchange(one: Path, other: Path) -> None:
    if not system.exchange(one, other):
        raise OSError(f"the system will not move {other.name!r}")


def _swap_in_steps(stage: Path, leaving: Sequence[str], arriving: Sequence[str]) -> None:
    with (stage / f"{_RECORD}.partial").open("w") as record:
        json.dump([leaving, arriving], record)
        record.flush()
        os.fsync(record.fileno())
    Path(record.name).replace(stage / _RECORD)
    sync_folder(stage)
    for origin, destination in _moves(stage, leaving, arriving):
        origin.rename(destination)
    sync_folder(stage.parent)
    (stage / _RECORD).unlink()
    sync_folder(stage)


def _moves(stage: Path, leaving: Sequence[str], arriving: Sequence[str]) -> list[tuple[Path, Path]]:
    home = stage.parent
    return [
        (origin / Path(name).name, destination / Path(name).name)
        for names, origin, destination in [
            (leaving, home, stage / "old"),
            (arriving, stage / "new", home),
        ]
        for name in names
    ]
