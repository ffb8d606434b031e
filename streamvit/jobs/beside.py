"""The files that go beside the weights, and the fate of each of the source's other files."""

from collections.abc import Mapping

from streamvit.checkpoint import folders, links, named_files, pooling, side_files, vocabulary
from streamvit.checkpoint.shards import json_file
from streamvit.checkpoint.source import Source
from streamvit.formats import Files
from streamvit.io.remote.paths import Location
from streamvit.jobs.describe import Description
from streamvit.ledger import Ledger

_UNKNOWN = "no loader is known to need it"


def files_beside(description: Description, source: Source, ledger: Ledger) -> Files:
    """Each of the source's other files is copied, rewritten, or entered with the reason why not."""
    side, configs = source.side_files, description.configs
    read = {path.name for path in source.files}
    copied = {}
    ledger.side_files.update(side.outdated)
    for name, path in side.entries.items():
        role = side_files.role_of(name) if side_files.is_of_its_kind(path) else None
        if name in read and role is None:
            continue
        if name in configs:
            ledger.side_files[name] = "rewritten"
        elif role == "licence" and links.leads_out(path, path.parent):
            ledger.side_files[name] = "it is a link that leads out of its folder"
        elif role in description.roles:
            ledger.side_files[name], copied[name] = "copied", path
        elif side.config_path and name == side.config_path.name and configs:
            ledger.side_files[name] = "rewritten"
        else:
            ledger.side_files[name] = _reason(name, role, description, side)
    copied |= _named(copied, description, side, ledger)
    written = {name: json_file(config) for name, config in configs.items()}
    if side.metadata and "tokenizer" in description.roles:
        made = {**vocabulary.for_folder(side, ledger), **pooling.for_folder(side)}
        written |= {name: [content] for name, content in made.items()}
        for name in made.keys() & copied.keys():
            ledger.side_files[name] = "rewritten"
            del copied[name]
    return written | dict(side_files.copies(dict(sorted(copied.items()))))


def _named(
    copied: Mapping[str, Location],
    description: Description,
    side: side_files.SideFiles,
    ledger: Ledger,
) -> dict[str, Location]:
    """Find the code and the modules that the output's own files name, and enter them."""
    named = named_files.named_by(copied, side.folder)
    needed = dict(named.needed)
    for name, config in description.configs.items():
        origin = side.config_path if name in side_files.CONFIGS else side.entries.get(name)
        places = [each for each in (origin and origin.parent, side.folder) if each]
        needed |= named_files.code_for(config, places) if places else {}
    ledger.side_files.update({name.partition("/")[0]: "copied" for name in sorted(needed)})
    ledger.side_files.update(dict.fromkeys(sorted(named.others), _UNKNOWN))
    return needed


def _reason(
    name: str, role: str | None, description: Description, side: side_files.SideFiles
) -> str:
    if role == "config" and side.config_path and name != side.config_path.name:
        return "it describes other weights than those that were read"
    if role:
        return description.reason
    if name.endswith(".py"):
        return "it is code that no file of the output asks for"
    if folders.holds_weights(name):
        return "it holds other weights, or a trainer's state"
    return _UNKNOWN
