"""The CRC-32 of MindSpore's safetensors: over each tensor's name and data, in the names' order."""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from zlib_ng import zlib_ng

from streamvit.io import documents
from streamvit.io.files import Checksum, FileBytes
from streamvit.io.remote.fetcher import Fetcher

_ALL_BITS = 0xFFFF_FFFF
_WIDEST_INTEGER = 8

Span = tuple[int, int, str, str, tuple[Any, ...]]  # A tensor's offsets, name, dtype and shape.


@dataclass(frozen=True, slots=True)
class NamedChecksum(Checksum):
    # The file decides them, and every tensor of it has this checksum.
    spans: tuple[Span, ...] = field(compare=False, repr=False, metadata={"digested": False})

    def compute(self, give_up: Callable[[], bool], fetcher: Fetcher | None) -> int | None:
        crc = 0
        for begin, end, name, code, shape in sorted(self.spans, key=itemgetter(2)):
            offset, size = self.offset + begin, end - begin
            crc = zlib_ng.crc32(name.encode(errors="surrogatepass"), crc)
            if not shape and code[:1] in ("I", "U") and size <= _WIDEST_INTEGER:
                # MindSpore calls bytes() on each array, which makes so many zeros of an integer.
                raw = documents.load(FileBytes(self.file, offset, size))
                zeros = min(int.from_bytes(raw, "little"), (1 << 63) - 1)
                crc = zlib_ng.crc32_combine(crc ^ _ALL_BITS, 0, zeros) ^ _ALL_BITS
            elif size:
                stretch = Checksum(self.file, offset, size, 0, name)
                if (own := stretch.compute(give_up, fetcher)) is None:
                    return None
                crc = zlib_ng.crc32_combine(crc, own, size)
        return crc
