"""Servers on loopback: one for the web and the Hub that can misbehave, and a real one for S3."""

import json
import os
import re
import socket
import subprocess
import threading
import time
import zlib
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

S3_KEY, S3_SECRET = "tester", "s3cr3t-of-the-tests"
_WEED = Path(__file__).parents[2] / ".seaweedfs/bin/weed"


class Web(ThreadingHTTPServer):
    """Serves a folder, and as the Hub's org/model the folder that `commits` gives a revision."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = Path(root).absolute()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.fault = lambda request: None  # A status, "drop", "short", "whole" or an address.
        self.requests = []
        self.sent = defaultdict(list)
        self.in_flight = self.most_in_flight = 0
        self.lock = threading.Lock()

    def handle_error(self, request, client_address):
        """A client that has gone away."""

    def bytes_sent(self):
        return sum(len(part) for parts in self.sent.values() for part in parts)

    def sent_twice(self):
        ordered = (sorted(parts, key=lambda part: part.start) for parts in self.sent.values())
        return [(a, b) for parts in ordered for a, b in pairwise(parts) if b.start < a.stop]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server = self.server
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.part = range(int(asked[1]), int(asked[2]) + 1) if asked else range(0)
        with server.lock:
            server.requests.append((self.command, self.path, dict(self.headers)))
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        try:
            self.answer(unquote(urlsplit(self.path).path), server.fault(self))
        finally:
            with server.lock:
                server.in_flight -= 1

    def answer(self, path, fault):
        if isinstance(fault, int):
            self.reply(fault, {"Retry-After": "1"} if fault == 429 else {})
        elif str(fault).startswith("http"):
            self.reply(302, {"Location": fault})
        elif match := re.fullmatch(r"/api/models/org/model(?:/revision/(.+))?", path):
            if folder := self.server.commits.get(match[1] or "main"):
                self.reply(200, {}, json.dumps({"id": "org/model", "sha": folder}).encode())
            else:
                self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif match := re.fullmatch(r"/api/models/org/model/tree/(\w+)/?(.*)", path):
            self.reply(
                200, {}, json.dumps(self.tree(self.server.root / match[1], match[2])).encode()
            )
        elif path.startswith("/api/"):
            self.reply(401, {"X-Error-Code": "RepoNotFound"})
        else:
            self.file(self.server.root / path.removeprefix("/org/model/resolve")[1:], fault)

    def tree(self, root, folder):
        return [
            {
                "type": "directory" if path.is_dir() else "file",
                "path": str(path.relative_to(root)),
                "size": path.stat().st_size,
                "oid": str(path.stat().st_mtime_ns),
            }
            for path in (root / folder).iterdir()
        ]

    def file(self, path, fault):
        if not path.is_file():
            return self.reply(404, {})
        size = path.stat().st_size
        headers = {"ETag": f'"{zlib.crc32(str(path.stat().st_mtime_ns).encode())}"'}
        part = range(size)
        if self.part and fault != "whole":
            part = range(self.part.start, min(self.part.stop, size))
            if not part:
                return self.reply(416, {"Content-Range": f"bytes */{size}"})
            part = part[: len(part) // 2 + 1] if fault == "short" else part
            headers["Content-Range"] = f"bytes {part.start}-{part[-1]}/{size}"
        self.reply(206 if len(headers) > 1 else 200, headers, length=len(part))
        if self.command == "GET":
            if fault == "drop":
                part, self.close_connection = part[: len(part) // 2], True
            self.server.sent[path].append(part)
            with path.open("rb") as file:
                body = os.pread(file.fileno(), len(part), part.start)
            self.wfile.write(body)
            self.close_connection |= len(body) < len(part)  # The file has shrunk.
            if fault == "drop":
                time.sleep(0.05)  # For the client to take what has come.
        return None

    def reply(self, status, headers, body=b"", length=None):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": length or len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def serving(root="."):
    with Web(root) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def seaweed(folder):
    """The address of an S3 server, once it has made the bucket "zoo". Anyone may read "public"."""
    import botocore.session
    from botocore.exceptions import BotoCoreError, ClientError

    assert _WEED.exists(), "`make test` installs SeaweedFS."
    credentials = [{"accessKey": S3_KEY, "secretKey": S3_SECRET}]
    identities = [
        {
            "name": "tester",
            "credentials": credentials,
            "actions": ["Admin", "Read", "Write", "List"],
        },
        {"name": "anonymous", "actions": ["Read:public", "List:public"]},
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    parts = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(parts, free_ports(len(parts)), strict=True))
    command = [_WEED, "server", "-ip=127.0.0.1", f"-dir={folder}", "-s3", "-s3.config=s3.json"]
    command += ["-s3.port.iceberg=0", "-master.telemetry=false", "-master.volumeSizeLimitMB=64"]
    command += ["-volume.max=40", "-master.raftHashicorp"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    address = f"http://127.0.0.1:{ports['s3.port']}"
    client = botocore.session.get_session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=address,
        aws_access_key_id=S3_KEY,
        aws_secret_access_key=S3_SECRET,
    )
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + 120
            while True:
                with suppress(BotoCoreError, ClientError):
                    for bucket in ("zoo", "public"):
                        with suppress(ClientError):
                            client.create_bucket(Bucket=bucket)
                        client.put_object(Bucket=bucket, Key="ready", Body=b"yes")
                    break
                assert process.poll() is None, (folder / "log").read_text()
                assert time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.5)
            yield address, client
        finally:
            process.kill()
