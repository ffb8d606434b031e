"""Tell the user what an output cannot tell its consumer."""

from collections.abc import Iterator

from streamvit.dialects import settings
from streamvit.dialects.configs import Documents, transformers
from streamvit.dialects.fit import Fit
from streamvit.errors import listing
from streamvit.ledger import Ledger
from streamvit.models.model import Model
from streamvit.options import Options


def advise(fit: Fit | None, options: Options, ledger: Ledger, *, configured: bool = False) -> None:
    """Enter what the user must pass on. `configured` is for an output with a config."""
    if fit is None or fit.keeps_names:
        return
    model, table = fit.model, fit.table
    if configured:
        flags = {"configured": True}
        if transformers.CARRIED not in model.facts:
            flags["new_config"] = True
        model = model.knowing_everywhere(flags)
    settings.remark(model, table, ledger, configured=configured)
    if ledger.kept_unmapped and (has_renamed(ledger) or fit.part):
        ledger.warn(
            f"{table.dialect} may pass over {listing(ledger.kept_unmapped)}, which keep the "
            "source's names, so the model may compute something else."
        )
    target, dtype = options.target, options.output_dtype
    if target and target.dtype not in (None, dtype):
        ledger.note(f"{target.name} expects {target.dtype}, and --dtype made it {dtype}.")
    if not configured and (steps := model.of_tower("preprocessing")):
        ledger.note(f"The output has no place for the source's preprocessing: {steps}.")
    if not configured and model.labels:
        ledger.note(f"The output has no place for the source's {len(model.labels):,} labels.")


def has_renamed(ledger: Ledger) -> bool:
    return any(
        tensor.origins != (tensor.name,) for tensor in ledger.written if not tensor.generated
    )


def label_warnings(model: Model, documents: Documents) -> Iterator[str]:
    if model.facts.get("labels") and model.classes and not model.labels:
        yield f"{documents.name} has labels for another number of classes. They are left out."
