"""Inputs that once gave a traceback or a crash."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.formats import with_zarr
from tests.support.processes import streamvit

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("size", [1 << 50, (1 << 61) - 1])
def test_a_chunk_that_tensorstore_could_not_allocate(size):
    source = with_zarr(np.ones(4, "f4"), "zarr", compressor={"id": "blosc"})
    path = Path("in/w/.zarray")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chunks": [size]}))
    result = streamvit("run", source, "out.npz")
    assert result.returncode == 2
    assert "no memory for its chunk" in " ".join(result.stderr.split())
