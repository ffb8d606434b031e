from itertools import pairwise
from math import prod
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamvit.io.extents import Extents
from streamvit.io.files import File, FileBytes
from streamvit.io.workspace import Decoder, Workspace, allocate
from streamvit.tensor import boxes
from streamvit.tensor.arrays import Cast, Joined, Strided
from streamvit.tensor.dtypes import DType

shapes = st.lists(st.integers(1, 6), max_size=4).map(tuple)


def stored(values, cuts=()):
    """In a file, in pieces that other bytes lie between."""
    raw, content, pieces = values.tobytes(), b"", []
    edges = [0, *sorted(cuts), len(raw)]
    for start, stop in pairwise(edges):
        pieces.append((len(content) + 3, stop - start))
        content += b"gap" + raw[start:stop]
    Path("data").write_bytes(content)
    source = FileBytes.in_pieces(File.at(Path("data")), Extents.of(pieces))
    return Strided.in_c_order(source, DType(values.dtype.name), values.shape)


def assert_reads_as(array, expected, scratch):
    out = np.zeros(array.shape, array.dtype.carrier)
    array.read(out, Workspace(allocate(scratch), Decoder()))
    np.testing.assert_array_equal(out.view(array.dtype.value), expected, strict=True)


def draw_shape(data, size):
    shape = []
    for _ in range(data.draw(st.integers(0, 3))):
        shape.append(data.draw(st.sampled_from([n for n in range(1, 13) if size % n == 0])))
        size //= shape[-1]
    return (*shape, size)


@settings(max_examples=600)
@given(shapes, st.data())
def test_any_chain_of_views_reads_as_in_numpy(shape, data):
    expected = np.arange(prod(shape), dtype=np.float32).reshape(shape)
    array = stored(expected, data.draw(st.lists(st.integers(0, expected.nbytes), max_size=3)))
    operations = st.sampled_from(["crop", "permute", "reshape", "join", "cast"])
    for operation in data.draw(st.lists(operations, max_size=5)):
        if operation == "crop":
            box = tuple(range(size)[data.draw(st.slices(size))] for size in expected.shape)
            box = tuple(indices if indices.step > 0 else indices[::-1] for indices in box)
            array = array.crop(box)
            expected = expected[np.ix_(*box)] if box else expected
        elif operation == "permute":
            axes = tuple(data.draw(st.permutations(range(expected.ndim))))
            array, expected = array.permute(axes), expected.transpose(axes)
        elif operation == "reshape":
            shape = draw_shape(data, expected.size)
            array, expected = array.reshape(shape), expected.reshape(shape)
        elif operation == "join" and expected.ndim:
            axis = data.draw(st.integers(0, expected.ndim - 1))
            box = list(boxes.whole(expected.shape))
            box[axis] = box[axis][1::2]
            array = Joined((array.crop(tuple(box)), array), axis)
            expected = np.concatenate([expected[np.ix_(*box)], expected], axis)
        elif operation == "cast":
            dtype = DType.FLOAT16 if array.dtype is DType.FLOAT32 else DType.FLOAT32
            array, expected = Cast(array, dtype), expected.astype(dtype.value)
    assert_reads_as(array, expected, scratch=1 << 17)


@pytest.mark.parametrize("scratch", [256, 4096, 1 << 20])
@pytest.mark.parametrize("shape", [(700, 600), (30, 20_000), (20_000, 30), (40, 50, 60)])
def test_a_stripe_of_a_transpose_fits_any_scratch(shape, scratch):
    values = np.random.default_rng(0).random(shape, np.float32)
    array = stored(values).permute(tuple(reversed(range(len(shape)))))
    stripe = (range(7, min(shape[-1], 600)), *boxes.whole(array.shape[1:]))
    assert_reads_as(array.crop(stripe), values.T[7:600], scratch)
    cast = Cast(array, DType.FLOAT16).crop((range(7, 27), *stripe[1:]))
    assert_reads_as(cast, values.T[7:27].astype(np.float16), max(scratch, 4096))


@given(shapes, st.integers(1, 50), st.data())
def test_tiles_cover_a_shape_once_and_their_runs_are_its_elements(shape, capacity, data):
    fast_axis = data.draw(st.integers(0, max(len(shape) - 1, 0)))
    positions = np.arange(prod(shape)).reshape(shape)
    covered, firsts = [], []
    for box in boxes.tiles(shape, capacity, fast_axis):
        elements = [
            start + step
            for starts, length in boxes.runs(shape, box)
            for start in starts
            for step in range(length)
        ]
        assert elements == positions[boxes.as_index(box)].ravel().tolist()
        assert len(elements) <= capacity
        covered += elements
        firsts.append(elements[0])
    assert sorted(covered) == list(range(prod(shape)))
    assert firsts == sorted(firsts)


def test_only_a_large_transpose_is_cut_into_squares():
    def first_tile(shape, fast_axis):
        return boxes.shape_of(next(boxes.tiles(shape, 10_000, fast_axis)))

    assert first_tile((1000, 1000), fast_axis=0) == (100, 100)
    assert first_tile((1000, 1000), fast_axis=1) == (10, 1000)
    assert first_tile((100, 1000), fast_axis=0) == (10, 1000)
