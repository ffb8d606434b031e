"""Settle the configs of a folder, and the kinds of side file that still hold for its model."""

from collections.abc import Callable, Sequence, Set
from dataclasses import replace

from streamvit.checkpoint import Checkpoint, side_files
from streamvit.checkpoint.documents import documents_of
from streamvit.checkpoint.side_files import ADAPTER_CONFIG
from streamvit.dialects.catalogue import tables_of
from streamvit.dialects.configs import (
    Config,
    Documents,
    GapError,
    meta,
    model_types,
    preprocessing,
    registry,
    rope,
    tied,
    without,
)
from streamvit.dialects.configs.template import overlaid
from streamvit.dialects.detect import Hints, find_model
from streamvit.dialects.fit import Fit, fit_target
from streamvit.dialects.misfit import Misfit
from streamvit.dialects.read import Recognised
from streamvit.errors import ConfigError, UsageError
from streamvit.ledger import Ledger
from streamvit.models.model import Model
from streamvit.options import Options
from streamvit.targets.advice import advise, has_renamed, label_warnings
from streamvit.targets.beside import ALWAYS, Beside
from streamvit.tensor import Tensor
from streamvit.tensor.wrappers import WRAPPERS
from streamvit.tokenizer import conversation

_ALL = ALWAYS | {"tokenizer", "generation", "images", "whole"}
_VIDEO = "video_preprocessor_config.json"


def configs_for(
    source: Checkpoint, options: Options, ledger: Ledger, adapt: Callable[[Config], Config] = dict
) -> Beside:
    """Settle what goes beside a folder's weights. A new config.json passes through `adapt`."""
    fit = source.fit
    documents = fit.source.documents if fit else documents_of(source, ledger)
    if fit is None or fit.keeps_names:
        beside = _with_names_unchanged(source, documents, options, ledger)
    else:
        beside = _for_table(documents, fit, options, ledger)
        is_carried = registry.form_for(fit.table) is registry.form_of(documents.config)
        if fit.source.unknown and is_carried:
            fit = replace(fit, model=replace(fit.model, guesses={}))  # Its own config goes along.
        advise(fit, options, ledger, configured=bool(beside.configs))
    if options.image_size and "whole" in beside.roles and _VIDEO in source.side_files.entries:
        ledger.warn(f"{_VIDEO} is copied as it is. For videos, set the new size in it.")
    side, roles = source.side_files, beside.roles
    if "tokenizer" in roles and "whole" not in roles:
        side = conversation.without_processor(side, ledger)
    held = {name: each for name, each in side.written.items() if side_files.role_of(name) in roles}
    configs = {**held, **beside.configs}
    if config := configs.get("config.json"):
        configs["config.json"] = config = adapt(config)
        configs |= conversation.keeping_stops(side, config) if "generation" in roles else {}
    return _following_options(replace(beside, configs=configs), documents, fit, options)


def _with_names_unchanged(
    source: Checkpoint, documents: Documents, options: Options, ledger: Ledger
) -> Beside:
    """Keep the source's config, write it anew for what is left of the model, or leave it out."""
    if not documents.config:
        return Beside(roles=_ALL)
    if documents.is_supplied and _are_wrapped(ledger.written):
        ledger.doubt(
            "wrong-config",
            f"The tensors have a trainer's wrappers in their names, such as "
            f"{ledger.written[0].name!r}, and the loader of {documents.name} would pass over them. "
            "Add a --target, which takes them off.",
        )
    is_edited = any(
        [options.only, options.drop, options.rename, options.rewrites, options.image_size]
    )
    own = source.fit
    if not options.image_size:
        recognised = own.source.recognised if own else source.recognised
        own = _fit_as_it_is(documents, recognised, options, ledger)
    runtime = options.catalogue[own.table.dialect].runtime if own else ""
    if runtime and options.dequantize and not options.target:
        ledger.warn(f"The output keeps {runtime}'s layout. For transformers, add --target hf.")
    form = registry.form_for(own.table) if own else None
    is_own_form = form is not None and form is registry.form_of(documents.config)
    # A config from elsewhere is written anew for these tensors, where their dialect has one.
    if own and form and (documents.is_supplied or (is_edited and is_own_form)):
        ledger.take_remarks(own.source.remarks)
        ledger.warn(*label_warnings(own.model, documents))
        return _for_table(documents, own, options, ledger)
    if own and documents.is_supplied and registry.form_of(documents.config):
        ledger.warn(
            f"{documents.name} is for a library that does not load {own.table.dialect} names."
        )
    if not is_edited or documents.is_supplied or documents.name == ADAPTER_CONFIG:
        return _as_it_is(documents)
    ledger.warn(
        f"{documents.name} describes the source and not what is left of it, so it was not written. "
        "For a model that streamvit knows, add a --target, which writes a config to fit. For "
        "another, give a file that fits with --config."
    )
    return Beside(roles=ALWAYS | {"tokenizer"}, reason="it may not fit the edited model")


def _fit_as_it_is(
    documents: Documents, recognised: Recognised | None, options: Options, ledger: Ledger
) -> Fit | None:
    """Fit the written tensors into their own dialect, if they make a whole model.

    A config that contradicts them is refused if it is from --config, and otherwise a warning.
    """
    tensors, is_foreign = ledger.written, model_types.is_foreign(documents.config)
    is_edited = bool(options.only or options.drop)
    hints = Hints(
        documents,
        options.heads,
        options.grid,
        # An unknown model with names of its own may mean something else by its config's fields too.
        allow_unmapped=not is_foreign,
        allow_absent_parts=is_edited,
        is_edited=is_edited,
        keep_padding=True,
        recognised=recognised,
    )
    found = find_model(tensors, tables_of(options.catalogue, tensors), hints)
    if isinstance(found, Misfit):
        if isinstance(found.refusal, ConfigError) and documents.is_supplied:
            raise found.refusal
        if isinstance(found.refusal, ConfigError) and not is_foreign:
            ledger.warn(str(found.refusal))
        return None
    fit = fit_target(found, options.catalogue[found.table.dialect], {}, options.catalogue)
    if isinstance(fit, Misfit) or found.prefix or found.unmapped:
        return None
    return None if fit.part or fit.dropped or fit.generated else fit


