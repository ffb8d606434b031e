"""The targets: what a runtime needs beyond the names and layouts of its dialect's table."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from streamvit.checkpoint import Checkpoint
from streamvit.formats import FileFormat
from streamvit.ledger import Ledger
from streamvit.options import Options
from streamvit.output import Output, OutputFiles, choose_output
from streamvit.quantization import Job, Scheme
from streamvit.tensor import Tensor
from streamvit.tensor.dtypes import DType


@dataclass(frozen=True)
class Target:
    """What a runtime needs done to a translated checkpoint, and what the steps must know of it."""

    # Adds the stage to `translated` that gives each float its type, in the one cast.
    cast: Callable[[Checkpoint, Options, Ledger], Checkpoint]
    # Puts the finished tensors into files, with all that goes beside them.
    lay_out: Callable[[Checkpoint, Sequence[Tensor], Output, Options, Ledger], OutputFiles]
    # Tells from the output's name what it is to be, or refuses that name.
    choose_output: Callable[[str, Options], Output] = choose_output
    runtime: str = ""  # The value of that key in the tables that it is for.
    schemes: Mapping[str, Scheme] = field(default_factory=dict)  # By their names in --quantize.
    takes_quantized: Callable[[Tensor], bool] = lambda tensor: False  # The others stay floats.
    format: FileFormat | None = None  # Its own, of which an output implies it.
    precision: DType | None = None  # For arithmetic, if `cast` gives each tensor a type.
    ties_heads: bool = False  # Its loader takes the embedding for a tied head that is absent.
    keeps_unmapped: bool = True  # Its loader passes over tensors that it does not know.

    def finish(self, checkpoint: Checkpoint, options: Options, ledger: Ledger) -> Checkpoint:
        """Add the last stages to `translated`: the cast, any quantizing, and the ledger's."""
        checkpoint = self.cast(checkpoint, options, ledger)
        tensors = checkpoint.translated

        def wants(tensor: Tensor) -> bool:
            return self.takes_quantized(tensor) and tensor.name not in ledger.kept_unmapped

        if (scheme := options.scheme) and scheme.quantize:
            tensors = scheme.quantize(tensors, Job(checkpoint, wants, ledger, options.ggml))
        return replace(checkpoint, translated=ledger.account(tensors))
