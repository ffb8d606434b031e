"""Make the tokenizer's files of transformers from GGUF's metadata. They give llama.cpp's ids."""

import json
from collections.abc import Iterable, Iterator, Mapping
from io import BytesIO
from json.encoder import encode_basestring as quoted
from typing import Any

import numpy as np

from streamvit.checkpoint.shards import json_file
from streamvit.checkpoint.side_files import Config, SideFiles
from streamvit.errors import DamagedError, Error, ExternalError
from streamvit.formats.gguf import Items, Metadata
from streamvit.io import limits
from streamvit.ledger import Ledger
from streamvit.tokenizer import generation, pre_tokenizers, special, stops, stripping, templates
from streamvit.tokenizer.pre_tokenizers import Splitter, Step
from streamvit.tokenizer.tokens import ADDED, KEY, ROLES, SPACE, Index, Kind, Tokens, batches, id_in

_SOURCE = "The GGUF's tokenizer"
_SENTENCEPIECE_ROLES = {"unknown": 0, "bos": 1, "eos": 2}  # Where the GGUF does not say.
_FOR_ONE = "Give the model's folder with --config."


def for_folder(side: SideFiles, ledger: Ledger) -> Mapping[str, bytes]:
    """The files, by name, for what a GGUF holds and an adapter or --config has not replaced."""
    files, config = ({}, {}) if special.vocabulary_file(side) else _rebuilt(side.metadata, ledger)
    chat = templates.in_metadata(side.metadata)
    if chat and chat == templates.chat_templates(side):
        if chat.keys() == {templates.DEFAULT}:
            files[templates.FILE] = chat[templates.DEFAULT].encode()
        else:  # In the config, so that no name from the GGUF becomes a path.
            config |= templates.as_field(chat)
    documents: dict[str, Config] = {}
    if config:
        documents[special.CONFIG] = {**config, **side.document(special.CONFIG)}
    ids, given = stops.stop_ids(side), side.document(stops.GENERATION)
    if not (given and ids <= set(stops.in_generate(side))):
        documents[stops.GENERATION] = generation.stopping_at(side, ids)
    return files | {name: json_file(each)[0] for name, each in documents.items() if each}


def _rebuilt(metadata: Metadata, ledger: Ledger) -> tuple[dict[str, bytes], dict[str, Any]]:
    """tokenizer.json by its name, and the tokenizer's config. Without a tokenizer, neither."""
    if metadata.get(f"{KEY}model", "none") in ("none", "no_vocab"):
        ledger.warn(f"The GGUF holds no tokenizer, so the output has none. {_FOR_ONE}")
        return {}, {}
    try:
        return _tokenizer(metadata, ledger)
    except ExternalError:
        raise
    except (Error, UnicodeError) as error:
        reason = error if isinstance(error, Error) else f"{_SOURCE} is not in UTF-8."
        ledger.doubt("no-tokenizer", f"{reason} The output would have no tokenizer. {_FOR_ONE}")
        return {}, {}


def _tokenizer(metadata: Metadata, ledger: Ledger) -> tuple[dict[str, bytes], dict[str, Any]]:
    keys = {key.removeprefix(KEY): each for key, each in metadata.items() if key.startswith(KEY)}
    splitter = _splitter(keys)
    tokens = _tokens(keys, is_scored=splitter is None)
    index = Index(tokens)
    stated = {role: n for role in ROLES if (n := id_in(metadata, role)) is not None}
    offers = stated if splitter else _SENTENCEPIECE_ROLES | stated
    roles = {role: offers[role] for role in ROLES if offers.get(role, len(tokens)) < len(tokens)}
    defaults = {"bos": splitter.adds_bos if splitter else True, "eos": False}
    adds = {
        role: role in roles and keys.get(f"add_{role}_token", defaults[role]) is True
        for role in defaults
    }

    model: dict[str, Any] = {"type": "BPE"}
    if splitter:
        steps, merges = _byte_level(splitter), _stored_merges(_array(keys, "merges"), index)
        model["ignore_merges"] = splitter.ignores_merges
    else:
        steps = _sentencepiece(has_prefix=bool(keys.get("add_space_prefix", True)))
        merges = _merges_by_score(tokens, index, ledger)
        model |= {"byte_fallback": True, "fuse_unk": True}
        model |= {"unk_token": tokens[roles["unknown"]].decode()} if "unknown" in roles else {}
    steps["post_processor"] = _post_processor(
        {role: (roles[role], tokens[roles[role]].decode()) for role in adds if adds[role]}
    )

    config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    # An ordinary token would become special by being named, and so change the ids of a text.
    named = {role: number for role, number in roles.items() if tokens.kinds[number] in ADDED}
    config |= {ROLES[role]: tokens[number].decode() for role, number in named.items()}
    config |= {"model_input_names": ["input_ids", "attention_mask"]}
    config |= {"clean_up_tokenization_spaces": False}
    strips = stripping.in_llama_cpp(metadata, tokens)
    return {"tokenizer.json": _tokenizer_json(steps, model, tokens, strips, merges)}, config


def _splitter(keys: Metadata) -> Splitter | None:
    """None for SentencePiece."""
    model, name = keys["model"], str(keys.get("pre", "default"))
    if model == "llama":
        return None
    if model != "gpt2":
        raise Error(f"streamvit does not know the GGUF's kind of tokenizer, {model!r:.40}.")
    if splitter := pre_tokenizers.SPLITTERS.get(pre_tokenizers.ALIASES.get(name, name)):
        return splitter
    raise Error(f"streamvit does not know the GGUF's pre-tokenizer, {name!r:.40}.")


