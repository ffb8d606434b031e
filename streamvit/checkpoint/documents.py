"""Read the config and the processors of a checkpoint, for the dialects."""

from streamvit.checkpoint import Checkpoint, side_files
from streamvit.dialects.configs import Documents, preprocessing
from streamvit.errors import DamagedError
from streamvit.ledger import Ledger


def documents_of(source: Checkpoint, ledger: Ledger) -> Documents:
    """Collect them, with a warning for one that is damaged or passed over."""
    side, processors = source.side_files, {}
    present = {*side.entries, *side.written}
    for name in sorted({preprocessing.PREPROCESSOR, preprocessing.PROCESSOR} & present):
        try:
            processors[name] = side.document(name)
        except DamagedError as error:
            ledger.warn(f"The source's preprocessing is not known. {error}")
    path, offered = side.config_path, side.supplied_config
    if path and offered and offered != path and side_files.read(offered) != side_files.read(path):
        ledger.warn(
            f"Took the source's own {path}, and not the one of --config, which differs. For that "
            f"one, give --config {offered}."
        )
    is_supplied = path is not None and path in (side.supplied, offered)
    name = path.name if path else "The GGUF's metadata" if side.embedded else "config.json"
    return Documents(name, side.config, processors, is_supplied, lambda: side.translated)
