"""Kills at seeded steps of every kind of job. `make kills` makes 100."""

import random
import signal
from pathlib import Path

import pytest

import streamvit
from tests.support import faults
from tests.support.adapters import adapted
from tests.support.checkpoints import filled, save_shards
from tests.support.gguf import language
from tests.support.transformers import folder_of

pytestmark = pytest.mark.slow

_SHARDS = {"output": "out/", "max_shard_size": 600_000}
JOBS = {
    "local": _SHARDS | {"dtype": "bf16"},
    "gguf": {"output": "out/m.gguf", "quantize": "q8_0", "max_shard_size": 400_000},
    "merged": _SHARDS | {"lora": "adapter"},
    "cluster": _SHARDS,
    "s3": {"output": "out/", "max_shard_size": 13_000_000},
}


def _sources(kind):
    """The older output's, and the job's."""
    if kind == "s3":
        weights = filled(dict.fromkeys("abcd", (1500, 1000)))
        older = {name: -each for name, each in weights.items()}
        return save_shards(older, "older", {"a": 1}), save_shards(weights, "in", {"a": 2})
    sizes = {"hidden_size": 128, "intermediate_size": 512}
    older, model = language("llama", **sizes, vocab_size=64), language("llama", **sizes)
    sources = folder_of(older, "older"), folder_of(model)
    adapted(model)
    return sources


@pytest.mark.parametrize("kind", [*[*JOBS][:-1], pytest.param("s3", marks=pytest.mark.conda)])
def test_a_kill_leaves_a_whole_output_and_the_rerun_gives_the_same_bytes(kind, request):
    older_source, source = _sources(kind)
    job = JOBS[kind] | {"source": str(source), "overwrite": True}
    s3 = kind == "s3" and request.getfixturevalue("s3")
    job |= {"output": s3.address("out/")} if s3 else {}
    if kind == "cluster":  # Its workers outlive the kill.
        job["cluster"] = request.getfixturevalue("two_workers").scheduler.address

    def visible():
        paths = (path for path in Path().glob("out/*") if path.is_file())
        files = s3.files("out/") if s3 else {path.name: path.read_bytes() for path in paths}
        return {name: each for name, each in files.items() if not name.startswith(".")}

    def start():
        streamvit.convert(**job | {"source": older_source, "cluster": None, "lora": None})
        return visible()

    older, steps, newer = start(), faults.steps_of(job), visible()
    assert newer != older
    chance, kills = random.Random(kind), 0
    while kills < request.config.getoption("--kills"):
        assert start() == older
        # Half of them in the last steps, which publish. A cluster's steps vary in number.
        step = chance.randrange(len(steps) * 3 // 4 if kills % 2 else 1, len(steps))
        kills += faults.run_with("kill", step, job) == -signal.SIGKILL
        found = visible()
        if s3 and found not in (older, newer):  # S3 changes one object at a time.
            assert "model.safetensors.index.json" not in found, step
            assert found.items() <= older.items() or found.items() <= newer.items(), step
        else:
            assert found in (older, newer), step
        assert faults.steps_of(job)
        assert visible() == newer, step
        assert not (s3.open_uploads() if s3 else list(Path().glob("out/.*"))), step
