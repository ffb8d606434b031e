"""The target of every dialect whose table says it all, and of names that stay as they are."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from streamvit.checkpoint import Checkpoint
from streamvit.dialects.configs import Config
from streamvit.ledger import Ledger
from streamvit.options import Options
from streamvit.output import Output, OutputFiles
from streamvit.targets import Target, traits
from streamvit.targets.advice import advise
from streamvit.targets.beside import Beside, files_beside
from streamvit.targets.plain.configs import configs_for
from streamvit.targets.plain.weights import lay_out_weights
from streamvit.tensor import Tensor, stages


def cast(checkpoint: Checkpoint, options: Options, ledger: Ledger) -> Checkpoint:
    """Cast the floats to the dtype of the options or of the dialect, if either has one."""
    floats = stages.cast(checkpoint.translated, options.dtype_for(checkpoint.target))
    return replace(checkpoint, translated=floats)


def lay_out(
    checkpoint: Checkpoint,
    tensors: Sequence[Tensor],
    output: Output,
    options: Options,
    ledger: Ledger,
    adapt: Callable[[Config], Config] = dict,
) -> OutputFiles:
    """Lay out the weights, and in a folder its side files. config.json passes through `adapt`."""
    fit, side = checkpoint.fit, checkpoint.side_files
    if output.has_shards:
        stored = options.scheme.config(tensors) if options.scheme else {}
        wanted = configs_for(checkpoint, options, ledger, lambda given: {**adapt(given), **stored})
    else:
        if options.config and fit is None:
            ledger.warn("--config does nothing without a --target, or a folder to write it to.")
        advise(fit, options, ledger)
        wanted = Beside(roles=frozenset(), reason="only a folder of shards has a place for it")
    beside = files_beside(wanted, checkpoint, ledger)
    traits.omit_keys(side, ledger)
    files = lay_out_weights(tensors, beside, wanted.weights_stem, output, fit, options, ledger)
    return replace(files, as_loaded=traits.in_planned_files(beside, side))


TARGET = Target(cast, lay_out)
