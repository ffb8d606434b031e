"""Run one conversion in this process, and let something go wrong at its n-th call to the system.

    python faults.py FAULT STEP KEYWORDS_AS_JSON

It prints the number of steps that it took, if it lives. Units are made small, to suit small files.
"""

import errno
import json
import os
import signal
import sys
import threading
from collections import defaultdict
from contextlib import suppress

import streamvit
from streamvit.engine import budget, plan, shares
from streamvit.io import system

SMALL_UNIT = 1 << 16
CALLS = ["pwrite", "fsync", "ftruncate", "rename", "replace", "symlink", "mkdir", "unlink", "rmdir"]
WRITES = ["pwrite", "fsync", "ftruncate", "mkdir", "symlink"]


def main(fault, step, keywords):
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
    main(sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3]))
