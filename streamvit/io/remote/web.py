"""A web server, through fsspec's session. Its own reads would not show which version answered."""

import os
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from http.client import responses
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import aiohttp
import fsspec
from yarl import URL

from streamvit.errors import Error
from streamvit.io.remote import Answer, BusyError, Version

TIMEOUT = 60  # Seconds of silence.

_MOST_REDIRECTS = 10
_SECRET = ("headers", "auth", "cookies", "params")
_REDIRECTS = (301, 302, 303, 307, 308)
_EXPIRED = (400, 401, 403, 404, 410)
_BUSY = (408, 429, 500, 502, 503, 504)
_CONTENT_RANGE = re.compile(r"bytes[ =](?:(\d+)-\d+|\*)/(\d+)?")


def check_status(label: str, status: int, headers: Mapping[str, str], credentials: str) -> None:
    """`credentials` says where they come from."""
    answered = f"the server answered {status} {responses.get(status, '')}".rstrip()
    if status in _BUSY:
        # The Hub gives its pause as t=SECONDS.
        asked = headers.get("Retry-After") or headers.get("RateLimit", "")
        pause = re.search(r"(?:^|\bt=)(\d{1,9})$", asked)
        raise BusyError(answered, int(pause[1]) if pause else 0)
    if status >= 300:
        remedy = f", and your access: {credentials}" if status in (401, 403) else ""
        message = f"Cannot read {label}: {answered}. Check the address{remedy}."
        raise Error(message, kind="not-found" if status in (404, 410) else "network")


def parse_range(header: str | None) -> tuple[int | None, int | None]:
    """The start of a part, and the size of its file."""
    match = _CONTENT_RANGE.match(header or "")
    start, size = match.groups() if match else (None, None)
    return None if start is None else int(start), None if size is None else int(size)


@dataclass(eq=False, repr=False)
class Client:
    credentials: str
    # Where each address was redirected. To go straight there saves a round trip for each range.
    redirected: dict[str, URL] = field(default_factory=dict)

    @asynccontextmanager
    async def get(
        self, label: str, address: str, headers: Mapping[str, str], part: range
    ) -> AsyncIterator[Answer]:
        headers = {**headers, "Range": f"bytes={part.start}-{part.stop - 1}"}
        async with self.request("GET", label, address, headers) as response:
            # A part that no longer lies in the file is answered with the file's new size.
            if response.status != 416:
                check_status(label, response.status, response.headers, self.credentials)
            start, size = parse_range(response.headers.get("Content-Range"))
            yield Answer(start, size, _tag(response), response.content.iter_any())

    @asynccontextmanager
    async def request(
        self, method: str, label: str, address: str, headers: Mapping[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            home = URL(address, encoded=True)
            url = shortcut = self.redirected.get(address, home)
            for _ in range(_MOST_REDIRECTS):
                is_home = url.origin() == home.origin()
                url = url.with_user(home.user).with_password(home.password) if is_home else url
                async with _send(method, url, headers, with_credentials=is_home) as got:
                    if got.status in _REDIRECTS and "Location" in got.headers:
                        url = url.join(URL(got.headers["Location"], encoded=True))
                        continue
                    if shortcut is not home and got.status in _EXPIRED:
                        self.redirected.pop(address, None)
                        raise BusyError("the address that it redirects to has expired")
                    if method == "GET" and got.ok and not is_home:
                        self.redirected[address] = url
                    yield got
                    return
            raise Error(
                f"Cannot read {label}: its redirects have no end. Check the address.",
                kind="network",
            )
        except aiohttp.ClientSSLError:
            raise Error(
                f"Cannot read {label}: its server's certificate is not trusted. Check the address, "
                "or name your own authority in SSL_CERT_FILE.",
                kind="network",
            ) from None
        except aiohttp.ClientConnectorError as error:
            is_known = error.errno and error.errno > 0
            reason = os.strerror(error.errno or 0) if is_known else "its host is unknown"
            raise BusyError(reason.lower(), is_unreachable=True) from None
        except ValueError as error:
            raise Error(
                f"Cannot read {label}: the request is not valid ({type(error).__name__}). Check "
                "the address, and that .netrc does not give other credentials for it.",
                kind="network",
            ) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise BusyError(f"the connection broke ({type(error).__name__})") from None


@asynccontextmanager
async def _send(
    method: str, url: URL, headers: Mapping[str, str], *, with_credentials: bool
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Any header of the user's may be a credential, so redirects are not left to aiohttp."""

    def allowed(settings: Mapping[str, Any]) -> dict[str, Any]:
        return {
            key: each for key, each in settings.items() if with_credentials or key not in _SECRET
        }

    settings = allowed(fsspec.config.conf.get("http", {}).get("client_kwargs", {}))
    system = fsspec.filesystem("http", client_kwargs={"trust_env": True} | settings)
    options = allowed(system.kwargs)
    sent = {name: each for name, each in headers.items() if with_credentials or name == "Range"}
    options["headers"] = {**options.get("headers", {}), **sent, "Accept-Encoding": "identity"}
    options["timeout"] = aiohttp.ClientTimeout(sock_connect=TIMEOUT, sock_read=TIMEOUT)
    session = await system.set_session()
    async with session.request(method, url, **options | {"allow_redirects": False}) as response:
        yield response


def _tag(response: aiohttp.ClientResponse) -> str:
    headers = response.headers
    return headers.get("ETag", "").removeprefix("W/") or headers.get("Last-Modified", "")


class Server:
    """The files beside the one that is named get its query too, which may be their token."""

    def __init__(self, address: str) -> None:
        self._parts = urlsplit(address)._replace(fragment="")
        self._client = Client("credentials go in ~/.netrc, and a signed address may have expired")

    def label(self, key: str) -> str:
        return f"{self._parts.scheme}://{self._parts.netloc.rpartition('@')[2]}/{key}"

    def _address(self, key: str) -> str:
        # A signature covers the path as it was spelled.
        is_named = key == unquote(self._parts.path).strip("/")
        path = quote(self._parts.path, safe="%/:@!$&'()*+,;=") if is_named else "/" + quote(key)
        return self._parts._replace(path=path).geturl()

    async def version(self, key: str, *, is_guess: bool) -> Version | None:
        label, address = self.label(key), self._address(key)
        async with self._client.request("HEAD", label, address, {}) as response:
            if response.status == 200 and response.content_length:
                return Version(response.content_length, _tag(response))
            if response.status == 404:
                return None
        # A signed address is valid for GET alone.
        async with self._client.request("GET", label, address, {"Range": "bytes=0-0"}) as response:
            if response.status == 404 or (is_guess and response.status in (400, 401, 403)):
                return None
            if response.status != 416:  # As for an empty file.
                check_status(label, response.status, response.headers, self._client.credentials)
            _, size = parse_range(response.headers.get("Content-Range"))
            if (size := response.content_length if size is None else size) is None:
                raise Error(
                    f"The server of {label} gives neither its size nor parts of it, so it may be "
                    "a web page. Check the address, or download the file and convert the copy.",
                    kind="network",
                )
            return Version(size, _tag(response))

    async def names(self, key: str) -> Mapping[str, bool]:
        return {}

    def get(self, key: str, part: range) -> AbstractAsyncContextManager[Answer]:
        return self._client.get(self.label(key), self._address(key), {}, part)
