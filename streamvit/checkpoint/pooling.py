"""How an embedding model makes one vector of a text: sentence-transformers' modules, or a key."""

import re
from pathlib import PurePosixPath

from streamvit.checkpoint import side_files
from streamvit.checkpoint.shards import json_file
from streamvit.checkpoint.side_files import Config, SideFiles
from streamvit.errors import listing
from streamvit.io import json_documents
from streamvit.io.files import File, FileBytes
from streamvit.ledger import Ledger

MODULES = "modules.json"
KEY = "pooling_type"  # After the architecture's name.

_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}  # llama.cpp's numbers.
# The older config has a switch for each mode.
_SWITCHES = {
    "mean": "pooling_mode_mean_tokens",
    "cls": "pooling_mode_cls_token",
    "lasttoken": "pooling_mode_lasttoken",
}
_FOLDER = re.compile(r"\w[\w.-]*")
_HELD = ("Transformer", "Pooling", "Normalize")  # llama.cpp normalizes unless it is told not to.


def type_for_gguf(side: SideFiles, ledger: Ledger) -> int | None:
    """Find llama.cpp's number for the folder's pooling. What it cannot compute is a doubt."""
    if MODULES not in side.entries:
        return None
    file, number = File.at(path := side.entries[MODULES]), None
    modules = [(kind.rpartition(".")[2], folder) for kind, folder in modules_in(file)]
    lost = [f"a module {kind}" for kind, _ in modules if kind not in _HELD]
    for folder in (str(folder) for kind, folder in modules if kind == "Pooling"):
        if not _FOLDER.fullmatch(folder):
            raise file.damaged(f"its module {folder!r:.80} is no folder beside it")
        config = side_files.read(path.parent / folder / "config.json")
        mode = " and ".join(_modes(config))
        number = _TYPES.get(mode)
        lost += [] if number else [f"pooling by {mode}"]
        if config.get("include_prompt") is False and mode != "lasttoken":
            lost.append("pooling without the prompt")
    if lost:
        ledger.doubt(
            "other-embeddings",
            f"{MODULES} asks for {listing(lost)}, which this GGUF cannot hold. llama.cpp would "
            "give other embeddings than sentence-transformers.",
        )
    return number


def for_folder(side: SideFiles) -> dict[str, bytes]:
    """Make the files of sentence-transformers for a GGUF's pooling, unless --config has them."""
    prefix = f"{side.metadata.get('general.architecture')}."
    number, width = (side.embedded.get(prefix + key) for key in (KEY, "embedding_length"))
    if MODULES in side.entries or number not in _TYPES.values():
        return {}
    folders = ["", *(f"{place}_{kind}" for place, kind in enumerate(_HELD) if place)]
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(zip(_HELD, folders, strict=True))
    ]
    switches = {switch: _TYPES[mode] == number for mode, switch in _SWITCHES.items()}
    config = {"word_embedding_dimension": width, **switches}
    return {MODULES: json_file(modules)[0], f"{folders[1]}/config.json": json_file(config)[0]}


def modules_in(file: File) -> list[tuple[str, PurePosixPath]]:
    """Read from modules.json the class and the folder of each module."""
    listed = json_documents.read_value(FileBytes.whole(file))
    try:
        return [(str(each.get("type")), PurePosixPath(each["path"])) for each in listed]
    except (AttributeError, LookupError, TypeError):
        raise file.damaged("it is no list of modules, each with a type and a path") from None


def _modes(config: Config) -> list[str]:
    if given := config.get("pooling_mode"):
        return list(map(str, given if isinstance(given, list) else [given]))
    names = {switch: mode for mode, switch in _SWITCHES.items()}
    switches = (key for key in config if key.startswith("pooling_mode_") and config[key])
    return [names.get(key, key.removeprefix("pooling_mode_")) for key in switches] or ["mean"]
