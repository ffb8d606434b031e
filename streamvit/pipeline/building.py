"""Chain the stages: the user's edits, source dialect, canonical model, target dialect, cast."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from streamvit import frames, stages
from streamvit.dialects import positions
from streamvit.dialects.catalogue import Dialect
from streamvit.dialects.configs import Config
from streamvit.dialects.fitting import fit_target
from streamvit.dialects.model import Model
from streamvit.dialects.reading import Hints, Reading, read_model
from streamvit.dialects.rules import Aside, Constant, Rule, Table
from streamvit.dialects.writing import rearrange, write_model
from streamvit.dtypes import DType
from streamvit.errors import Error
from streamvit.options import TensorOptions
from streamvit.pipeline import quantisation, renaming
from streamvit.pipeline.ledger import Ledger
from streamvit.tensor import Tensor


@dataclass(frozen=True)
class Translation:
    """A model as it was read, and as it is written."""

    reading: Reading
    table: Table
    model: Model
    keeps_names: bool

    def find(self, name: str) -> tuple[Rule | Constant | Aside, int | None] | None:
        """The entry for a name of the output."""
        unwrap = self.reading.recognition.unwrap
        return self.table.by_name.find(unwrap(name) if self.keeps_names else name)


@dataclass(frozen=True)
class Pipeline:
    tensors: Sequence[Tensor]
    ledger: Ledger
    translation: Translation | None  # None where nothing depends on what the model is.

    @property
    def generated(self) -> dict[str, str]:
        return {tensor.name: tensor.generated for tensor in self.tensors if tensor.generated}

    @property
    def changed(self) -> dict[str, str]:
        return {tensor.name: tensor.changed for tensor in self.tensors if tensor.changed}


def build_pipeline(
    source: Sequence[Tensor],
    read_config: Callable[[], Config],
    options: TensorOptions,
    *,
    needs_model: bool = False,
) -> Pipeline:
    ledger = Ledger()
    tensors = renaming.choose_tensors(source, options.only, options.drop, ledger)
    tensors = renaming.rename(tensors, options.rename)
    layers = (
        quantisation.find_layers(tensors, read_config) if options.target or options.dtype else []
    )
    if options.dtype:
        ledger.notes.extend(quantisation.check_cast(layers, options.dtype))
    # Widening comes before any arithmetic, and rounding after it.
    tensors = list(stages.cast(tensors, options.dtype if options.dtype is DType.FLOAT32 else None))
    tensors = list(frames.fit_frames(tensors, options.frames, options.inflate))

    translation = None
    if options.target:
        config = read_config()
        with quantisation.explaining_misfit(layers):
            reading = _read(tensors, config, options)
            translation = _translate(reading, options.target, options, ledger)
            tensors = list(stages.distinct(_write(translation, options, ledger)))
        quantisation.check_written(layers, tensors)
    elif needs_model or options.image_size:
        reading = _read(tensors, read_config(), options)
        model = _resize(reading.model, reading.table, options)
        translation = Translation(reading, reading.table, model, keeps_names=True)
        tensors = _with_new_positions(tensors, translation)
    elif options.recipe or options.source or options.grid:
        raise Error(
            "--recipe, --source and --grid say how to read a model, and without --target the names "
            "stay as they are. Add a --target, which may be the recipe's own name."
        )

    names = translation.model.tensors if translation else {}
    has_frames = any(name.endswith("time.positions") for name in names)
    if options.frames and not (has_frames or any(map(frames.has_frames, tensors))):
        raise Error(
            "--frames finds no temporal_embed or prompt_embed to resize. To generate the temporal "
            "weights, add --target timesformer."
        )
    return Pipeline(list(stages.cast(tensors, options.output_dtype)), ledger, translation)


def _read(tensors: Sequence[Tensor], config: Config, options: TensorOptions) -> Reading:
    dialects = [options.source] if options.source else options.catalogue.values()
    hints = Hints(
        config,
        options.heads,
        options.grid,
        allow_unmapped=options.unmapped != "error" or not options.target,
        allow_absent_parts=bool(options.only or options.drop),
    )
    return read_model(tensors, [table for each in dialects for table in each.tables], hints)


def _translate(
    reading: Reading, target: Dialect, options: TensorOptions, ledger: Ledger
) -> Translation:
    flags = {"frames": options.frames, "global_pool": options.global_pool}
    settings = {**options.settings, **{name: value for name, value in flags.items() if value}}
    fit = fit_target(reading.model, reading.table, target, settings, options.catalogue)
    for tensor, reason in (*reading.dropped, *fit.dropped):
        ledger.drop(tensor, reason)
    if wrappers := reading.recognition.wrappers(reading.model):
        ledger.notes.append(f"Took {wrappers} off the source's names.")

    model = _resize(fit.model, fit.table, options)
    model = positions.conform(model, reading.table.positions, fit.table)
    return Translation(reading, fit.table, model, keeps_names=False)


def _resize(model: Model, table: Table, options: TensorOptions) -> Model:
    if options.image_size is None:
        return model
    return positions.resize(model, options.image_size, options.resize or table.positions.resize)


def _write(translation: Translation, options: TensorOptions, ledger: Ledger) -> Iterator[Tensor]:
    model, reading = translation.model, translation.reading
    # Casting before fusing lets the members of a group differ in dtype.
    model = model.holding(*stages.cast(model.tensors.values(), options.output_dtype))
    yield from write_model(model, translation.table)
    yield from reading.kept
    for tensor in reading.unmapped:
        if options.unmapped == "keep":
            ledger.kept.append(tensor.name)
            yield tensor
        else:
            ledger.drop(tensor, "no rule knows it")


def _with_new_positions(tensors: Sequence[Tensor], translation: Translation) -> list[Tensor]:
    """The source's tensors, with those that were resized put back in their own layout."""
    before, model = translation.reading.model.tensors, translation.model
    resized = {
        each.origins: each for each in model.tensors.values() if each is not before[each.name]
    }

    def renewed(tensor: Tensor) -> Tensor:
        match tensor.origins in resized and translation.find(tensor.name):
            case (Rule() as rule, _):
                return replace(rearrange(resized[tensor.origins], rule, model), name=tensor.name)
        return tensor

    return [renewed(tensor) for tensor in tensors]
