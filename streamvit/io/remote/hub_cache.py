"""The cache that the Hub's clients share. It is read, and never written."""

import asyncio
import re
from collections.abc import AsyncIterator
from hashlib import sha1
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name

from streamvit.errors import explaining
from streamvit.io.remote import Version
from streamvit.sizes import KIB

_CHUNK = 256 * KIB


def cached_folder(name: str, kind: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type=kind))


def cached_commit(folder: Path, revision: str) -> str | None:
    reference = folder / "refs" / revision
    with explaining(f"read {reference}"):
        commit = reference.read_text(errors="replace").strip() if reference.is_file() else revision
        return commit if commit.isalnum() and (folder / "snapshots" / commit).is_dir() else None


def cached_entries(folder: Path) -> dict[str, Version | None]:
    """List a cached folder's files with their versions, and its folders with None."""
    with explaining(f"read {folder}"):
        return {path.name: _version_of(path) for path in folder.iterdir() if path.exists()}


def _version_of(path: Path) -> Version | None:
    return None if path.is_dir() else Version(path.stat().st_size, {"blob": _blob(path)})


def _blob(path: Path) -> str:
    """Find Git's name for a file. The Hub lists it too, so a run can be resumed offline."""
    status = path.stat()
    name = path.readlink().name if path.is_symlink() else ""
    if re.fullmatch("[0-9a-f]{64}", name):  # Git holds only a pointer to a large file.
        version = "version https://git-lfs.github.com/spec/v1"
        pointer = f"{version}\noid sha256:{name}\nsize {status.st_size}\n"
        return sha1(f"blob {len(pointer)}\0{pointer}".encode(), usedforsecurity=False).hexdigest()
    if re.fullmatch("[0-9a-f]{40}", name):
        return name
    return f"{path} {status.st_mtime_ns} {status.st_ctime_ns}"  # A copy, and no link.


def is_whole(path: Path, size: int) -> bool:
    try:
        return path.stat().st_size == size
    except (OSError, ValueError):
        return False


async def chunks_of(path: Path, span: range) -> AsyncIterator[bytes]:
    def read(start: int) -> bytes:
        with explaining(f"read {path}"), path.open("rb") as file:
            file.seek(start)
            return file.read(min(_CHUNK, span.stop - start))

    for start in span[::_CHUNK]:
        yield await asyncio.to_thread(read, start)