def _are_wrapped(tensors: Sequence[Tensor]) -> bool:
    is_parallel = all(each.name.startswith("module.") for each in tensors)
    return is_parallel or any(WRAPPERS.search(each.name) for each in tensors)


def _as_it_is(documents: Documents) -> Beside:
    """Carry the config over, under the name that its library looks for."""
    config, form = documents.config, registry.form_of(documents.config)
    if documents.name == ADAPTER_CONFIG:
        return Beside({ADAPTER_CONFIG: config}, _ALL, weights_stem="adapter_model")
    if form is registry.TRANSFORMERS:
        config = rope.in_both_spellings(config)
    if meta.recognise(config):
        return Beside({"params.json": config}, _ALL, weights_stem="consolidated")
    name = "open_clip_config.json" if form is registry.OPEN_CLIP else documents.name
    name = name if name in side_files.CONFIGS else "config.json"
    return Beside({name: config}, _ALL, weights_stem=form.weights_stem if form else None)


def _for_table(documents: Documents, fit: Fit, options: Options, ledger: Ledger) -> Beside:
    """Write the configs of the fit's dialect, if it has any and they can be known."""
    model, table = fit.model, fit.table
    if (form := registry.form_for(table)) is None:
        return Beside(reason=f"{table.dialect} has no place for it")
    is_same_form = bool(documents.config) and form is registry.form_of(documents.config)
    is_whole = not fit.part and not _is_a_part(documents.config, model)
    is_edited = ledger.dropped or ledger.changed or options.set or has_renamed(ledger)
    if is_same_form and ledger.kept_unmapped and not is_edited:
        return _as_it_is(documents)  # It also describes the tensors that have no rules.

    roles = _roles(model, form, is_whole=is_whole and (is_same_form or not documents.config))
    unconfigured = Beside(roles=roles, reason="it does not fit the output's model")
    if model.absent:
        parts = " and ".join(part.removesuffix(".") for part in model.absent)
        ledger.warn(f"The output lacks its {parts} part, so no config was written for it.")
        return unconfigured
    try:
        configs = dict(form.write(model, table, fit.facts_before, ledger))
    except GapError as gap:
        # Only these are of use without a config, to those who build the model themselves.
        is_language = model.family.has("language")
        if form is registry.TRANSFORMERS and (documents.config or not is_language):
            raise UsageError(f"The folder's config.json needs {gap}") from None
        needs = "the model's own: give that with --config." if is_language else gap
        ledger.warn(f"No config was written, so the folder will not load. It needs {needs}")
        return unconfigured

    processor = preprocessing.image_processor(documents.processors)
    if processor and "images" in roles and "whole" not in roles:
        configs[preprocessing.PREPROCESSOR] = without(processor, "processor_class")
    translation = registry.translation_of(documents.config)
    configs |= translation.companions(documents.config, configs, model, ledger)
    return replace(unconfigured, configs=configs, roles=roles, weights_stem=form.weights_stem)


def _is_a_part(config: Config, model: Model) -> bool:
    is_composition = any(key in config for key in ("vision_config", "vision_cfg", "model_cfg"))
    return is_composition and model.family.kind in model_types.SUB_CONFIGS


def _roles(model: Model, form: registry.Form, *, is_whole: bool) -> Set[str]:
    if is_whole and form is registry.TRANSFORMERS:
        return _ALL
    has = model.family.has
    roles = {"tokenizer"} if has("language") or has("text") else set()
    roles |= {"generation"} if has("language") else set()
    roles |= {"images"} if has("vision") and form is registry.TRANSFORMERS else set()
    return ALWAYS | roles


def _following_tensors(config: Config, fit: Fit) -> Config:
    """Make the config say what reading the tensors has settled: their tie and rope order."""
    nodes = model_types.language_nodes(config).items()
    interleaved = ((*path, rope.TRADITIONAL) for path, node in nodes if node.get(rope.TRADITIONAL))
    config = overlaid(config, dict.fromkeys(interleaved, False))
    return tied.stating(config, is_tied=True) if fit.is_tied else config


def _following_options(
    beside: Beside, documents: Documents, fit: Fit | None, options: Options
) -> Beside:
    configs = dict(beside.configs)
    if config := configs.get("config.json"):
        fields: dict[tuple[str, ...], object] = {**model_types.in_dtype(config, options.dtype)}
        if fit and not fit.keeps_names:
            config = _following_tensors(config, fit)
        if options.frames and "num_frames" in config:
            fields[("num_frames",)] = options.frames
        configs["config.json"] = overlaid(config, fields)
    if fit and options.image_size and "images" in beside.roles:
        old = preprocessing.sides(fit.source.model.of_tower("image_size")) or options.image_size
        kept = documents.processors if "whole" in beside.roles else {}
        steps = fit.model.of_tower("preprocessing")
        if steps and steps.is_transformers:
            grids = fit.source.model.of_tower("grid"), fit.model.of_tower("grid")
            configs |= preprocessing.resized({**kept, **configs}, old, options.image_size, *grids)
    return replace(beside, configs=configs)
