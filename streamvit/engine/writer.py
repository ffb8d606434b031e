"""One output file: written at any offset from any thread, and sent to disk as it grows."""

import os
from pathlib import Path
from typing import Self

from streamvit.deferred import Buffer
from streamvit.engine import system
from streamvit.scratch import write_at, write_rows

_STEPS_AHEAD = 8
_PAGE = 4096


class Writer:
    def __init__(self, path: Path, unwritten: int, *, resuming: bool) -> None:
        """About `unwritten` bytes may wait for the disk."""
        self._step = max(unwritten // _STEPS_AHEAD // _PAGE, 1) * _PAGE
        if not resuming:
            path.unlink(missing_ok=True)
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        self._sent = self._settled = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._descriptor)

    def reserve(self, size: int) -> None:
        system.reserve(self._descriptor, size)
        os.ftruncate(self._descriptor, size)

    def write(self, offset: int, data: bytes | memoryview) -> None:
        write_at(self._descriptor, offset, data)

    def write_rows(self, offsets: range, rows: Buffer) -> None:
        write_rows(self._descriptor, offsets, rows)

    def complete_to(self, offset: int) -> None:
        """Say that the file is written up to `offset`. This waits while the disk is far behind."""
        offset -= offset % self._step
        if offset > self._sent:
            system.start_write_back(self._descriptor, self._sent, offset)
            self._sent = offset
        if (behind := offset - _STEPS_AHEAD * self._step) > self._settled:
            system.finish_write_back(self._descriptor, self._settled, behind)
            self._settled = behind

    def sync(self) -> None:
        os.fsync(self._descriptor)
