"""Patterns for tensor names.

{i}              a block's number
{weight,bias}    one rule for each word; the lists on a rule's two sides pair up
(new|old)        aliases: all are read, and the first is written
*                any text, in a rule that has no tensor to write
"""

import re

from streamvit.errors import Error

INDEX = "{i}"

_WORDS = re.compile(r"\{([^{}]*,[^{}]*)\}")
_ALIASES = re.compile(r"\(([^()|]*)\|[^()]*\)")
_TOKENS = {INDEX: "(0|[1-9][0-9]{0,5})", "(": "(?:", "|": "|", ")": ")", "*": ".*"}


def expand(*patterns: str) -> list[tuple[str, ...]]:
    """The patterns once for each word of their lists."""
    expanded = []
    for pattern in patterns:
        words = _WORDS.search(pattern)
        if words is None:
            expanded.append([pattern])
        else:
            before, after = pattern[: words.start()], pattern[words.end() :]
            expanded.append([before + word.strip() + after for word in words[1].split(",")])
    if len({len(variants) for variants in expanded}) > 1:
        raise Error("its two sides must have lists of the same length")
    return list(zip(*expanded, strict=True))


def to_regex(pattern: str) -> str:
    """A regular expression whose only group, if it has one, is the block's number."""
    pieces = re.split(r"(\{i\}|[(|)*])", pattern)
    return "".join(_TOKENS.get(piece) or re.escape(piece) for piece in pieces)


def spell(pattern: str, index: int | None) -> str:
    """The name to write."""
    return _ALIASES.sub(r"\1", pattern).replace(INDEX, str(index))
