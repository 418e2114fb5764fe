import pytest


@pytest.fixture
def own_state(tmp_path, monkeypatch):
    """For tests that look into the state folder, or need one that has met no other site."""
    monkeypatch.setenv("CXRFED_STATE", str(tmp_path / "state"))


@pytest.fixture
def folder(tmp_path):
    """An empty site."""
    (tmp_path / "site").mkdir()
    return tmp_path / "site"
