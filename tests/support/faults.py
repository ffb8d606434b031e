"""Conversions in which something goes wrong at the n-th call to the system.

Each has a process of its own, forked from one that has done the imports and built the tables.
Units are made small, to suit small files.
"""

import atexit
import errno
import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

import streamvit
from streamvit.dialects.catalogue import built_in, tables_of
from streamvit.engine import budget, plan, shares
from streamvit.io import system

SMALL_UNIT = 1 << 16
CALLS = ["pwrite", "fsync", "ftruncate", "rename", "replace", "symlink", "mkdir", "unlink", "rmdir"]
WRITES = ["pwrite", "fsync", "ftruncate", "mkdir", "symlink"]


def steps_of(job):
    """Run the job, which is `convert`'s keywords, unharmed. Returns the names of its calls."""
    status, printed = _forked("kill", 0, job)
    assert status == 0
    return json.loads(printed)


def run_with(fault, step, job):
    """Run the job with a "kill", a "power cut" or an errno at a step. Returns its exit status."""
    return _forked(fault, step, job)[0]


def _forked(*arguments):
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as errors:
        request = [os.getcwd(), dict(os.environ), out.name, errors.name, arguments]
        print(json.dumps(request), file=_server().stdin, flush=True)
        status, complaints = int(_server().stdout.readline()), errors.read()
        assert not complaints, complaints
        return status, out.read()


@cache
def _server():
    command, root = [sys.executable, "-m", __name__], Path(__file__).parents[2]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen(command, cwd=root, text=True, **pipes)
    atexit.register(server.communicate)
    return server


def _serve():
    """Fork for each line of input, and print the exit status."""
    import_module("streamvit.api")
    tables_of(built_in())
    gc.freeze()
    for line in sys.stdin:
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        folder, environment, out, errors, arguments = json.loads(line)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        os.dup2(os.open(out, os.O_WRONLY), 1)
        os.dup2(os.open(errors, os.O_WRONLY), 2)
        signal.alarm(200)
        _convert(*arguments)
        sys.exit()


def _convert(fault, step, keywords):
    plan.UNIT = SMALL_UNIT
    budget._LARGEST_SLAB = 1 << 16
    lock, pwrite = threading.RLock(), os.pwrite
    unsynced, steps = defaultdict(list), []

    def strike():
        if fault == "power cut":  # What was not synced is lost.
            for descriptor, spans in unsynced.items():
                for offset, length in spans:
                    pwrite(descriptor, b"\xff" * length, offset)
        if fault in ("kill", "power cut"):
            os.kill(os.getpid(), signal.SIGKILL)
        code = getattr(errno, fault)
        raise OSError(code, os.strerror(code))

    def watched(name, call):
        def watching(*arguments, **options):
            with lock:
                steps.append(name)
                is_still_full = fault == "ENOSPC" and len(steps) > step and name in WRITES
                if len(steps) == step or is_still_full:
                    strike()
                if name == "pwrite":
                    unsynced[arguments[0]].append((arguments[2], len(arguments[1])))
                elif name == "fsync":
                    unsynced.pop(arguments[0], None)
                return call(*arguments, **options)

        return watching

    for name in CALLS:
        setattr(os, name, watched(name, getattr(os, name)))
    system.exchange = watched("exchange", system.exchange)
    shares.Progress = watched("progress", shares.Progress)
    if keywords["output"].startswith("s3://"):
        from streamvit.engine.bucket import parts
        from streamvit.io.remote import uploads

        plan.UNIT, budget._LARGEST_SLAB, parts._USUAL_PART = 2 << 20, 1 << 20, 5 << 20
        uploads._request = watched("request", uploads._request)
    with suppress(streamvit.Error):
        streamvit.convert(**keywords)
    print(json.dumps(steps))


if __name__ == "__main__":
    _serve()
