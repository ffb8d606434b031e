"""Zip archives, which torch files and .npz files both are."""

import io
import struct
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import BinaryIO

from zlib_ng import zlib_ng

from streamvit.errors import Error
from streamvit.formats import Late, Segment
from streamvit.io import compression, limits
from streamvit.io.compression import Encoded
from streamvit.io.files import Checksum, File, FileBytes
from streamvit.sizes import MIB
from streamvit.tensor import Tensor

_LOCAL_MARK = b"PK\x03\x04"
_CENTRAL_MARK = b"PK\x01\x02"
_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_END_64 = struct.Struct("<4sQ2H2I4Q")
_LOCATOR_64 = struct.Struct("<4sIQI")
_END = struct.Struct("<4s4H2IH")

_VERSION = 45  # The first with zip64.
_ENCRYPTED = 1 << 0
_UTF8_NAMES = 1 << 11
_EARLIEST_DATE = 1 << 5 | 1  # 1980-01-01, so that equal inputs give equal files.
_SEE_ZIP64 = 0xFFFF_FFFF
_ALIGNMENT = 64
MOST_DIRECTORY_BYTES = 128 * MIB


def first_name(head: bytes) -> bytes:
    """Read the first member's name, which is empty where `head` does not start an archive."""
    if not head.startswith(_LOCAL_MARK) or len(head) < _LOCAL.size:
        return b""
    *_, name_length, _ = _LOCAL.unpack_from(head)
    return head[_LOCAL.size :][:name_length]


def members(archive: FileBytes) -> dict[str, FileBytes | Encoded]:
    """Find each member's bytes by name, in the file's order."""
    file = archive.file
    found: dict[str, FileBytes | Encoded] = {}
    with archive.stream() as stream:
        end = 0
        directory = _directory(file, stream)
        file.expect_headers(archive.offset + max(each.header_offset, 0) for each in directory)
        for member in directory:
            name = member.orig_filename
            is_in_place = end <= member.header_offset < archive.size
            start = _data_offset(stream, member) if is_in_place else 0
            end = start + member.compress_size
            if start == 0 or end > archive.size or name in found:
                raise file.damaged(f"its directory misplaces or repeats {name!r}")
            found[name] = _contents(archive.section(start, member.compress_size), member)
    return found


@dataclass
class _Limited(io.IOBase):
    """A stream that checks a directory's size and count before zipfile gets it.

    zipfile reads a directory in one piece, and parses all of it whatever its stated count.
    """

    file: File
    stream: BinaryIO

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self.stream.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        limits.check_limit(self.file, "bytes of directory", size, MOST_DIRECTORY_BYTES)
        start = self.stream.tell()
        members = limits.Tally(self.file, "members", limits.MOST_ENTRIES)
        tail = b""  # A mark may lie across two pieces.
        for done in range(0, size, MIB):
            piece = tail + self.stream.read(min(MIB, size - done))
            members.add(piece.count(_CENTRAL_MARK))
            tail = piece[1 - len(_CENTRAL_MARK) :]
        self.stream.seek(start)
        return self.stream.read(size)


def _directory(file: File, stream: BinaryIO) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(_Limited(file, stream)) as archive:
            directory = archive.infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OverflowError) as error:
        raise file.damaged(f"it is a truncated or broken zip archive ({error})") from None
    return sorted(directory, key=lambda member: member.header_offset)


def _data_offset(stream: BinaryIO, member: zipfile.ZipInfo) -> int:
    """Find where a member's data starts, by its local header. 0 if that is another member's."""
    stream.seek(member.header_offset)
    local = stream.read(_LOCAL.size).ljust(_LOCAL.size)
    mark, _, flags, *_, name_length, extra_length = _LOCAL.unpack(local)
    name = stream.read(name_length).decode("utf-8" if flags & _UTF8_NAMES else "cp437", "replace")
    if mark != _LOCAL_MARK or name != member.orig_filename:
        return 0
    return member.header_offset + _LOCAL.size + int(name_length + extra_length)


