"""Read an adapter of mlx-lm's."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from streamvit.checkpoint.adapters.changes import Change, Role, Settings, Training
from streamvit.checkpoint.side_files import Config
from streamvit.errors import DamagedError
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor

WEIGHTS = ("adapters.safetensors",)

_KIND, _LORA = "fine_tune_type", "lora_parameters"
# By how a name ends. A layer's two factors make [in, out], and an embedding's make its table.
_OF_LAYERS: Mapping[str, Role] = {"lora_a": "A", "lora_b": "B", "m": "lengths"}
_OF_EMBEDDINGS: Mapping[str, Role] = {"lora_a": "B", "lora_b": "A", "m": "lengths"}
_OF_STACKS: Mapping[str, Role] = {"lora_a": "stack A", "lora_b": "stack B"}
_EMBEDDING = re.compile(r"(embed_tokens\w*|embed_in|embeddings?|wte|wpe)\Z")


def recognise(config: Config) -> bool:
    return "peft_type" not in config and (_KIND in config or _LORA in config)


def read(
    tensors: Sequence[Tensor], settings: Settings, ledger: Ledger
) -> tuple[Training, list[Change]]:
    """Read an adapter of mlx-lm's, by the settings that its tuner/utils.py follows in loading."""
    config = settings.config
    settings.number("num_layers", config.get("num_layers"), least=-1e9)
    training = Training(
        "mlx",
        base=config.get("model"),
        blocks="the last blocks",
        has_stacks_upright=True,
        keeps_experts_upright=True,
        ties_every_change=True,
        merger_of_whole_layers="mlx_lm.fuse",
    )
    match config.get(_KIND, "lora"):
        case "full":
            return training, [Change(each.name, {"saved": each}) for each in tensors]
        case "lora" | "dora" as kind:
            return training, list(_changes(tensors, settings, kind == "dora"))
        case other:
            raise settings.error(_KIND, other)


def _changes(tensors: Sequence[Tensor], settings: Settings, is_dora: bool) -> Iterator[Change]:
    lora = settings.get(_LORA, dict)
    rank = settings.number("rank", lora.get("rank"), least=1)
    scale = settings.number("scale", lora.get("scale"))
    found: dict[str, dict[Role, Tensor]] = {}
    for tensor in tensors:
        module, _, ending = tensor.name.rpartition(".")
        roles = _OF_EMBEDDINGS if _EMBEDDING.search(module) else _OF_LAYERS
        roles = _OF_STACKS if len(tensor.shape) == 3 else roles
        if ending not in roles:
            raise DamagedError(
                f"{settings.path} has {tensor.name!r}, which is no part of a LoRA of mlx-lm's. "
                "Check that the adapter has its own config."
            )
        if roles is _OF_LAYERS and len(tensor.shape) == 2:
            tensor = replace(tensor, array=tensor.array.permute((1, 0)))
        found.setdefault(module, {})[roles[ending]] = tensor
    for module, by_role in found.items():
        settings.check_roles(by_role, is_dora)
        settings.check_rank(by_role, rank)
        yield Change(f"{module}.weight", by_role, scale)
