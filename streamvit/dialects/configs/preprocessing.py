"""How a picture becomes pixels: one form for all libraries, and transformers' files for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import floor, nextafter, prod
from typing import Any

from streamvit.dialects.configs import Config, Configs, get, section, value_error
from streamvit.ledger import Ledger
from streamvit.models.model import Model
from streamvit.models.positions import Pair

PREPROCESSOR = "preprocessor_config.json"
PROCESSOR = "processor_config.json"  # transformers 5 has the other's content in here.

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OPENAI_MEAN = (0.48145466, 0.4578275, 0.40821073)
OPENAI_STD = (0.26862954, 0.26130258, 0.27577711)

_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # By Pillow's numbers.
_SQUASHING = {"image_mean": 0.5, "image_std": 0.5, "resample": 2, "do_center_crop": False}
_CROPPING = {"image_mean": OPENAI_MEAN, "image_std": OPENAI_STD, "resample": 3}
_CROPPING_TYPES = ("CLIP", "Bit", "Llava")
_OWN_DEFAULTS: dict[str, Config] = {
    "DeiT": {"size": 256, "resample": 3, "do_center_crop": True},
    "DINOv3ViT": {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD},
    "LlavaOnevision": {"size": {"height": 384, "width": 384}, "do_center_crop": False},
    "SiglipImage": {"resample": 3},
}
_KNOWN_TYPES = ("CLIP", "Bit", "LlavaImage", "ViT", "Beit", "DeiT", "DINOv3", "SiglipImage", "None")
_PATCHES = "max_num_patches"  # SigLIP 2's NaFlex has this in place of a size.
_OTHER_STEPS = ("do_pad", "crop_pct")
_TILE = "max_image_size"  # SmolVLM's. Its `size` is that of the picture, before it is cut up.
_TOKEN_COUNTS = ("image_seq_len", "num_image_tokens")  # Of a tile, in a processor's own file.


@dataclass(frozen=True)
class Preprocessing:
    """How a picture is resized and normalised. `mean` and `std` are for values from 0 to 1."""

    mean: Sequence[float]
    std: Sequence[float]
    interpolation: str
    fit: str  # "squash" resizes both sides. "shortest" and "longest" keep the proportions.
    crop: float = 1.0  # The share of the resized picture that is kept, about its centre.
    size: Pair | None = None  # Of the result, where that is stated.
    is_transformers: bool = False  # Then its own file goes to a folder of transformers.
    warnings: Sequence[str] = ()  # Of steps that this form leaves out.

    def __str__(self) -> str:
        crop = f", cropped to {self.crop:.3g}" if self.crop != 1 else ""
        return f"mean {list(self.mean)}, std {list(self.std)}, {self.interpolation}{crop}"


def stated_in(pixels: Config, fit: str, crop: float = 1.0, *, is_clip: bool) -> Preprocessing:
    """Read the fields that timm and open_clip share, with OpenAI's defaults or ImageNet's."""
    mean = _numbers(pixels, "mean", OPENAI_MEAN if is_clip else IMAGENET_MEAN)
    std = _numbers(pixels, "std", OPENAI_STD if is_clip else IMAGENET_STD)
    return Preprocessing(mean, std, get(pixels, "interpolation", str) or "bicubic", fit, crop)


def _numbers(config: Config, key: str, default: Sequence[float] | float) -> tuple[float, ...]:
    """Get a field as one number for each channel."""
    given = get(config, key, list, tuple, int, float)
    given = default if given in (None, []) else given
    values = given if isinstance(given, Sequence) else [given] * 3
    if not all(type(each) in (int, float) for each in values):
        raise value_error(key, given)
    return tuple(values)


def sides(given: object) -> Pair | None:
    match given:
        case int(side) | {"shortest_edge": int(side)} if side > 0:
            return side, side
        case [int(height), int(width)] | {"height": int(height), "width": int(width)}:
            return (height, width) if min(height, width) > 0 else None
    return None


def image_processor(processors: Configs) -> Config | None:
    nested = section(processors.get(PROCESSOR, {}), "image_processor")
    return nested or processors.get(PREPROCESSOR)


def read(processor: Config) -> Preprocessing:
    kind = str(processor.get("image_processor_type") or processor.get("feature_extractor_type"))
    is_cropping = kind.startswith(_CROPPING_TYPES)
    defaults: dict[str, Any] = {"size": 224, "crop_size": 224, "do_center_crop": True}
    defaults |= _CROPPING if is_cropping else _SQUASHING
    defaults |= next((each for name, each in _OWN_DEFAULTS.items() if kind.startswith(name)), {})
    fields = defaults | {key: each for key, each in processor.items() if each is not None}

    mean, std = (_numbers(fields, key, defaults[key]) for key in ("image_mean", "image_std"))
    if not fields.get("do_normalize", True):
        mean, std = (0.0,) * len(mean), (1.0,) * len(std)
    factor = get(fields, "rescale_factor", int, float) if fields.get("do_rescale", True) else 1
    if (scale := round(255 * (factor or 1 / 255), 9)) not in (0, 1):
        mean, std = (tuple(each / scale for each in values) for values in (mean, std))

    size = fields["size"]
    if tile := section(fields, _TILE).get("longest_edge"):
        size = {"height": tile, "width": tile}
    keeps_shape = "shortest_edge" in size if isinstance(size, dict) else is_cropping
    resized = sides(size) or (224, 224)
    kept = (sides(fields["crop_size"]) if fields["do_center_crop"] else None) or resized
    crop = kept[0] / resized[0]
    if floor(kept[0] / crop) < resized[0]:  # As timm works the size out again.
        crop = nextafter(crop, 0)
    interpolation = dict(enumerate(_FILTERS)).get(get(fields, "resample", int), "bicubic")
    fit = "shortest" if keeps_shape else "squash"
    others = [key for key in _OTHER_STEPS if processor.get(key)]
    others += [kind] * (not kind.startswith(_KNOWN_TYPES))
    others += ["do_resize=false"] * (processor.get("do_resize") is False)
    warnings = [
        f"The source prepares pictures with {each}, which only transformers has. The output has "
        "its mean and deviation, and resizes plainly."
        for each in others
    ]
    stated = None if _PATCHES in processor else kept
    return Preprocessing(mean, std, interpolation, fit, crop, stated, True, warnings)


def for_transformers(model: Model, ledger: Ledger) -> Config | None:
    """Make transformers' file for the preprocessing that another library has stated."""
    steps: Preprocessing | None = model.of_tower("preprocessing")
    size = sides(model.of_tower("image_size"))
    if steps is None or steps.is_transformers or size is None:
        return None
    if steps.fit == "longest" or steps.interpolation not in _FILTERS:
        ledger.warn(
            f"transformers has no processor that prepares pictures as the source does ({steps}, "
            f"by the {steps.fit} side), so none was written."
        )
        return None
    is_clip = f"{model.family.tower}pre_norm.weight" in model.headers
    is_plain = steps.fit == "squash" and steps.crop == 1
    is_siglip = is_plain and f"{model.family.tower}pool.latent" in model.headers
    kind = "CLIP" if is_clip else "Siglip" if is_siglip else "ViT" if is_plain else "Bit"
    return {
        "image_processor_type": f"{kind}ImageProcessor",
        "do_resize": True,
        **_sizes(steps, size, is_cropping=not is_plain),
        "resample": _FILTERS.index(steps.interpolation),
        "do_center_crop": not is_plain,
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": list(steps.mean),
        "image_std": list(steps.std),
        "do_convert_rgb": len(steps.mean) == 3,
    }


