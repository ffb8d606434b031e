"""What the status and the headers of an HTTP answer mean. Headers are looked up in lower case."""

import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from http.client import responses

from streamvit.io.remote import BusyError, RefusedError, Tags
from streamvit.io.remote.secrets import without_secrets

Headers = Mapping[str, str]

_BUSY = (408, 429, 500, 502, 503, 504, *range(520, 531))  # From 520 on, a CDN's own.
_COMPRESSION = re.compile(r"\b(?:gzip|deflate|br|zstd|compress)\b", re.IGNORECASE)
_CONTENT_RANGE = re.compile(r"bytes[ =](?:(\d+)-\d+|\*)/(\d+)?")
_LONGEST_REASON = 400


def check_status(
    label: str, status: int, headers: Headers, credentials: str, verb: str = "read", code: str = ""
) -> None:
    """Raise the error that an HTTP status stands for, if any.

    `credentials` says where they come from. `code` is S3's name for the fault.
    """
    if status < 300:
        return
    answered = f"the server answered {status} {responses.get(status, '')}".rstrip()
    words = (code or headers.get("x-error-message", ""))[:_LONGEST_REASON].split()
    if words:
        answered += f" ({' '.join(map(without_secrets, words))})"
    if status in _BUSY or code == "RequestTimeout":
        raise BusyError(answered, _pause_of(status, headers))
    if status == 403 and headers.get("x-error-code") == "GatedRepo":
        remedy = "Ask for access on its page, with the account that your token belongs to"
    elif status in (400, 401, 403):
        remedy = f"Check the address, and your access: {credentials}"
    else:
        remedy = "Check the address"
    raise RefusedError(
        f"Cannot {verb} {label}: {answered}. {remedy}.",
        kind="not-found" if status in (404, 410) else "network",
    )


def _pause_of(status: int, headers: Headers) -> float:
    asked = headers.get("retry-after", "").strip()
    if re.fullmatch("[0-9]{1,9}", asked):
        return int(asked)
    if until := _time_of(asked):  # By the server's clock, since ours may differ.
        return max(until - (_time_of(headers.get("date", "")) or time.time()), 0)
    # The Hub sends its limits with every answer: r requests are left for the next t seconds.
    limits = headers.get("ratelimit", "").split(",") if status == 429 else []
    spent = ",".join(limit for limit in limits if re.search(r"\br=0\b", limit))
    return max(map(int, re.findall(r"\bt=([0-9]{1,9})", spent)), default=0)


def _time_of(date: str) -> int | None:
    try:
        parsed = parsedate_tz(date)
        return mktime_tz(parsed) if parsed else None
    except (ValueError, OverflowError):
        return None


def check_encoding(label: str, encoding: str) -> None:
    if compression := _COMPRESSION.search(encoding):
        raise RefusedError(
            f"Cannot read {label} by parts: it is stored compressed (Content-Encoding: "
            f"{compression[0]}). Store it as it is, or download and decompress it."
        )


def parse_range(header: str | None) -> tuple[int | None, int | None]:
    """Read from a Content-Range where the bytes start, and the size of their file."""
    match = _CONTENT_RANGE.match(header or "")
    start, size = match.groups() if match else (None, None)
    return None if start is None else int(start), None if size is None else int(size)


def tags_of(headers: Headers) -> Tags:
    tags = {kind: headers.get(kind, "").removeprefix("W/") for kind in ("etag", "last-modified")}
    return {kind: tag for kind, tag in tags.items() if tag}
