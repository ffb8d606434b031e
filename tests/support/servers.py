"""Servers on loopback: one for the web that can misbehave, and a real one for S3."""

import re
import socket
import threading
import time
import zlib
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server = self.server
        self.path = self.requestline.split()[1]  # The base class drops one of two leading slashes.
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.part = range(int(asked[1]), int(asked[2]) + 1) if asked else range(0)
        with server.lock:
            server.requests.append((self.command, self.path, dict(self.headers)))
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        try:
            match fault := server.fault(self):
                case int():
                    self.reply(fault, {"Retry-After": "1"} if fault == 429 else {})
                case int(status), dict(headers):
                    self.reply(status, headers)
                case str() if fault.startswith("http"):
                    self.reply(302, {"Location": fault})
                case _:
                    self.answer(unquote(self.path.partition("?")[0]), fault)
        finally:
            with server.lock:
                server.in_flight -= 1

    def answer(self, path, fault):
        self.file(self.server.root / path.lstrip("/"), fault)

    def file(self, path, fault):
        if not path.is_file():
            return self.reply(404, {})
        size = path.stat().st_size
        status, part, headers = 200, range(size), dict(self.server.file_headers(self, path))
        if self.part and fault != "whole":
            status, part = 206, range(self.part.start, min(self.part.stop, size))
            if not part:
                return self.reply(416, {"Content-Range": f"bytes */{size}"})
            part = part[: len(part) // 2 + 1] if fault == "short" else part
            headers["Content-Range"] = f"bytes {part.start}-{part[-1]}/{size}"
        self.reply(status, headers, length=len(part))
        if self.command == "GET" and part:
            if fault == "drop":
                part, self.close_connection = part[: len(part) // 2], True
            self.server.sent[path].append(part)
            with path.open("rb") as file:
                sent = len(part) and self.connection.sendfile(file, part.start, len(part))
            self.close_connection |= sent < len(part)  # The file has shrunk.
            if fault == "drop":
                time.sleep(0.05)  # For the client to take what has come.
        return None

    def reply(self, status, headers, body=b"", length=None):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": length or len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)


def etag_of(path):
    return f'"{zlib.crc32(str(path.stat().st_mtime_ns).encode())}"'


class Web(ThreadingHTTPServer):
    """Serves a folder from disk."""

    daemon_threads = True
    request_queue_size = 64
    handler = Handler

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), self.handler)
        self.root = Path(root).absolute()
        self.url = f"http://127.0.0.1:{self.server_port}"
        # A status, a status and its headers, "drop", "short", "whole" or an address.
        self.fault = lambda request: None
        self.file_headers = lambda request, path: {"ETag": etag_of(path)}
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


@contextmanager
def serving(root=".", kind=Web):
    with kind(root) as server:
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
