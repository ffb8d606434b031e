import random
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamvit
from streamvit.io.workspace import Decoder
from tests.support.checkpoints import assert_same, filled, refusal
from tests.support.formats import saved


@dataclass(eq=False)
class Stream:
    content: bytes
    passes: int = 0
    size = 100

    def pieces(self, fetcher):
        self.passes += 1
        yield from (self.content[start : start + 7] for start in range(0, self.size, 7))


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 99), st.integers(1, 30))))
def test_reads_in_any_order_decode_each_stream_twice_at_most(reads):
    streams = [Stream(random.Random(seed).randbytes(100)) for seed in range(3)]
    with closing(Decoder()) as decoder:
        for number, start, length in reads:
            wanted = streams[number].content[start : start + length]
            out = memoryview(bytearray(len(wanted)))
            decoder.read(streams[number], start, out)
            assert out == wanted
    assert max(stream.passes for stream in streams) <= 2


@pytest.mark.parametrize("saver", ["npz deflated", "orbax", "pickle 2"])
def test_a_copy_on_many_threads_needs_no_scratch_file(saver, monkeypatch):
    weights = filled({"a": (1000, 700), "b": (5,), "c": (300_001,)})
    source = saved(saver, weights)
    monkeypatch.setattr("streamvit.engine.budget._LARGEST_SLAB", 64 * 1024)
    monkeypatch.delattr("tempfile.TemporaryFile")
    streamvit.convert(source, "out.npz", threads=6)
    assert_same(dict(np.load("out.npz")), weights)


def test_a_failure_in_one_turn_stops_those_that_wait(monkeypatch):
    values = np.ones((900, 700), np.float32)
    values[[3, -1], [3, -1]] = [7e4, 8e4]
    monkeypatch.setattr("streamvit.engine.budget._LARGEST_SLAB", 64 * 1024)
    source = saved("npz deflated", {"x": values.T})
    assert "holds 80000" in refusal(source, dtype="fp16", threads=6)
