"""A bucket of S3, through s3fs, with the credentials and the endpoint that botocore finds."""

import os
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from functools import cache
from typing import Any

import aiohttp
import fsspec
from botocore import exceptions

from streamvit.errors import changed_error
from streamvit.io.remote import Answer, BusyError, RefusedError, Tags, Version
from streamvit.io.remote.answers import check_encoding, check_status, parse_range
from streamvit.io.remote.spelling import Spelling
from streamvit.sizes import KIB

_CREDENTIALS = "credentials come from AWS_ACCESS_KEY_ID, AWS_PROFILE and the like"
_CHUNK = 256 * KIB
_BROKEN = (exceptions.HTTPClientError, exceptions.IncompleteReadError, aiohttp.ClientError)


class Bucket:
    def __init__(self, name: str, path: str = "") -> None:
        """Name a bucket, and the `path` in it as the address spells that."""
        self._name = name
        self._spelling = Spelling()
        self._doubled = Spelling(path) if "//" in f"/{path}" else None
        self._is_anonymous = False

    @property
    def is_directory(self) -> bool:
        """Whether it is one of Amazon's directory buckets, as in S3 Express One Zone."""
        return self._name.endswith("--x-s3")

    def label(self, key: str) -> str:
        return f"s3://{self._name}/{self._spelling.of(key)}".removesuffix("/")

    async def version(self, key: str, *, is_guess: bool) -> Version | None:
        await self._settle()
        return await self._find(key, self._spelling.of(key), is_guess=is_guess) if key else None

    async def names(self, key: str) -> Mapping[str, bool]:
        await self._settle()
        return await self._list(key, self._spelling.of(f"{key}/" if key else ""))

    async def _settle(self) -> None:
        """A key may hold a doubled slash. One that leads nowhere comes of joining two paths."""
        if doubled := self._doubled:
            with suppress(RefusedError):
                is_file = await self._find(doubled.key, doubled.path, is_guess=True)
                if is_file or await self._list(doubled.key, f"{doubled.path}/"):
                    self._spelling = doubled
            self._doubled = None

    async def _find(self, key: str, spelled: str, *, is_guess: bool) -> Version | None:
        # To those who may not list a bucket, S3 calls an absent key forbidden.
        absent = (403, 404) if is_guess else (404,)
        with self.explaining(key, absent):
            try:
                found = await self.call("head_object", Key=spelled)
            except exceptions.ClientError as error:
                if _status_of(error) in {400, 403}.difference(absent):
                    # The code that explains a refusal is in its body, which a HEAD lacks.
                    got = await self.call("get_object", Key=spelled, Range="bytes=0-0")
                    got["Body"].close()
                raise
            check_encoding(self.label(key), found.get("ContentEncoding", ""))
            return Version(found["ContentLength"], _tags_of(found))
        return None

    async def _list(self, key: str, prefix: str) -> Mapping[str, bool]:
        names: dict[str, bool] = {}
        asked = {"Prefix": prefix, "Delimiter": "/"}
        with self.explaining(key):
            while True:
                page = await self.call("list_objects_v2", **asked)
                for each in page.get("CommonPrefixes", ()):
                    names[each["Prefix"].removeprefix(prefix).removesuffix("/")] = True
                for each in page.get("Contents", ()):
                    names[each["Key"].removeprefix(prefix)] = False
                if not page.get("IsTruncated"):
                    break
                asked["ContinuationToken"] = page["NextContinuationToken"]
        return names

    @asynccontextmanager
    async def get(self, key: str, span: range) -> AsyncIterator[Answer]:
        with self.explaining(key):
            asked = {"Key": self._spelling.of(key), "Range": f"bytes={span.start}-{span[-1]}"}
            got = await self.call("get_object", **asked)
            with closing(got["Body"]) as body:
                start, size = parse_range(got.get("ContentRange"))
                yield Answer(start, size, _tags_of(got), body.iter_chunks(_CHUNK))

    async def call(self, method: str, **arguments: Any) -> Any:
        """Make one request. s3fs's own would hide the status and ETag, and retry on top of ours."""
        system = _system(os.getpid(), self._is_anonymous)
        call = getattr(await system.set_session(), method)
        try:
            return await call(Bucket=self._name, **system.req_kw, **arguments)
        except exceptions.NoCredentialsError:
            if self._is_anonymous:
                raise
        self._is_anonymous = True  # The bucket may be public.
        return await self.call(method, **arguments)

    @contextmanager
    def explaining(
        self, key: str, absent: tuple[int, ...] = (), verb: str = "read"
    ) -> Iterator[None]:
        label = self.label(key)
        try:
            yield
        except exceptions.ClientError as error:
            status = _status_of(error)
            if status == 416:
                raise changed_error(label) from None
            if status not in absent:
                headers = error.response["ResponseMetadata"].get("HTTPHeaders", {})
                code = error.response.get("Error", {}).get("Code") or ""
                # Where there is no code, botocore repeats the status.
                code = "" if code.isdigit() else code
                check_status(label, status, headers, _CREDENTIALS, verb, code)
                raise BusyError("the server's answer is not valid") from None
        except exceptions.ConnectionError as error:
            reason = f"there is no connection ({type(error).__name__})"
            raise BusyError(reason, is_unreachable=True) from None
        except (*_BROKEN, TimeoutError) as error:
            raise BusyError(f"the connection broke ({type(error).__name__})") from None
        except (exceptions.BotoCoreError, ValueError) as error:
            raise RefusedError(
                f"Cannot {verb} {label}: the S3 client is not set up ({type(error).__name__}). "
                f"Check AWS_ENDPOINT_URL, and your access: {_CREDENTIALS}."
            ) from None


def _status_of(error: Any) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])


def _tags_of(answer: Mapping[str, Any]) -> Tags:
    return {"etag": answer["ETag"]} if answer.get("ETag") else {}


@cache
def _system(process: int, is_anonymous: bool) -> Any:
    """Make the S3 file system of a process, since a forked one needs its own."""
    settings = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    # We send MD5s. botocore's own checksum is one that the upload has not announced, in a chunked
    # encoding that not every server knows.
    ours = {"retries": {"total_max_attempts": 1}, "request_checksum_calculation": "when_required"}
    settings = ours | settings
    options = {"anon": True} if is_anonymous else {}
    return fsspec.filesystem("s3", config_kwargs=settings, skip_instance_cache=True, **options)
