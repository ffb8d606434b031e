"""The quantized types of ggml, llama.cpp's tensor library. Each stores a row in blocks."""

from dataclasses import dataclass

from streamvit.tensor.boxes import Shape


@dataclass(frozen=True, slots=True)
class BlockType:
    name: str
    number: int  # In a GGUF file, and in the library's calls.
    values: int  # In a block.
    size: int  # Of a block, in bytes.

    def shape_of_bytes(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] // self.values * self.size)

    def shape_of_values(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] // self.size * self.values)


BLOCK_TYPES = {
    each.name: each
    for each in [
        BlockType("q4_0", 2, 32, 18),
        BlockType("q4_1", 3, 32, 20),
        BlockType("q5_0", 6, 32, 22),
        BlockType("q5_1", 7, 32, 24),
        BlockType("q8_0", 8, 32, 34),
        BlockType("q2_k", 10, 256, 84),
        BlockType("q3_k", 11, 256, 110),
        BlockType("q4_k", 12, 256, 144),
        BlockType("q5_k", 13, 256, 176),
        BlockType("q6_k", 14, 256, 210),
        BlockType("iq2_xxs", 16, 256, 66),
        BlockType("iq2_xs", 17, 256, 74),
        BlockType("iq3_xxs", 18, 256, 98),
        BlockType("iq1_s", 19, 256, 50),
        BlockType("iq4_nl", 20, 32, 18),
        BlockType("iq3_s", 21, 256, 110),
        BlockType("iq2_s", 22, 256, 82),
        BlockType("iq4_xs", 23, 256, 136),
        BlockType("iq1_m", 29, 256, 56),
        BlockType("tq1_0", 34, 256, 54),
        BlockType("tq2_0", 35, 256, 66),
        BlockType("mxfp4", 39, 32, 17),
        BlockType("nvfp4", 40, 64, 36),
        BlockType("q1_0", 41, 128, 18),
        BlockType("q2_0", 42, 64, 18),
    ]
}
