"""The ledger of a batch: a JSON object to a line, each on one output. A torn line is ignored."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

from streamvit import __version__
from streamvit.errors import Error, explaining
from streamvit.io.system import sync_file, try_lock

_VERSION = 2

FileStamps = Mapping[str, str]  # Each file's size and time of modification.


@dataclass(frozen=True)
class Record:
    """What an output was made from, and what it was like when it was last finished."""

    plan: str = ""  # Its digest.
    files: FileStamps = field(default_factory=dict)
    is_started: bool = False  # Once more since, so it may have been published unrecorded.
    release: str = __version__  # That wrote it, or found it right. The first did not say.
    version: int = _VERSION  # Of the line.


def path_beside(jobs: Path) -> Path:
    return jobs.with_name(f"{jobs.name}.ledger")


def key_of(output: str) -> str:
    return os.path.normpath(output)


def read_records(path: Path) -> dict[str, Record]:
    records: dict[str, Record] = {}
    with explaining(f"read {path}"), suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            match _parsed(line):
                case {"version": int(version)} if version > _VERSION:
                    raise Error(f"{path} is from a later streamvit. Upgrade, or delete that file.")
                case {"output": str(output), "plan": str(plan), "files": dict(files)} as entry:
                    version, release = entry.get("version", 1), str(entry.get("release", ""))
                    records[output] = Record(plan, files, version=version, release=release)
                case {"output": str(output), "started": bool(started)}:
                    records[output] = replace(records.get(output, Record()), is_started=started)
    return records


def _parsed(line: bytes) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(line)


@dataclass(frozen=True)
class Recorder:
    path: Path
    file: BinaryIO

    def start(self, outputs: Sequence[str]) -> None:
        self._append([{"output": key_of(output), "started": True} for output in outputs])

    def give_up(self, output: str) -> None:
        self._append([{"output": key_of(output), "started": False}])

    def finish(self, output: str, record: Record) -> None:
        made = {"plan": record.plan, "files": record.files, "release": record.release}
        self._append([{"output": key_of(output), **made}])

    def _append(self, entries: Sequence[Mapping[str, Any]]) -> None:
        lines = "".join(json.dumps({"version": _VERSION, **entry}) + "\n" for entry in entries)
        with explaining(f"write {self.path}"):
            end = self.file.seek(0, os.SEEK_END)
            is_torn = end > 0 and os.pread(self.file.fileno(), 1, end - 1) != b"\n"
            self.file.write(b"\n" * is_torn + lines.encode())
            sync_file(self.file.fileno())


@contextmanager
def recording(path: Path) -> Iterator[Recorder]:
    with explaining(f"write {path}"):
        file = path.open("a+b", buffering=0)
    with file:
        if not try_lock(file.fileno()):
            raise Error(
                f"Another run of this batch holds {path}. Wait for it to end.", kind="exists"
            )
        yield Recorder(path, file)
