"""A web server, which has files and no listings."""

import re
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from hashlib import sha256
from urllib.parse import quote, urlsplit

from streamvit.io.remote import Answer, RefusedError, Version
from streamvit.io.remote.answers import Headers, check_encoding, check_status, parse_range, tags_of
from streamvit.io.remote.client import Client
from streamvit.io.remote.spelling import Spelling

# The fields of a query that grant access and choose nothing: S3's, Google's, CloudFront's, Azure's.
_SIGNING = re.compile(
    r"(?:x-(?:amz|goog)-[\w-]+|awsaccesskeyid|googleaccessid|expires|signature|policy|key-pair-id"
    r"|sig|s[eprtv]|spr|sk(?:oid|tid|[estv])|(?:access_)?token|jwt)=",
    re.IGNORECASE,
)


class Server:
    """A web server. Files beside the named one get its query too, which may be their token."""

    def __init__(self, address: str) -> None:
        self._url = urlsplit(address)._replace(fragment="")
        path = quote(self._url.path[1:], safe="%/:@!$&'()*+,;=", errors="surrogateescape")
        self._spelling = Spelling(path, is_quoted=True)
        self._is_settled = self._spelling == self._spelling.with_single_slashes()
        self._client = Client("credentials go in ~/.netrc, and a signed address may have expired")

    def label(self, key: str) -> str:
        return f"{self._url.scheme}://{self._url.netloc.rpartition('@')[2]}/{key}"

    def _address(self, key: str) -> str:
        return self._url._replace(path=f"/{self._spelling.of(key)}").geturl()

    async def version(self, key: str, *, is_guess: bool) -> Version | None:
        if not self._is_settled:  # A doubled slash that leads nowhere comes of joining two paths.
            if not await self._find(self._spelling.key, is_guess=True):
                self._spelling = self._spelling.with_single_slashes()
            self._is_settled = True
        return await self._find(key, is_guess=is_guess)

    async def _find(self, key: str, *, is_guess: bool) -> Version | None:
        label, address = self.label(key), self._address(key)
        async with self._client.request("HEAD", label, address, {}) as response:
            if response.status == 404:
                return None
            if response.status == 429 or "Retry-After" in response.headers:
                check_status(label, response.status, response.headers, self._client.credentials)
            announced = response.content_length if response.status == 200 else None
            if announced and tags_of(response.headers):
                return self._version_of(label, announced, response.headers)
        # A signed address is valid for GET alone, and some servers give only a GET its tags.
        async with self._client.request("GET", label, address, {"Range": "bytes=0-0"}) as response:
            if response.status == 404 or (is_guess and response.status in (400, 401, 403)):
                return None
            if response.status != 416:  # As for an empty file.
                check_status(label, response.status, response.headers, self._client.credentials)
            _, size = parse_range(response.headers.get("Content-Range"))
            if size is None:
                size = announced or (None if response.status == 206 else response.content_length)
            return self._version_of(label, size, response.headers)

    def _version_of(self, label: str, size: int | None, headers: Headers) -> Version:
        check_encoding(label, headers.get("Content-Encoding", ""))
        if size is None:
            raise RefusedError(
                f"The server of {label} gives neither its size nor parts of it, so it may be "
                "a web page. Check the address, or download the file and convert the copy."
            )
        # Tags tell the versions of one address apart, and two queries may have the same ones.
        # Only a strong ETag is evidence enough that a new signature leads to the same file.
        is_strong = not headers.get("ETag", "W/").startswith("W/")
        fields = self._url.query.split("&")
        query = "&".join(each for each in fields if not (is_strong and _SIGNING.match(each)))
        variant = query and sha256(query.encode(errors="surrogateescape")).hexdigest()
        return Version(size, tags_of(headers), variant)

    async def names(self, key: str) -> Mapping[str, bool]:
        return {}

    def get(self, key: str, span: range) -> AbstractAsyncContextManager[Answer]:
        return self._client.get(self.label(key), self._address(key), {}, span)
