"""Writing to S3: multipart uploads, and the small objects that keep track of them."""

import hashlib
import threading
from base64 import b64encode
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from io import SEEK_END, BytesIO
from typing import IO, Any, Self

from streamvit.errors import ExternalError
from streamvit.io.remote.paths import RemotePath, Site
from streamvit.io.remote.s3 import Bucket
from streamvit.io.remote.transfer import retrying, wait_for

_MAKER = "streamvit-upload"  # In an object's metadata.


def afresh(path: RemotePath) -> RemotePath:
    """A path remembers what its server has said. This one asks again."""
    return RemotePath(Site(path.site.store), path.key)


def _request(
    path: RemotePath,
    send: Callable[[Bucket, str], Awaitable[Any]],
    *,
    may_be_absent: bool = False,
    stopping: threading.Event | None = None,
) -> Any:
    """None where it is absent, and may be."""
    bucket, key = path.site.store, path.store_key
    assert isinstance(bucket, Bucket)

    async def attempt() -> Any:
        with bucket.explaining(key, (404,) if may_be_absent else (), "write"):
            return await send(bucket, key)

    return wait_for(retrying(str(path), attempt, has_answered=True, verb="write"), stopping)


def _call(path: RemotePath, method: str, *, may_be_absent: bool = False, **arguments: Any) -> Any:
    return _request(
        path,
        lambda bucket, key: bucket.call(method, Key=key, **arguments),
        may_be_absent=may_be_absent,
    )


def _md5_of(stream: Any) -> str:
    digest = hashlib.file_digest(stream, partial(hashlib.md5, usedforsecurity=False))
    return b64encode(digest.digest()).decode()


def put(path: RemotePath, content: bytes) -> None:
    _call(path, "put_object", Body=content, ContentMD5=_md5_of(BytesIO(content)))


def get(path: RemotePath) -> bytes:
    """Empty where there is none."""

    async def send(bucket: Bucket, key: str) -> Any:
        with closing((await bucket.call("get_object", Key=key))["Body"]) as body:
            return await body.read()

    return _request(path, send, may_be_absent=True) or b""


def delete(path: RemotePath) -> None:
    _call(path, "delete_object", may_be_absent=True)


def maker_of(path: RemotePath) -> str | None:
    """As its upload was given it."""
    metadata = (_call(path, "head_object", may_be_absent=True) or {}).get("Metadata", {})
    return next((str(each) for key, each in metadata.items() if key.lower() == _MAKER), None)


@dataclass(frozen=True)
class Upload:
    path: RemotePath
    id: str

    @classmethod
    def begin(cls, path: RemotePath, maker: str) -> Self:
        answer = _call(path, "create_multipart_upload", Metadata={_MAKER: maker})
        return cls(path, answer["UploadId"])

    def send(self, number: int, part: IO[bytes], stopping: threading.Event) -> None:
        """Parts count from 0."""
        part.seek(0)
        facts = {"ContentMD5": _md5_of(part), "ContentLength": part.seek(0, SEEK_END)}

        async def send(bucket: Bucket, key: str) -> Any:
            part.seek(0)
            place = {"Key": key, "UploadId": self.id, "PartNumber": number + 1}
            return await bucket.call("upload_part", Body=part, **place, **facts)

        if _request(self.path, send, may_be_absent=True, stopping=stopping) is None:
            raise self.lost()

    def parts(self) -> dict[int, tuple[int, str]]:
        """The size and the tag of each that has arrived. There are none once it is closed."""
        found, after = {}, 0
        while page := _call(
            self.path, "list_parts", may_be_absent=True, UploadId=self.id, PartNumberMarker=after
        ):
            for each in page.get("Parts", ()):
                found[each["PartNumber"] - 1] = each["Size"], each["ETag"]
            if not page.get("IsTruncated"):
                break
            after = page["NextPartNumberMarker"]
        return found

    def complete(self, tags: list[str], maker: str) -> None:
        parts = {"Parts": [{"PartNumber": n, "ETag": tag} for n, tag in enumerate(tags, start=1)]}
        arguments: dict[str, Any] = {"UploadId": self.id, "MultipartUpload": parts}
        answer = _call(self.path, "complete_multipart_upload", may_be_absent=True, **arguments)
        # If the answer was lost, a second attempt finds the upload closed.
        if answer is None and maker_of(self.path) != maker:
            raise self.lost()

    def abort(self) -> None:
        _call(self.path, "abort_multipart_upload", may_be_absent=True, UploadId=self.id)

    def lost(self) -> ExternalError:
        return ExternalError(
            f"The upload of {self.path} is gone, or lacks a part. Another run may have taken the "
            "output over. If none has, run the same command again.",
            kind="exists",
        )


def open_uploads(prefix: RemotePath) -> Iterator[Upload]:
    """Those whose keys start as this one."""
    root, after = prefix, dict[str, str]()
    while root.name:
        root = root.parent

    def send(bucket: Bucket, key: str) -> Awaitable[Any]:
        return bucket.call("list_multipart_uploads", Prefix=key, **after)

    while True:
        page = _request(prefix, send)
        yield from (
            Upload(root / each["Key"], each["UploadId"]) for each in page.get("Uploads", ())
        )
        if not page.get("IsTruncated"):
            return
        after = {"UploadIdMarker": page["NextUploadIdMarker"]}
        after["KeyMarker"] = page.get("NextKeyMarker", "")
