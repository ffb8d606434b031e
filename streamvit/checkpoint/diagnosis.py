"""Say what a file is when it is no checkpoint that streamvit reads, and what to do about it."""

import os
import re
from itertools import islice
from pathlib import Path

from streamvit.errors import DamagedError, Error, NotFoundError
from streamvit.formats import FileFormat
from streamvit.formats.registry import FILE_FORMATS, format_by_suffix
from streamvit.io import documents
from streamvit.io.files import File, FileBytes
from streamvit.io.remote.paths import Location

# Those of the formats below, by which a folder's weights are found so that they can be named.
FOREIGN_SUFFIXES = (".onnx", ".h5", ".tflite", ".mindir")
# What browsers, the Hub's client and download managers add to a file's name until it is whole.
UNFINISHED = (".part", ".partial", ".incomplete", ".crdownload", ".download", ".aria2")

_HEAD_BYTES = 2048
# The binary files of a distributed checkpoint, an OCDBT store and a zarr array.
_STORED = re.compile(r"\.metadata|.*\.distcp|manifest\.ocdbt|[0-9a-f]{32}|\d+(\.\d+)*")
_SAMPLE = 20
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_AGAIN = "Download the checkpoint again."
_FAILED = f"probably from a download that failed. Check the address and your access. {_AGAIN}"
_NOT_READ = "which streamvit does not read. Use the checkpoint that it was exported from."
_UNPACK = "Unpack it first."

_MARK = b"\xef\xbb\xbf"
# Every format that is read has a control character among its first bytes, or starts above ASCII.
_TEXT = re.compile(rb"[\t\n\r -~][^\x00-\x08\x0e-\x1f]*")
_POINTERS = {
    rb"version https://(git-lfs|hawser)": (
        "is a Git LFS pointer. Run `git lfs pull` to get the weights."
    ),
    rb"# xet version": "is a Xet pointer. Install git-xet and check the file out again.",
    rb"[./\w]*/annex/objects/": "is a git-annex pointer. Run `git annex get` to get the weights.",
    rb"outs:\s+- ": "is a DVC pointer. Run `dvc pull`, and name the file that it brings.",
    rb"(\.\./)+blobs/\w+\Z": (
        "is a link of the Hub's cache that was copied as text. Copy the folder with `cp -L`."
    ),
}
_PAGES = {
    rb"\s*(<\?xml[^>]*>\s*)?<Error>": f"is a server's error in XML, {_FAILED}",
    rb"\s*<[!?a-zA-Z]": f"is a web page, {_FAILED}",
}
_OTHERS = {
    rb"\Z": f"is empty. {_AGAIN}",
    rb"\x00{16}": f"starts with zeros, as an unfinished download does. {_AGAIN}",
    rb"\xff\xfe|\xfe\xff": f"is UTF-16 text, as PowerShell's > makes of a download. {_AGAIN}",
    rb"[\xd8-\xda]\x5e\x3a\x7f": (
        "is an encrypted MindSpore file, which streamvit does not read. "
        "Save it again without enc_key."
    ),
    rb"\(dp\d+\n|}q[\x00\x01]|ccollections\n|L\d{24}L\n": (
        "is a pickle of protocol 0 or 1. Save it again with protocol 2 or later."
    ),
    rb"lmgg|fmgg|tjgg": f"is a GGML file, {_NOT_READ}",
    # A protobuf without a magic number: its ir_version, and then the tag of any later field.
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": f"is an ONNX file, {_NOT_READ}",
    rb"\x0a.{2,8}\x12\x09MindSpore": f"is a MindIR file, {_NOT_READ}",
    rb".{4}TFL3": f"is a TensorFlow Lite file, {_NOT_READ}",
    rb"\x89HDF": "is an HDF5 file, which streamvit does not read. Save the weights as an .npz.",
    rb"\x93NUMPY": "is a lone NumPy array, which has no name. Save it with numpy.savez.",
    rb"\x1f\x8b|.{257}ustar": f"is a gzip or tar archive. {_UNPACK}",
    rb"BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!": f"is a compressed archive. {_UNPACK}",
}


def format_of(file: File) -> FileFormat:
    """Tell a file's format by its content, or refuse the file with what it is instead."""
    check_downloaded(file, head := head_of(file))
    for format in FILE_FORMATS:
        # Text with blank lines at its top starts as a MindSpore file does.
        if format.recognise(head) and not _is_text(head):
            return format
    raise _unknown_error(file, head)


def check_present(path: Location) -> None:
    """Refuse a missing path that looks like a model's name on the Hub."""
    is_like_a_name = isinstance(path, Path) and _HUB_NAME.fullmatch(str(path))
    if is_like_a_name and not os.path.lexists(str(path)) and not format_by_suffix(path):
        raise NotFoundError(
            f"Cannot read {path}: No such file or directory. Check the path. For a model on the "
            f"Hugging Face Hub, write hf://{path}."
        )


def head_of(file: File, count: int = _HEAD_BYTES) -> bytes:
    return documents.head(FileBytes.whole(file), count)


def _is_text(head: bytes) -> bool:
    return _TEXT.fullmatch(head.removeprefix(_MARK)) is not None


def check_downloaded(file: File, head: bytes) -> None:
    """Refuse what stands in a file's place until it has been fetched."""
    # aria2 gives a file its full size at once, and fills it in any order.
    if not file.is_remote and os.path.exists(f"{file.path}.aria2"):
        raise DamagedError(
            f"{file} is an unfinished download: {file.path.name}.aria2 lies beside it. "
            "Let aria2 finish, or delete that file if it has."
        )
    if _is_text(head) and (verdict := _verdict(_POINTERS | _PAGES, head)):
        raise DamagedError(f"{file} {verdict}")


def check_cloned(folder: Location) -> None:
    """Refuse a clone that fetched no large files. All are pointers then, so a sample shows it."""
    if not isinstance(folder, Path):
        return
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in sorted(names))
    stored = (path for path in paths if _STORED.fullmatch(path.name) and path.is_file())
    for file in map(File.at, islice(stored, _SAMPLE)):
        if verdict := _verdict(_POINTERS, head_of(file)):
            raise DamagedError(f"{file} {verdict}")


def broken_link(path: Location) -> str | None:
    """Give the cause and the remedy, if this is a link to nothing."""
    if not isinstance(path, Path) or os.path.exists(path) or not os.path.islink(path):
        return None
    target = os.readlink(path)
    remedy = (
        "Run `git annex get` to get the weights."
        if "annex/objects" in target
        else "Download it again, or copy its folder again with `cp -L`."
    )
    return f"{path} is a link to {target!r}, which does not exist. {remedy}"


def _unknown_error(file: File, head: bytes) -> Error:
    if verdict := _verdict(_OTHERS, head):
        return Error(f"{file} {verdict}")
    if _is_text(head):
        text = head.decode("utf-8-sig", "replace").strip()
        kind = "JSON" if text.startswith(("{", "[")) else "text"
        return DamagedError(
            f"{file} is {kind}, and not weights: it starts with {text[:120]!r}. If that is a "
            f"server's answer, check the address and your access. {_AGAIN}"
        )
    readable = ", ".join(format.name for format in FILE_FORMATS)
    return Error(
        f"{file} is in no format that streamvit reads ({readable}): it starts with "
        f"{head[:16]!r}. Check the path, or download the checkpoint again."
    )


def _verdict(verdicts: dict[bytes, str], head: bytes) -> str | None:
    head = head.removeprefix(_MARK)
    return next((verdicts[each] for each in verdicts if re.match(each, head, re.DOTALL)), None)
