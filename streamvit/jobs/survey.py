"""What the headers decide before any stage runs: which model it is, and how it will be written."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from streamvit.checkpoint import side_files
from streamvit.checkpoint.source import Source
from streamvit.dialects import parts, settings
from streamvit.dialects.catalogue import built_in, tables_of
from streamvit.dialects.configs import (
    Documents,
    llava_original,
    model_types,
    preprocessing,
    registry,
)
from streamvit.dialects.configs.gguf import reading as gguf
from streamvit.dialects.detect import Hints, candidates_for, detect, naming_the_model, wrappers_of
from streamvit.dialects.fit import Fit, fit_target, holds
from streamvit.dialects.read import Detected
from streamvit.dialects.recognise import WAY_OUT
from streamvit.dialects.table import Table
from streamvit.errors import ConfigError, DamagedError, Error, UsageError, listing
from streamvit.jobs.options import Options
from streamvit.ledger import Ledger
from streamvit.models import positions
from streamvit.models.model import Model
from streamvit.tensor import Tensor

_LAST_LAYERS = ("head.weight", "joined_head.weight", "projection")


def documents_of(source: Source, ledger: Ledger) -> Documents:
    side, processors = source.side_files, {}
    present = {*side.entries, *side.written}
    for name in sorted({preprocessing.PREPROCESSOR, preprocessing.PROCESSOR} & present):
        try:
            processors[name] = side.document(name)
        except DamagedError as error:
            ledger.warn(f"The source's preprocessing is not known. {error}")
    path, offered = side.config_path, side.supplied_config
    if path and offered and offered != path and side_files.read(offered) != side_files.read(path):
        ledger.warn(
            f"Took the source's own {path}, and not the one of --config, which differs. For that "
            f"one, give --config {offered}."
        )
    is_supplied = path is not None and path in (side.supplied, offered)
    name = path.name if path else "The GGUF's metadata" if side.embedded else "config.json"
    return Documents(name, side.config, processors, is_supplied)


def with_part(
    tensors: Sequence[Tensor], documents: Documents, options: Options, ledger: Ledger
) -> tuple[list[Tensor], Options]:
    """The part's tensors, and the options with the source's dialect for a target that they lack."""
    hints = _hints(documents, options)
    with naming_the_model(documents, hints.way_out, always=True):
        names = parts.telling(tensors, str(options.part))
        tables, prefix = candidates_for(names, tables_for(tensors, options), hints)
        chosen = list(parts.take_part(tensors, tables[0], prefix, str(options.part), ledger))
    # The part alone may fit other dialects too, which say less of it.
    own = replace(options.catalogue[tables[0].dialect], tables=tables)
    options = options.implying(own.name if own.is_target else "hf")
    return chosen, replace(options, source_dialect=own)


def survey(
    tensors: Sequence[Tensor],
    read_documents: Callable[[], Documents],
    options: Options,
    ledger: Ledger,
) -> Fit | None:
    """None where no option depends on what the model is, and then no document is read."""
    target = options.target
    if not (target or options.image_size or options.pipeline):
        if (options.recipe and not options.rewrites) or options.source_dialect or options.grid:
            raise UsageError(
                "--recipe, --source and --grid say how to read a model, and without --target the "
                "names stay as they are. Add a --target, which may be the recipe's own name."
            )
        ledger.warn(*_idle(options, None))
        return None

    documents = read_documents()
    try:
        found = _detect(tensors, documents, options)
    except Error as error:
        if target or options.image_size or error.kind == "usage":
            raise
        return None  # Stages need only the numbers of the blocks.
    fit = _fit(found, options, ledger) if target else Fit.keeping_names(found)
    if target:
        ledger.take_remarks(found.remarks)
    else:
        ledger.warn(*found.remarks.warnings)  # The tensors and their config stay as they are.
    ledger.warn(*_idle(options, fit))

    model, table = fit.model, fit.table
    if llava_original.IMAGE_TOKEN in documents.config:
        model = model.knowing({"has_image_token": True})
    if target and f"{model.family.stack}head" in model.headers:
        model = model.knowing({f"{model.family.stack}tied": fit.is_tied})
    if options.image_size:
        model = positions.at_image_size(model, options.image_size)
        if steps := model.of_tower("preprocessing"):
            resized = replace(steps, size=options.image_size)
            model = model.knowing({f"{model.family.tower}preprocessing": resized})
    if target:
        model = positions.conformed(model, found.table.positions, table.positions, table.dialect)
    return replace(fit, model=model)


def _detect(tensors: Sequence[Tensor], documents: Documents, options: Options) -> Detected:
    """With --unmapped, a target that lacks the family may take the plainer one that it extends."""
    tables, hints, target = tables_for(tensors, options), _hints(documents, options), options.target
    found = detect(tensors, tables, hints)
    if (
        target
        and hints.allow_unmapped
        and not options.part
        and not holds(target, found.model.family)
    ):
        held = [replace(each, choices={}) for each in tables if holds(target, each.family)]
        with suppress(Error):
            plainer = detect(tensors, held or tables, replace(hints, as_plainer_family=True))
            return plainer if plainer.model.family.kind == found.model.family.kind else found
    return found


def tables_for(tensors: Sequence[Tensor], options: Options) -> Sequence[Table]:
    """The tables that the source may be of."""
    given = options.source_dialect
    return given.tables if given else tables_of(options.catalogue, tensors)


def _hints(documents: Documents, options: Options) -> Hints:
    return Hints(
        documents,
        options.heads,
        options.grid,
        allow_unmapped=options.unmapped in ("keep", "drop") or not options.target,
        allow_absent_parts=bool(options.only or options.drop or options.part),
        is_edited=bool(options.only or options.drop),
        way_out=_way_out(options),
        allow_keeping=not options.is_for("gguf"),
    )


def _way_out(options: Options) -> str:
    """What a user must change in the command, to do without knowing the model."""
    target = options.target
    is_named = target is not None and not target.is_implied
    given = {"--target": is_named, "--part": options.part, "--image-size": options.image_size}
    flags = " and ".join(flag for flag, value in given.items() if value)
    steps = [f"leave {flags} out"] if flags else []
    if options.is_for("gguf") or (target and not flags):
        steps.append("name the output NAME.safetensors")
    return " and ".join(steps) or WAY_OUT


def _fit(found: Detected, options: Options, ledger: Ledger) -> Fit:
    assert options.target
    flags = {"frames": options.frames, "global_pool": options.global_pool}
    given = {**options.set, **{name: value for name, value in flags.items() if value}}
    fit = fit_target(found, options.target, given, options.catalogue, whole=bool(options.part))
    for objection in settings.objections(fit.model, fit.table):
        if options.target.name in built_in():
            raise Error(objection + options.target.advice_for(fit.model.family))
        ledger.warn(objection)  # A recipe's consumer may have settings that it does not list.
    if wrappers := wrappers_of(found):
        ledger.note(f"Took {wrappers} off the source's names.")
    _enter_losses(fit, options, ledger)
    return fit


def _enter_losses(fit: Fit, options: Options, ledger: Ledger) -> None:
    """Enter what the source has and the target will not."""
    found, table, documents = fit.source, fit.table, fit.source.documents
    config, lost = registry.in_transformers_form(documents.config)
    is_of_pictures = llava_original.recognise(documents.config)
    is_carried = options.is_for("gguf") and gguf.recognise(documents.config)
    if not (is_carried or (is_of_pictures and fit.part)):
        ledger.doubt("lost-settings", *lost)
    form = registry.form_for(table)
    if found.unknown and form is not registry.form_of(config):
        ledger.doubt(
            "lost-settings",
            f"{documents.name} has {' and '.join(found.unknown)}, which streamvit does not know, "
            f"so {table.dialect} may compute something else with these weights. If it computes "
            "what a known model does, give --config a file that says so.",
        )
    names = listing(each.name for each in found.unmapped)
    if names and options.unmapped == "drop":
        ledger.warn(f"{table.dialect} does not get {names}, as --unmapped drop asks.")
    elif names and options.is_for("gguf"):
        raise UsageError(
            f"llama.cpp loads no file with tensors that it does not know, such as {names}. If the "
            "model computes the same without them, give --unmapped drop."
        )
    for name in (fit.part + each for each in _LAST_LAYERS):
        if form and name in fit.dropped:
            origin = found.model.headers[name].origin
            ledger.warn(
                f"{table.dialect} cannot hold {origin!r}, so its model ends before that layer."
            )
    ledger.warn(*label_warnings(fit.model, documents))


def label_warnings(model: Model, documents: Documents) -> Iterator[str]:
    if model.facts.get("labels") and model.classes and not model.labels:
        yield f"{documents.name} has labels for another number of classes. They are left out."


def _idle(options: Options, fit: Fit | None) -> Iterator[str]:
    """An option that does nothing shows that the user expects another conversion."""
    if options.heads and (fit is None or fit.keeps_names):
        yield "--heads does nothing without a --target."
    if options.unmapped and (fit is None or fit.keeps_names):
        yield "--unmapped does nothing without a --target."
    elif options.unmapped in ("keep", "drop") and fit and not fit.source.unmapped:
        yield "--unmapped does nothing here, since every tensor has a rule."
    if options.global_pool and fit:
        tower = fit.source.model.family.tower
        if f"{tower}norm.weight" not in fit.source.model.headers and not fit.generated:
            yield "--global-pool does nothing here, since there is no ViT with a final norm."


def fit_as_it_is(tensors: Sequence[Tensor], documents: Documents, options: Options) -> Fit | None:
    """For tensors that keep their names, if they make a whole model. A wrong config is raised."""
    # An unknown model with names of its own may mean something else by its config's fields too.
    is_foreign = model_types.is_foreign(documents.config)
    hints = replace(_hints(documents, options), keep_padding=True, allow_unmapped=not is_foreign)
    try:
        found = detect(tensors, tables_of(options.catalogue, tensors), hints)
    except ConfigError:
        raise
    except Error:
        return None
    with suppress(Error):
        fit = fit_target(found, options.catalogue[found.table.dialect], {}, options.catalogue)
        changes = (found.prefix, found.unmapped, fit.part, fit.dropped, fit.generated)
        return None if any(changes) else fit
    return None
