"""How an output appears in a bucket. Its uploads stay open, and so unseen, until all are whole.

S3 changes one object at a time. So where an older checkpoint has several, they are deleted first,
and the new ones then completed, with the index last. For those few requests files are missing, but
old and new ones are never mixed. A run that is killed meanwhile is finished by the next.
"""

import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass

from streamvit.engine.bucket.journal import BucketJournal
from streamvit.engine.bucket.parts import check_fits, parts_of
from streamvit.engine.destination import (
    Destination,
    Older,
    say_work_is_kept,
    spoils_work,
)
from streamvit.engine.journal import Journal, Mark
from streamvit.engine.plan import (
    Plan,
    PlannedFile,
    check_unchanged,
    digest_of,
    stamp_sources,
    storages_of,
)
from streamvit.errors import Error, ExistsError, UsageError
from streamvit.io.files import files_of
from streamvit.io.remote import uploads
from streamvit.io.remote.paths import RemotePath
from streamvit.io.remote.uploads import Upload, afresh


@dataclass(frozen=True)
class _Attempt:
    """The uploads of one plan. It is stored under the plan's digest."""

    maker: str  # It names their journals, and is in the metadata of the objects that they become.
    ids: Mapping[str, str]  # By the name of each file.


@dataclass(frozen=True)
class BucketDestination(Destination):
    path: RemotePath
    home: RemotePath  # The folder that its files lie in: the output itself, or else its parent.
    older: Older | None  # None for one file.
    overwrite: bool

    @property
    def _work(self) -> RemotePath:
        name = "" if self.home == self.path else self.path.name
        return afresh(self.home) / f".streamvit-{zlib.crc32(os.fsencode(name)):08x}"

    def present_files(self) -> list[RemotePath]:
        entries = self.older(afresh(self.home)) if self.older else [afresh(self.path)]
        # Beside one file, keys that only start with its name are not in its way.
        return list(
            _files_under(entries) if self.home == self.path else filter(RemotePath.is_file, entries)
        )

    def check(self, plan: Plan) -> None:
        self._replaced(plan, _read(self._work / f"{digest_of(plan, stamp_sources(plan))}.json"))

    def clear_work(self) -> None:
        """`publishing` knows its own objects, so nothing is in its way."""

    @contextmanager
    def publishing(self, plan: Plan) -> Iterator[Journal]:
        stamps = stamp_sources(plan)
        record = self._work / f"{digest_of(plan, stamps)}.json"
        attempt = _read(record)
        self._replaced(plan, attempt)
        if not (attempt and self._is_alive(attempt)):
            attempt = self._begin(plan, record)
        journal = BucketJournal(self._work / attempt.maker, plan, self._uploads(attempt))
        try:
            yield journal
            check_unchanged(stamps)
            if _read(record) != attempt:
                raise journal.uploads[-1].lost()
            self._publish(journal, attempt)
        except BaseException as error:
            # The server may be the cause, and its second failure would say nothing new.
            with suppress(Error):
                if spoils_work(error) or not self._journals(attempt):
                    self._give_up(record, attempt)
                else:
                    say_work_is_kept(error, self._work)
            raise
        self._forget(record, attempt)

    def _uploads(self, attempt: _Attempt) -> list[Upload]:
        return [Upload(self.home / name, id) for name, id in attempt.ids.items()]

    def _is_alive(self, attempt: _Attempt) -> bool:
        """A bucket's rules may abort old uploads."""
        still_open = {upload.id for upload in uploads.open_uploads(self.home)}
        closed = (each for each in self._uploads(attempt) if each.id not in still_open)
        return all(uploads.maker_of(each.path) == attempt.maker for each in closed)

    def _journals(self, attempt: _Attempt) -> list[RemotePath]:
        return [path for path in self._work.iterdir() if path.name.startswith(attempt.maker)]

    def _begin(self, plan: Plan, record: RemotePath) -> _Attempt:
        """Whatever earlier runs have left open would be paid for, and never used."""
        for path in self._work.iterdir():
            if path.suffix == ".json" and (stale := _read(path)):
                self._give_up(path, stale)
            uploads.delete(path)
        paths = {file.name: self.home / file.name for file in plan}
        for upload in [*uploads.open_uploads(self.home)]:
            if upload.path in paths.values():
                upload.abort()
        maker = os.urandom(8).hex()
        attempt = _Attempt(maker, ids := dict[str, str]())
        try:
            for name, path in paths.items():
                ids[name] = Upload.begin(path, maker).id
            uploads.put(record, json.dumps(asdict(attempt)).encode())
        except BaseException:
            with suppress(Error):
                self._give_up(record, attempt)
            raise
        return attempt

    def _give_up(self, record: RemotePath, attempt: _Attempt) -> None:
        for upload in self._uploads(attempt):
            upload.abort()
        self._forget(record, attempt)

    def _forget(self, record: RemotePath, attempt: _Attempt) -> None:
        if _read(record) == attempt:
            uploads.delete(record)
        for path in self._journals(attempt):
            uploads.delete(path)

    def _replaced(self, plan: Plan, attempt: _Attempt | None) -> Sequence[RemotePath]:
        """What publishing would replace, if it may. An attempt's own objects stay."""
        for file in plan:
            check_fits(file)
        paths = self.present_files()
        if attempt:
            paths = [path for path in paths if uploads.maker_of(path) != attempt.maker]
        sources = [file.path for file in files_of(storages_of(plan))]
        if self.home == self.path and str(self.path) in (str(each.parent) for each in sources):
            raise UsageError(f"{self.path} is the source's own folder. Choose another output.")
        for doomed in sorted({*map(str, paths)} & {*map(str, sources)}):
            raise UsageError(
                f"The output would replace {doomed}, which is the source. Choose another."
            )
        if paths and not self.overwrite:
            raise ExistsError(paths[0])
        return paths

    def _publish(self, journal: BucketJournal, attempt: _Attempt) -> None:
        plan, pairs = journal.plan, zip(journal.plan, journal.uploads, strict=True)
        whole = {upload: _tags_of(file, upload, attempt) for file, upload in pairs}
        journal.record(Mark(len(plan)))
        replaced = self._replaced(plan, attempt)
        if len(plan) > 1 or [*map(str, replaced)] != [str(journal.uploads[0].path)]:
            for path in replaced:
                uploads.delete(path)
        for upload, tags in whole.items():
            if tags:
                upload.complete(tags, attempt.maker)


def _files_under(paths: Iterable[RemotePath]) -> Iterator[RemotePath]:
    for path in paths:
        yield from [path] if path.is_file() else _files_under(path.iterdir())


def _read(record: RemotePath) -> _Attempt | None:
    with suppress(ValueError, TypeError):
        attempt = _Attempt(**json.loads(uploads.get(record)))
        if attempt.maker.isalnum():
            return attempt
    return None


def _tags_of(file: PlannedFile, upload: Upload, attempt: _Attempt) -> list[str]:
    """Those of its parts, which must all be there. It has none once it is an object."""
    found, parts = upload.parts(), parts_of(file)
    if not found and uploads.maker_of(upload.path) == attempt.maker:
        return []
    if {n: size for n, (size, _) in found.items()} != dict(enumerate(map(len, parts))):
        upload.abort()  # So that the next run begins again.
        raise upload.lost()
    return [tag for _, (_, tag) in sorted(found.items())]
