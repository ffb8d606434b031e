"""The targets: what a runtime needs beyond the names and layouts of its dialect's table."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from streamvit.checkpoint import Checkpoint
from streamvit.formats import FileFormat
from streamvit.ledger import Ledger
from streamvit.options import Options
from streamvit.output import Output, OutputFiles, choose_output
from streamvit.tensor import Tensor
from streamvit.tensor.dtypes import DType


@dataclass(frozen=True)
class Target:
    """The last two things that happen to a checkpoint, and what the steps must know for them."""

    # Adds the last stage to `translated`: the one cast, or quantizing.
    finish: Callable[[Checkpoint, Options, Ledger], Checkpoint]
    # Puts the finished tensors into files, with all that goes beside them.
    lay_out: Callable[[Checkpoint, Sequence[Tensor], Output, Options, Ledger], OutputFiles]
    # Tells from the output's name what it is to be, or refuses that name.
    choose_output: Callable[[str, Options], Output] = choose_output
    runtime: str = ""  # The value of that key in the tables that it is for.
    schemes: Collection[str] = ()  # What --quantize takes.
    format: FileFormat | None = None  # Its own, of which an output implies it.
    precision: DType | None = None  # For arithmetic, if `finish` gives each tensor a type.
    ties_heads: bool = False  # Its loader takes the embedding for a tied head that is absent.
    keeps_unmapped: bool = True  # Its loader passes over tensors that it does not know.
