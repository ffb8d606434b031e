"""Compare an output with its source as two models, and not with the plan that made it.

A comparison with the plan shares every mistake of the plan. Here the output is opened as any source
is, with its own config, and both sides are brought into canonical form.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod, sqrt

from streamvit.checkpoint import Checkpoint
from streamvit.checkpoint.documents import documents_of
from streamvit.checkpoint.side_files import SideFiles
from streamvit.checkpoint.source import open_source
from streamvit.dialects.detect import Hints, detect_model
from streamvit.dialects.fit import Fit
from streamvit.dialects.read import Detected, read
from streamvit.engine.budget import choose_budget
from streamvit.engine.loop import OnProgress, fill
from streamvit.engine.sinks.comparison import Deviation, RoundingSink, Tolerance
from streamvit.errors import Error, ExternalError, listing
from streamvit.io import system
from streamvit.ledger import Ledger
from streamvit.models.model import within
from streamvit.models.rope import INTERLEAVED
from streamvit.options import Options
from streamvit.output.conversion import Conversion
from streamvit.quantization.floats import in_floats
from streamvit.steps.detect import detect
from streamvit.steps.gguf_source import tables_in_architecture
from streamvit.steps.translate import canonical
from streamvit.targets import traits
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import Array, Cast
from streamvit.tensor.dtypes import DType

# The most that rounding to each type changes a value by: as a share of it, and near zero.
_ROUNDING = {DType.BFLOAT16: (2**-8, 0.0), DType.FLOAT16: (2**-11, 2**-25)}
_OF_FLOAT32 = 2**-23, 0.0
# The error of a block is at most about this many steps of its type, against its typical value.
# Its scale is a float16, so values near zero have an error of their own.
_STEPS, _NEAR_ZERO = 6, 1e-4


def faults_of(conversion: Conversion, written: Checkpoint, on_progress: OnProgress) -> list[str]:
    """Describe how the two models differ. `written` has the plan's tensors, bit for bit."""
    fit = detect(conversion.source, conversion.options, Ledger()).fit
    try:
        output = _as_a_source(conversion, written)
        sides = conversion.source.side_files, output.side_files
        faults = list(traits.differences(*sides, fit, conversion.ledger))
        if fit and not fit.keeps_names:
            faults += _of_tensors(conversion, fit, output, on_progress)
    except ExternalError:
        raise
    except Error as error:
        return [f"The output cannot be read as a model. {error}"]
    return faults


def _as_a_source(conversion: Conversion, written: Checkpoint) -> Checkpoint:
    """Open the output as its loader finds it: with its config, and in the files that it takes."""
    if not conversion.files.as_loaded.config:
        return replace(written, side_files=SideFiles())
    return written if conversion.output.is_folder else open_source(written.files[0], None, Ledger())


def _of_tensors(
    conversion: Conversion, fit: Fit, stored: Checkpoint, on_progress: OnProgress
) -> Iterator[str]:
    options, scratch = conversion.options, Ledger()
    output = (options.quantize and in_floats(stored, DType.FLOAT32, scratch)) or stored
    detected = _detected(output, fit, options)
    found = {each.name: each for each in read(output.tensors, detected, [], scratch)}
    asked_for = canonical(conversion.source, fit, options, [], scratch)
    expected, scope = {each.name: each for each in asked_for if each.nbytes}, fit.model.family.stack
    if part := conversion.files.scope:
        expected, found, scope = within(part, expected), within(part, found) or found, ""

    if detected.model.facts.get(f"{detected.model.family.stack}tied") and not fit.is_tied:
        yield "The output ties the head to the embedding, and the source has a head of its own."
    if "missing-head" in detected.remarks.doubts.values():
        yield "The output has no head, and its config does not tie one to the embedding."
    if fit.is_tied and f"{scope}head" not in found:
        del expected[f"{scope}head"]
    shapes = {name: each.shape for name, each in found.items()}
    if names := listing(name for name, each in expected.items() if shapes.get(name) != each.shape):
        yield f"Read as a model, the output lacks {names}, or has another shape for it."
        return
    pairs = [(each, found[name]) for name, each in expected.items()]
    if names := listing(_apart(pairs, stored, output, conversion, on_progress)):
        yield f"Read as a model, the output differs in {names} by more than its type's rounding."


def _detected(output: Checkpoint, fit: Fit, options: Options) -> Detected:
    """Read the output's model. Without a config, it has the settings that it was made for."""
    documents, config = documents_of(output, Ledger()), None
    with suppress(Error):  # A GGUF may have a rotary scaling that no config is known to give.
        config = documents.translated()
    if not config:
        facts = {**fit.table.facts, **fit.model.facts}
        own = {fact: each for fact, each in facts.items() if not fact.endswith(INTERLEAVED)}
        model = replace(fit.model, facts=own)
        return replace(
            fit.source, table=fit.table, prefix="", model=model, ties=(), remarks=Ledger()
        )
    tables = tables_in_architecture(output, options.catalogue[fit.table.dialect].tables)
    return detect_model(output.tensors, tables or [fit.table], Hints(documents))


def _apart(
    pairs: Sequence[tuple[Tensor, Tensor]],
    stored: Checkpoint,
    output: Checkpoint,
    conversion: Conversion,
    on_progress: OnProgress,
) -> Iterator[str]:
    """Name the tensors that differ by more than rounding. `output` is `stored`, dequantized."""
    # What went from one file to the other as it was, or only cast, has been compared already.
    planned = {tensor.name: _uncast(tensor.array) for tensor in conversion.ledger.written}
    made_from = {id(tensor.array): planned[tensor.name] for tensor in stored.tensors}
    pairs = [
        pair for pair in pairs if made_from.get(id(pair[1].array)) is not _uncast(pair[0].array)
    ]
    deviations = _measure(pairs, conversion, on_progress) if pairs else {}

    dtypes = {each.origin: each.dtype for each in output.tensors if id(each.array) in made_from}
    scheme = conversion.options.scheme
    for number, (_, tensor) in enumerate(pairs):
        if dtype := dtypes.get(tensor.origin):
            share, floor = _ROUNDING.get(dtype, _OF_FLOAT32)
            floor += share * bool(tensor.changed)  # Where a dialect adds 1, the sum was rounded.
        else:
            share, floor = _STEPS / 2 ** (scheme.bits if scheme else 0), _NEAR_ZERO
        found, count = deviations[number], prod(tensor.shape)
        if sqrt(found.squared_error) > share * sqrt(found.squares) + floor * sqrt(count):
            yield tensor.name


def _uncast(array: Array) -> Array:
    return _uncast(array.array) if isinstance(array, Cast) else array


def _measure(
    pairs: Sequence[tuple[Tensor, Tensor]], conversion: Conversion, on_progress: OnProgress
) -> Mapping[int, Deviation]:
    options = conversion.options
    ours, theirs = ([pair[side] for pair in pairs] for side in (0, 1))
    system.return_free_memory()
    limits = options.max_memory, options.threads, conversion.earlier
    budget = choose_budget(*limits, ours, theirs, is_admitted=True)
    fill(sink := RoundingSink(ours, theirs, Tolerance(), budget), budget, on_progress)
    return sink.deviations
