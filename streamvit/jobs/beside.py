"""The files that go beside the weights, and the fate of each of the source's other files."""

from streamvit.checkpoint import folders, side_files, vocabulary
from streamvit.checkpoint.shards import json_file
from streamvit.checkpoint.source import Source
from streamvit.formats import Files
from streamvit.jobs.describe import Description
from streamvit.ledger import Ledger


def files_beside(description: Description, source: Source, ledger: Ledger) -> Files:
    """Each of the source's other files is copied, rewritten, or entered with the reason why not."""
    side, configs = source.side_files, description.configs
    runs_own_code = any("auto_map" in config for config in configs.values())
    read = {path.name for path in source.files}
    copied = {}
    ledger.side_files.update(side.outdated)
    for name, path in side.entries.items():
        role = side_files.role_of(name)
        if runs_own_code and name.endswith(".py"):
            role = "code"
        if name in read and role is None:
            continue
        if name in configs:
            ledger.side_files[name] = "rewritten"
        elif role in description.roles and (role != "code" or runs_own_code):
            ledger.side_files[name], copied[name] = "copied", path
        elif side.config_path and name == side.config_path.name and configs:
            ledger.side_files[name] = "rewritten"
        else:
            ledger.side_files[name] = _reason(name, role, description, side)
    written = {name: json_file(config) for name, config in configs.items()}
    has_tokenizer = any(side_files.role_of(name) == "tokenizer" for name in side.entries)
    if side.metadata and "tokenizer" in description.roles and not has_tokenizer:
        written |= {
            name: [each] for name, each in vocabulary.files_of(side.metadata, ledger).items()
        }
    return written | dict(side_files.copies(copied))


def _reason(
    name: str, role: str | None, description: Description, side: side_files.SideFiles
) -> str:
    if role == "config" and side.config_path and name != side.config_path.name:
        return "it describes other weights than those that were read"
    if role == "code" and "code" in description.roles:
        return "it is code that the config does not ask for"
    if role:
        return description.reason
    if folders.holds_weights(name):
        return "it holds other weights, or a trainer's state"
    return "no loader is known to need it"
