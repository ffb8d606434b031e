import gc
import os
import sys
from contextlib import closing

import pytest
from hypothesis import settings

from streamvit.engine import budget, plan

pytest.register_assert_rewrite("tests.support")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

gc.set_threshold(20_000)  # The frameworks' imports make many objects, and little garbage.


def pytest_collection_finish():
    gc.freeze()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # Its idle threads would spin on the other workers' cores.


@pytest.fixture(autouse=True)
def _work_in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _never_the_real_s3(monkeypatch):
    """A test that names a bucket by mistake must reach neither Amazon nor a metadata service."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    """Only a power cut shows a sync: see `support/faults.py`. A test's children sync in earnest."""
    monkeypatch.setattr(os, "fsync", os.fstat)


@pytest.fixture
def small_units(monkeypatch):
    """So that small files have journals. `support/faults.py` has the same sizes."""
    monkeypatch.setattr(plan, "UNIT", 1 << 16)
    monkeypatch.setattr(budget, "_LARGEST_SLAB", 1 << 16)


@pytest.fixture(scope="session")
def _s3_server(tmp_path_factory):
    from tests.support.s3 import Seaweed

    with closing(Seaweed(tmp_path_factory.mktemp("weed"))) as server:
        server.start()
        yield server


@pytest.fixture
def s3(_s3_server, monkeypatch):
    """A real S3 server, which this process and its children use. Its tests are marked `conda`."""
    _s3_server.use(monkeypatch)
    return _s3_server


@pytest.fixture(scope="session")
def _minio_server(tmp_path_factory):
    from tests.support.s3 import Minio

    with closing(Minio(tmp_path_factory.mktemp("minio"))) as server:
        server.start()
        yield server


@pytest.fixture(params=["_s3_server", "_minio_server"], ids=["seaweedfs", "minio"])
def each_s3(request, monkeypatch):
    """As `s3`, for a test of something in which the servers differ."""
    server = request.getfixturevalue(request.param)
    server.use(monkeypatch)
    return server


@pytest.fixture
def two_workers():
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as local,
        Client(local) as client,
    ):
        yield client


@pytest.fixture(scope="session")
def is_full(pytestconfig):
    """Whether a test takes its full size, or every case, where it otherwise takes less."""
    return pytestconfig.getoption("--full")


def pytest_ignore_collect(collection_path, config):
    from tests.support.imports import imports_a_framework

    if config.getoption("--no-frameworks") and collection_path.match("test_*.py"):
        return imports_a_framework(collection_path) or None
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--full"):
        items[:] = [item for item in items if "is_full" in item.fixturenames]


def pytest_addoption(parser):
    parser.addoption("--no-frameworks", action="store_true", help="only files that import none")
    parser.addoption("--full", action="store_true", help="only the tests that have a longer form")
    parser.addoption("--kills", type=int, default=2, help="for each kind of job in test_kills.py")
