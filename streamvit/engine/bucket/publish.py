"""How an output appears in a bucket. Its uploads stay open, and so unseen, until all are whole.

S3 changes one object at a time. So where an older checkpoint has several, they are deleted first,
and the new ones then completed, with the index last. For those few requests files are missing, but
old and new ones are never mixed. A run that is killed meanwhile is finished by the next.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import PurePosixPath

from streamvit.engine.bucket.journal import BucketJournal
from streamvit.engine.bucket.parts import check_fits, parts_of
from streamvit.engine.destination import Destination, say_work_is_kept, spoils_work, work_name
from streamvit.engine.journal import Journal
from streamvit.engine.plan import Plan, PlannedFile, Stamps, digest_of, stamp_sources
from streamvit.errors import Error, ExistsError
from streamvit.formats import INDEX_ENDING
from streamvit.io.remote import uploads
from streamvit.io.remote.paths import RemotePath
from streamvit.io.remote.uploads import Upload, afresh


@dataclass(frozen=True)
class _Attempt:
    """The uploads of one plan. It is stored under the plan's digest."""

    maker: str  # It names their journals, and is in the metadata of the objects that they become.
    ids: Mapping[str, str]  # By the name of each file. Empty until all have begun.


@dataclass(frozen=True)
class BucketDestination(Destination):
    path: RemotePath
    home: RemotePath

    @property
    def _work(self) -> RemotePath:
        return afresh(self.home) / work_name("" if self.is_folder else self.path.name)

    def present_files(self) -> list[RemotePath]:
        home = afresh(self.home)
        entries = [home / it.name for it in self.older(home)] if self.older else [afresh(self.path)]
        # Beside one file, keys that only start with its name are not in its way.
        return [*(_files_under(entries) if self.is_folder else filter(RemotePath.is_file, entries))]

    def check(self, plan: Plan) -> None:
        self._replaced(plan, self._resumable(plan, self._record(plan, stamp_sources(plan))))

    def clear_work(self) -> None:
        """Do nothing, since `publishing` knows its own objects."""

    @contextmanager
    def publishing(self, plan: Plan) -> Iterator[Journal]:
        stamps = stamp_sources(plan)
        record = self._record(plan, stamps)
        attempt = self._resumable(plan, record)
        self._replaced(plan, attempt)
        attempt = attempt or self._begin(plan, record)
        journal = BucketJournal(self._work / attempt.maker, plan, self._uploads(attempt))
        try:
            yield journal
            self._check_sources(plan, stamps)
            if _read(record) != attempt:
                raise journal.uploads[-1].lost()
            self._publish(journal, attempt)
        except BaseException as error:
            # The server may be the cause, and its second failure would say nothing new.
            with suppress(Error):
                if spoils_work(error) or _read(record) != attempt or not self._journals(attempt):
                    self._give_up(record, attempt)
                else:
                    say_work_is_kept(error, self._work)
            raise
        self._forget(record, attempt)

    def _uploads(self, attempt: _Attempt) -> list[Upload]:
        return [Upload(self.home / name, id) for name, id in attempt.ids.items()]

    def _record(self, plan: Plan, stamps: Stamps) -> RemotePath:
        return self._work / f"{digest_of(plan, stamps, with_tools=True)}.json"

    def _resumable(self, plan: Plan, record: RemotePath) -> _Attempt | None:
        """Find an earlier attempt whose uploads still stand. A bucket may abort old ones."""
        attempt = _read(record)
        if not attempt or [*attempt.ids] != [file.name for file in plan]:
            return None
        if not all(attempt.ids.values()):
            return None
        closed = (each for each in self._uploads(attempt) if not each.is_open())
        return attempt if all(uploads.maker_of(it.path) == attempt.maker for it in closed) else None

    def _journals(self, attempt: _Attempt) -> list[RemotePath]:
        return [path for path in self._work.iterdir() if path.name.startswith(attempt.maker)]

    def _begin(self, plan: Plan, record: RemotePath) -> _Attempt:
        self._clear_others(None)
        maker, ids = os.urandom(8).hex(), {file.name: "" for file in plan}
        attempt = _Attempt(maker, ids)
        # So that a kill leaves no upload that nothing names. Some servers would make a second
        # write to the record's own key wait.
        notice = self._work / f"{maker}.json"
        try:
            _write(notice, attempt)
            for name in ids:
                ids[name] = Upload.begin(self.home / name, maker).id
            _write(record, attempt)
            uploads.delete(notice)
            self._clear_others(record)  # Of two runs that start together, one at most goes on.
        except BaseException:
            with suppress(Error):
                self._give_up(record, attempt)
            raise
        return attempt

    def _clear_others(self, own: RemotePath | None) -> None:
        """Abort what earlier runs have left open, which would be paid for and never used."""
        for path in self._work.iterdir():
            if own is None or path.name != own.name:
                if path.suffix == ".json" and (stale := _read(path)):
                    self._give_up(path, stale)
                uploads.delete(path)

    def _give_up(self, record: RemotePath, attempt: _Attempt) -> None:
        for upload in self._uploads(attempt):
            # S3 does not say who began an upload, so without its id only its key is known.
            for each in [upload] if upload.id else list(uploads.uploads_to(upload.path)):
                each.abort()
        self._forget(record, attempt)

    def _forget(self, record: RemotePath, attempt: _Attempt) -> None:
        if (stored := _read(record)) and stored.maker == attempt.maker:
            uploads.delete(record)
        for path in self._journals(attempt):
            uploads.delete(path)

    def _replaced(self, plan: Plan, attempt: _Attempt | None) -> Sequence[RemotePath]:
        """List what publishing would replace, or refuse it. An attempt's own objects stay."""
        for file in plan:
            check_fits(file)
        home = afresh(self.home)
        planned = {str(path): path for path in (home / file.name for file in plan)}
        found = {str(path): path for path in self.present_files()}
        # A folder within may be no part of the older checkpoint.
        found |= {key: it for key, it in planned.items() if it.parent != home and it.is_file()}
        paths = [
            it for it in found.values() if not attempt or uploads.maker_of(it) != attempt.maker
        ]
        if len(paths) < len(found):  # The older ones are gone, and what is left was never theirs.
            paths = [path for path in paths if str(path) in planned]
        self.guard.check_replacing(plan, paths)
        if paths and not self.overwrite:
            raise ExistsError(paths[0])
        return paths

    def _publish(self, journal: BucketJournal, attempt: _Attempt) -> None:
        plan, pairs = journal.plan, zip(journal.plan, journal.uploads, strict=True)
        whole = {upload: _tags_of(file, upload, attempt) for file, upload in pairs}
        journal.record_whole()
        replaced = self._replaced(plan, attempt)
        if len(plan) > 1 or [*map(str, replaced)] != [str(journal.uploads[0].path)]:
            # The weights go last, since by them the next run would know the older side files.
            in_order = sorted(replaced, key=lambda it: it.name.endswith(INDEX_ENDING))
            for path in reversed(in_order):
                uploads.delete(path)
        for upload, tags in whole.items():
            if tags:
                upload.complete(tags, attempt.maker)


