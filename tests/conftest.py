import pytest
from hypothesis import settings

from streamvit.engine import budget, plan

pytest.register_assert_rewrite("tests.support")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _work_in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_units(monkeypatch):
    """So that small files have journals. `support/faults.py` has the same sizes."""
    monkeypatch.setattr(plan, "UNIT", 1 << 16)
    monkeypatch.setattr(budget, "_LARGEST_SLAB", 1 << 16)
