"""The CRC-32 of MindSpore's safetensors: over each tensor's name and data, in the names' order."""

from collections.abc import Callable
from dataclasses import dataclass, field

from zlib_ng import zlib_ng

from streamvit.io import documents
from streamvit.io.files import Checksum, FileBytes
from streamvit.io.remote.fetcher import Fetcher

_ALL_BITS = 0xFFFF_FFFF
_WIDEST_INTEGER = 8


@dataclass(frozen=True, slots=True)
class NamedSpan:
    name: str
    offset: int
    size: int
    is_integer_scalar: bool


@dataclass(frozen=True, slots=True)
class NamedChecksum(Checksum):
    # The file decides them, and every tensor of it has this checksum.
    spans: tuple[NamedSpan, ...] = field(compare=False, repr=False, metadata={"digested": False})

    def compute(self, give_up: Callable[[], bool], fetcher: Fetcher | None) -> int | None:
        crc = 0
        for span in self.spans:
            crc = zlib_ng.crc32(span.name.encode(errors="surrogatepass"), crc)
            if span.is_integer_scalar and span.size <= _WIDEST_INTEGER:
                # MindSpore calls bytes() on each array, which makes so many zeros of an integer.
                raw = documents.load(FileBytes(self.file, span.offset, span.size))
                zeros = min(int.from_bytes(raw, "little"), (1 << 63) - 1)
                crc = zlib_ng.crc32_combine(crc ^ _ALL_BITS, 0, zeros) ^ _ALL_BITS
            elif span.size:
                stretch = Checksum(self.file, span.offset, span.size, 0, span.name)
                if (own := stretch.compute(give_up, fetcher)) is None:
                    return None
                crc = zlib_ng.crc32_combine(crc, own, span.size)
        return crc
