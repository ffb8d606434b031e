"""The target for llama.cpp: each tensor's type, the metadata, and the files that go together."""

from streamvit.formats import gguf
from streamvit.quantization.ggml.mixes import MIXES
from streamvit.targets import Target
from streamvit.targets.gguf.files import RUNTIME, choose_output, lay_out
from streamvit.targets.gguf.tensors import finish
from streamvit.tensor.dtypes import DType

TARGET = Target(
    finish,
    lay_out,
    choose_output,
    RUNTIME,
    schemes=MIXES,
    format=gguf.FORMAT,
    precision=DType.FLOAT32,
    ties_heads=True,
    keeps_unmapped=False,
)
