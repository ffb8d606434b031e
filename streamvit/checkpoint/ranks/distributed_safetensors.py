"""What torch's HuggingFaceStorageWriter saves with `save_distributed`: safetensors from each rank.

A header says where each piece starts, but neither a tensor's whole shape nor the number of ranks.
"""

import re
from collections.abc import Sequence

from streamvit.checkpoint import diagnosis
from streamvit.checkpoint.ranks.pieces import Gathered
from streamvit.checkpoint.ranks.series import NUMBER, Whole, check_alike, check_none_missing
from streamvit.checkpoint.side_files import SideFiles
from streamvit.dialects.configs import model_types
from streamvit.errors import NotFoundError
from streamvit.formats import Share, safetensors
from streamvit.io.files import File
from streamvit.io.remote.paths import Location
from streamvit.ledger import Ledger

# The rank and its file, both counted from one.
_NAME = re.compile(rf"shard-{NUMBER}-model-{NUMBER}-of-{NUMBER}\.safetensors")
_TABLE = re.compile(r"\b(embed_tokens|lm_head|wte|word_embeddings)\.weight$")


def join(
    folder: Location, names: Sequence[str], ledger: Ledger, config: Location | None
) -> Whole | None:
    if not any(map(_NAME.fullmatch, names)):
        return None
    listed = sorted({*names, *(path.name for path in folder.iterdir())})
    found = {folder / each[0]: each for each in map(_NAME.fullmatch, listed) if each}
    check_alike("their number of files", {path: int(each[3]) for path, each in found.items()})
    gathered = Gathered(folder, ledger)
    for path in found:
        file = File.at(path)
        entries = list(diagnosis.format_of(file).read(file))
        if any(entry.make_array and not entry.share for entry in entries):
            raise file.damaged("it does not say where its pieces belong")
        gathered.add(path, (entry for entry in entries if entry.make_array))

    ranks, files = (max(1, *(int(each[n]) for each in found.values())) for n in (1, 3))
    divided = [
        keys
        for keys, held in gathered.held.items()
        if any(isinstance(each, Share) and any(each.pieces[0].corner) for each in held.values())
    ]

    def name(number: int) -> str:
        rank, file = divmod(number, files)
        return f"shard-{rank + 1:05}-model-{file + 1:05}-of-{files:05}.safetensors"

    present = {(int(each[1]) - 1) * files + int(each[2]) - 1 for each in found.values()}
    # Where no tensor is divided, each is saved by some one rank, and the others need no such file.
    if divided or files == 1:
        check_none_missing(folder, range(ranks * files), present, name)
    else:
        check_none_missing(folder, range(files), {each % files for each in present}, name)

    *_, language = model_types.language_nodes(SideFiles(folder, "model", config).config).values()
    vocabulary = language.get("vocab_size")
    rows = {keys[0]: gathered.join(keys).shape[:1] for keys in divided or gathered.held}
    for table in filter(_TABLE.search, rows):
        if isinstance(vocabulary, int) and () < rows[table] < (vocabulary,):
            raise NotFoundError(
                f"The {ranks} ranks in {folder} have {rows[table][0]} rows of {table!r}, and the "
                f"config's vocab_size is {vocabulary}. Check that {name(ranks * files)!r} and the "
                "files of later ranks are not missing, and that the config is this model's."
            )
    ledger.note(f"Joined the pieces of {ranks} ranks.")
    if not (divided and (vocabulary,) in rows.values()):
        # Only a table that is cut among the ranks can show that one is missing.
        has_table = any(_TABLE.search(keys[0]) for keys in divided)
        ledger.doubt(
            "partial-source",
            f"The files in {folder} do not say how many ranks there were, and no config's "
            f"vocab_size confirms the {ranks} that are here. If there were more, tensors are cut "
            "short." + " Give the model's folder with --config." * (has_table and not vocabulary),
        )
    return Whole(safetensors.FORMAT, list(gathered.entries()), list(found), folder)