def _array(keys: Metadata, name: str, count: int | None = None) -> Items:
    """Of texts, or else of so many numbers."""
    items = keys.get(name)
    if isinstance(items, Items) and (
        items.are_texts if count is None else not items.are_texts and items.count == count
    ):
        return items
    raise DamagedError(f"The GGUF's {KEY}{name} is missing or damaged.")


def _tokens(keys: Metadata, *, is_scored: bool) -> Tokens:
    tokens, texts = Tokens(_SOURCE), _array(keys, "tokens")
    for text in texts.texts():
        tokens.append(text)
    kinds = _array(keys, "token_type", texts.count).numbers()
    tokens.kinds[:] = kinds.astype(np.uint8).tobytes()
    if is_scored:
        np.frombuffer(tokens.scores, np.float32)[:] = _array(keys, "scores", texts.count).numbers()
    count = len(tokens)
    while count and tokens[count - 1] == b"[PAD%d]" % (count - 1):
        count -= 1
    tokens.cut_to(count)
    return tokens


def _byte_level(splitter: Splitter) -> dict[str, Any]:
    offsets = {"trim_offsets": False}
    steps = [
        {**each, **offsets} if each["type"] == "ByteLevel" else each for each in splitter.steps
    ]
    return {
        "normalizer": splitter.normaliser,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": pre_tokenizers.BYTES | offsets,
    }


def _sentencepiece(*, has_prefix: bool) -> dict[str, Any]:
    normalisers: list[Step] = [pre_tokenizers.REPLACE]
    decoders: list[Step] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if has_prefix:
        normalisers.insert(0, pre_tokenizers.PREPEND)
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalisers},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _post_processor(added: Mapping[str, tuple[int, str]]) -> Step:
    def framed(sequence: str, type_id: int) -> list[Step]:
        before, after = (
            [{"SpecialToken": {"id": added[role][1], "type_id": type_id}}] if role in added else []
            for role in ("bos", "eos")
        )
        return [*before, {"Sequence": {"id": sequence, "type_id": type_id}}, *after]

    return {
        "type": "TemplateProcessing",
        "single": framed("A", 0),
        "pair": [*framed("A", 0), *framed("B", 1)],
        "special_tokens": {
            text: {"id": text, "ids": [number], "tokens": [text]} for number, text in added.values()
        },
    }


def _stored_merges(merges: Items, index: Index) -> Iterator[tuple[bytes, bytes]]:
    for batch in batches(merges.texts()):
        lefts, _, rights = zip(*(merge.partition(b" ") for merge in batch), strict=True)
        made = map(bytes.__add__, lefts, rights)
        if min(index.find(each).min() for each in (lefts, rights, made)) < 0:
            raise DamagedError(f"{_SOURCE} has a merge of tokens that it lacks.")
        yield from zip(lefts, rights, strict=True)


def _merges_by_score(tokens: Tokens, index: Index, ledger: Ledger) -> Iterator[tuple[bytes, bytes]]:
    """Every way to make a token from two others, from the token of the highest score down."""
    normal = np.flatnonzero(np.frombuffer(tokens.kinds, np.uint8) == Kind.NORMAL).astype(np.int32)
    scores = np.frombuffer(tokens.scores, np.float32)[normal]
    if len(scores) > 1 and scores.min() == scores.max():
        ledger.doubt(
            "other-token-ids",
            f"{_SOURCE} gives all tokens one score, so the order of its merges is lost and "
            f"transformers would give other ids. {_FOR_ONE}",
        )
    texts = map(tokens.__getitem__, normal[np.argsort(-scores, kind="stable")])
    cuts = ((text[:cut], text[cut:]) for text in texts for cut in range(1, len(text)))
    for batch in batches(cuts):
        lefts, rights = zip(*batch, strict=True)
        fitting = np.flatnonzero(index.find(lefts) >= 0).tolist()
        found = index.find([rights[place] for place in fitting]).tolist()
        yield from (batch[place] for place, right in zip(fitting, found, strict=True) if right >= 0)


def _tokenizer_json(
    steps: Step,
    model: Step,
    tokens: Tokens,
    strips: set[int],
    merges: Iterable[tuple[bytes, bytes]],
) -> bytes:
    stream = BytesIO()

    def write(opening: str, members: Iterable[str], closing: str) -> None:
        stream.write(opening.encode())
        for place, batch in enumerate(batches(members)):
            stream.write((("," if place else "") + ",".join(batch)).encode())
            limits.check_limit(_SOURCE, "bytes or more", stream.tell(), limits.MOST_HEADER_BYTES)
        stream.write(closing.encode())

    flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
    added = (
        {"id": n, "content": tokens[n].decode(), **flags}
        | {"rstrip": n in strips, "special": kind != Kind.USER_DEFINED}
        for n, kind in enumerate(tokens.kinds)
        if kind in ADDED or n in strips
    )
    head = json.dumps({"version": "1.0", **steps}).removesuffix("}")
    write(f'{head},\n"added_tokens": [', map(json.dumps, added), "],\n")
    # The added ones are here too, since only so do they keep their ids.
    entries = (f"{quoted(text.decode())}:{number}" for number, text in enumerate(tokens))
    write(f'"model": {json.dumps(model).removesuffix("}")},\n"vocab": {{', entries, "},\n")
    pairs = (f"[{quoted(left.decode())},{quoted(right.decode())}]" for left, right in merges)
    write('"merges": [', pairs, "]}}\n")
    return stream.getvalue()
