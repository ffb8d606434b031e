"""Open a LoRA adapter of peft's or of mlx-lm's, as the changes that it makes to a model."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from streamvit.checkpoint import diagnosis, folders, side_files
from streamvit.checkpoint.adapters import mlx, peft, peft_settings
from streamvit.checkpoint.adapters.changes import Adapter, Settings
from streamvit.checkpoint.added import open_added
from streamvit.checkpoint.side_files import ADAPTER_CONFIG, SideFiles
from streamvit.errors import Error, NotFoundError, explaining
from streamvit.io.remote.paths import Location
from streamvit.io.remote.secrets import scrubbed
from streamvit.ledger import Ledger

__all__ = ["WEIGHTS", "Adapter", "open_adapter"]

WEIGHTS = (*peft.WEIGHTS, *mlx.WEIGHTS)

# A trainer keeps its ranks' files in a folder of their own, beside the adapter's config.
_OF_RANKS = re.compile(r"global_step\d+|pytorch_model_fsdp_\d+")


def open_adapter(path: Location, strength: float, ledger: Ledger) -> Adapter:
    """Open the adapter in a folder, a file or a trainer's ranks. `strength` scales its products."""
    folder = _folder_of(path)
    settings = Settings(_fit_to_show(side_files.read(folder / ADAPTER_CONFIG)), path)
    library = mlx if mlx.recognise(settings.config) else peft
    if library is peft:
        peft_settings.check(settings.config, path)
    # The weights are opened as a model's are, which joins a trainer's ranks.
    source = open_added(path, ledger, _weights_at(path, library.WEIGHTS))
    training, changes = library.read(source.tensors, settings, ledger)
    if library is peft and not any(change.has_factors for change in changes):
        raise Error(
            f"{path} has an {ADAPTER_CONFIG}, and its weights have no lora_A. If they are a merged "
            "model's, convert it without --lora."
        )
    files, side = [*source.files, folder / ADAPTER_CONFIG], SideFiles(folder, library.WEIGHTS[0])
    source = replace(source, name=str(path), files=files, side_files=side)
    return Adapter(source, training, changes, strength)


def _folder_of(path: Location) -> Location:
    """Find the folder that has the adapter's config."""
    diagnosis.check_present(path)
    with explaining(f"read {path}"):
        folder = path.parent if path.is_file() else path
        if _OF_RANKS.fullmatch(folder.name) and not (folder / ADAPTER_CONFIG).is_file():
            folder = folder.parent
        if (folder / ADAPTER_CONFIG).is_file():
            return folder
    raise NotFoundError(
        f"{path} is no adapter, since {folder} has no {ADAPTER_CONFIG}. Give --lora the folder "
        "that peft or mlx-lm saved. If a trainer left that file out, peft's "
        "LoraConfig.save_pretrained writes it."
    )


def _weights_at(path: Location, usual: Sequence[str]) -> Location:
    """Choose the library's usual file, which may lie beside a model's, or else the whole folder."""
    with explaining(f"read {path}"):
        if path.is_file():
            return path
        file = next((path / name for name in usual if (path / name).is_file()), path)
        # Beside the ranks' files it may be a stub, which opening the folder finds out.
        has_ranks = any(_OF_RANKS.fullmatch(each.name) for each in path.iterdir())
        return path if has_ranks and not folders.other_weights(path, usual) else file


def _fit_to_show(node: Any) -> Any:
    """Take the passwords and signatures out of a config, any text of which a message may quote."""
    match node:
        case str():
            return scrubbed(node)
        case list():
            return [_fit_to_show(each) for each in node]
        case dict():
            return {_fit_to_show(key): _fit_to_show(each) for key, each in node.items()}
    return node
