"""What lies beside the weights: the config, the tokenizer and the like, each with its role."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import islice
from pathlib import Path
from typing import Any, Self

from streamvit.dialects.configs import registry
from streamvit.errors import DamagedError, NotFoundError, explaining
from streamvit.formats import Files
from streamvit.formats.gguf import Metadata
from streamvit.io import json_documents, limits
from streamvit.io.files import File, FileBytes
from streamvit.io.remote.paths import Location, is_listed
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import Strided
from streamvit.tensor.dtypes import DType

Config = Mapping[str, Any]

ADAPTER_CONFIG = "adapter_config.json"
# Each config, by how the name of its weights starts. A folder may hold several such pairs.
CONFIGS = {
    "config.json": ("model", "pytorch_model"),
    "open_clip_config.json": ("open_clip",),
    "params.json": ("consolidated",),
    ADAPTER_CONFIG: ("adapter",),
}
# The names that loaders know. A web server lists nothing, so it is asked for each of these.
_NAMES = {
    "config": [*CONFIGS],
    "tokenizer": [
        *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tekken.json"),
        *("added_tokens.json", "special_tokens_map.json", "vocab.json", "vocab.txt", "merges.txt"),
        *("sentencepiece.bpe.model", "spiece.model", "chat_template.jinja"),
    ],
    "generation": ["generation_config.json"],
    "images": ["preprocessor_config.json"],
    "whole": [
        *("processor_config.json", "video_preprocessor_config.json", "chat_template.json"),
        *("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"),
    ],
    "licence": ["LICENSE"],
}
TEMPLATES = "additional_chat_templates"  # The one folder that a loader knows by its name.
_LICENCE = r"licen[cs]e|notices?|copying|(acceptable_)?use_policy"
_OF_A_LICENCE = r"model|weights|code|data|agreement|third[_-]party|apache|mit|bsd|[al]?gpl|cc"
_PATTERNS = {
    "tokenizer": rf"{TEMPLATES}|tokenizer\.model\.v\w+|\w[\w.-]*\.(tiktoken|spm)|bpe\.codes"
    r"|(spm|spm_char|sentencepiece|tiktoken)\.model|prophetnet\.tokenizer|dict\.txt"
    r"|((entity|target)_vocab|vocab-(src|tgt)|word_(shape|pronunciation))\.json"
    r"|(normalizer|emoji|byte_maps)\.json",
    # sentence-transformers' rarer files, and the quantizers' settings.
    "whole": r"(sentence_[\w-]+|router|quant|quantize|quantization|hf_quant)_config\.json",
    # Only known words may go with it, since a license_key.txt is no licence.
    "licence": rf"(?i:(({_OF_A_LICENCE})[_-])?({_LICENCE})([_.-]({_OF_A_LICENCE}|\d\.\d))*"
    r"(\.(txt|md|rst))?)",
}
_MOST_FILES = 1000  # In a folder within the model's.


def role_of(name: str) -> str | None:
    exact = (role for role, names in _NAMES.items() if name in names)
    fitting = (role for role, pattern in _PATTERNS.items() if re.fullmatch(pattern, name))
    return next(exact, None) or next(fitting, None)


def is_loaded(name: str) -> bool:
    """Does a loader read a side file of this name?"""
    return role_of(name) not in (None, "licence")


def is_of_its_kind(path: Location) -> bool:
    """Tell whether it is a file, or a folder, as a loader expects one of its name to be."""
    return role_of(path.name) is not None and path.is_dir() == (path.name == TEMPLATES)


@dataclass(frozen=True)
class SideFiles:
    """The files beside a checkpoint's weights, and the changes that steps have made to them.

    Each is read when it is wanted, so that a damaged one stops no job that can do without.
    """

    folder: Location | None = None  # The source's own, if it is a model folder.
    weights: str = ""  # The name of its first file of weights.
    supplied: Location | None = None  # By --config.
    # A GGUF has these in place of files: all of its keys, and those that make its config.
    metadata: Metadata = field(default_factory=dict)
    embedded: Config = field(default_factory=dict)
    # The rest is what adapters, further sources and dequantizing have changed.
    edits: Sequence[Callable[[Config], Config]] = ()  # To the config.
    taken: Mapping[str, Location] = field(default_factory=dict)  # From those other sources.
    outdated: Mapping[str, str] = field(default_factory=dict)  # Each with the reason.
    written: Mapping[str, Config] = field(default_factory=dict)  # Anew, in place of any such file.
    texts: Mapping[str, str] = field(default_factory=dict)  # The same, for what is not JSON.

    def edited(self, edit: Callable[[Config], Config]) -> Self:
        return replace(self, edits=(*self.edits, edit))

    def writing(self, files: Mapping[str, Config]) -> Self:
        return replace(self, written={**self.written, **files})

    def document(self, name: str) -> Config:
        """Read a JSON file as it stands now. One that is absent is empty."""
        if name in self.written:
            return self.written[name]
        return read(self.entries[name]) if name in self.entries else {}

    def without(self, names: Iterable[str], reason: str) -> Self:
        found = dict.fromkeys(self.entries.keys() & names, reason)
        return replace(self, outdated={**self.outdated, **found})

    @cached_property
    def entries(self) -> Mapping[str, Location]:
        """The files by name: the source's, and those of --config in the roles that it lacks."""
        own = _entries(self.folder) if self.folder else {}
        roles = {role_of(name) for name in own}
        offered = _entries(self._supplied_folder) if self._supplied_folder else {}
        lacking = {name: each for name, each in offered.items() if role_of(name) not in roles}
        found = {name: each for name, each in lacking.items() if role_of(name)} | own
        return {name: found[name] for name in found if name not in self.outdated} | {**self.taken}

    @cached_property
    def _supplied_folder(self) -> Location | None:
        path = self.supplied
        if path is None or path.is_dir():
            return path
        return path.parent if path.name in CONFIGS else None

    @cached_property
    def config_path(self) -> Location | None:
        """The config's file. One that --config names takes the place of the source's own."""
        if self.supplied and not self.supplied.is_dir():
            File.at(self.supplied)  # It must exist, even where no step reads it.
            return self.supplied
        own = config_in(self.folder, self.weights) if self.folder else None
        own = self.taken.get("config.json", own)
        if self.supplied and not (own or self.supplied_config):
            raise NotFoundError(
                f"{self.supplied} holds none of {', '.join(CONFIGS)}. Give --config the model's "
                "folder, or its config file."
            )
        return own or self.supplied_config

    @cached_property
    def supplied_config(self) -> Location | None:
        if self.supplied is None or not self.supplied.is_dir():
            return None
        return config_in(self.supplied, self.weights) or config_in(self.supplied, "consolidated")

    @cached_property
    def config(self) -> Config:
        config = read(self.config_path) if self.config_path else self.embedded
        return reduce(lambda config, edit: edit(config), self.edits if config else (), config)

    @cached_property
    def translated(self) -> Config:
        """The config in transformers' form, if it is of a kind that is only read as such."""
        return registry.in_transformers_form(self.config)


