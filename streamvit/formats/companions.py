"""The files of a model folder that go with its weights: the tokenizer's and the preprocessor's."""

from streamvit.dtypes import DType
from streamvit.formats.base import Data, Files
from streamvit.lazy.arrays import Strided
from streamvit.lazy.files import File
from streamvit.lazy.storage import FileBytes
from streamvit.remote.paths import Location
from streamvit.tensor import Tensor

# Data alone: a model's own Python code does not come along.
_NAMES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
    "vocab.txt",
)


def copies(folder: Location) -> Files:
    """They are streamed as any tensor is."""
    files = {name: File.at(folder / name) for name in _NAMES if (folder / name).is_file()}
    return {name: [_as_data(name, file)] if file.size else [] for name, file in files.items()}


def _as_data(name: str, file: File) -> Data:
    array = Strided.in_c_order(FileBytes.whole(file), DType.UINT8, (file.size,))
    return Data(Tensor(name, array, ()), file.size)
