"""Keep an output from replacing what must not be lost: an input of its job, or an adapter."""

import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from streamvit.checkpoint.older import adapter_in, is_adapter
from streamvit.engine.plan import Plan, PlannedFile, storages_of, tensors_of
from streamvit.errors import Error, UsageError
from streamvit.io import documents
from streamvit.io.files import File, FileBytes, files_of
from streamvit.io.remote.paths import Location
from streamvit.output.inputs import Inputs
from streamvit.tensor.arrays import Strided
from streamvit.tensor.equality import are_equal


@dataclass(frozen=True)
class DataGuard:
    home: Location  # The folder that the output's files lie in.
    is_folder: bool  # Is that the output itself?
    local_files: Sequence[Path]  # Of the source.
    inputs: Inputs

    def check_replacing(self, plan: Plan, entries: Sequence[Location]) -> None:
        if self.is_folder:
            self._check_folder(plan)
        if entries:
            files = [file for entry in entries for file in _with_contents(entry)]
            self._check_inputs(files)
            self._check_adapters(plan, files)

    def _check_folder(self, plan: Plan) -> None:
        read: Iterable[Location] = self.local_files
        if not isinstance(self.home, Path):
            read = (file.path for file in files_of(storages_of(plan)))
        if _identity(self.home) in map(_identity, {path.parent for path in read}):
            raise UsageError(f"{self.home} is the source's own folder. Choose another output.")

    def _check_inputs(self, doomed: Sequence[Location]) -> None:
        read = set(map(_identity, self.inputs.paths))
        if path := next((path for path in doomed if _identity(path) in read), None):
            raise UsageError(
                f"The output would replace {path}, which is the source or another input of this "
                "run. Choose another output."
            )

    def _check_adapters(self, plan: Plan, doomed: Sequence[Location]) -> None:
        """Refuse to replace an adapter by other bytes: it is often a training run's only copy."""
        present = doomed if not self.is_folder else [*self.home.iterdir(), *doomed]
        names = adapter_in(self.home, {path.name for path in present})
        planned = {str(self.home / file.name): file for file in plan}
        for path in doomed:
            is_lost = is_adapter(path.name) or (self.is_folder and path.name in names)
            if is_lost and path.is_file() and not _holds(path, planned.get(str(path))):
                raise Error(
                    f"{path} is part of an adapter, which streamvit never replaces. Choose another "
                    "output, or move the adapter away first.",
                    kind="exists",
                )

    def check_unchanged(self, plan: Plan) -> None:
        # Weights are checked as they are read, and may lie in very many files.
        weights = (tensor for tensor in tensors_of(plan) if tensor.origins)
        checked = set(files_of(each for tensor in weights for each in tensor.array.storages()))
        for file in self.inputs.files:
            if file not in checked:
                file.check_unchanged()


def _identity(path: Location) -> Hashable:
    """Tell a file from all others, under whichever name or link it is reached."""
    if isinstance(path, Path) and os.path.exists(path):
        status = path.stat()
        return status.st_dev, status.st_ino
    return str(path)


def _with_contents(entry: Location) -> Iterator[Location]:
    yield entry
    if isinstance(entry, Path):  # A bucket has no folders.
        yield from entry.rglob("*")


def _holds(path: Location, planned: PlannedFile | None) -> bool:
    """Does the file have the planned bytes already? Late ones follow from the others."""
    file = File.at(path)
    if planned is None or file.size != planned.size:
        return False
    for offset, literal in planned.literals:
        if documents.load(FileBytes(file, offset, len(literal))) != literal:
            return False
    for each in planned.placements:
        tensor, stored = each.tensor, FileBytes.in_pieces(file, each.extents)
        if not are_equal(tensor.array, Strided.in_c_order(stored, tensor.dtype, tensor.shape)):
            return False
    return True
