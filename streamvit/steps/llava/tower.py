"""Give LLaVA the tower of another source: a CLIP or its vision model, in any dialect."""

from dataclasses import replace

from streamvit.checkpoint import Checkpoint
from streamvit.checkpoint.added import joined
from streamvit.dialects.configs import Config, Configs, llava_original, without
from streamvit.dialects.configs.preprocessing import PREPROCESSOR, PROCESSOR, image_processor
from streamvit.errors import Error, UsageError
from streamvit.io.remote.secrets import scrubbed
from streamvit.ledger import Ledger
from streamvit.options import Options, parse_options
from streamvit.steps.dequantize import drop_leftover_settings
from streamvit.steps.detect import detect
from streamvit.steps.select import select
from streamvit.steps.translate import translate
from streamvit.targets.plain.configs import configs_for
from streamvit.tensor import Tensor

PREFIX = "model.vision_tower."

_PROJECTION = "visual_projection.weight"
# A part with a dtype of its own would be loaded in it, and the authors load all in one.
_OF_A_WHOLE_MODEL = ("architectures", "dtype", "torch_dtype", "_name_or_path")


def add(source: Checkpoint, added: Checkpoint, options: Options, ledger: Ledger) -> Checkpoint:
    config = source.side_files.config
    if not llava_original.recognise(config):
        raise UsageError(
            f"The tower's settings go into the config.json of LLaVA's authors, which {source.name} "
            "lacks. Give it with --config."
        )
    is_openai = bool(llava_original.named_sizes(config))
    tensors, files = _as_clip_tower(added, is_openai, options, ledger)
    settings = without(files["config.json"], *_OF_A_WHOLE_MODEL)
    _check_fit(source, added, settings, ledger)

    stored = [each for each in source.tensors if each.name.startswith(PREFIX)]
    if stored and config.get("unfreeze_mm_vision_tower"):
        kept, unused = stored, tensors
        reason = f"the tower in {source.name} was trained, so {added.name} gives only its settings"
    else:
        kept, unused = tensors, stored
        reason = f"the tower of {added.name} takes the place of the stored one, which was frozen"
    for tensor in unused:
        ledger.drop(tensor, reason)
    if unused:
        ledger.note(f"As for LLaVA's authors, {reason}.")

    side = source.side_files.edited(lambda config: {**config, llava_original.TOWER: settings})
    if pictures := image_processor(files):
        side = side.without([PROCESSOR], f"{added.name} says how pictures are prepared")
        side = side.writing({PREPROCESSOR: pictures})
    rest = [each for each in source.tensors if not each.name.startswith(PREFIX)]
    theirs = added.side_files
    used = [theirs.config_path, *map(theirs.entries.get, (PREPROCESSOR, PROCESSOR))]
    source = replace(source, tensors=[*rest, *kept], side_files=side)
    return joined(source, added, [*filter(None, used)], ledger)


def _as_clip_tower(
    added: Checkpoint, is_openai: bool, options: Options, ledger: Ledger
) -> tuple[list[Tensor], Configs]:
    """Convert a source to transformers' CLIPVisionModel, with the files that describe it."""
    own = Ledger([replace(each, name=each.origin) for each in added.tensors])
    heads = options.heads.get("vision") or options.heads.get("")
    wanted = parse_options({"target": "hf", "part": "vision", "heads": heads})
    if is_openai and not added.side_files.config:
        wanted = replace(wanted, set={"activation": "quick_gelu"})
    try:
        clip = replace(added, target=wanted.target)
        for step in (select, drop_leftover_settings, detect, translate):
            clip = step(clip, wanted, own)
        tensors = list(own.account(clip.translated))
        assert clip.fit  # There is a target.
        files = {**clip.fit.source.documents.processors, **configs_for(clip, wanted, own).configs}
    except Error as error:
        raise Error(
            f"--add takes a projector or a CLIP, and {added.name} gives neither. Read as with "
            f"--target hf --part vision: {error}",
            kind=error.kind,
        ) from None
    if (kind := files.get("config.json", {}).get("model_type")) != "clip_vision_model":
        raise UsageError(f"{added.name} is a {kind}, and LLaVA's tower is a CLIP. Check --add.")
    ledger.dropped.update(dict.fromkeys(own.dropped, "LLaVA takes only the tower of a CLIP"))
    ledger.warn(*(f"Of {added.name}: {each}" for each in own.warnings if each not in own.doubts))
    if own.doubts:
        ledger.doubt(
            "unstated-settings",
            f"{added.name} does not state its settings. Give --add a folder with its config.",
        )
    for tensor in tensors:
        if tensor.name == _PROJECTION:
            ledger.drop(tensor, "LLaVA takes the tower's tokens, before this projection")
    tower = (each for each in tensors if each.name != _PROJECTION)
    return [replace(each, name=f"{PREFIX}vision_tower.{each.name}") for each in tower], files


def _check_fit(source: Checkpoint, added: Checkpoint, settings: Config, ledger: Ledger) -> None:
    config = source.side_files.config
    named = f"{scrubbed(str(config.get('mm_vision_tower')))!r:.200}"
    first = (each.shape for each in source.tensors if each.name == "model.mm_projector.0.weight")
    taken = next((shape[1] for shape in first if len(shape) == 2), None)
    width = settings.get("hidden_size", 768)
    if taken not in (None, width):
        raise UsageError(
            f"The projector takes tokens of width {taken}, and those of {added.name} have {width}. "
            f"Give --add the tower that the config names, which is {named}."
        )
    sizes = llava_original.named_sizes(config)
    found = {"image_size": 224, "patch_size": 32, **settings}  # transformers' defaults.
    if odd := " and ".join(f"{key}={found[key]}" for key in sizes if found[key] != sizes[key]):
        ledger.doubt(
            "wrong-tower",
            f"{added.name} has {odd}, so it is not {named}, which the config names. Give that "
            "one with --add.",
        )
    else:
        ledger.note(f"The config names the tower {named}. Of {added.name}, only sizes are checked.")
