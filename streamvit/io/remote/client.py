"""HTTP through fsspec's session. Its own reads would not show which version answered.

Any header of the user's may be a credential, so redirects are not left to aiohttp.
"""

import asyncio
import netrc
import os
import string
from base64 import b64encode
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any
from urllib.parse import quote
from urllib.request import getproxies, proxy_bypass

import aiohttp
import fsspec
from yarl import URL

from streamvit.errors import ExternalError
from streamvit.io.remote import Answer, BusyError, RefusedError
from streamvit.io.remote.answers import Headers, check_encoding, check_status, parse_range, tags_of

TIMEOUT = 60  # Seconds of silence.

_MOST_REDIRECTS = 10
_SECRET = ("headers", "auth", "cookies", "params")
_REDIRECTS = (301, 302, 303, 307, 308)
_EXPIRED = (400, 401, 403, 404, 410)


class Client:
    """Makes HTTP requests, and sends credentials only to an address's own origin."""

    def __init__(self, credentials: str, is_for_the_hub: bool = False) -> None:
        self.credentials = credentials
        self._is_for_the_hub = is_for_the_hub
        # For each address: what has redirected it last, and where its ranges go.
        self._signers: dict[str, URL] = {}
        self._located: dict[str, URL] = {}
        self._locating: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it without its locks and signatures, which stay in their process."""
        return Client, (self.credentials, self._is_for_the_hub)

    @asynccontextmanager
    async def get(
        self, label: str, address: str, headers: Headers, span: range
    ) -> AsyncIterator[Answer]:
        async with self._locating[address]:
            if is_fresh := address not in self._located:
                self._located[address] = await self._locate(label, address, headers)
            url = self._located[address]
        headers = {**headers, "Range": f"bytes={span.start}-{span.stop - 1}"}
        async with self.request("GET", label, address, headers, url) as response:
            if response.status in _EXPIRED and url != url_of(address):
                if self._located.get(address) is url:
                    del self._located[address]
                if not is_fresh:
                    raise BusyError("the address that it redirects to has expired")
            # A span that no longer lies in the file is answered with the file's new size.
            if response.status != 416:
                check_status(label, response.status, response.headers, self.credentials)
                check_encoding(label, response.headers.get("Content-Encoding", ""))
            start, size = parse_range(response.headers.get("Content-Range"))
            yield Answer(start, size, tags_of(response.headers), response.content.iter_any())

    async def _locate(self, label: str, address: str, headers: Headers) -> URL:
        """Find where ranges go. Asked with one, a server may sign its redirect for that alone."""
        url = home = url_of(address)
        if signer := self._signers.get(address):
            # A signature may cover the method too.
            async with self._send("GET", label, signer, home, headers) as response:
                if target := _target_of(response, signer):
                    return target
                if response.status not in _EXPIRED:
                    check_status(label, response.status, response.headers, self.credentials)
            self._signers.pop(address, None)
        for _ in range(_MOST_REDIRECTS if self._is_for_the_hub else 0):
            async with self._send("HEAD", label, url, home, headers) as response:
                if not (target := _target_of(response, url)):
                    check_status(label, response.status, response.headers, self.credentials)
                    break
                if not _is_at(home, url := target):
                    break
        return url

    @asynccontextmanager
    async def request(
        self, method: str, label: str, address: str, headers: Headers, start: URL | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Make a request and follow its redirects, from `start` if there is one."""
        home = url_of(address)
        url, signer = start or home, None
        for _ in range(_MOST_REDIRECTS):
            async with self._send(method, label, url, home, headers) as response:
                if target := _target_of(response, url):
                    url, signer = target, url
                    continue
                if signer and self._signers.get(address) != signer:
                    self._signers[address] = signer
                    self._located.pop(address, None)
                yield response
                return
        raise RefusedError(f"Cannot read {label}: its redirects have no end. Check the address.")

    @asynccontextmanager
    async def _send(
        self, method: str, label: str, url: URL, home: URL, headers: Headers
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        def allowed(settings: Mapping[str, Any]) -> dict[str, Any]:
            return {key: each for key, each in settings.items() if is_home or key not in _SECRET}

        with _explaining(label):
            is_home = _is_at(home, url)
            settings = allowed(fsspec.config.conf.get("http", {}).get("client_kwargs", {}))
            # Left to read the environment, aiohttp gives .netrc's default entry to every host.
            system = fsspec.filesystem("http", client_kwargs=settings | {"trust_env": False})
            options = allowed(system.kwargs)
            sent = {name: each for name, each in headers.items() if is_home or name == "Range"}
            sent = {**options.get("headers", {}), **sent, "Accept-Encoding": "identity"}
            if is_home:
                url = url.with_user(home.user).with_password(home.password)
            if settings.get("trust_env", True):
                options.setdefault("proxy", settings.get("proxy") or _proxy_for(url))
                given = map(str.lower, [*sent, *settings.get("headers", ()), *settings, *options])
                is_signed_in = url.user or not {"auth", "authorization"}.isdisjoint(given)
                if is_home and not is_signed_in and not self._is_for_the_hub:
                    sent |= _authorization_for(url)
            timeout = aiohttp.ClientTimeout(sock_connect=TIMEOUT, sock_read=TIMEOUT)
            options |= {"headers": sent, "timeout": timeout, "allow_redirects": False}
            async with (await system.set_session()).request(method, url, **options) as response:
                yield response


def url_of(text: str) -> URL:
    """Make a URL that quotes only what cannot be sent, since a signature covers its spelling."""
    return URL(quote(text, safe=string.punctuation, errors="surrogateescape"), encoded=True)


def _is_at(home: URL, url: URL) -> bool:
    return (url.scheme, url.raw_host, url.port) == (home.scheme, home.raw_host, home.port)


def _target_of(response: aiohttp.ClientResponse, url: URL) -> URL | None:
    if response.status in _REDIRECTS and "Location" in response.headers:
        return url.join(url_of(response.headers["Location"]))
    return None


def _proxy_for(url: URL) -> URL | None:
    address = getproxies().get(url.scheme)
    if not address or proxy_bypass(f"{url.host}:{url.port}"):
        return None
    proxy = URL(address if "://" in address else f"http://{address}")
    login = None if proxy.user else _login_for(proxy)
    return proxy.with_user(login[0]).with_password(login[1]) if login else proxy


def _authorization_for(url: URL) -> dict[str, str]:
    if login := _login_for(url):
        return {"Authorization": f"Basic {b64encode(':'.join(login).encode()).decode()}"}
    return {}


def _login_for(url: URL) -> tuple[str, str] | None:
    try:
        entries = netrc.netrc(os.environ.get("NETRC") or os.path.expanduser("~/.netrc"))
    except (OSError, netrc.NetrcParseError):
        return None
    entry = entries.authenticators(url.host or "")
    return (entry[0] or entry[1], entry[2]) if entry else None


@contextmanager
def _explaining(label: str) -> Iterator[None]:
    try:
        yield
    except aiohttp.ClientSSLError:
        raise ExternalError(
            f"Cannot read {label}: its server's certificate is not trusted. Check the address, "
            "or name your own authority in SSL_CERT_FILE.",
            kind="network",
        ) from None
    except aiohttp.ClientConnectorError as error:
        is_known = error.errno and error.errno > 0
        reason = os.strerror(error.errno or 0) if is_known else "its host is unknown"
        raise BusyError(reason.lower(), is_unreachable=True) from None
    except ValueError as error:
        raise ExternalError(
            f"Cannot read {label}: the request is not valid ({type(error).__name__}). Check the "
            "address, its credentials and your proxy.",
            kind="network",
        ) from None
    except (aiohttp.ClientError, TimeoutError) as error:
        raise BusyError(f"the connection broke ({type(error).__name__})") from None
