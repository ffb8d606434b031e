"""JSON that is read in batches means what the json module says, wherever the pieces are cut."""

import json
import random
from pathlib import Path

import pytest

import streamvit
from streamvit.io import json_documents
from streamvit.io.files import File, HeldBytes
from streamvit.io.json_documents import Unread


def text(rng, most):
    return "".join(rng.choices('\\\\""{}[],:aé ', k=rng.randrange(most)))


def value(rng, depth):
    kind = rng.randrange(4 if depth else 2) if depth < 3 else 3
    if kind < 2:
        return text(rng, 30) if kind else rng.choice([1, -2.5, None, 1 << 70, float("inf")])
    children = [value(rng, depth - 1) for _ in range(rng.randrange(6))]
    return children if kind == 2 else {text(rng, 4): child for child in children}


def distinct(pairs):
    if len(dict(pairs)) < len(pairs):
        raise ValueError(pairs)
    return dict(pairs)


def in_batches(raw):
    def rebuilt(node):
        if not json_documents.is_object(node):
            return json_documents.whole(node)
        return {key: rebuilt(each) for key, each in json_documents.members(node)}

    data = json_documents.in_utf8(HeldBytes(File(Path("in"), len(raw), 0), raw))
    return {key: rebuilt(each) for key, each in json_documents.members(Unread(data))}


@pytest.mark.parametrize("seed", range(4))
def test_sound_and_damaged_documents(seed, monkeypatch):
    rng = random.Random(seed)
    for _ in range(40):
        monkeypatch.setattr(json_documents, "PIECE", rng.randrange(40, 90))
        document = value(rng, 3)
        spelled = json.dumps(document, indent=rng.choice([None, 1]), ensure_ascii=False)
        assert in_batches(spelled.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))) == document

        at = rng.randrange(len(spelled))
        damaged = (spelled[:at] + rng.choice(["", *',:"{}[]']) + spelled[at + 1 :]).encode()
        try:
            expected = json.loads(damaged, object_pairs_hook=distinct)
        except ValueError:
            with pytest.raises(streamvit.Error):
                in_batches(damaged)
        else:
            assert in_batches(damaged) == expected


@pytest.mark.parametrize(
    ("raw", "reason"),
    [
        (b'{"a":1,%b"a":2}', "'a' twice"),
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
        in_batches(raw % (b" " * (json_documents.PIECE - 5)))
