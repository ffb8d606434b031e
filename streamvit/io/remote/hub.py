"""A repository or a bucket on the Hugging Face Hub. A revision is resolved once, to a commit.

huggingface_hub's own requests are not used: they retry beneath our retries, and cannot be stopped.
"""

import re
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from huggingface_hub import constants, hf_hub_url, parse_hf_uri
from huggingface_hub.utils import get_token_to_send  # type: ignore[attr-defined]

from streamvit.errors import ExternalError, NotFoundError
from streamvit.io.remote import Answer, BusyError, Version, hub_cache
from streamvit.io.remote.answers import Headers, check_status
from streamvit.io.remote.client import Client, url_of

Result = TypeVar("Result")
Entries = dict[str, Version | None]  # None for a folder within.

_CREDENTIALS = "for a private or gated model, set HF_TOKEN or run `hf auth login`"
_WITHOUT_OWNER = re.compile(r"(?:(?:model|dataset|space)s/)?(?=[\w.-]+(?:@|/?$))")
_NEXT_PAGE = re.compile(r'<([^>]*)>[^<]*\brel="?next\b')


def parse_repository(text: str) -> tuple["Repository", str]:
    """Split what follows hf:// into a repository and a key in it, or raise ValueError."""
    text = re.sub("/+", "/", text)
    # The Hub still serves old names such as gpt2, for which the parser wants an owner.
    if old := _WITHOUT_OWNER.match(text):
        text = f"{old[0]}owner/{text[old.end() :]}"
    uri = parse_hf_uri(f"hf://{text}")
    name = uri.id.removeprefix("owner/") if old else uri.id
    return Repository(name, uri.type, uri.revision), uri.path_in_repo


@dataclass
class _Listing:
    """A folder's listing so far. It outlasts a failed attempt, so no page is fetched twice."""

    next_page: str | None
    entries: Entries = field(default_factory=dict)
    pages: set[str] = field(default_factory=set)