def _sizes(steps: Preprocessing, size: Pair, *, is_cropping: bool) -> dict[str, Any]:
    height, width = size
    tall, wide = floor(height / steps.crop), floor(width / steps.crop)
    is_squashed = steps.fit == "squash"
    scaled = {"height": tall, "width": wide} if is_squashed else {"shortest_edge": max(tall, wide)}
    crop = {"crop_size": {"height": height, "width": width}}
    return {"size": scaled} | (crop if is_cropping else {})


def resized(processors: Configs, old: Pair, new: Pair, old_grid: Pair, new_grid: Pair) -> Configs:
    """Rewrite those of these files that must change for pictures of another size."""

    def edited(processor: Config) -> Config:
        if _PATCHES in processor:
            return {**processor, _PATCHES: prod(new_grid)}
        if _TILE in processor:
            whole = get(section(processor, "size"), "longest_edge", int) or 4 * old[0]
            edges = {"size": whole * new[0] // old[0], _TILE: new[0]}
            return {**processor, **{key: {"longest_edge": each} for key, each in edges.items()}}
        steps = read(processor)
        is_cropping = steps.fit != "squash" or steps.crop != 1 or "crop_size" in processor
        sizes = _sizes(steps, new, is_cropping=is_cropping)
        return {**processor, **sizes, **tiles_resized(processor, old, new)}

    files = {}
    if PREPROCESSOR in processors:
        files[PREPROCESSOR] = edited(processors[PREPROCESSOR])
    whole = processors.get(PROCESSOR, {})
    changes: dict[str, Any] = {
        key: count * prod(new_grid) // prod(old_grid)
        for key in _TOKEN_COUNTS
        if (count := get(whole, key, int))
    }
    if nested := section(whole, "image_processor"):
        changes["image_processor"] = edited(nested)
    if changes:
        files[PROCESSOR] = {**whole, **changes}
    return files


def tiles_resized(config: Config, old: Pair, new: Pair) -> dict[str, Any]:
    """Scale LLaVA-NeXT's grids of tiles to the tower's new size."""
    pairs = [sides(each) for each in get(config, "image_grid_pinpoints", list) or ()]
    scaled = [[h * new[0] // old[0], w * new[1] // old[1]] for h, w in filter(None, pairs)]
    return {"image_grid_pinpoints": scaled} if scaled else {}
