import pytest

from streamvit.io.remote import transfer
from tests.support.servers import serving


@pytest.fixture
def _short_pauses(monkeypatch):
    monkeypatch.setattr(transfer, "_FIRST_PAUSE", 0.001)


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that servers ask for, which are not waited."""
    asked = []

    async def note(label, busy, seconds):
        asked.append(busy.seconds)

    monkeypatch.setattr(transfer, "_pause", note)
    return asked


@pytest.fixture
def web(_short_pauses, _work_in_a_temporary_folder):
    with serving() as server:
        yield server