class Repository:
    def __init__(self, name: str, kind: str, revision: str | None) -> None:
        self._name = name
        self._kind = kind
        self._revision = revision
        self._is_offline = bool(constants.HF_HUB_OFFLINE)
        self._has_answered = False
        self._commit: str | None = None
        self._listings: dict[str, _Listing] = {}
        self._client = Client(_CREDENTIALS, is_for_the_hub=True)

    def label(self, key: str) -> str:
        kind = "" if self._kind == "model" else f"{self._kind}s/"
        revision = f"@{quote(self._revision, safe='')}" if self._revision else ""
        return f"hf://{kind}{self._name}{revision}/{key}".removesuffix("/")

    async def version(self, key: str, *, is_guess: bool) -> Version | None:
        folder, _, name = key.rpartition("/")
        version = (await self._entries(folder)).get(name)
        if self._is_offline and not (version or is_guess):
            raise NotFoundError(self._not_cached(key))
        return version

    async def names(self, key: str) -> Mapping[str, bool]:
        return {name: version is None for name, version in (await self._entries(key)).items()}

    @asynccontextmanager
    async def get(self, key: str, span: range) -> AsyncIterator[Answer]:
        if self._kind == "bucket":
            address = f"{constants.ENDPOINT}/buckets/{self._name}/resolve/{quote(key, safe='')}"
            async with self._client.get(self.label(key), address, _headers(), span) as answer:
                # It has no commits, so only a later listing can vouch for this answer.
                self._listings.pop(key.rpartition("/")[0], None)
                yield replace(answer, tags={})
            return
        version = await self.version(key, is_guess=False)
        assert version  # Only what was listed is read.
        if hub_cache.is_whole(path := self._cached(key), version.size):
            yield Answer(span.start, version.size, version.tags, hub_cache.chunks_of(path, span))
        elif self._is_offline:
            raise ExternalError(self._not_cached(key), kind="not-found")
        else:
            address = hf_hub_url(self._name, key, repo_type=self._kind, revision=self._commit)
            async with self._client.get(self.label(key), address, _headers(), span) as answer:
                # A commit cannot change, and mirrors' ETags differ.
                yield replace(answer, tags=version.tags)

    def _cached(self, key: str) -> Path:
        return hub_cache.cached_folder(self._name, self._kind) / f"snapshots/{self._commit}/{key}"

    def _not_cached(self, key: str) -> str:
        return (
            f"Cannot read {self.label(key)}: HF_HUB_OFFLINE is set, and there is no such file in "
            f"{constants.HF_HUB_CACHE}. Check the address, or unset HF_HUB_OFFLINE."
        )

    async def _entries(self, folder: str) -> Entries:
        if folder not in self._listings:
            parent, _, name = folder.rpartition("/")
            if folder and not (await self.names(parent)).get(name):
                return {}
            self._listings[folder] = await self._start_listing(folder)
        listing = self._listings[folder]
        while page := listing.next_page:
            entries, following = await self._ask(page, lambda found: _entries_in(folder, found))
            listing.entries |= entries
            listing.pages.add(page)
            if following in listing.pages:
                raise BusyError("the Hub's listing has no end")
            listing.next_page = following
        return listing.entries

    async def _start_listing(self, folder: str) -> _Listing:
        if self._is_offline:
            cached = hub_cache.cached_folder(self._name, self._kind)
            self._commit = self._commit or hub_cache.cached_commit(cached, self._revision or "main")
            if not self._commit:
                raise NotFoundError(self._not_cached(""))
            return _Listing(None, hub_cache.cached_entries(self._cached(folder)))
        api = f"{constants.ENDPOINT}/api/{self._kind}s/{self._name}"
        within = f"/{quote(folder, safe='')}" if folder else ""
        if self._kind == "bucket":
            return _Listing(f"{api}/tree{within}?recursive=false")
        if not self._commit:
            revision = f"/revision/{quote(self._revision, safe='')}" if self._revision else ""
            self._commit, _ = await self._ask(api + revision, _commit_in)
        return _Listing(f"{api}/tree/{self._commit}{within}?recursive=false&expand=false")

    async def _ask(self, address: str, parse: Callable[[Any], Result]) -> tuple[Result, str | None]:
        """Ask the API, and return the parsed answer with the address of its next page."""
        label, url = self.label(""), url_of(address)
        async with self._client.request("GET", label, constants.ENDPOINT, _headers(), url) as got:
            if not self._has_answered:
                _check_found(label, got.status, got.headers)
            check_status(label, got.status, got.headers, _CREDENTIALS)
            try:
                result = parse(await got.json(content_type=None))
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                raise BusyError("the Hub's answer is not valid", is_unreachable=True) from None
            self._has_answered = True
            link = _NEXT_PAGE.search(got.headers.get("Link", ""))
            return result, str(url.join(url_of(link[1]))) if link else None


def _headers() -> Headers:
    """Make a request's headers anew, since a token may be renewed during a run."""
    token = get_token_to_send(None)  # build_hf_headers would make a request of its own.
    return {"User-Agent": "streamvit"} | ({"Authorization": f"Bearer {token}"} if token else {})


def _check_found(label: str, status: int, headers: Headers) -> None:
    code = headers.get("x-error-code")
    if code == "RevisionNotFound":
        raise NotFoundError(f"Cannot read {label}: there is no such revision. Check it.")
    # Without a token, the Hub answers 401 for what is absent as for what is private.
    if code == "RepoNotFound" or (status == 401 and not code):
        raise NotFoundError(
            f"Cannot read {label}: the Hub shows you no such repository. Check the name, and "
            f"your access: {_CREDENTIALS}."
        )


def _commit_in(answer: Any) -> str:
    if not answer["sha"].isalnum():  # It names a folder of the cache.
        raise ValueError
    return str(answer["sha"])


def _entries_in(folder: str, page: Any) -> Entries:
    entries: Entries = {}
    for entry in page:
        parent, _, name = entry["path"].rpartition("/")
        if parent != folder or name in ("", ".", ".."):
            continue
        if entry["type"] != "file":
            entries[name] = None
        elif type(size := entry["size"]) is int and size >= 0:
            entries[name] = Version(size, {"blob": str(entry.get("oid") or entry["xetHash"])})
        else:
            raise ValueError
    return entries
