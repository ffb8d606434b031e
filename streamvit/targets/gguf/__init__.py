"""The target for llama.cpp: each tensor's type, the metadata, and the files that go together."""

from streamvit.formats import gguf
from streamvit.quantization import ggml
from streamvit.targets import Target
from streamvit.targets.gguf.files import RUNTIME, choose_output, lay_out
from streamvit.targets.gguf.tensors import cast, takes_quantized
from streamvit.tensor.dtypes import DType

TARGET = Target(
    cast,
    lay_out,
    choose_output,
    RUNTIME,
    schemes=ggml.WRITTEN,
    takes_quantized=takes_quantized,
    format=gguf.FORMAT,
    precision=DType.FLOAT32,
    ties_heads=True,
    keeps_unmapped=False,
)
