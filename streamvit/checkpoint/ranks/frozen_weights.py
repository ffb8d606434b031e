"""Tell whether DeepSpeed left a model's frozen weights out of its checkpoint."""

import re
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from streamvit.checkpoint.adapter_names import has_adapter
from streamvit.checkpoint.ranks.series import unwrapped
from streamvit.errors import listing
from streamvit.formats.common.pickles import Instance, items_of
from streamvit.io.remote.paths import Location
from streamvit.ledger import Ledger

# What modules are called that often have no weights, or that a model may make an identity.
_WEIGHTLESS = re.compile(
    r"act(?!or)|drop|rot|rope|pool|norm|ident|[eiz]lu|glu|soft|sigmoid|tanh|loss|criteri|metric"
    r"|flatten|pad|shuffle|sample|short|skip|resid|mask|scale|pre_logits|_fn$|^ls\d$|^\d+$",
    re.IGNORECASE,
)
_REMEDY = "Save it again without that option, or convert the whole model that the trainer saved."


def doubt_if_left_out(
    folder: Location, state: Mapping[Any, Any], is_stage_3: bool, ledger: Ledger
) -> None:
    """Doubt a model's file that lacks its frozen weights. An adapter is whole without them."""
    names = [unwrapped(name) for name in items_of(state.get("module")) or () if type(name) is str]
    if state.get("frozen_param_shapes", ()) is not None or has_adapter(names):
        return
    zero = (items_of(state.get("ds_config")) or {}).get("zero_optimization")
    # Stages 2 and 3 list the frozen weights even if there are none, unless told to omit them.
    if is_stage_3 or (items_of(zero) or {}).get("stage") == 2:
        ledger.doubt(
            "partial-source",
            f"{folder} was saved with exclude_frozen_parameters, so it holds only the weights "
            f"that were trained. {_REMEDY}",
        )
    elif bare := listing(_bare_modules(state.get("module"), names), 3):
        ledger.doubt(
            "partial-source",
            f"{folder} has no weights for the model's {bare}. Unless those have none, it was "
            f"saved with exclude_frozen_parameters, which this stage does not record. {_REMEDY}",
        )


def _bare_modules(state_dict: Any, names: list[str]) -> Iterator[str]:
    """Name the modules that should have weights and have none, by the state dict's metadata."""
    match state_dict:
        case Instance(state={"_metadata": metadata}):
            modules = [each for each in items_of(metadata) or () if type(each) is str]
        case _:
            return
    filled = {
        module for name in names for module in accumulate(name.split(".")[:-1], "{}.{}".format)
    }
    for module in dict.fromkeys(unwrapped(f"{each}.")[:-1] for each in modules):
        if module and module not in filled and not _WEIGHTLESS.search(module.rpartition(".")[2]):
            yield module
