import pytest

from reidmix.server import service
from reidmix.server.workers.scheduler import Scheduler
from support.serving import serve_gallery


@pytest.fixture
def client(site_gallery):
    with serve_gallery(site_gallery) as client:
        yield client


@pytest.fixture
def no_background_linking(monkeypatch):
    """Disable linking at the server's start and by its scheduler."""
    monkeypatch.setattr(service, "MAX_SIGHTINGS_LINKED_AT_START", -1)
    monkeypatch.setattr(Scheduler, "schedule_linking", lambda _: None)
