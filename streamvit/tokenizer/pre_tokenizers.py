"""The pre-tokenizers that llama.cpp has built in, and how to tell them in a tokenizer.json.

Their names and patterns are those of its src/llama-vocab.cpp.
"""

import json
from dataclasses import replace

from streamvit.tokenizer.tokens import SPACE
from streamvit.tokenizer.vocabulary import PreTokenizer, SpacePrefix, Step, unknown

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
# Gemma's. It cuts nothing, since the normalizer has left no space.
_AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}


def _split(*choices: str) -> list[Step]:
    return [_isolate("|".join([*choices, _BLANKS])), _ONLY_BYTES]


def _isolate(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


_KNOWN = [
    PreTokenizer("gpt-2", [BYTES]),
    PreTokenizer("smollm", [_SINGLE_DIGITS, BYTES]),
    PreTokenizer(
        "deepseek-coder",
        [
            *map(_isolate, [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN]),
            *(_SINGLE_DIGITS, _ONLY_BYTES),
        ],
    ),
    PreTokenizer("llama-bpe", _split(_WORDS, _DIGITS, _SIGNS), ignores_merges=True, adds_bos=True),
    PreTokenizer("smaug-bpe", _split(_WORDS, _DIGITS, _SIGNS)),
    PreTokenizer("qwen2", _split(_WORDS, _DIGIT, _SIGNS), normalizer=NFC),
    PreTokenizer(
        "tekken",
        _split(*_BY_CASE, _DIGIT, _SIGNS_AND_SLASHES),
        ignores_merges=True,
        adds_bos=True,
        is_by_case=True,
    ),
    PreTokenizer(
        "gpt-4o",
        _split(*(f"{each}{_ENDINGS}?" for each in _BY_CASE), _DIGITS, _SIGNS_AND_SLASHES),
        is_by_case=True,
    ),
]
BY_NAME = {each.name: each for each in _KNOWN}
# Other names that llama.cpp treats in the same way.
ALIASES = {
    **dict.fromkeys(["llama3", "llama-v3", "falcon3", "pixtral"], "llama-bpe"),
    "dbrx": "smaug-bpe",
    "deepseek-r1-qwen": "qwen2",
    "phi-2": "gpt-2",
}


def steps_of(node: Step | None) -> list[Step]:
    """List the steps of a normalizer or the like, with each sequence spelled out."""
    if node is None:
        return []
    if node["type"] != "Sequence":
        return [node]
    [members] = (each for key, each in node.items() if key != "type")
    return [step for member in members for step in steps_of(member)]


def recognise(source: object, document: Step) -> PreTokenizer:
    """Find a byte-level tokenizer's among the known ones, and give it the file's own settings."""
    steps = list(map(_plain, steps_of(document.get("pre_tokenizer"))))
    if not (alike := [each for each in _KNOWN if each.steps == steps]):
        raise _unknown_step(source, document, "pre_tokenizer")
    if (normalizers := steps_of(document.get("normalizer"))) not in ([], [NFC]):
        raise _unknown_step(source, document, "normalizer")
    ignores_merges = bool(document["model"].get("ignore_merges"))
    closest = min(alike, key=lambda each: each.ignores_merges != ignores_merges)
    return replace(closest, ignores_merges=ignores_merges, normalizer=NFC if normalizers else None)


def _plain(step: Step) -> Step:
    """Respell a step, so that those which cut alike are equal."""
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
    """Tell where a SentencePiece tokenizer adds a space. It must not cut the text at all."""
    normalizers = steps_of(document.get("normalizer"))
    if normalizers not in ([], [REPLACE], [PREPEND, REPLACE]):
        raise _unknown_step(source, document, "normalizer")
    match steps_of(document.get("pre_tokenizer")):
        case [{"type": "Metaspace", "replacement": "▁", "split": False} as step]:
            scheme = "always" if PREPEND in normalizers else step.get("prepend_scheme")
            return "first" if scheme == "first" else "never" if scheme == "never" else "always"
        case steps if normalizers and steps in ([], [_AT_SPACES | {"invert": False}]):
            return "always" if PREPEND in normalizers else "never"
    raise _unknown_step(source, document, "pre_tokenizer")


def _unknown_step(source: object, document: Step, key: str) -> Exception:
    return unknown(source, f"the {key} {json.dumps(document.get(key)):.300}")
