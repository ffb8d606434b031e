"""An S3 in memory, with the documented limits of services that cannot run here.

A bucket whose name ends in --x-s3 has those of Amazon's directory buckets. Any other lets a key be
written once in `pause` seconds, as R2 and Google's storage do.
"""

import hashlib
import secrets
import time
from contextlib import contextmanager
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.support.s3 import use_endpoint
from tests.support.servers import Handler, Web, serving

_MAKER = "x-amz-meta-streamvit-upload"


def _xml(**fields):
    """A list stands for a repeated element, and a dict for one with elements within."""
    return "".join(
        f"<{name}>{_xml(**each) if isinstance(each, dict) else each}</{name}>"
        for name, value in fields.items()
        for each in (value if isinstance(value, list) else [value])
    )


class _Handler(Handler):
    def do_GET(self):  # noqa: N802
        address = urlsplit(self.path)
        bucket, _, key = unquote(address.path[1:]).partition("/")
        query = dict(parse_qsl(address.query, keep_blank_values=True))
        body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        if len(body) < size:  # The run broke off midway, and a real server keeps none of it.
            self.close_connection = True
            return
        with self.server.lock:
            if refusal := self.refusal(bucket, key, query, body):
                self.server.refusals.append(refusal)
                self.answer_with(refusal[0], "Error", Code=refusal[1])
            elif "uploadId" in query:
                self.of_an_upload(key, query, body)
            elif key:
                self.of_an_object(key, query, body)
            else:
                self.of_the_bucket(query)

    do_PUT = do_POST = do_DELETE = do_GET  # noqa: N815

    def answer_with(self, status=200, root="Result", **fields):
        self.reply(status, {}, _xml(**{root: fields}).encode())

    def refusal(self, bucket, key, query, body):
        if bucket.endswith("--x-s3"):
            if "Content-MD5" in self.headers or "upload-id-marker" in query:
                return 501, "NotImplemented"
            if query.get("prefix", "")[-1:] not in ("", "/"):
                return 400, "InvalidRequest"
            if body and self.headers["x-amz-content-sha256"] != hashlib.sha256(body).hexdigest():
                return 400, "XAmzContentSHA256Mismatch"
        elif self.command == "PUT" and not query:
            if time.monotonic() < self.server.busy_until.get(key, 0):
                return 429, "TooManyRequests"
            self.server.busy_until[key] = time.monotonic() + self.server.pause
        return None

    def of_the_bucket(self, query):
        prefix = query.get("prefix", "")
        if "session" in query:
            names = ("AccessKeyId", "SecretAccessKey", "SessionToken")
            session = dict.fromkeys(names, "session") | {"Expiration": "2100-01-01T00:00:00Z"}
            self.answer_with(Credentials=session)
        elif "uploads" in query:  # One to a page.
            uploads = sorted(self.server.uploads.items())
            found = [
                {"Key": key, "UploadId": id}
                for id, (key, *_) in uploads
                if key.startswith(prefix) and id > query.get("key-marker", "")
            ]
            more = {"IsTruncated": "true", "NextKeyMarker": found[0]["UploadId"]} if found else {}
            self.answer_with(Upload=found[:1], NextUploadIdMarker="", **more)
        else:
            keys = [
                key.removeprefix(prefix) for key in self.server.objects if key.startswith(prefix)
            ]
            files = [{"Key": prefix + key} for key in keys if "/" not in key]
            folders = [{"Prefix": f"{prefix}{key.split('/')[0]}/"} for key in keys if "/" in key]
            self.answer_with(Contents=files, CommonPrefixes=folders)

    def of_an_object(self, key, query, body):
        objects = self.server.objects
        if "uploads" in query:
            self.server.uploads[id := secrets.token_hex(4)] = key, self.headers[_MAKER], {}
            self.answer_with(UploadId=id)
        elif self.command == "PUT":
            objects[key] = body, ""
            self.reply(200, {})
        elif key not in objects:
            self.answer_with(404, "Error", Code="NoSuchKey")
        elif self.command == "DELETE":
            del objects[key]
            self.reply(204, {})
        else:
            self.reply(200, {_MAKER: objects[key][1]}, objects[key][0])

    def of_an_upload(self, key, query, body):
        if query["uploadId"] not in self.server.uploads:
            return self.answer_with(404, "Error", Code="NoSuchUpload")
        _, maker, parts = self.server.uploads[query["uploadId"]]
        if self.command == "PUT":
            parts[int(query["partNumber"])] = body
            return self.reply(200, {"ETag": "tag"})
        if self.command == "GET":
            found = [{"PartNumber": n, "Size": len(parts[n]), "ETag": "tag"} for n in parts]
            return self.answer_with(Part=found)
        if self.command == "POST":
            self.server.objects[key] = b"".join(parts[n] for n in sorted(parts)), maker
        del self.server.uploads[query["uploadId"]]
        return self.answer_with()


class StrictS3(Web):
    handler = _Handler

    def __init__(self, root):
        super().__init__(root)
        self.objects = {}  # Each key's content, and its maker.
        self.uploads = {}  # By its id: the key, the maker and the parts.
        self.pause, self.busy_until = 1, {}
        self.refusals = []

    def files(self, folder):
        return {key.removeprefix(folder): content for key, (content, _) in self.objects.items()}


@contextmanager
def serving_strict_s3(monkeypatch):
    with serving(kind=StrictS3) as server:
        use_endpoint(server.url, monkeypatch)
        yield server
