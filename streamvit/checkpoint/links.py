"""Tell whether a side file is really its model's own, or a link to a file from elsewhere."""

import os
from pathlib import Path

from streamvit.io.remote.paths import Location

_ANNEX = (".git", "annex", "objects")  # git-annex keeps a repository's contents there.


def leads_out(path: Location, folder: Location) -> bool:
    """Is a file of this folder, once all links are followed, outside it or hidden in it?"""
    if not (isinstance(path, Path) and isinstance(folder, Path)):
        return False
    real, home = Path(os.path.realpath(path)), Path(os.path.realpath(folder))
    if not real.is_relative_to(home):
        return not any(map(real.is_relative_to, _stores_of_the_hub(home)))
    parts = real.relative_to(home).parts
    return any(part.startswith(".") for part in parts) and parts[: len(_ANNEX)] != _ANNEX


def _stores_of_the_hub(folder: Path) -> list[Path]:
    """List where the files of a snapshot lie: its repository's blobs, and those that all share."""
    for place in folder.parents:
        if place.name == "snapshots" and "--" in place.parent.name:
            return [place.parent / "blobs", place.parent.parent / "blobs"]
    return []
