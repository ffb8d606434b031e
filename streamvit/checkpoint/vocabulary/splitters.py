"""How a text is cut before its pieces are merged. llama.cpp has these built in, by name."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from streamvit.checkpoint.vocabulary.tokens import SPACE, unknown
from streamvit.ledger import Ledger

Step = Mapping[str, Any]  # Of a normaliser, a pre-tokenizer or the like, as tokenizer.json has it.

NFC = {"type": "NFC"}
PREPEND = {"type": "Prepend", "prepend": SPACE}
REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}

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
    pattern = {"Regex": "|".join([*choices, _BLANKS])}
    split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    return [split, BYTES | {"use_regex": False}]


SPLITTERS = {
    "gpt-2": Splitter([BYTES]),
    "smollm": Splitter([{"type": "Digits", "individual_digits": True}, BYTES]),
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
    # Every known pattern matches all of a text, so keeping only its matches loses nothing.
    if step.get("behavior") == "Removed" and step.get("invert"):
        return {**step, "behavior": "Isolated", "invert": False}
    return step


def has_space_prefix(source: object, document: Step) -> bool:
    """Of a SentencePiece tokenizer, which llama.cpp does not cut at all."""
    normalisers = steps_of(document.get("normalizer"))
    if normalisers not in ([], [REPLACE], [PREPEND, REPLACE]):
        raise _unknown_step(source, document, "normalizer")
    match steps_of(document.get("pre_tokenizer")):
        case [{"type": "Metaspace", "replacement": "▁", "split": False} as step]:
            return PREPEND in normalisers or step.get("prepend_scheme") != "never"
        case steps if normalisers and steps in ([], [_AT_SPACES | {"invert": False}]):
            return PREPEND in normalisers
    raise _unknown_step(source, document, "pre_tokenizer")


def _unknown_step(source: object, document: Step, key: str) -> Exception:
    return unknown(source, f"the {key} {json.dumps(document.get(key)):.300}")
