"""Where progress goes: nowhere, or to a log. `terminal` has the third kind."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from streamvit.cli.streams import log

_SECONDS_BETWEEN_LINES = 10.0


@dataclass(frozen=True)
class Bar:
    done: int
    total: int
    figures: str
    below: str = ""
    label: str = ""


Bars = Callable[[], Iterable[Bar]]  # Called only when they are to be shown.


class Screen:
    """Shows nothing but errors."""

    def show(self, bars: Bars, *, is_new: bool = False, is_last: bool = False) -> None:
        pass

    def log(self, line: str) -> None:
        """What a log needs, and bars make plain."""

    def announce(self, line: str) -> None:
        log(line)


class Log(Screen):
    def __init__(self) -> None:
        self._shown = time.monotonic()

    def show(self, bars: Bars, *, is_new: bool = False, is_last: bool = False) -> None:
        if is_last or time.monotonic() - self._shown >= _SECONDS_BETWEEN_LINES:
            self._shown = time.monotonic()
            for bar in bars():
                texts = ", ".join(filter(None, [bar.figures, bar.below, bar.label]))
                log(f"{100 * bar.done // max(bar.total, 1):3}% {texts}")

    def log(self, line: str) -> None:
        log(line)
