"""Tell from the headers which model the source is, and how the target will hold it."""

from collections.abc import Iterator
from dataclasses import replace

from streamvit.checkpoint import Checkpoint
from streamvit.checkpoint.documents import documents_of
from streamvit.dialects import settings
from streamvit.dialects.catalogue import Dialect, built_in
from streamvit.dialects.configs import Documents, registry
from streamvit.dialects.detect import find_model, wrappers_of
from streamvit.dialects.fit import Fit, fit_target, holds
from streamvit.dialects.misfit import Misfit, required
from streamvit.dialects.read import Detected
from streamvit.errors import Error, UsageError, listing
from streamvit.ledger import Ledger
from streamvit.models import positions
from streamvit.options import Options
from streamvit.quantization import guards, recognition
from streamvit.steps import ties
from streamvit.steps.gguf_source import doubt_row_order
from streamvit.steps.hints import hints_for, tables_for
from streamvit.steps.translate import edited_values
from streamvit.targets.advice import label_warnings
from streamvit.targets.registry import target_of

_LAST_LAYERS = ("head.weight", "joined_head.weight", "projection")


def detect(checkpoint: Checkpoint, options: Options, ledger: Ledger) -> Checkpoint:
    """Give the checkpoint its fit. Where no option depends on the model, no document is read."""
    bundles = []
    if checkpoint.target or options.dtype:
        bundles = recognition.find_bundles(checkpoint.tensors, lambda: checkpoint.side_files.config)
    if options.dtype:
        guards.check_cast(bundles, options.dtype, ledger)
    with guards.explaining_misfit(bundles if checkpoint.target else []):
        fit = _survey(checkpoint, options, ledger)
    if fit and not fit.keeps_names:
        doubt_row_order(checkpoint, fit.source.table, ledger)
        fit = ties.with_tie(checkpoint, fit, options)
    return replace(checkpoint, fit=fit, bundles=bundles)


def _survey(checkpoint: Checkpoint, options: Options, ledger: Ledger) -> Fit | None:
    target, tensors = checkpoint.target, list(edited_values(checkpoint, options))
    if not (target or options.image_size or options.pipeline):
        if (options.recipe and not options.rewrites) or options.source_dialect or options.grid:
            raise UsageError(
                "--recipe, --source and --grid say how to read a model, and without --target the "
                "names stay as they are. Add a --target, which may be the recipe's own name."
            )
        ledger.warn(*_idle(options, None))
        return None

    documents = documents_of(checkpoint, ledger)
    found = _detected(replace(checkpoint, tensors=tensors), documents, options)
    if isinstance(found, Misfit):
        if target or options.image_size or found.refusal.kind == "usage":
            raise found.refusal
        return None  # A pipeline needs only the numbers of the blocks.
    if target:
        fit = _fit(found, target, options, ledger)
        _enter_losses(checkpoint, fit, options, ledger)
        ledger.take_remarks(found.remarks)
    else:
        fit = Fit.keeping_names(found)
        ledger.warn(*found.remarks.warnings)  # The tensors and their config stay as they are.
    ledger.warn(*_idle(options, fit))

    model = fit.model.knowing(registry.translation_of(documents.config).facts(documents.config))
    if options.image_size:
        model = positions.at_image_size(model, options.image_size)
        if steps := model.of_tower("preprocessing"):
            resized = replace(steps, size=options.image_size)
            model = model.knowing({f"{model.family.tower}preprocessing": resized})
    if target:
        model = positions.conformed(model, found.table.positions, fit.table.positions, target.name)
    return replace(fit, model=model)


def _detected(checkpoint: Checkpoint, documents: Documents, options: Options) -> Detected | Misfit:
    """Find the model. With --unmapped, a target may take the plainer family that it extends."""
    tensors, target = checkpoint.tensors, checkpoint.target
    tables, hints = tables_for(checkpoint, options), hints_for(checkpoint, documents, options)
    found = find_model(tensors, tables, hints)
    if isinstance(found, Misfit) or not target or options.part or not hints.allow_unmapped:
        return found
    if holds(target, family := found.model.family):
        return found
    held = [replace(each, choices={}) for each in tables if holds(target, each.family)]
    hints = replace(hints, as_plainer_family=True, recognised=None)
    plainer = find_model(tensors, held or tables, hints)
    is_alike = isinstance(plainer, Detected) and plainer.model.family.kind == family.kind
    return plainer if is_alike else found


def _fit(found: Detected, target: Dialect, options: Options, ledger: Ledger) -> Fit:
    flags = {"frames": options.frames, "global_pool": options.global_pool}
    given = {**target.default_settings, **options.set}
    given |= {name: value for name, value in flags.items() if value}
    fit = required(fit_target(found, target, given, options.catalogue, whole=bool(options.part)))
    for objection in settings.objections(fit.model, fit.table):
        if target.runtime or target.name in built_in():
            raise Error(objection + target.advice_for(fit.model.family))
        ledger.warn(objection)  # A recipe's consumer may have settings that it does not list.
    if wrappers := wrappers_of(found):
        ledger.note(f"Took {wrappers} off the source's names.")
    return fit


def _enter_losses(checkpoint: Checkpoint, fit: Fit, options: Options, ledger: Ledger) -> None:
    """Enter what the source has and the target will not."""
    found, table, documents = fit.source, fit.table, fit.source.documents
    target, translation = target_of(checkpoint.target), registry.translation_of(documents.config)
    config = documents.translated()
    # The keys that a file has in place of a config go whole into another of its format.
    is_own_format = target.format and target.format.name == checkpoint.format
    is_carried = is_own_format and not checkpoint.side_files.config_path
    if not is_carried and (translation.bears_on_parts or not fit.part):
        ledger.doubt("lost-settings", *translation.losses(documents.config))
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
    elif names and not target.keeps_unmapped:
        raise UsageError(
            f"{target.runtime} loads no file with tensors that it does not know, such as {names}. "
            "If the model computes the same without them, give --unmapped drop."
        )
    for name in (fit.part + each for each in _LAST_LAYERS):
        if form and name in fit.dropped:
            origin = found.model.headers[name].origin
            ledger.warn(
                f"{table.dialect} cannot hold {origin!r}, so its model ends before that layer."
            )
    ledger.warn(*label_warnings(fit.model, documents))


def _idle(options: Options, fit: Fit | None) -> Iterator[str]:
    """Name each option that does nothing, which shows that the user expects another result."""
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
