"""Read a batch file: its defaults and jobs, with globs expanded and paths made absolute."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from streamvit.batch.tasks import Task
from streamvit.errors import Error, UsageError, choose
from streamvit.formats.registry import SUFFIXES
from streamvit.io.remote.addresses import parse_address
from streamvit.io.remote.paths import Location
from streamvit.io.remote.secrets import is_address, without_secrets
from streamvit.io.toml_documents import mistakes_in, read_toml
from streamvit.options import OPTIONS
from streamvit.sizes import MIB, parse_size

MOST_JOBS = 100_000
_MOST_BYTES = 4 * MIB
_LONGEST_LINE = 4096  # A signed address is long.

# The types that each key takes.
_KEYS: dict[str, tuple[type, ...]] = {
    "source": (str,),
    "output": (str,),
    **{name.replace("_", "-"): option.value.types for name, option in OPTIONS.items()},
}
_PATHS = {"source", "output", *(name for name, each in OPTIONS.items() if each.value.is_path)}
_WORDS = {
    str: "a text",
    bool: "true or false",
    int: "a number",
    float: "a fraction",
    list: "a list",
    dict: "a table",
}
_WILDCARD = re.compile(r"[*?[]")


def read_tasks(
    path: Path, written: Iterable[str], *, max_memory: int | None, dry_run: bool
) -> list[Task]:
    """Read a batch file. A mistake in one job fails that job, and any other refuses the file.

    Globs pass over the outputs that earlier runs have `written`.
    """
    document, _ = read_toml(path, _MOST_BYTES, _LONGEST_LINE, str(path))
    folder = path.absolute().parent
    with mistakes_in(str(path)):
        defaults, tables = _sections(document)
    ceiling = max_memory or defaults.get("max_memory")
    ceiling = None if ceiling is None else parse_size("max-memory", ceiling)

    tasks: list[Task] = []
    own = {_real(_absolute(each, folder)) for each in written}
    for position, table in enumerate(tables, start=1):
        try:
            options = defaults | {"max_memory": ceiling} | _options(table)
            options["max_memory"] = _lower(options["max_memory"], ceiling)
            options["dry_run"] = dry_run or options.get("dry_run", False)
            tasks += _expanded(options, folder, own)
        except Error as error:
            given = {**defaults, **table}
            source, output = (
                without_secrets(str(given.get(key, ""))) for key in ("source", "output")
            )
            tasks.append(Task(0, source, output, {}, f"In job {position} of {path}: {error}"))
        if len(tasks) > MOST_JOBS:
            raise UsageError(
                f"{path} has more than {MOST_JOBS:,} jobs. Divide it into several files."
            )
    return [replace(task, number=n) for n, task in enumerate(_apart(tasks))]


def _sections(document: Mapping[str, Any]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    if unknown := document.keys() - {"defaults", "job"}:
        raise UsageError(f"{min(unknown)!r} has no place here. There are [defaults], and [[job]]s.")
    defaults, tables = document.get("defaults", {}), document.get("job")
    if not (tables and isinstance(tables, list) and all(isinstance(t, dict) for t in tables)):
        raise UsageError("it has no jobs. Start each with [[job]], in double brackets.")
    if not isinstance(defaults, dict):
        raise UsageError("the defaults must be one table. Start it with [defaults].")
    return _options(defaults), tables


def _options(table: Mapping[str, Any]) -> dict[str, Any]:
    """Check a table's options, and return them under their keywords in Python."""
    options = {}
    for key, value in table.items():
        spelled = key.removeprefix("--").replace("_", "-")
        if spelled in ("json", "quiet"):
            raise UsageError(f"--{spelled} is for the whole batch. Give it on the command line.")
        types = _KEYS[name := choose("key", spelled, _KEYS)]
        if type(value) not in types:
            raise UsageError(
                f"{key} takes {' or '.join(map(_WORDS.__getitem__, types))}. Correct it."
            )
        if (keyword := name.replace("-", "_")) in options:
            raise UsageError(f"{name} is there twice, in two spellings. Keep one.")
        options[keyword] = value
    return options


