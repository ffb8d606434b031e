"""Write a made-up tokenizer as large as Gemma 3's, with as many added tokens.

    python -m bench.tokenizer scratch/model

Nothing here uses streamvit, so a sample cannot share a mistake with it.
"""

import argparse
import json
import random
from collections.abc import Iterable, Iterator
from itertools import accumulate
from json.encoder import encode_basestring as quoted
from pathlib import Path

GEMMA_TOKENS = 262_144

_SPECIAL = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
_LETTERS = "etaoinsrhldcumfpgwybvkxjqz" + "".join(map(chr, range(0x430, 0x450)))
_TEMPLATE = (
    "{{ bos_token }}{% for each in messages %}<start_of_turn>{{ each.role }}\n{{ each.content }}"
    "<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def write_tokenizer(
    folder: Path, count: int = GEMMA_TOKENS, *, is_byte_level: bool = False, seed: int = 0
) -> None:
    """About two merges to a token. A byte-level one costs more, since a GGUF holds its merges."""
    added = [*_SPECIAL, *(f"<unused{number}>" for number in range(count // 41))]
    if is_byte_level:
        singles = [*map(chr, (*range(33, 127), *range(161, 173), *range(174, 324)))]
        letters, space = _LETTERS[:26] + "".join(map(chr, range(0xE0, 0x100))), "Ġ"
        steps = {"pre_tokenizer": _BYTES, "decoder": _BYTES}
    else:
        letters, space = _LETTERS, "▁"
        singles = [*(f"<0x{byte:02X}>" for byte in range(256)), *letters, space]
        back = [_replacing(space, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        decoder = {"type": "Sequence", "decoders": back}
        steps = {"normalizer": _replacing(" ", space), "decoder": decoder}
    ids = {token: number for number, token in enumerate([*added, *singles])}
    for word in _words(letters, space, random.Random(seed)):
        if len(ids) >= count:
            break
        ids.setdefault(word, len(ids))

    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    entries = {ids[each]: {"content": each, **flags, "special": each in _SPECIAL} for each in added}
    bos = {"SpecialToken": {"id": "<bos>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    document = {
        "version": "1.0",
        "added_tokens": [{"id": number, **entry} for number, entry in entries.items()],
        **steps,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, first],
            "pair": [bos, first, second],
            "special_tokens": {"<bos>": {"id": "<bos>", "ids": [2], "tokens": ["<bos>"]}},
        },
        "model": {"type": "BPE", "byte_fallback": not is_byte_level, "vocab": "?", "merges": "?"},
    }
    vocabulary = (f"{quoted(token)}: {number}" for token, number in ids.items())
    merges = (
        f"[\n        {quoted(token[:cut])},\n        {quoted(token[cut:])}\n      ]"
        for token in ids
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    )
    start, middle, end = json.dumps(document, indent=2).split('"?"')
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "tokenizer.json", "w", encoding="utf-8") as file:
        file.writelines(
            [start, "{", _lines(vocabulary), "}", middle, "[", _lines(merges), "]", end]
        )

    config = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": entries}
    config |= {f"{role}_token": f"<{role}>" for role in ("pad", "eos", "bos", "unk")}
    config |= {"chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))


def _replacing(old: str, new: str) -> dict:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _words(letters: str, space: str, chance: random.Random) -> Iterator[str]:
    """Each after those that it starts with, so that merges can reach it."""
    weights = list(accumulate(1 / rank**0.6 for rank in range(1, len(letters) + 1)))
    while True:
        word = chance.choices(letters, cum_weights=weights, k=chance.randint(3, 11))
        yield from accumulate([space, *word] if chance.random() < 0.5 else word)


def _lines(members: Iterable[str]) -> str:
    return "\n      " + ",\n      ".join(members) + "\n    "


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_tokenizer(parser.parse_args().folder)
