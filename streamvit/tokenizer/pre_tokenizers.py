"""How a text is cut before its pieces are merged. llama.cpp has these built in, by name."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from streamvit.ledger import Ledger
from streamvit.tokenizer.tokens import SPACE, SpacePrefix, unknown

Step = Mapping[str, Any]  # Of a normaliser, a pre-tokenizer or the like, as tokenizer.json has it.

NFC = {"type": "NFC"}
PREPEND = {"type": "Prepend", "prepend": SPACE}
REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}

_ONLY_BYTES = BYTES | {"use_regex": False}
_SINGLE_DIGITS = {"type": "Digits", "individual_digits": True}
_EAST_ASIAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"{_ENDINGS}|{_LEAD}\p{{L}}+"
_BY_CASE = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SIGNS, _SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# Gemma's. It cuts nothing, since the normaliser has left no space.
_AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}


@dataclass(frozen=True)
class Splitter:
    steps: Sequence[Step]
    ignores_merges: bool = False  # A piece that is a token is taken whole.
    adds_bos: bool = False  # Where a GGUF does not say.
    is_by_case: bool = False
    normaliser: Step | None = None  # That its models have in transformers.


def _split(*choices: str) -> list[Step]:
    return [_isolate("|".join([*choices, _BLANKS])), _ONLY_BYTES]


def _isolate(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


SPLITTERS = {
    "gpt-2": Splitter([BYTES]),
    "smollm": Splitter([_SINGLE_DIGITS, BYTES]),
    "deepseek-coder": Splitter(
        [
            *map(_isolate, [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN]),
            *(_SINGLE_DIGITS, _ONLY_BYTES),
        ]
    ),
    "llama-bpe": Splitter(_split(_WORDS, _DIGITS, _SIGNS), ignores_merges=True, adds_bos=True),
    "smaug-bpe": Splitter(_split(_WORDS, _DIGITS, _SIGNS)),
    "qwen2": Splitter(_split(_WORDS, _DIGIT, _SIGNS), normaliser=NFC),
    "tekken": Splitter(
        _split(*_BY_CASE, _DIGIT, _SIGNS_AND_SLASHES),
        ignores_merges=True,
        adds_bos=True,
        is_by_case=True,
    ),
    "gpt-4o": Splitter(
        _split(*(f"{each}{_ENDINGS}?" for each in _BY_CASE), _DIGITS, _SIGNS_AND_SLASHES),
        is_by_case=True,
    ),
}
# Other names that llama.cpp treats in the same way.
ALIASES = {
    **dict.fromkeys(["llama3", "llama-v3", "falcon3", "pixtral"], "llama-bpe"),
    "dbrx": "smaug-bpe",
    "deepseek-r1-qwen": "qwen2",
    "phi-2": "gpt-2",
}


def steps_of(node: Step | None) -> list[Step]:
    """With each sequence spelled out."""
    if node is None:
        return []
    if node["type"] != "Sequence":
        return [node]
    [members] = (each for key, each in node.items() if key != "type")
    return [step for member in members for step in steps_of(member)]


def name_of(source: object, document: Step, ledger: Ledger) -> str:
    """That of a byte-level tokenizer's splitter."""
    steps = list(map(_plain, steps_of(document.get("pre_tokenizer"))))
    ignores_merges = bool(document["model"].get("ignore_merges"))
    names = [name for name, each in SPLITTERS.items() if each.steps == steps]
    if not names:
        raise _unknown_step(source, document, "pre_tokenizer")
    name = min(names, key=lambda name: SPLITTERS[name].ignores_merges != ignores_merges)
    normalisers = steps_of(document.get("normalizer"))
    if normalisers not in ([], [NFC]):
        raise _unknown_step(source, document, "normalizer")

    if normalisers:
        ledger.note(
            "llama.cpp does not compose accents (NFC) as this tokenizer does, so a letter with a "
            "separate accent gets other ids."
        )
    if SPLITTERS[name].is_by_case:
        ledger.note(
            "llama.cpp cuts words by letter case only for A to Z, and cuts them at combining "
            "marks, so such words may get other ids."
        )
    if SPLITTERS[name].ignores_merges != ignores_merges:
        ledger.warn(
            f"llama.cpp's {name} tokenizer has the opposite of this one's ignore_merges, so some "
            "words may get other ids."
        )
    return name


def _plain(step: Step) -> Step:
    """One spelling for steps that cut alike."""
    if step["type"] == "ByteLevel":
        return {key: step.get(key, True) for key in BYTES}
    if step["type"] != "Split" or "Regex" not in step["pattern"]:
        return step
    pattern = step["pattern"]["Regex"].replace("\r", r"\r").replace("\n", r"\n")
    # A known pattern with this ending matches all of a text, so nothing is removed.
    keeps_all = step.get("behavior") == "Removed" and step.get("invert")
    if keeps_all and pattern.endswith(_BLANKS):
        return _isolate(pattern)
    return {**step, "pattern": {"Regex": pattern}}


def space_prefix(source: object, document: Step) -> SpacePrefix:
    """Of a SentencePiece tokenizer, which llama.cpp does not cut at all."""
    normalisers = steps_of(document.get("normalizer"))
    if normalisers not in ([], [REPLACE], [PREPEND, REPLACE]):
        raise _unknown_step(source, document, "normalizer")
    match steps_of(document.get("pre_tokenizer")):
        case [{"type": "Metaspace", "replacement": "▁", "split": False} as step]:
            scheme = "always" if PREPEND in normalisers else step.get("prepend_scheme")
            return "first" if scheme == "first" else "never" if scheme == "never" else "always"
        case steps if normalisers and steps in ([], [_AT_SPACES | {"invert": False}]):
            return "always" if PREPEND in normalisers else "never"
    raise _unknown_step(source, document, "pre_tokenizer")


def _unknown_step(source: object, document: Step, key: str) -> Exception:
    return unknown(source, f"the {key} {json.dumps(document.get(key)):.300}")
