"""What timm builds for the name of an architecture, beyond what a config's arguments say."""

import re
from typing import Any

from streamvit.dialects.configs import Config
from streamvit.models.model import Model

# The width and the heads of timm's ViTs, by their names. The first to match counts.
_SIZES = {
    r"vit_base_patch\d+_plus_": (896, 14),
    r"vit_base_patch16_gap_224": (768, 16),
    r"vit_giant_.*(dinov2|tipsv2|radio)": (1536, 24),
    r"vit_huge_plus_.*dinov3": (1280, 20),
    r"vit_7b_.*dinov3": (4096, 32),
    r"(vit|deit)_tiny_": (192, 3),
    r"vit_(xsmall|d?p?wee)_": (256, 4),
    r"vit_d?little_": (320, 5),
    r"(vit|deit3?|flexivit)_small": (384, 6),
    r"(vit|deit3)_mediumd?_": (512, 8),
    r"vit_betwixt_": (640, 10),
    r"(vit|deit3?|flexivit)_base": (768, 12),
    r"vit_so150m2_": (832, 13),
    r"vit_so150m_": (896, 14),
    r"(vit|deit3|flexivit|eva)_large|vit_intern300m_": (1024, 16),
    r"vit_so400m_": (1152, 16),
    r"(vit|deit3)_huge_": (1280, 16),
    r"vit_giant_": (1408, 16),
    r"vit_giantopt_": (1536, 16),
    r"vit_gigantic_": (1664, 16),
    r"test_vit2?$": (64, 2),
    r"test_vit[34]$": (96, 3),
}
# The arguments that a name implies, and that the tensors do not show.
_IMPLIED: dict[str, dict[str, Any]] = {
    r"_gap_|_rpn_|^eva_|^test_vit[24]": {"global_pool": "avg"},
    r"_siglip_\d|_map_|^test_vit3": {"global_pool": "map"},
    r"^test_vit3": {"pool_include_prefix": True},
    r"_quickgelu_": {"act_layer": "quick_gelu"},
    r"(base_patch32|so400m_patch16|giantopt_patch16)_siglip|large_patch16_siglip.*512": {
        "act_layer": "gelu_tanh"
    },
    r"giant_.*(dinov2|tipsv2)": {"act_layer": "silu"},
    r"_dinov3": {"global_pool": "avg", "rope_temperature": 100},
    r"(plus|7b)_.*dinov3": {"swiglu_mlp": True},
    r"_rpn_": {"block_fn": "ResPostBlock"},
}
# Their names start alike, and they are other classes: rotary, with relative positions, or hybrids.
_OTHER_CLASSES = re.compile(
    r"_(rope|pe|s?relpos|mci|r\d*|resnet\w+?|dinov3|eupe|lingbot|sapiens2)(_|$)"
)
_DINOV3 = "_dinov3"
_DISTILLED = "_distilled_"
_CLIP = "_clip_"  # These and DINOv3 have an epsilon of 1e-5, which no argument in JSON can set.


def is_another_class(name: str, *, has_rope: bool) -> bool:
    """Is it of an unknown class? Of those with a rope, only DINOv3 is known."""
    return _DINOV3 not in name if has_rope else bool(_OTHER_CLASSES.search(name))


def is_distilled(name: str) -> bool:
    return _DISTILLED in name


def sizes_of(name: str) -> tuple[int, int] | None:
    return next((each for pattern, each in _SIZES.items() if re.match(pattern, name)), None)


def implied_by(name: str) -> dict[str, Any]:
    """Collect the arguments that a name implies, for an architecture whose sizes are known."""
    arguments = {"act_layer": "gelu", "global_pool": "token"}
    for pattern, implied in _IMPLIED.items():
        arguments |= implied if re.search(pattern, name) else {}
    return arguments


def epsilon_of(name: str, arguments: Config) -> float:
    return 1e-5 if (_CLIP in name or _DINOV3 in name) and "norm_layer" not in arguments else 1e-6


def name_for(model: Model, epsilon: float) -> str:
    """Choose an architecture with those of the model's traits that no argument can set."""
    if "positions" not in model.headers:
        return f"vit_base_patch16{_DINOV3}"
    if "distillation_token" in model.headers:
        return f"deit_base{_DISTILLED}patch16_224"
    if "block.0.gate.weight" in model.headers:
        return "vit_giant_patch14_dinov2"  # It has SwiGLU.
    return f"vit_base_patch16{_CLIP if epsilon == 1e-5 else '_'}224"