def read(path: Location) -> Config:
    return json_documents.read_file(File.at(path))


def read_if_whole(path: Location) -> Config:
    """Read a JSON file, and take a damaged one for empty. It stops only a job that needs it."""
    with suppress(DamagedError):
        return read(path)
    return {}


def config_in(folder: Location, weights: str) -> Location | None:
    """Find the config that goes with weights of this name, or else one that may go with any."""
    own = [name for name, stems in CONFIGS.items() if weights.startswith(stems)]
    # An adapter has no model's config, and a params.json may as well be a trainer's.
    others = [] if own == [ADAPTER_CONFIG] else ["config.json", "open_clip_config.json"]
    paths = (folder / name for name in dict.fromkeys([*own, *others]))
    return next(filter(is_listed, paths), None)


def _entries(folder: Location) -> dict[str, Location]:
    with explaining(f"read {folder}"):
        names = [path.name for path in folder.iterdir()]
    known = (name for each in _NAMES.values() for name in each)
    names = names or [name for name in known if (folder / name).is_file()]
    return {name: folder / name for name in sorted(names)}


def copies(entries: Mapping[str, Location]) -> Files:
    """Lay out copies of these files, which are streamed as any tensor is."""
    files = {name: File.at(path) for name, path in files_in(entries.items())}
    return {name: [_as_data(name, file)] if file.size else [] for name, file in files.items()}


def files_in(entries: Iterable[tuple[str, Location]]) -> Iterator[tuple[str, Location]]:
    """Yield each file as it is, and of the folder of chat templates only the templates."""
    for name, path in entries:
        if name != TEMPLATES:
            yield name, path
            continue
        for each, inner in files_of(path).items():
            if each.endswith(".jinja") and not each.startswith("."):
                yield f"{name}/{each}", inner


def files_of(folder: Location) -> dict[str, Location]:
    """List the files of a folder within the model's. One that is absent has none."""
    if not folder.is_dir():
        return {}
    with explaining(f"read {folder}"):
        names = sorted(islice((each.name for each in folder.iterdir()), _MOST_FILES + 1))
    limits.check_limit(folder, "files", len(names), _MOST_FILES)
    # A server's names are text, and may hold a slash.
    paths = {name: folder / name for name in names if Path(name).name == name}
    return {name: path for name, path in paths.items() if not path.is_dir()}


def _as_data(name: str, file: File) -> Tensor:
    array = Strided.in_c_order(FileBytes.whole(file), DType.UINT8, (file.size,))
    return Tensor(name, array, ())
