"""Work and memory grow in proportion to the number of tensors. bench/scaling.py has the times."""

from pathlib import Path

import pytest

import streamvit
from bench.samples import SAMPLES
from bench.scaling import JOBS, Job, bytes_per_tensor, cost, prepare
from tests.support.processes import peak_mebibytes, peak_of
from tests.support.work import calls

pytestmark = pytest.mark.slow

TARGETS = {f"target-{name}": Job(target=name) for name in ("mmseg", "mindspore", "timesformer")}


@pytest.mark.parametrize("job", (JOBS | TARGETS).values(), ids=JOBS | TARGETS)
def test_each_further_tensor_takes_as_many_calls(job):
    def work(count):
        source, output = prepare(job, count, Path(str(count)))
        hints = {"heads": 1} if job.target else {}
        hints |= {"frames": 2} if job.target == "timesformer" else {}
        return calls(lambda: streamvit.convert(source, output, **job.options, **hints))

    work(12)  # For the imports and the tables.
    few, more, most = map(work, (24, 144, 624))
    assert (most - more) / (624 - 144) < 1.05 * (more - few) / (144 - 24)


@pytest.mark.parametrize("name", ["to-torch", "from-torch", "target-hf"])
def test_the_memory_for_each_tensor(name):
    few, many = (cost(JOBS[name], count, Path(str(count))) for count in (1200, 7200))
    assert 0 < bytes_per_tensor(few, many) < 5 * 1024


def test_the_memory_for_90_000_tensors():
    SAMPLES["many-full"](Path("experts"))
    assert peak_mebibytes("experts", "out.safetensors") < 131
    assert peak_of("inspect", "experts") < 160
    assert peak_of("verify", "experts", "out.safetensors") < 200
