"""llama.cpp's own server on loopback, which renders a chat as its users get it."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, Request, build_opener

from tests.support.llama_cpp import HOME


@contextmanager
def serving(model):
    """Yields a function that posts fields to a path, and returns the answer's."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]

    def ask(path, **fields):
        data = json.dumps(fields).encode() if fields else None
        request = Request(f"http://127.0.0.1:{port}/{path}", data)
        with build_opener(ProxyHandler({})).open(request, timeout=120) as answer:
            return json.load(answer)

    options = ["--host", "127.0.0.1", "--port", str(port), "--offline", "--jinja", "--no-warmup"]
    options += ["-c", "256", "-np", "1", "-t", "1", "-fa", "off", "--fit", "off"]
    command = [HOME / "bin/llama-server", "-m", model, *options, "--log-disable"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    ask("health")
                    break
                time.sleep(0.05)
            yield ask
        finally:
            server.kill()
