"""Swap one whole value for another, which changes to single bytes seldom achieve."""

import pickle
import random
import re
from dataclasses import dataclass

_NUMBERS = [0, 1, 2, 3, 7, -1, 255, 4000, 1 << 31, 1 << 40, 1 << 62, (1 << 63) - 1, 1 << 64]
_TEXTS = ["", ".", "..", "/", "\0", "\ud800", "é", "{i}", "*", "x" * 300]


@dataclass(frozen=True)
class _Language:
    value: re.Pattern[bytes]
    odd_values: list[bytes]


def _pickled(value: object) -> bytes:
    return pickle.dumps(value, 2)[2:-1]


_JSON_AND_TOML = _Language(
    re.compile(rb'(?=("[^"\n]*"|\b\d+\b|\[[^][]*\]|\{[^{}]*\}|true|false|null|<[a-z]\d))'),
    [
        *(str(number).encode() for number in _NUMBERS),
        *(f'"{text}"'.encode("unicode_escape").replace(b"\\x", b"\\u00") for text in _TEXTS),
        *b"[] {} [[]] [0] [1,1,1] true false null 0.5 1e999 nan NaN inf 1979-05-27".split(),
    ],
)
_PICKLE = _Language(
    re.compile(
        rb"(?=([Kh].|[]})N\x88\x89]|X.\0\0\0[\w.<|]*?(?=q)|\x8c.[\w.<|]*|c[\w.]+\n\w+\n))", re.S
    ),
    [_pickled(each) for each in [*_NUMBERS, *_TEXTS, None, True, 0.5, (), (1,), [], [[]], {}, b""]],
)


def swapped(data: bytes, seed: int) -> bytes | None:
    """Swap values in the input. None for about half of the seeds, and where it has none."""
    generator = random.Random(seed)
    language = generator.choice([_JSON_AND_TOML, _PICKLE if b"\x80" in data else _JSON_AND_TOML])
    values = list(language.value.finditer(data)) if generator.random() < 0.5 else []
    if not values:
        return None
    start, end = generator.choice(values).span(1)
    new = generator.choice([generator.choice(language.odd_values), generator.choice(values)[1]])
    return data[:start] + new + data[end:]
