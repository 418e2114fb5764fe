import pytest


@pytest.fixture
def own_state(tmp_path, monkeypatch):
    """For tests with an opt-out list, which would hold for every later test that shares the state folder."""
    monkeypatch.setenv("CXRFED_STATE", str(tmp_path / "state"))


@pytest.fixture
def folder(tmp_path):
    """An empty site."""
    (tmp_path / "site").mkdir()
    return tmp_path / "site"
