"""From the text of an address to a path on its server. Nothing is fetched yet."""

import re
from pathlib import PurePosixPath
from urllib.parse import unquote, urlsplit

from streamvit.errors import UsageError, require
from streamvit.io.remote import Store
from streamvit.io.remote.paths import RemotePath, Site
from streamvit.io.remote.secrets import QUERY, without_secrets


def parse_address(text: str) -> RemotePath:
    text = text.strip()
    scheme, _, rest = text.partition("://")
    parsers = {"hf": _hub, "s3": _bucket, "https": _web, "http": _web}
    if scheme.lower() not in parsers:
        raise UsageError(
            f"streamvit reads hf://, https:// and s3://, not {scheme}://. Download it."
        )
    try:
        if not scheme.lower().startswith("http") and QUERY.search(rest):
            raise ValueError
        store, key = parsers[scheme.lower()](text, rest)
    except ValueError:
        raise UsageError(
            f"{without_secrets(text)} is not a valid address. The forms are "
            "hf://[type/]org/model[@revision][/path], https://host/path and s3://bucket/path."
        ) from None
    return RemotePath(Site(store), PurePosixPath(key.strip("/")))


def _hub(text: str, rest: str) -> tuple[Store, str]:
    for module in ("huggingface_hub", "fsspec", "aiohttp"):
        require(module, "remote", "An hf:// source")
    from streamvit.io.remote.hub import parse_repository

    return parse_repository(rest)


def _bucket(text: str, rest: str) -> tuple[Store, str]:
    bucket, _, key = rest.partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket):
        raise ValueError
    require("s3fs", "s3", "An s3:// source")
    from streamvit.io.remote.s3 import Bucket

    return Bucket(bucket, key.rstrip("/")), key


def _web(text: str, rest: str) -> tuple[Store, str]:
    url = urlsplit(text)
    if not url.hostname or url.port == 0:
        raise ValueError
    if not url.path.rpartition("/")[2]:
        raise UsageError(
            f"{without_secrets(text)} is a folder, which a web server cannot list. Name the "
            "checkpoint's file, or its index of shards."
        )
    for module in ("fsspec", "aiohttp"):
        require(module, "remote", f"An {url.scheme}:// source")
    from streamvit.io.remote.web import Server

    return Server(text), unquote(url.path)
