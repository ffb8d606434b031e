"""Chain the stages: cast, source dialect, canonical model, target dialect."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from streamvit import stages
from streamvit.dialects.reading import Model, read_model
from streamvit.dialects.writing import advise, target_table, write_model
from streamvit.formats.sources import Source
from streamvit.ledger import Ledger
from streamvit.options import TensorOptions
from streamvit.tensor import Tensor


@dataclass(frozen=True)
class Pipeline:
    model: Model | None  # None where the names stay as they are.
    tensors: Iterator[Tensor]
    ledger: Ledger  # Complete once `tensors` is drained.


def build_pipeline(source: Source, options: TensorOptions) -> Pipeline:
    ledger = Ledger(notes=list(source.notes))
    # Casting first lets the members of a fused group differ in dtype.
    tensors = stages.cast(source.tensors, options.dtype)
    if options.target is None:
        return Pipeline(None, tensors, ledger)

    model = read_model(
        list(tensors),
        source.read_config(),
        ledger,
        heads=options.heads,
        allow_unmapped=options.unmapped != "error",
    )
    table = target_table(model, options.target)
    ledger.notes.extend(advise(model, table))
    tensors = chain(write_model(model, table, ledger), _unmapped(model, options, ledger))
    return Pipeline(model, stages.distinct(tensors), ledger)


def _unmapped(model: Model, options: TensorOptions, ledger: Ledger) -> Iterator[Tensor]:
    for tensor in model.unmapped:
        if options.unmapped == "keep":
            ledger.kept.append(tensor.name)
            yield tensor
        else:
            ledger.drop(tensor, "no rule knows it")
