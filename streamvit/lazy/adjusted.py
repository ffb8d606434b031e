"""Sources whose elements each need a fix to their bits."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from streamvit.deferred import Buffer, np
from streamvit.dtypes import DType
from streamvit.lazy.workspace import Read, Source, Workspace

Adjustment = Literal["swap bytes", "negate", "conjugate"]


@dataclass(frozen=True, slots=True)
class Adjusted:
    source: Source
    dtype: DType
    adjustment: Adjustment

    def sources(self) -> Iterator[Source]:
        return self.source.sources()

    @contextmanager
    def reader(self, workspace: Workspace) -> Iterator[Read]:
        def read(start: int, out: Buffer) -> None:
            read_stored(start, out)
            self._adjust(out)

        with self.source.reader(workspace) as read_stored:
            yield read

    def _adjust(self, bits: Buffer) -> None:
        is_complex = self.dtype.startswith("complex")
        numbers = bits.view(f"u{self.dtype.size // 2}") if is_complex else bits
        sign = 1 << (8 * numbers.itemsize - 1)
        if self.adjustment == "swap bytes":
            numbers.byteswap(inplace=True)
        elif self.adjustment == "conjugate":
            if is_complex:
                numbers[1::2] ^= sign
        elif "int" in self.dtype:
            np.negative(numbers, out=numbers)
        else:
            numbers ^= sign
