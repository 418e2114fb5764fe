import importlib

import pytest
import typer

from tests.support import command


@pytest.mark.parametrize(("name", "package"), [("client", "client"), ("server", "server"), ("sim", "simulation")])
def test_no_help_shows_an_escape(name, package):
    app = importlib.import_module(f"cxrfed.{package}.cli").app
    pages = [command(f"flwr-{name}", each, "--help").stdout for each in typer.main.get_command(app).commands]
    assert pages and not [page for page in pages if "\\[" in page]
    assert name == "sim" or any("[required]" in page for page in pages)
