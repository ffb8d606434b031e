import subprocess
import sys

import pytest

from tests.support import processes
from tests.support.checkpoints import filled, save
from tests.support.folders import put

pytestmark = pytest.mark.slow

# Four threads multiply at once, with so many MiB of address space to spare.
_SQUEEZED = """
import resource, sys, threading
from concurrent.futures import ThreadPoolExecutor
from streamvit.io import system
system.limit_address_space()
import numpy as np
from streamvit.errors import Error
from streamvit.tensor import blas

square, together = np.ones((512, 512), np.float32), threading.Barrier(4)
with ThreadPoolExecutor(4) as pool:
    list(pool.map(lambda _: together.wait(), range(4)))
    limit = system._status("VmSize") + (int(sys.argv[1]) << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    try:
        print(*set(pool.map(lambda _: blas.product(square, square)[0, 0], range(40))))
    except Error as error:
        print(error.kind)
"""


@pytest.mark.parametrize(("spare", "printed"), [(20, "memory"), (60, "memory"), (150, "512.0")])
def test_openblas_never_ends_the_process(spare, printed):
    command = [sys.executable, "-c", _SQUEEZED, str(spare)]
    assert subprocess.check_output(command, text=True).strip() == printed


def test_a_merge_in_too_little_address_space_is_no_difference_and_the_remedy_works():
    save(filled({"layer.weight": (1024, 1024)}))
    factors = {"lora_A": (16, 1024), "lora_B": (1024, 16)}
    named = {f"base_model.model.layer.{name}.weight": shape for name, shape in factors.items()}
    save(filled(named), "adapter/adapter_model.safetensors")
    put("adapter", {"adapter_config.json": {"peft_type": "LORA", "r": 16, "lora_alpha": 16}})
    job = "in.safetensors", "out.safetensors", "--lora", "adapter"
    assert processes.streamvit("run", *job, limits=f"-v {1 << 20}").returncode == 0
    result = processes.streamvit("verify", *job, limits="-v 190000")
    assert (result.returncode, "Raise `ulimit -v` to 1 GiB" in result.stderr) == (2, True)
