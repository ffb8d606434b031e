"""The journal of some open uploads. It lies in the bucket, so any machine can go on from it.

R2 and Google's storage take one write a second to a key. Each mark is written with all before it,
so one that the server is too busy for is skipped. The last must be there, and has its own key.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np

from streamvit.engine.bucket.parts import PartWriter, parts_of
from streamvit.engine.budget import Budget
from streamvit.engine.journal import Journal, Mark, Share, last_of, line_of
from streamvit.engine.plan import Plan, PlannedFile
from streamvit.io.remote import uploads
from streamvit.io.remote.paths import RemotePath
from streamvit.io.remote.uploads import Upload


@dataclass
class BucketJournal(Journal):
    path: RemotePath  # It names the uploads, and so the plan.
    plan: Plan
    uploads: Sequence[Upload]
    _marks: list[Mark] = field(default_factory=list)
    _kept: dict[int, int] = field(default_factory=dict)  # The parts, of the file that is resumed.

    @property
    def _last(self) -> RemotePath:
        return self.path.parent / f"{self.path.name}-whole"

    def begin(self) -> Mark:
        lines = (uploads.get(self._last) or uploads.get(self.path)).splitlines(keepends=True)
        marks = self._marks_in(lines)
        last = last_of(marks)
        if last.units:
            # The part that the mark lies in was never sent, so all that reaches it is made again.
            file = self.plan[last.file]
            spans = _spans_of(file)
            parts = [*takewhile(lambda it: it.stop <= spans[last.units].start, parts_of(file))]
            self._kept = {last.file: len(parts)}
            safe = sum(1 for _ in takewhile(lambda it: it.stop <= sum(map(len, parts)), spans))
            marks = [mark for mark in marks if (mark.file, mark.units) <= (last.file, safe)]
            if (earlier := last_of(marks)).file < last.file:
                marks.append(Mark(last.file, 0, earlier.checksums))
        self._marks = marks
        return last_of(marks)

    def record(self, mark: Mark) -> None:
        uploads.put(self.path, self._with(mark), may_be_skipped=True)

    def record_whole(self) -> None:
        """Say that every part has been sent, before any upload is closed."""
        uploads.put(self._last, self._with(self.last_mark))

    def _with(self, mark: Mark) -> bytes:
        self._marks.append(mark)
        return line_of(self._heading()) + b"".join(map(line_of, self._marks))

    @contextmanager
    def writer(
        self, start: Mark, budget: Budget, stopping: threading.Event
    ) -> Iterator[PartWriter]:
        file, upload = self.plan[start.file], self.uploads[start.file]
        with closing(PartWriter(file, upload, self._kept.get(start.file, 0), stopping)) as writer:
            yield writer
            writer.finish()

    def share(self, number: int) -> Share:
        path = self.path.parent / f"{self.path.name}-{number}"
        return BucketJournal(path, [self.plan[number]], [self.uploads[number]])._opened

    def _opened(self) -> AbstractContextManager[Journal]:
        return nullcontext(self)

    def gather(self, number: int, mark: Mark) -> None:
        """Do nothing, since a worker's parts are in the one upload that the file has."""


def _spans_of(file: PlannedFile) -> list[range]:
    """List the stretch of the file that each unit's bytes lie within. Their starts rise."""
    spans = []
    for unit in file.units():
        [tensor], ends = unit.tensors, []
        for corner in ([axis[end] for axis in unit.box] for end in (0, -1)):
            place = int(np.ravel_multi_index(corner, tensor.shape)) * tensor.dtype.size
            ends.append(next(unit.extents.spans(place, 1)).start)
        spans.append(range(ends[0], ends[1] + tensor.dtype.size))
    return spans
