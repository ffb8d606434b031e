"""A Hub on loopback that behaves as the real one is documented to.

Whatever its type, the repository org/model holds the folder that `commits` gives a revision, and
the folder's name is the commit. Weights come from a second server, by signed addresses.
"""

import json
import math
import re
import secrets
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlsplit

from huggingface_hub import constants

from tests.support.servers import Handler, Web, serving

GATED = "Access to model org/model is restricted and you are not in the authorized list."

_KEPT_IN_GIT = (".json", ".txt", ".md")
_REPOSITORY = r"/api/(?:model|dataset|space)s/org/model"


class _StorageHandler(Handler):
    def answer(self, path, fault):
        signature = dict(parse_qsl(urlsplit(self.path).query)).get("Signature")
        signed_path, part, deadline = self.server.signed.get(signature, (None, None, 0))
        if path != signed_path or time.time() > deadline or (part and part != self.part):
            self.server.refusals += 1
            self.reply(403, {})
        elif "Authorization" in self.headers:  # S3 takes one kind of credentials at a time.
            self.reply(400, {})
        else:
            super().answer(path, fault)


class Storage(Web):
    handler = _StorageHandler

    def __init__(self, root):
        super().__init__(root)
        self.lifetime = 3600  # Of a new signature, in seconds.
        self.signed = {}
        self.refusals = 0

    def sign(self, path, part):
        """An address for that one part, or for any where it is empty."""
        signature, deadline = secrets.token_hex(8), time.time() + self.lifetime
        self.signed[signature] = path, part, deadline
        return f"{self.url}{quote(path)}?Expires={deadline:.0f}&Signature={signature}"


class _HubHandler(Handler):
    def answer(self, path, fault):
        hub = self.server
        if not hub.admit():
            self.reply(429, {})
        elif match := re.fullmatch(rf"{_REPOSITORY}(?:/revision/(.+))?", path):
            if commit := hub.commit_of(match[1] or "main"):
                self.reply(200, {}, json.dumps({"id": "org/model", "sha": commit}).encode())
            else:
                self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif match := re.fullmatch(rf"{_REPOSITORY}/tree/([^/]+)/?(.*)", path):
            self.tree(hub.root / hub.commit_of(match[1]), match[2], "oid")
        elif match := re.fullmatch(r"/api/buckets/org/model/tree/?(.*)", path):
            self.tree(hub.root / hub.commits["main"], match[1], "xetHash")
        elif match := re.fullmatch(r"/buckets/org/model/resolve/(.+)", path):
            self.resolve(f"/{hub.commits['main']}/{match[1]}")
        elif match := re.fullmatch(r"(?:/datasets|/spaces)?/org/model/resolve/([^/]+)/(.+)", path):
            self.resolve(f"/{hub.commit_of(match[1])}/{match[2]}")
        elif path.startswith("/api/resolve-cache/"):
            super().answer(path.removeprefix("/api/resolve-cache"), fault)
        else:
            self.reply(401, {"X-Error-Code": "RepoNotFound"})

    def tree(self, root, folder, hash_field):
        if not (root / folder).is_dir():
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        paths = sorted((root / folder).iterdir())
        start = int(dict(parse_qsl(urlsplit(self.path).query)).get("cursor", 0))
        stop = start + self.server.page_size
        page = [
            {
                "type": "directory" if path.is_dir() else "file",
                "path": str(path.relative_to(root)),
                "size": path.stat().st_size,
                hash_field: str(path.stat().st_mtime_ns),
            }
            for path in paths[start:stop]
        ]
        link = f'<{self.server.url}{urlsplit(self.path).path}?cursor={stop}>; rel="next"'
        return self.reply(200, {"Link": link} if paths[stop:] else {}, json.dumps(page).encode())

    def resolve(self, path):
        hub, token = self.server, self.headers.get("Authorization", "").removeprefix("Bearer ")
        if hub.approved is not None and token not in hub.approved:
            refusal = {"X-Error-Code": "GatedRepo", "X-Error-Message": GATED}
            self.reply(403 if token else 401, refusal)
        elif not (hub.root / path[1:]).is_file():
            self.reply(404, {"X-Error-Code": "EntryNotFound"})
        elif path.endswith(_KEPT_IN_GIT):
            self.reply(307, {"Location": f"/api/resolve-cache{quote(path)}"})
        else:
            hub.resolved.append(path)
            self.reply(302, {"Location": hub.storage.sign(path, self.part)})

    def reply(self, status, headers, body=b"", length=None):
        limit = f'"api";r={self.server.left()};t={self.server.seconds_left()}'
        super().reply(status, {"RateLimit": limit, **headers}, body, length)


class Hub(Web):
    """`fault` and `requests` are the Hub's own, and `storage` has others. `sent` is of both."""

    handler = _HubHandler

    def __init__(self, root):
        super().__init__(root)
        self.storage = None
        self.commits = {}
        self.page_size = 3
        self.approved = None  # The tokens that a gated model lets in.
        self.resolved = []  # A path for each address that was signed.
        self.limit(3000, seconds=300)

    def commit_of(self, revision):
        return self.commits.get(revision, revision if (self.root / revision).is_dir() else None)

    def expire_signatures(self):
        self.storage.signed.clear()

    def limit(self, requests, seconds):
        """A window starts with the first request after the last one's end."""
        self._quota, self._window, self._used, self._reset = requests, seconds, 0, 0

    def admit(self):
        with self.lock:
            if time.time() >= self._reset:
                self._used, self._reset = 0, time.time() + self._window
            self._used += 1
            return self._used <= self._quota

    def left(self):
        return max(self._quota - self._used, 0)

    def seconds_left(self):
        return math.ceil(self._reset - time.time()) if self._used else self._window


@contextmanager
def serving_hub(monkeypatch, root=".", **commits):
    """This process and its children use it, with no token and with an empty cache in ./hf-home."""
    with serving(root, Hub) as hub, serving(root, Storage) as hub.storage:
        hub.commits, hub.storage.sent = commits, hub.sent
        home = Path("hf-home").absolute()
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        for name in ("HF_HUB_CACHE", "HF_TOKEN", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(home))
        yield hub