def _contents(data: FileBytes, member: zipfile.ZipInfo) -> FileBytes | Encoded:
    name = member.orig_filename
    crc = member.CRC or None  # torch can be told to write none, and then writes 0.
    match member.compress_type, member.flag_bits & _ENCRYPTED:
        case zipfile.ZIP_STORED, 0 if crc:
            checksum = Checksum(data.file, data.offset, data.size, crc, repr(name))
            return replace(data, checksum=checksum)
        case zipfile.ZIP_STORED, 0:
            return data
        case zipfile.ZIP_DEFLATED, 0:
            return compression.deflated(data, name, member.file_size, compression.RAW_DEFLATE, crc)
    raise Error(
        f"{name!r} in {data.file} is encrypted, or compressed other than by deflate, which "
        "streamvit does not read. Pack it again without that."
    )


@dataclass(frozen=True, slots=True)
class Member:
    """A member to write: some literal bytes, then perhaps a tensor's data."""

    name: str
    head: bytes = b""
    tensor: Tensor | None = None

    @property
    def size(self) -> int:
        return len(self.head) + (self.tensor.nbytes if self.tensor else 0)

    def crc(self, crcs: Mapping[str, int]) -> int:
        crc = zlib_ng.crc32(self.head)
        if self.tensor is None:
            return crc
        return zlib_ng.crc32_combine(crc, crcs.get(self.tensor.name, 0), self.tensor.nbytes)


def lay_out(contents: Sequence[Member]) -> list[Segment]:
    """Lay out an archive, always as zip64, so that small files test the path of large ones."""
    segments: list[Segment] = []
    records: list[Segment] = []
    position = directory_size = 0
    for member in contents:
        local = partial(_local_header, member, position)
        central = partial(_central_header, member, position)
        local_size, central_size = len(local({})), len(central({}))
        segments += [Late(local_size, local), member.head]
        if member.tensor:
            segments.append(member.tensor)
        records.append(Late(central_size, central))
        position += local_size + member.size
        directory_size += central_size
    return [*segments, *records, _end_records(len(contents), position, directory_size)]


def _description(member: Member, crcs: Mapping[str, int]) -> tuple[int, ...]:
    """List the fields that both of a member's headers have."""
    method = (_VERSION, _UTF8_NAMES, zipfile.ZIP_STORED, 0, _EARLIEST_DATE)
    return (*method, member.crc(crcs), _SEE_ZIP64, _SEE_ZIP64, len(member.name.encode()))


def _local_header(member: Member, offset: int, crcs: Mapping[str, int]) -> bytes:
    name = member.name.encode()
    extra = struct.pack("<2H2Q", 1, 16, member.size, member.size)
    # torch maps its data in place, and aligns it with an extra field called FB.
    padding = -(offset + _LOCAL.size + len(name) + len(extra) + 4) % _ALIGNMENT
    extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
    return _LOCAL.pack(_LOCAL_MARK, *_description(member, crcs), len(extra)) + name + extra


def _central_header(member: Member, offset: int, crcs: Mapping[str, int]) -> bytes:
    extra = struct.pack("<2H3Q", 1, 24, member.size, member.size, offset)
    fields = (_VERSION, *_description(member, crcs), len(extra), 0, 0, 0, 0, _SEE_ZIP64)
    return _CENTRAL.pack(_CENTRAL_MARK, *fields) + member.name.encode() + extra


def _end_records(count: int, start: int, size: int) -> bytes:
    rest = _END_64.size - 12
    short = (min(count, 0xFFFF),) * 2 + (min(size, _SEE_ZIP64), min(start, _SEE_ZIP64))
    return (
        _END_64.pack(b"PK\x06\x06", rest, _VERSION, _VERSION, 0, 0, count, count, size, start)
        + _LOCATOR_64.pack(b"PK\x06\x07", 0, start + size, 1)
        + _END.pack(b"PK\x05\x06", 0, 0, *short, 0)
    )
