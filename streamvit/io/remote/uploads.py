"""Writing to S3: multipart uploads, and the small objects that keep track of them."""

import hashlib
from base64 import b64encode
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from io import SEEK_END, BytesIO
from threading import Event
from typing import IO, Any, Self

from streamvit.errors import ExternalError
from streamvit.io.remote import BusyError
from streamvit.io.remote.paths import RemotePath, Site
from streamvit.io.remote.s3 import Bucket
from streamvit.io.remote.transfer import retrying, wait_for

_MAKER = "streamvit-upload"  # In an object's metadata.
_Send = Callable[[Bucket, str], Awaitable[Any]]  # Makes a request about a key.


def afresh(path: RemotePath) -> RemotePath:
    """Copy a path without what it remembers of its server's answers."""
    return RemotePath(Site(path.site.store), path.key)


def _bucket_of(path: RemotePath) -> Bucket:
    assert isinstance(path.site.store, Bucket)
    return path.site.store


def _request(
    path: RemotePath, send: _Send, may_be_absent: bool = False, stopping: Event | None = None
) -> Any:
    """Send a request, with retries. It gives None where the thing is absent, and may be."""
    bucket, key = _bucket_of(path), path.store_key

    async def attempt() -> Any:
        with bucket.explaining(key, (404,) if may_be_absent else (), "write"):
            return await send(bucket, key)

    return wait_for(retrying(str(path), attempt, has_answered=True, verb="write"), stopping)


def _call(path: RemotePath, method: str, *, may_be_absent: bool = True, **fields: Any) -> Any:
    return _request(path, lambda bucket, key: bucket.call(method, Key=key, **fields), may_be_absent)


def _checksum_of(stream: Any, path: RemotePath) -> dict[str, str]:
    """Make the field that carries a body's MD5.

    A directory bucket takes none. Without one, botocore signs a SHA-256 of the content.
    """
    if _bucket_of(path).is_directory:
        return {}
    digest = hashlib.file_digest(stream, partial(hashlib.md5, usedforsecurity=False))
    return {"ContentMD5": b64encode(digest.digest()).decode()}


def put(path: RemotePath, content: bytes, *, may_be_skipped: bool = False) -> None:
    """Write a small object. One that may be skipped does not wait for a busy server."""
    checksum = _checksum_of(BytesIO(content), path)

    async def send(bucket: Bucket, key: str) -> None:
        skipping = suppress(BusyError) if may_be_skipped else nullcontext()
        with skipping, bucket.explaining(key, verb="write"):
            await bucket.call("put_object", Key=key, Body=content, **checksum)

    _request(path, send)


def get(path: RemotePath) -> bytes:
    """Read a small object. One that is absent is empty."""

    async def send(bucket: Bucket, key: str) -> Any:
        with closing((await bucket.call("get_object", Key=key))["Body"]) as body:
            return await body.read()

    return _request(path, send, may_be_absent=True) or b""


def delete(path: RemotePath) -> None:
    _call(path, "delete_object")


def maker_of(path: RemotePath) -> str | None:
    """Read the maker that an object's upload recorded, if any."""
    metadata = (_call(path, "head_object") or {}).get("Metadata", {})
    return next((str(each) for key, each in metadata.items() if key.lower() == _MAKER), None)


@dataclass(frozen=True)
class Upload:
    path: RemotePath
    id: str

    @classmethod
    def begin(cls, path: RemotePath, maker: str) -> Self:
        answer = _call(
            path, "create_multipart_upload", may_be_absent=False, Metadata={_MAKER: maker}
        )
        return cls(path, answer["UploadId"])

    def send(self, number: int, part: IO[bytes], stopping: Event) -> None:
        """Upload one part. They count from 0."""
        part.seek(0)
        facts = {**_checksum_of(part, self.path), "ContentLength": part.seek(0, SEEK_END)}

        async def send(bucket: Bucket, key: str) -> Any:
            part.seek(0)
            place = {"Key": key, "UploadId": self.id, "PartNumber": number + 1}
            return await bucket.call("upload_part", Body=part, **place, **facts)

        if _request(self.path, send, may_be_absent=True, stopping=stopping) is None:
            raise self.lost()

    def is_open(self) -> bool:
        """Ask whether it is still open. Servers differ in which uploads they list for a prefix."""
        page = _call(self.path, "list_parts", UploadId=self.id, MaxParts=1)
        # SeaweedFS lists no parts for a closed upload, as for one that has only begun.
        return page is not None and (bool(page.get("Parts")) or self in uploads_to(self.path))

    def parts(self) -> dict[int, tuple[int, str]]:
        """List the size and tag of each part that has arrived. A closed upload has none."""
        found, after = {}, 0
        while page := _call(self.path, "list_parts", UploadId=self.id, PartNumberMarker=after):
            for each in page.get("Parts", ()):
                found[each["PartNumber"] - 1] = each["Size"], each["ETag"]
            if not page.get("IsTruncated"):
                break
            after = page["NextPartNumberMarker"]
        return found

    def complete(self, tags: list[str], maker: str) -> None:
        parts = {"Parts": [{"PartNumber": n, "ETag": tag} for n, tag in enumerate(tags, start=1)]}
        fields: dict[str, Any] = {"UploadId": self.id, "MultipartUpload": parts}
        answer = _call(self.path, "complete_multipart_upload", **fields)
        # If the answer was lost, a second attempt finds the upload closed.
        if answer is None and maker_of(self.path) != maker:
            raise self.lost()

    def abort(self) -> None:
        _call(self.path, "abort_multipart_upload", UploadId=self.id)

    def lost(self) -> ExternalError:
        return ExternalError(
            f"The upload of {self.path} is gone, or lacks a part. Another run may have taken the "
            "output over. If none has, run the same command again.",
            kind="exists",
        )


def uploads_to(path: RemotePath) -> Iterator[Upload]:
    """List the open uploads of this one key."""
    # MinIO takes only a whole key for a prefix, and a directory bucket only a folder.
    is_directory, key = _bucket_of(path).is_directory, path.store_key
    asked = {"Prefix": key.removesuffix(path.name) if is_directory else key}
    while True:
        page = _request(path, lambda bucket, _: bucket.call("list_multipart_uploads", **asked))
        found = page.get("Uploads", ())
        yield from (Upload(path, each["UploadId"]) for each in found if each["Key"] == key)
        if not page.get("IsTruncated"):
            return
        asked["KeyMarker"] = page.get("NextKeyMarker", "")
        if not is_directory:
            asked["UploadIdMarker"] = page["NextUploadIdMarker"]
