"""A bucket of S3, through s3fs, with the credentials and the endpoint that botocore finds."""

import os
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, closing, contextmanager
from functools import cache
from typing import Any

import aiohttp
import fsspec
from botocore import exceptions

from streamvit.errors import Error, changed_error
from streamvit.io.remote import Answer, BusyError, Version
from streamvit.io.remote.web import check_status, parse_range
from streamvit.sizes import KIB

_CREDENTIALS = "credentials come from AWS_ACCESS_KEY_ID, AWS_PROFILE and the like"
_CHUNK = 256 * KIB


class Bucket:
    def __init__(self, name: str) -> None:
        self._name = name
        self._is_anonymous = False

    def label(self, key: str) -> str:
        return f"s3://{self._name}/{key}".removesuffix("/")

    async def version(self, key: str, *, is_guess: bool) -> Version | None:
        # To those who may not list a bucket, S3 calls an absent key forbidden.
        with self.explaining(key, absent=(403, 404) if is_guess else (404,)):
            if key:
                found = await self.call("head_object", Key=key)
                return Version(found["ContentLength"], found.get("ETag", ""))
        return None

    async def names(self, key: str) -> Mapping[str, bool]:
        prefix = f"{key}/" if key else ""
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
    async def get(self, key: str, part: range) -> AsyncIterator[Answer]:
        with self.explaining(key):
            got = await self.call("get_object", Key=key, Range=f"bytes={part.start}-{part[-1]}")
            with closing(got["Body"]) as body:
                start, size = parse_range(got.get("ContentRange"))
                yield Answer(start, size, got.get("ETag", ""), body.iter_chunks(_CHUNK))

    async def call(self, method: str, **arguments: Any) -> Any:
        """s3fs's own calls would hide the status and the ETag, and retry on top of ours."""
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
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            if status == 416:
                raise changed_error(label) from None
            if status not in absent:
                check_status(label, status, {}, _CREDENTIALS)
                raise BusyError("the server's answer is not valid") from None
        except exceptions.ConnectionError as error:
            reason = f"there is no connection ({type(error).__name__})"
            raise BusyError(reason, is_unreachable=True) from None
        except (
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
            aiohttp.ClientError,
            TimeoutError,
        ) as error:
            raise BusyError(f"the connection broke ({type(error).__name__})") from None
        except (exceptions.BotoCoreError, ValueError) as error:
            raise Error(
                f"Cannot {verb} {label}: the S3 client is not set up ({type(error).__name__}). "
                f"Check AWS_ENDPOINT_URL, and your access: {_CREDENTIALS}.",
                kind="network",
            ) from None


@cache
def _system(process: int, is_anonymous: bool) -> Any:
    """A forked process needs its own."""
    settings = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    settings = {"retries": {"total_max_attempts": 1}} | settings
    options = {"anon": True} if is_anonymous else {}
    return fsspec.filesystem("s3", config_kwargs=settings, skip_instance_cache=True, **options)
