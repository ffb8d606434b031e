"""A repository on the Hugging Face Hub. Its revision is resolved once, to a commit."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TypeVar
from urllib.parse import quote

from huggingface_hub import HfApi, RepoFile, errors, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from streamvit.errors import Error, NotFoundError
from streamvit.io.remote import Answer, BusyError, Version
from streamvit.io.remote.web import TIMEOUT, Client, check_status

Result = TypeVar("Result")

_CREDENTIALS = "for a private or gated model, set HF_TOKEN or run `hf auth login`"


class Repository:
    def __init__(self, name: str, kind: str, revision: str | None) -> None:
        self._name = name
        self._kind = kind
        self._revision = revision
        self._commit: str | None = None
        self._folders: dict[str, dict[str, Version | None]] = {}  # None for a folder within.
        self._client = Client(_CREDENTIALS)

    def label(self, key: str) -> str:
        kind = "" if self._kind == "model" else f"{self._kind}s/"
        revision = f"@{quote(self._revision, safe='')}" if self._revision else ""
        return f"hf://{kind}{self._name}{revision}/{key}".removesuffix("/")

    async def version(self, key: str, *, is_guess: bool) -> Version | None:
        folder, _, name = key.rpartition("/")
        return (await self._entries(folder)).get(name)

    async def names(self, key: str) -> Mapping[str, bool]:
        return {name: version is None for name, version in (await self._entries(key)).items()}

    @asynccontextmanager
    async def get(self, key: str, part: range) -> AsyncIterator[Answer]:
        address = hf_hub_url(self._name, key, repo_type=self._kind, revision=self._commit)
        headers = build_hf_headers(library_name="streamvit")
        async with self._client.get(self.label(key), address, headers, part) as answer:
            yield replace(answer, tag="")  # A commit cannot change, and mirrors' ETags differ.

    async def _entries(self, folder: str) -> Mapping[str, Version | None]:
        parent, _, name = folder.rpartition("/")
        if folder and not (await self.names(parent)).get(name):
            return {}
        if folder not in self._folders:
            self._folders[folder] = await self._ask(lambda: self._list(folder))
        return self._folders[folder]

    def _list(self, folder: str) -> dict[str, Version | None]:
        api = HfApi(library_name="streamvit")
        if self._commit is None:
            self._commit = api.repo_info(
                self._name, revision=self._revision, repo_type=self._kind, timeout=TIMEOUT
            ).sha
        entries = api.list_repo_tree(
            self._name, folder or None, revision=self._commit, repo_type=self._kind
        )
        return {
            entry.path.rpartition("/")[2]: (
                Version(entry.size, entry.blob_id) if isinstance(entry, RepoFile) else None
            )
            for entry in entries
        }

    async def _ask(self, request: Callable[[], Result]) -> Result:
        label = self.label("")
        try:
            return await asyncio.to_thread(request)
        except errors.RevisionNotFoundError:
            raise NotFoundError(
                f"Cannot read {label}: there is no such revision. Check it."
            ) from None
        except errors.RepositoryNotFoundError:
            raise NotFoundError(
                f"Cannot read {label}: the Hub shows you no such repository. Check the name, and "
                f"your access: {_CREDENTIALS}."
            ) from None
        except (errors.HFValidationError, errors.OfflineModeIsEnabled) as error:
            raise Error(f"Cannot read {label}: {error}", kind="network") from None
        except errors.HfHubHTTPError as error:
            check_status(label, error.response.status_code, error.response.headers, _CREDENTIALS)
            raise BusyError("the Hub's answer is not valid") from None
        except Exception as error:  # Its HTTP library differs from release to release.
            reason = f"the Hub does not answer ({type(error).__name__})"
            raise BusyError(reason, is_unreachable=True) from None
