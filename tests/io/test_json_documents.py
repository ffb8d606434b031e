"""JSON that is streamed means what the json module says, wherever the pieces are cut."""

import json
import random
from pathlib import Path

import pytest

import streamvit
from streamvit.io import json_documents
from streamvit.io.files import File, HeldBytes
from streamvit.io.json_documents import SKIPPED


@pytest.fixture(autouse=True)
def _always_streamed(monkeypatch):
    monkeypatch.setattr(json_documents, "SMALL", 0)


def text(rng, most):
    return "".join(rng.choices('\\\\""{}[],:aé😀 ', k=rng.randrange(most)))


def value(rng, depth):
    kind = rng.randrange(4 if depth else 2) if depth < 3 else 3
    if kind < 2:
        return text(rng, 30) if kind else rng.choice([0, -2.5, None, False, 1 << 62])
    children = [value(rng, depth - 1) for _ in range(rng.randrange(6))]
    return children if kind == 2 else {text(rng, 4): child for child in children}


def distinct(pairs):
    if len(dict(pairs)) < len(pairs):
        raise ValueError(pairs)
    return dict(pairs)


def held(raw):
    return HeldBytes(File(Path("in"), len(raw), 0), raw)


def streamed(raw, **options):
    return dict(json_documents.members(held(raw), **options))


@pytest.mark.parametrize("seed", range(4))
def test_sound_and_damaged_documents(seed, monkeypatch):
    rng = random.Random(seed)
    for _ in range(40):
        monkeypatch.setattr(json_documents, "PIECE", rng.randrange(1, 90))
        document = value(rng, 3)
        spelled = json.dumps(document, indent=rng.choice([None, 1]), ensure_ascii=False)
        assert streamed(spelled.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))) == document
        counts = [(key, len(it) if isinstance(it, dict) else 0) for key, it in document.items()]
        assert [*json_documents.outline(held(spelled.encode()))] == counts

        at = rng.randrange(len(spelled))
        damaged = (spelled[:at] + rng.choice(["", *',:"{}[]']) + spelled[at + 1 :]).encode()
        try:
            expected = json.loads(damaged, object_pairs_hook=distinct)
        except ValueError:
            with pytest.raises(streamvit.Error):
                streamed(damaged)
        else:
            assert streamed(damaged) == expected


@pytest.mark.parametrize(
    ("raw", "reason"),
    [
        (b'{"a":1,%b"a":2}', "'a' twice"),
        (b'{"a":{"b":1,%b"b":2}}', "'b' twice"),
        (b'{"a":%b"\xe9"}', "not in UTF-8"),
        (b'{"a":%b' + b"[" * 100, "levels of nesting"),
        (b'{"a":1,%b}', "not valid"),
        (b'{%b,"a":1}', "not valid"),
        (b'{"a":1%b]', "not valid"),
        (b'{"a":1}%b{}', "not valid"),
        (b'{"a":1%b', "not valid"),
        (b"[%b]", "not an object"),
    ],
)
def test_faults_that_span_pieces(raw, reason):
    with pytest.raises(streamvit.Error, match=reason):
        streamed(raw % (b" " * (json_documents.PIECE - 5)))


@pytest.mark.parametrize("piece", range(1, 9))
def test_a_long_text_is_skipped_or_refused(piece, monkeypatch):
    monkeypatch.setattr(json_documents, "PIECE", piece)
    monkeypatch.setattr(json_documents, "LONGEST_TEXT", 50)
    document = {"a": '\\"😀,' * 40 + "\\", "b": ["short", "x" * 200], "c": 1}
    raw = json.dumps(document).encode()
    assert streamed(raw) == {"a": SKIPPED, "b": ["short", SKIPPED], "c": 1}
    assert streamed(raw, longest=1000) == document
    for faulty, options, reason in [
        (raw, {"longest": 100}, "characters or more in a value"),
        (raw[:200], {}, "not valid"),
        (b'{"%b":1}' % (b"x" * 200), {}, "bytes in a name"),
        (b'{"a":%b}' % (b"1" * 200), {}, "digits or more"),
    ]:
        with pytest.raises(streamvit.Error, match=reason):
            streamed(faulty, **options)


def test_a_document_that_is_parsed_whole_may_hold_infinity():
    assert json_documents.read_object(held(b'{"a":[0,Infinity]}')) == {"a": [0, float("inf")]}
