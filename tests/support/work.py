"""A measure of work that, unlike time, is the same on a busy machine."""

import sys
import threading
from itertools import count


def calls(work):
    """The functions that `work` calls and the generators that it resumes, on any thread."""
    counter = count()

    def profile(frame, event, argument):
        if event in ("call", "c_call"):
            next(counter)

    threading.setprofile(profile)
    sys.setprofile(profile)
    try:
        work()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    return next(counter)
