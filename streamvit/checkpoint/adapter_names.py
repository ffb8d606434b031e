"""The names by which the tensors of an adapter show, whichever library saved them."""

import re
from collections.abc import Iterable

_LORA = r"(?i:(\w+_)?lora[._]((embedding_)?[ab]|up|down|magnitude_vector))\b.*"
_OTHER_PEFT = r"(ia3_l|hada_w[12]_[ab]|lokr_w[12](_[ab])?|vera_lambda_[bd])\b.*"
ADAPTERS = {"a LoRA adapter": re.compile(_LORA), "a PEFT adapter": re.compile(_OTHER_PEFT)}
# The last level of a name, or all from the level that holds a weight's or an adapter's tensors.
_OWN_NAME = re.compile(rf"(?<![^./])(weight\..*|{_LORA}|{_OTHER_PEFT}|[^./]*)\Z")


def layer_and_member(name: str) -> tuple[str, str]:
    """Split a tensor's name into that of its layer, and what it adds to that."""
    start = next(_OWN_NAME.finditer(name)).start()
    return name[:start], name[start:]


def has_adapter(names: Iterable[str]) -> bool:
    """Is any of these the name of an adapter's tensor?"""
    members = (layer_and_member(name)[1] for name in names)
    return any(each.fullmatch(member) for member in members for each in ADAPTERS.values())
