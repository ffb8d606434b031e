"""A planned conversion, from its source to the place of every byte."""

from dataclasses import dataclass

from streamvit.checkpoint import Checkpoint
from streamvit.dialects.table import Table
from streamvit.engine.budget import MemoryUse
from streamvit.engine.destination import Destination
from streamvit.engine.plan import Plan
from streamvit.ledger import Ledger
from streamvit.options import Options
from streamvit.output import Output, OutputFiles
from streamvit.tensor.device import Device


@dataclass(frozen=True)
class Conversion:
    """All that the headers decide."""

    options: Options
    source: Checkpoint  # As the steps left it, but without its fit.
    read_as: Table | None  # None where no option depends on what the model is.
    output: Output
    files: OutputFiles
    plan: Plan
    ledger: Ledger
    device: Device | None
    started: float
    earlier: MemoryUse  # From before the source was opened.

    @property
    def destination(self) -> Destination:
        return self.output.destination(
            self.files.older, self.options.overwrite, self.source.local_files
        )
