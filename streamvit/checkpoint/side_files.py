"""What lies beside the weights: the config, the tokenizer and the like, each with its role."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import islice
from pathlib import Path
from typing import Any, Self

from streamvit.errors import NotFoundError, explaining
from streamvit.formats import Files
from streamvit.formats.gguf import Metadata
from streamvit.io import documents, json_documents, limits
from streamvit.io.files import File, FileBytes
from streamvit.io.remote.paths import Location, is_listed
from streamvit.sizes import MIB
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import Strided
from streamvit.tensor.dtypes import DType

Config = Mapping[str, Any]

# Each config, by how the name of its weights starts. A folder may hold several such pairs.
CONFIGS = {
    "config.json": ("model", "pytorch_model"),
    "open_clip_config.json": ("open_clip",),
    "params.json": ("consolidated",),
    "adapter_config.json": ("adapter_model",),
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
    "whole": ["processor_config.json", "video_preprocessor_config.json", "chat_template.json"],
    "licence": ["LICENSE"],
}
_PATTERNS = {
    "tokenizer": r"tokenizer\.model\.v\w+|[\w.-]+\.(tiktoken|spm)|bpe\.codes|normalizer\.json"
    r"|additional_chat_templates",
    # sentence-transformers' files and modules, and the quantisers' settings.
    "whole": r"modules\.json|config_sentence_transformers\.json|sentence_\w+_config\.json"
    r"|\d{1,2}_[A-Z][A-Za-z]+|(quant|quantize|quantization|hf_quant)_config\.json",
    "code": r"(modeling|configuration|tokenization|(image_)?processing)_\w+\.py",
    "licence": r"(?i:(licen[cs]e|notice|copying|use_policy)[\w-]*(\.(txt|md))?)",
}
LOADED_BY_NAME = ("config", "tokenizer", "generation", "images")
_MOST_FILES = 1000  # In one folder of a module.


def role_of(name: str) -> str | None:
    exact = (role for role, names in _NAMES.items() if name in names)
    fitting = (role for role, pattern in _PATTERNS.items() if re.fullmatch(pattern, name))
    return next(exact, None) or next(fitting, None)


@dataclass(frozen=True)
class SideFiles:
    """Each is read when it is wanted, so that a damaged one stops no job that can do without."""

    folder: Location | None = None  # The source's own, if it is a model folder.
    weights: str = ""  # The name of its first file of weights.
    supplied: Location | None = None  # By --config.
    # A GGUF has these in place of files: all of its keys, and those that make its config.
    metadata: Metadata = field(default_factory=dict)
    embedded: Config = field(default_factory=dict)
    # The rest is what adapters, further sources and dequantising have changed.
    edits: Sequence[Callable[[Config], Config]] = ()  # To the config.
    taken: Mapping[str, Location] = field(default_factory=dict)  # From those other sources.
    outdated: Mapping[str, str] = field(default_factory=dict)  # Each with the reason.
    written: Mapping[str, Config] = field(default_factory=dict)  # Anew, in place of any such file.

    def edited(self, edit: Callable[[Config], Config]) -> Self:
        return replace(self, edits=(*self.edits, edit))

    def writing(self, files: Mapping[str, Config]) -> Self:
        return replace(self, written={**self.written, **files})

    def document(self, name: str) -> Config:
        """A JSON file as it stands now. One that is absent is empty."""
        if name in self.written:
            return self.written[name]
        return read(self.entries[name]) if name in self.entries else {}

    def without(self, names: Iterable[str], reason: str) -> Self:
        found = dict.fromkeys(self.entries.keys() & names, reason)
        return replace(self, outdated={**self.outdated, **found})

    @cached_property
    def entries(self) -> Mapping[str, Location]:
        """The source's own, and from --config those whose role the source has no file for."""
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
        """A file that --config names takes the place of the source's own."""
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


def read(path: Location) -> Config:
    return json_documents.read_file(File.at(path))


def config_in(folder: Location, weights: str) -> Location | None:
    """The one that goes with weights of this name, or else one that may describe any."""
    own = [name for name, stems in CONFIGS.items() if weights.startswith(stems)]
    # An adapter has no model's config, and a params.json may as well be a trainer's.
    others = [] if own == ["adapter_config.json"] else ["config.json", "open_clip_config.json"]
    paths = (folder / name for name in dict.fromkeys([*own, *others]))
    return next(filter(is_listed, paths), None)


def belonging_to(weights: str, folder: Location, paths: Iterable[Location]) -> list[Location]:
    """Those that a loader would take with these weights. In doubt, a file is the user's own."""
    config = config_in(folder, weights)
    # Code and modules count only where the model's own files name them.
    lists = (each for each in (config, folder / "modules.json") if each and each.is_file())
    named = b"".join(documents.head(FileBytes.whole(File.at(each)), MIB) for each in lists)

    def belongs(path: Location) -> bool:
        role = role_of(path.name)
        if role == "config":
            return path == config
        if role == "code" or (role == "whole" and path.is_dir()):
            return re.search(rb'"%s[."]' % re.escape(path.stem.encode()), named) is not None
        return role not in (None, "licence")

    return list(filter(belongs, paths))


def _entries(folder: Location) -> dict[str, Location]:
    with explaining(f"read {folder}"):
        names = [path.name for path in folder.iterdir()]
    known = (name for each in _NAMES.values() for name in each)
    names = names or [name for name in known if (folder / name).is_file()]
    return {name: folder / name for name in sorted(names)}


def copies(entries: Mapping[str, Location]) -> Files:
    """They are streamed as any tensor is."""
    files = {name: File.at(path) for name, path in files_in(entries.items())}
    return {name: [_as_data(name, file)] if file.size else [] for name, file in files.items()}


def files_in(entries: Iterable[tuple[str, Location]]) -> Iterator[tuple[str, Location]]:
    for name, path in entries:
        if not path.is_dir():
            yield name, path
            continue
        with explaining(f"read {path}"):
            inside = sorted(islice((each.name for each in path.iterdir()), _MOST_FILES + 1))
        limits.check_limit(path, "files", len(inside), _MOST_FILES)
        # A server's names are text, and may hold a slash.
        inside = [each for each in inside if Path(each).name == each and (path / each).is_file()]
        yield from ((f"{name}/{each}", path / each) for each in inside)


def _as_data(name: str, file: File) -> Tensor:
    array = Strided.in_c_order(FileBytes.whole(file), DType.UINT8, (file.size,))
    return Tensor(name, array, ())
