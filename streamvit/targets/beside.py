"""The files that go beside the weights, and the fate of each of the source's other files."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field

from streamvit.checkpoint import Checkpoint, folders, links, named_files, pooling, side_files
from streamvit.checkpoint.shards import json_file
from streamvit.dialects.configs import Configs
from streamvit.formats import Files
from streamvit.io.remote.paths import Location
from streamvit.ledger import Ledger
from streamvit.tokenizer import to_folder

ALWAYS = frozenset({"licence"})  # The roles of side files that hold for any model.

_UNKNOWN = "no loader is known to need it"


@dataclass(frozen=True)
class Beside:
    """What a target wants beside its weights."""

    configs: Configs = field(default_factory=dict)  # Those that are written anew.
    roles: Set[str] = ALWAYS  # Of the side files that still hold, and are copied.
    reason: str = ""  # Why the others are not.
    weights_stem: str | None = None  # Of the one file that its loader takes, if not shards.
    is_embedded: Callable[[str], bool] = lambda name: False  # The weights' file has its content.


def files_beside(beside: Beside, source: Checkpoint, ledger: Ledger) -> Files:
    """Lay out the side files, and enter each of the source's as copied, rewritten or left out."""
    side, configs = source.side_files, beside.configs
    read = {path.name for path in source.files}
    copied = {}
    ledger.side_files.update(side.outdated)
    for name, path in side.entries.items():
        role = side_files.role_of(name) if side_files.is_of_its_kind(path) else None
        if name in read and role is None:
            continue
        if name in configs or beside.is_embedded(name):
            ledger.side_files[name] = "rewritten"
        elif role == "licence" and links.leads_out(path, path.parent):
            ledger.side_files[name] = "it is a link that leads out of its folder"
        elif role in beside.roles:
            ledger.side_files[name], copied[name] = "copied", path
        elif side.config_path and name == side.config_path.name and configs:
            ledger.side_files[name] = "rewritten"
        else:
            ledger.side_files[name] = _reason(name, role, beside, side)
    copied |= _named(copied, beside, side, ledger)
    written = {name: json_file(config) for name, config in configs.items()}
    if side.metadata and "tokenizer" in beside.roles:
        made = {**to_folder.files_for(side, ledger), **pooling.for_folder(side)}
        written |= {name: [content] for name, content in made.items()}
        for name in made.keys() & copied.keys():
            ledger.side_files[name] = "rewritten"
            del copied[name]
    return written | dict(side_files.copies(dict(sorted(copied.items()))))


def _named(
    copied: Mapping[str, Location], beside: Beside, side: side_files.SideFiles, ledger: Ledger
) -> dict[str, Location]:
    """Find the code and the modules that the output's own files name, and enter them."""
    named = named_files.named_by(copied, side.folder)
    needed = dict(named.needed)
    for name, config in beside.configs.items():
        origin = side.config_path if name in side_files.CONFIGS else side.entries.get(name)
        places = [each for each in (origin and origin.parent, side.folder) if each]
        needed |= named_files.code_for(config, places) if places else {}
    ledger.side_files.update({name.partition("/")[0]: "copied" for name in sorted(needed)})
    ledger.side_files.update(dict.fromkeys(sorted(named.others), _UNKNOWN))
    return needed


def _reason(name: str, role: str | None, beside: Beside, side: side_files.SideFiles) -> str:
    if role == "config" and side.config_path and name != side.config_path.name:
        return "it describes other weights than those that were read"
    if role:
        return beside.reason
    if name.endswith(".py"):
        return "it is code that no file of the output asks for"
    if folders.holds_weights(name):
        return "it holds other weights, or a trainer's state"
    return _UNKNOWN
