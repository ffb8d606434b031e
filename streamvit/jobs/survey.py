"""What the headers decide before any stage runs, and the config and advice that follow from it."""

from collections.abc import Sequence
from dataclasses import replace

from streamvit.checkpoint.source import Source
from streamvit.dialects import config
from streamvit.dialects.catalogue import tables_of
from streamvit.dialects.config import Config
from streamvit.dialects.detect import Hints, detect, wrappers_of
from streamvit.dialects.fit import Fit, fit_target
from streamvit.dialects.table import advice, differences
from streamvit.errors import Error
from streamvit.jobs.options import Options
from streamvit.ledger import Ledger
from streamvit.models import positions
from streamvit.models.model import Model
from streamvit.tensor import Tensor


def survey(
    tensors: Sequence[Tensor], source: Source, options: Options, ledger: Ledger
) -> Fit | None:
    """Which model it is, and how it will be written. None where no option depends on that."""
    target = options.target
    if not (target or options.image_size or options.pipeline):
        if options.recipe or options.source_dialect or options.grid:
            raise Error(
                "--recipe, --source and --grid say how to read a model, and without --target the "
                "names stay as they are. Add a --target, which may be the recipe's own name."
            )
        return None

    given = options.source_dialect
    hints = Hints(
        source.config,
        options.heads,
        options.grid,
        allow_unmapped=options.unmapped != "error" or not target,
        allow_absent_parts=bool(options.only or options.drop),
    )
    found = detect(tensors, given.tables if given else tables_of(options.catalogue), hints)
    if target:
        flags = {"frames": options.frames, "global_pool": options.global_pool}
        settings = {**options.set, **{name: value for name, value in flags.items() if value}}
        fit = fit_target(found, target, settings, options.catalogue)
        if wrappers := wrappers_of(found):
            ledger.note(f"Took {wrappers} off the source's names.")
    else:
        fit = Fit(found, found.table, found.model, keeps_names=True)

    model, table = fit.model, fit.table
    if options.image_size:
        model = positions.at_image_size(model, options.image_size)
    if target:
        model = positions.conformed(model, found.table.positions, table.positions, table.dialect)
    return replace(fit, model=model)


def describe(
    fit: Fit | None, source_config: Config | None, options: Options, ledger: Ledger
) -> Config | None:
    """The output's config. What that cannot tell the consumer goes into the ledger's notes.

    `source_config` is None where the output has no place for a config, and may be empty.
    """
    if fit is None or fit.keeps_names:
        # With the names unchanged, the source's config still holds.
        if not source_config or options.only or options.drop or options.rename:
            return None
        if fit:
            source_config = config.updated(source_config, fit.model, fit.table, fit.source.model)
        return config.in_dtype(source_config, options.dtype)

    model, table, written = fit.model, fit.table, None
    if source_config is not None and table.config:
        if model.family is fit.source.model.family and config.is_for(source_config, model, table):
            written = config.updated(source_config, model, table, fit.source.model)
        elif gap := next(config.gaps(model, table), None):
            ledger.note(_without_config(model, gap))
        else:
            written = config.new_config(model, table)
            model = model.knowing({f"{scope}new_config": True for scope in model.family.scopes})
    ledger.note(*advice(model, table), *differences(model, table, configured=written is not None))
    target, dtype = options.target, options.output_dtype
    if target and target.dtype not in (None, dtype):
        ledger.note(f"{target.name} expects {target.dtype}, and --dtype made it {dtype}.")
    return written and config.in_dtype(written, options.dtype)


def _without_config(model: Model, gap: str) -> str:
    # A language model's config has more that the weights do not show, so users bring their own.
    if "llama" in (model.family.name, *model.family.parts.values()):
        return f"No config.json was written, so add the model's own. A new one needs {gap}"
    raise Error(f"The folder's config.json needs {gap}")
