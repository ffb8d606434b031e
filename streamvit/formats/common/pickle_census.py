"""Count a pickle's instructions and tensors against the limits, without following it.

A regular expression steps over the instructions many times faster than they can be followed, and
keeps nothing. It stops at anything that is not valid, which the unpickler then reports.
"""

import io
import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache, partial
from operator import itemgetter
from typing import BinaryIO

from streamvit.io import limits
from streamvit.io.compression import Blob, Encoded

MOST_INSTRUCTIONS = 20_000_000  # A distributed checkpoint takes about 100 for each tensor.
LONGEST_LINE = 4096

# A torch tensor has one reference to a storage, and an array one string of bytes.
_OF_A_TENSOR = (
    pickle.BINPERSID,
    pickle.SHORT_BINBYTES,
    pickle.BINBYTES,
    pickle.BINBYTES8,
    pickle.BYTEARRAY8,
)
_NUMPY_PLACEHOLDER = 1  # NumPy's pickles have one such string that is no array's.
_SHORT = 256  # Longer payloads are skipped, where shorter ones are matched.

_More = Callable[[int], bytes]  # Skips so many bytes, and gives some that follow.


def check(data: Blob, start: int = 0) -> None:
    if data.size - start <= min(limits.MOST_ENTRIES, MOST_INSTRUCTIONS):
        return
    instructions = limits.Tally(data.file, "instructions", MOST_INSTRUCTIONS)
    tensors = limits.Tally(data.file, "tensors", limits.MOST_ENTRIES, -_NUMPY_PLACEHOLDER)

    def count(more: _More) -> None:
        for codes in _codes(more, start, data.size):
            instructions.add(len(codes))
            tensors.add(sum(map(codes.count, _OF_A_TENSOR)))

    if isinstance(data, Encoded):
        with closing(data.pieces()) as pieces:
            count(partial(_more_of_pieces, pieces))
    else:
        with data.stream() as stream:
            count(partial(_more_of_stream, stream))


def _more_of_stream(stream: BinaryIO, skipped: int) -> bytes:
    stream.seek(skipped, io.SEEK_CUR)
    if isinstance(stream, io.BufferedReader):
        # One buffer, as the unpickler will read it. A remote file keeps those bytes for it.
        return stream.read(len(stream.peek()))
    return stream.read(io.DEFAULT_BUFFER_SIZE)


def _more_of_pieces(pieces: Iterator[bytes], skipped: int) -> bytes:
    for piece in pieces:
        if skipped < len(piece):
            return piece[skipped:]
        skipped -= len(piece)
    return b""


def _codes(more: _More, start: int, size: int) -> Iterator[bytes]:
    """Yield the first byte of each instruction, in runs."""
    one, one_or_rest, length_fields = _grammar()
    held, position = b"", start
    while -size < len(held) - position <= 2 * LONGEST_LINE:
        if not (piece := more(max(position - len(held), 0))):
            return
        held, position = held[position:] + piece, 0
        while position < len(held):
            found = one_or_rest.findall(held, position)
            position = len(held) - (0 if one.fullmatch(found[-1]) else len(found.pop()))
            codes = bytes(map(itemgetter(0), found))
            code = held[position : position + 1]
            width = length_fields.get(code)
            if width is None or position + width >= len(held):
                yield codes
                if code == pickle.STOP:
                    return
                break
            yield codes + code
            position += (
                1 + width + int.from_bytes(held[position + 1 : position + 1 + width], "little")
            )


@cache
def _grammar() -> tuple[re.Pattern[bytes], re.Pattern[bytes], dict[bytes, int]]:
    """Compile patterns for one short instruction, and for that or else all that is left.

    The widths of the length fields come with them.
    """
    import pickletools

    widths = {
        pickletools.TAKEN_FROM_ARGUMENT1: 1,
        pickletools.TAKEN_FROM_ARGUMENT4: 4,
        pickletools.TAKEN_FROM_ARGUMENT4U: 4,
        pickletools.TAKEN_FROM_ARGUMENT8U: 8,
    }
    line = rb"(?:[^\n]{0,%d}\n|[^\n]{%d})" % (LONGEST_LINE - 1, LONGEST_LINE)
    by_operand: dict[bytes, bytes] = defaultdict(bytes, {b"": b""})
    length_fields = {}
    for each in pickletools.opcodes:
        code, size = each.code.encode("latin-1"), each.arg.n if each.arg else 0
        if size in widths:
            length_fields[code] = widths[size]
            operand = _payload(widths[size])
        elif size == pickletools.UP_TO_NEWLINE:
            operand = line * (2 if each.arg is pickletools.stringnl_noescape_pair else 1)
        else:
            operand = b"." * size
        if code != pickle.STOP:
            by_operand[operand] += re.escape(code)
    one = b"|".join(b"[%b]%b" % (codes, operand) for operand, codes in by_operand.items())
    return re.compile(one, re.S), re.compile(one + b"|.+", re.S), length_fields


@cache
def _payload(width: int) -> bytes:
    zeros = bytes(width - 1)
    lengths = (rb"\x%02x%b.{%d}" % (length, zeros, length) for length in range(_SHORT))
    return b"(?:%b)" % b"|".join(lengths)
