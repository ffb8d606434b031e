"""Make the tokenizer's files of transformers for a GGUF. They give llama.cpp's ids."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from io import BytesIO
from json.encoder import encode_basestring as quoted
from typing import Any

import numpy as np

from streamvit.checkpoint.shards import json_file
from streamvit.checkpoint.side_files import Config, SideFiles
from streamvit.errors import DamagedError, Error, ExternalError
from streamvit.formats.gguf import Items
from streamvit.io import limits
from streamvit.ledger import Ledger
from streamvit.tokenizer import Tokenizer, generation, pre_tokenizers, stops, templates
from streamvit.tokenizer.added_tokens import CONFIG, JSON
from streamvit.tokenizer.from_gguf import SOURCE
from streamvit.tokenizer.tokens import ADDED, ROLES, SPACE, Index, Kind, Tokens, batches
from streamvit.tokenizer.vocabulary import PreTokenizer, Step, Vocabulary

_FOR_ONE = "Give the model's folder with --config."


def files_for(side: SideFiles, ledger: Ledger) -> Mapping[str, bytes]:
    """Make the files for what a GGUF holds, and an adapter or --config has not replaced."""
    tokenizer = Tokenizer(side)
    files, config = ({}, {}) if tokenizer.file else _rebuilt(tokenizer, ledger)
    chat = templates.in_metadata(side.metadata)
    if chat and chat == tokenizer.chat_templates:
        if chat.keys() == {templates.DEFAULT}:
            files[templates.FILE] = chat[templates.DEFAULT].encode()
        else:  # In the config, so that no name from the GGUF becomes a path.
            config |= templates.as_field(chat)
    documents: dict[str, Config] = {}
    if config:
        documents[CONFIG] = {**config, **side.document(CONFIG)}
    ids, given = tokenizer.stop_ids, side.document(stops.GENERATION)
    if not (given and ids <= set(stops.in_generate(side))):
        documents[stops.GENERATION] = generation.stopping_at(side, ids)
    return files | {name: json_file(each)[0] for name, each in documents.items() if each}


def _rebuilt(tokenizer: Tokenizer, ledger: Ledger) -> tuple[dict[str, bytes], dict[str, Any]]:
    """Make tokenizer.json, under its name, and its config. Without tokens both are empty."""
    try:
        if vocabulary := tokenizer.read_vocabulary():
            return {JSON: _tokenizer_json(vocabulary, ledger)}, _config(vocabulary)
        ledger.warn(f"The GGUF holds no tokenizer, so the output has none. {_FOR_ONE}")
    except ExternalError:
        raise
    except (Error, UnicodeError) as error:
        reason = error if isinstance(error, Error) else f"{SOURCE} is not in UTF-8."
        ledger.doubt("no-tokenizer", f"{reason} The output would have no tokenizer. {_FOR_ONE}")
    return {}, {}


def _config(vocabulary: Vocabulary) -> dict[str, Any]:
    tokens = vocabulary.tokens
    # An ordinary token would become special by being named, and so change the ids of a text.
    named = {role: n for role, n in vocabulary.roles.items() if tokens.kinds[n] in ADDED}
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **{ROLES[role]: tokens[number].decode() for role, number in named.items()},
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }


def _byte_level(pre_tokenizer: PreTokenizer) -> dict[str, Any]:
    offsets = {"trim_offsets": False}
    steps = [{**it, **offsets} if it["type"] == "ByteLevel" else it for it in pre_tokenizer.steps]
    return {
        "normalizer": pre_tokenizer.normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": pre_tokenizers.BYTES | offsets,
    }


def _sentencepiece(*, has_prefix: bool) -> dict[str, Any]:
    normalizers: list[Step] = [pre_tokenizers.REPLACE]
    decoders: list[Step] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if has_prefix:
        normalizers.insert(0, pre_tokenizers.PREPEND)
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _post_processor(tokens: Tokens, before: Sequence[int], after: Sequence[int]) -> Step:
    texts = {number: tokens[number].decode() for number in (*before, *after)}

    def framed(sequence: str, type_id: int) -> list[Step]:
        first, last = (
            [{"SpecialToken": {"id": texts[number], "type_id": type_id}} for number in ids]
            for ids in (before, after)
        )
        return [*first, {"Sequence": {"id": sequence, "type_id": type_id}}, *last]

    return {
        "type": "TemplateProcessing",
        "single": framed("A", 0),
        "pair": [*framed("A", 0), *framed("B", 1)],
        "special_tokens": {
            text: {"id": text, "ids": [number], "tokens": [text]} for number, text in texts.items()
        },
    }


def _stored_merges(merges: Items, index: Index) -> Iterator[tuple[bytes, bytes]]:
    for batch in batches(merges.texts()):
        lefts, _, rights = zip(*(merge.partition(b" ") for merge in batch), strict=True)
        made = map(bytes.__add__, lefts, rights)
        if min(index.find(each).min() for each in (lefts, rights, made)) < 0:
            raise DamagedError(f"{SOURCE} has a merge of tokens that it lacks.")
        yield from zip(lefts, rights, strict=True)


def _merges_by_score(tokens: Tokens, index: Index, ledger: Ledger) -> Iterator[tuple[bytes, bytes]]:
    """Yield every way to make a token from two others, from the token of the highest score down."""
    normal = np.flatnonzero(np.frombuffer(tokens.kinds, np.uint8) == Kind.NORMAL).astype(np.int32)
    scores = np.frombuffer(tokens.scores, np.float32)[normal]
    if len(scores) > 1 and scores.min() == scores.max():
        ledger.doubt(
            "other-token-ids",
            f"{SOURCE} gives all tokens one score, so the order of its merges is lost and "
            f"transformers would give other ids. {_FOR_ONE}",
        )
    texts = map(tokens.__getitem__, normal[np.argsort(-scores, kind="stable")])
    cuts = ((text[:cut], text[cut:]) for text in texts for cut in range(1, len(text)))
    for batch in batches(cuts):
        lefts, rights = zip(*batch, strict=True)
        fitting = np.flatnonzero(index.find(lefts) >= 0).tolist()
        found = index.find([rights[place] for place in fitting]).tolist()
        yield from (batch[place] for place, right in zip(fitting, found, strict=True) if right >= 0)


def _tokenizer_json(vocabulary: Vocabulary, ledger: Ledger) -> bytes:
    tokens, index, roles = vocabulary.tokens, vocabulary.index, vocabulary.roles
    model: dict[str, Any] = {"type": "BPE"}
    if (pre_tokenizer := vocabulary.pre_tokenizer) and vocabulary.merges:
        steps, merges = _byte_level(pre_tokenizer), _stored_merges(vocabulary.merges, index)
        model["ignore_merges"] = pre_tokenizer.ignores_merges
    else:
        steps = _sentencepiece(has_prefix=vocabulary.space_prefix != "never")
        merges = _merges_by_score(tokens, index, ledger)
        model |= {"byte_fallback": True, "fuse_unk": True}
        model |= {"unk_token": tokens[roles["unknown"]].decode()} if "unknown" in roles else {}
    steps["post_processor"] = _post_processor(tokens, *vocabulary.around or ([], []))
    stream = BytesIO()

    def write(opening: str, members: Iterable[str], closing: str) -> None:
        stream.write(opening.encode())
        for place, batch in enumerate(batches(members)):
            stream.write((("," if place else "") + ",".join(batch)).encode())
            limits.check_limit(SOURCE, "bytes or more", stream.tell(), limits.MOST_HEADER_BYTES)
        stream.write(closing.encode())

    flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
    added = (
        {"id": each.number, "content": each.text, **flags}
        | {"rstrip": each.strips_after, "special": each.is_special}
        for each in vocabulary.added
    )
    head = json.dumps({"version": "1.0", **steps}).removesuffix("}")
    write(f'{head},\n"added_tokens": [', map(json.dumps, added), "],\n")
    # The added ones are here too, since only so do they keep their ids.
    entries = (f"{quoted(text.decode())}:{number}" for number, text in enumerate(tokens))
    write(f'"model": {json.dumps(model).removesuffix("}")},\n"vocab": {{', entries, "},\n")
    pairs = (f"[{quoted(left.decode())},{quoted(right.decode())}]" for left, right in merges)
    write('"merges": [', pairs, "]}}\n")
    return stream.getvalue()