def _files_under(paths: Iterable[RemotePath]) -> Iterator[RemotePath]:
    for path in paths:
        yield from [path] if path.is_file() else _files_under(path.iterdir())


def _write(record: RemotePath, attempt: _Attempt) -> None:
    uploads.put(record, json.dumps(asdict(attempt)).encode())


def _read(record: RemotePath) -> _Attempt | None:
    """Read an attempt's record. None if it is not ours, whose names might lead anywhere."""
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        attempt = _Attempt(**json.loads(uploads.get(record)))
        paths = [PurePosixPath(name) for name in attempt.ids]
        are_inside = all(it.name and not it.root and ".." not in it.parts for it in paths)
        are_ids = all(isinstance(id, str) for id in attempt.ids.values())
        if attempt.maker.isalnum() and are_inside and are_ids:
            return attempt
    return None


def _tags_of(file: PlannedFile, upload: Upload, attempt: _Attempt) -> list[str]:
    """List the tags of an upload's parts, which must all be there until it is an object."""
    found, parts = upload.parts(), parts_of(file)
    if not found and uploads.maker_of(upload.path) == attempt.maker:
        return []
    if {n: size for n, (size, _) in found.items()} != dict(enumerate(map(len, parts))):
        upload.abort()  # So that the next run begins again.
        raise upload.lost()
    return [tag for _, (_, tag) in sorted(found.items())]
