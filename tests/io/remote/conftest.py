import pytest

from streamvit.io.remote import transfer
from tests.support.servers import serving


@pytest.fixture
def web(monkeypatch, _work_in_a_temporary_folder):
    monkeypatch.setattr(transfer, "_FIRST_PAUSE", 0.001)
    with serving() as server:
        yield server
