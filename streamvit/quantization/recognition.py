"""Recognise quantized layers, by the tensors that each scheme finds, and those of adapters."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache

from streamvit.checkpoint import Checkpoint
from streamvit.checkpoint.adapter_names import ADAPTERS, layer_and_member
from streamvit.dialects.configs import Config
from streamvit.quantization import Scheme, settings
from streamvit.quantization.registry import RECOGNISED
from streamvit.tensor import Bundle, Tensor
from streamvit.tensor.block_types import BlockType
from streamvit.tensor.dtypes import DType

OF_ACTIVATIONS = re.compile(
    r"(.*\.)?((input|output|activation|kv|[qkv])_(global_)?(scale(_ub)?|zero_point))"
)
# These are for any quantizer, known or not.
_CODES = re.compile(r".*(weight|weight\._data|kernel|qvalue|codes|_blocks)")
_SCALE = re.compile(r".*(?<!logit_)scale.*")
_OTHER_MARKS = re.compile(r"weight_scale\w+\Z|weight_g_idx\Z|pre_quant_scale\Z")


def weights_in(tensors: Iterable[Tensor], scheme: Scheme) -> Iterable[str]:
    """Name the weights that these tensors store, given that they are of this scheme."""
    return dict.fromkeys(filter(None, (scheme.find(each.name, each.blocks) for each in tensors)))


def is_marked(tensor: Tensor) -> bool:
    """Is it one that a quantizer adds or makes, as far as its name and its blocks show?"""
    _, member = layer_and_member(tensor.name)
    return bool(_schemes_of(member, tensor.blocks) or _OTHER_MARKS.search(member))


def has_only_settings(source: Checkpoint) -> bool:
    """Has it a quantizer's settings, and no sign of its storage? Positions and masks are none."""

    def is_a_sign(tensor: Tensor) -> bool:
        is_narrow = "int" in tensor.dtype and tensor.dtype is not DType.INT64
        is_table = len(tensor.shape) > 1 and not tensor.name.endswith(("bias", "mask"))
        is_codes = tensor.dtype.is_float8 or (is_narrow and is_table) or _is_packed(tensor)
        return bool(is_codes or is_marked(tensor) or OF_ACTIVATIONS.fullmatch(tensor.name))

    return settings.are_in(source.side_files) and not any(map(is_a_sign, source.tensors))


def summary_of(tensors: Collection[Tensor]) -> str | None:
    """Say what they hold, such as "quantized weights (GPTQ)". None for ordinary weights."""
    if types := sorted({tensor.blocks.name for tensor in tensors if tensor.blocks}):
        return f"quantized weights (GGUF's {', '.join(types)})"
    return " and ".join(sorted({bundle.what for bundle in find_bundles(tensors)})) or None


def find_bundles(
    tensors: Collection[Tensor], read_config: Callable[[], Config] = dict
) -> list[Bundle]:
    """Find the quantized layers and the adapters.

    The config is read only for a layer that looks quantized, since it may be about another part.
    """
    telling = set()
    for tensor in tensors:
        layer, member = layer_and_member(tensor.name)
        if _adapter_of(member) or _evidence(member, tensor.blocks) or _is_packed(tensor):
            telling.add(layer)
    layers: dict[str, dict[str, Tensor]] = {}
    for tensor in tensors if telling else ():
        layer, member = layer_and_member(tensor.name)
        if layer in telling and not member.endswith("bias"):
            layers.setdefault(layer, {})[member] = tensor

    found = []
    for members in layers.values():
        if storage := _storage_of(members, read_config):
            found.append(Bundle(f"quantized weights ({storage})", False, [*members.values()]))
        if adapter := min(filter(None, map(_adapter_of, members)), default=None):
            found.append(Bundle(adapter, True, [*members.values()]))
    return found


# A model has few names for the members of its layers, and may have 100,000 tensors.
@lru_cache(maxsize=1024)
def _schemes_of(member: str, blocks: BlockType | None) -> list[str]:
    return [each.name for each in RECOGNISED if each.find(member, blocks) is not None]


def _evidence(member: str, blocks: BlockType | None) -> list[str]:
    """Name the schemes that a member speaks for. Many have scales, and so do models of floats."""
    schemes = _schemes_of(member, blocks)
    return [] if schemes and _SCALE.fullmatch(member) else schemes


@lru_cache(maxsize=1024)
def _adapter_of(member: str) -> str | None:
    return next((what for what, each in ADAPTERS.items() if each.fullmatch(member)), None)


def _is_packed(tensor: Tensor) -> bool:
    is_integer_weight = "int" in tensor.dtype and _CODES.fullmatch(tensor.name) is not None
    return len(tensor.shape) > 1 and (tensor.dtype.is_float8 or is_integer_weight)


def _storage_of(members: Mapping[str, Tensor], read_config: Callable[[], Config]) -> str | None:
    """Name the schemes that most of a layer's members speak for, or else its kind of codes."""
    votes = Counter(name for key, each in members.items() for name in _evidence(key, each.blocks))
    shown = " or ".join(sorted(name for name in votes if votes[name] == max(votes.values())))
    packed = next((member for member, tensor in members.items() if _is_packed(tensor)), None)
    if not shown and packed and any(map(_SCALE.fullmatch, members.keys() - {packed})):
        shown = "scaled float8" if members[packed].dtype.is_float8 else "scaled integers"
    stated = settings.stated_method(read_config()) if shown or packed else None
    return f"{shown}; config.json says {stated}" if shown and stated else shown or stated
