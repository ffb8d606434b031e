"""All that a job reads. None of it may change midway, be replaced, or come in by a stray link."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from streamvit.checkpoint import Checkpoint, links, side_files
from streamvit.checkpoint.source import open_source
from streamvit.errors import Error
from streamvit.formats import Files
from streamvit.io.files import File, files_of, watching
from streamvit.io.remote.paths import Location
from streamvit.ledger import Ledger
from streamvit.options import Options
from streamvit.tensor import Tensor


@dataclass(frozen=True)
class Inputs:
    files: Collection[File] = ()  # Those that decided the output, as they were then.
    paths: Collection[Location] = ()  # Theirs, and those of every other file of the same models.


def inputs_of(
    opened: Mapping[Location, File],
    source: Checkpoint,
    beside: Files,
    options: Options,
    ledger: Ledger,
) -> Inputs:
    """Collect a job's inputs. `opened` has the files that were opened while it was planned."""
    folders = _model_folders(opened, source, options)
    _doubt_links(opened, folders, beside, options, ledger)
    if options.recipe:  # It was read with the options.
        opened = {**opened, options.recipe.file.path: options.recipe.file}
    paths = [
        *opened,
        *source.local_files,
        *(path for each in folders for path in _side_files(each)),
    ]
    if options.like:
        paths += _files_of_checkpoint(options.like)
    return Inputs(list(opened.values()), paths)


def _model_folders(
    opened: Collection[Location], source: Checkpoint, options: Options
) -> set[Location]:
    """List the folders that side files come from. A lone file's counts if its config was read."""
    folders = {source.side_files.folder} if source.side_files.folder else set()
    for path in filter(None, (options.config, *options.lora, *options.add)):
        if path.is_dir():
            folders.add(path)
        elif any(path.parent.absolute() / name in opened for name in side_files.CONFIGS):
            folders.add(path.parent)
    return {folder.absolute() for folder in folders}


def _side_files(folder: Location) -> list[Location]:
    entries = side_files.SideFiles(folder).entries
    return [path for name, path in entries.items() if side_files.role_of(name)]


def _files_of_checkpoint(path: Location) -> list[Location]:
    # What is wrong with it is said once the output is held against it.
    with watching() as opened, suppress(Error):
        folder = open_source(path, None, Ledger()).side_files.folder
        return [*opened, *(_side_files(folder) if folder else ())]
    return []


def _doubt_links(
    opened: Collection[Location],
    folders: Collection[Location],
    beside: Files,
    options: Options,
    ledger: Ledger,
) -> None:
    """Stop at a side file that is a link out of its folder, if any output would have its content.

    Weights may be links to anywhere, since only a file that is a checkpoint gets through as one.
    """
    named = options.config and options.config.absolute()
    copied = {file.path for file in _files_in(beside)}
    for path in opened:
        is_text = side_files.role_of(path.name) or path.suffix in (".jinja", ".py")
        is_side_file = is_text or path in copied
        if is_side_file and path != named and links.leads_out(path, _home_of(path, folders)):
            ledger.doubt(
                "outside-links",
                f"{path} leads to {os.path.realpath(str(path))}, which is no part of its model's "
                "folder, and might be private. If it is the model's, put a copy in the place of "
                "the link.",
            )


def _files_in(beside: Files) -> Sequence[File]:
    copies = (each for file in beside.values() for each in file if isinstance(each, Tensor))
    return files_of(storage for each in copies for storage in each.array.storages())


def _home_of(path: Location, folders: Collection[Location]) -> Location:
    return next((each for each in _parents(path) if each in folders), path.parent)


def _parents(path: Location) -> Iterator[Location]:
    while path.name:
        yield (path := path.parent)