def _lower(own: int | str | None, ceiling: int | None) -> int | None:
    return None if own is None else min(filter(None, [parse_size("max-memory", own), ceiling]))


def _expanded(options: Mapping[str, Any], folder: Path, own: Set[Path]) -> Iterator[Task]:
    for key in ("source", "output"):
        if not options.get(key):
            raise UsageError(f"It has no {key}. Add one.")
    pattern, template = options["source"], options["output"]
    matches = _matches(pattern, folder, own)
    if matches and len(matches) > 1 and "{stem}" not in template:
        raise UsageError(f"Its source has {len(matches):,} matches. Put {{stem}} in its output.")
    for source in matches or [pattern]:
        output = template.replace("{stem}", _stem(source, folder))
        keywords = {**options, "source": source, "output": output}
        for key in keywords.keys() & _PATHS:
            keywords[key] = _from_folder(keywords[key], folder)
        yield Task(0, without_secrets(source), without_secrets(output), keywords)


def _from_folder(given: object, folder: Path) -> object:
    if isinstance(given, list):
        return [_from_folder(each, folder) for each in given]
    is_path = isinstance(given, str) and given and not is_address(given)
    return _absolute(str(given), folder) if is_path else given


def _absolute(text: str, folder: Path) -> str:
    return os.path.join(folder, os.path.expanduser(text))


def _matches(pattern: str, folder: Path, own: Set[Path]) -> list[str] | None:
    """List what a glob matches. None if it is no glob, as a name that exists never is."""
    wildcard = _WILDCARD.search(pattern)
    if not wildcard or pattern.lstrip().lower().startswith(("http://", "https://")):
        return None
    if is_address(pattern):
        base = pattern[: wildcard.start()].rpartition("/")[0]
        paths: Iterator[Location] = parse_address(base).glob(pattern[len(base) :].strip("/"))
        found: Iterator[str] = map(str, paths)
    elif os.path.lexists(_absolute(pattern, folder)):
        return None
    else:
        found = glob.iglob(os.path.expanduser(pattern), root_dir=folder, recursive=True)
        real = ((each, _real(_absolute(each, folder))) for each in found)
        found = (each for each, path in real if own.isdisjoint([path, *path.parents]))
    if matches := sorted(islice(found, MOST_JOBS + 1)):
        return matches
    raise UsageError(
        f"Nothing matches {without_secrets(pattern)!r}. Paths start from the file's folder."
    )


def _stem(source: str, folder: Path) -> str:
    """Return a source's name without its suffix. A folder, such as llava-1.5, has none."""
    path = Path(without_secrets(source))
    if is_address(source):
        return path.stem if path.suffix.lower() in SUFFIXES else path.name
    return Path(os.path.abspath(folder / path)).name if os.path.isdir(folder / path) else path.stem


def _apart(tasks: Sequence[Task]) -> Iterator[Task]:
    """Fail the jobs that have the same output, and those that read another's."""
    sound = {place: task for place, task in enumerate(tasks) if not task.mistake}
    sources, outputs = (
        {place: _real(task.keywords[key]) for place, task in sound.items()}
        for key in ("source", "output")
    )
    writers: dict[Path, list[int]] = {}
    for place in sound:
        writers.setdefault(outputs[place], []).append(place)

    def mistake(place: int) -> str | None:
        for path in (outputs[place], *outputs[place].parents):
            if rivals := set(writers.get(path, ())[:2]) - {place}:
                rival = tasks[min(rivals)]
                return (
                    f"The job of {rival.source} writes {rival.output} too. Choose another output."
                )
        if rivals := set(writers.get(sources[place], ())) - {place}:
            return (
                f"Its source is the output for {tasks[min(rivals)].source}, and all jobs are "
                "planned before any runs. Move it to a second batch file."
            )
        return None

    for place, task in enumerate(tasks):
        yield replace(task, mistake=task.mistake or mistake(place))


def _real(text: str) -> Path:
    return Path(text if is_address(text) or "\0" in text else os.path.realpath(text))
