"""A hospital's state folder of 0.4.0 is taken over whole, even if the client is killed while it does so."""

import json
import os
import signal
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from cxrfed.client.patients import migrations
from cxrfed.client.state import path_key
from tests.processes import Forked
from tests.released.archives import answer, assert_holds, decompressed, unpacked
from tests.support import command
from tests.visits import counted


@pytest.fixture
def said(tmp_path, tmp_path_factory, monkeypatch):
    """What that release said. Its files are made as if it had run here, since it knew a site by its path."""
    root = unpacked(decompressed("hospital-0.4.0", tmp_path_factory), tmp_path, monkeypatch)
    found = json.loads(Path("said.json").read_text())
    for site, then in found["keys"].items():
        now = path_key(root / site)
        for path in list(Path("state").rglob(f"{then}*")):
            path.rename(path.with_name(path.name.replace(then, now)))
        tables = {"patients": ("splits", "cohorts", "withheld"), "blocks": ("labels",), "monitor": ("scores",)}
        for name, own in tables.items():
            with closing(sqlite3.connect(f"state/{name}.sqlite")) as database, database:
                for table in own:
                    database.execute(f"UPDATE {table} SET site = ? WHERE site = ?", (now, then))
        with closing(sqlite3.connect(f"state/cache/{now}.films")) as database, database:
            database.execute("UPDATE site SET folder = ?", (bytes(root / site),))
    return found


def die_after(step):
    work = getattr(migrations, step)

    def dying(*arguments):
        work(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(migrations, step, dying)


def die_before_tidying_up():
    from cxrfed.client.patients import register

    register.remove_imported_files = lambda state: os.kill(os.getpid(), signal.SIGKILL)


KILLS = [None, partial(die_after, "_import_folders"), partial(die_after, "_import_blocks"), die_before_tidying_up]


@pytest.mark.parametrize("kill", KILLS)
def test_splits_blocks_pulled_films_and_monitor_rows_are_as_they_were(said, kill):
    if kill:
        with Forked(
            "flwr-client", "check", Path.cwd() / "export", "--state", Path.cwd() / "state", prepare=kill
        ) as client:
            assert client.wait(120) == -signal.SIGKILL
    for site in ("export", "ward"):
        assert_holds(answer("flwr-client", "check", site, "--state", "state"), said[f"check {site}"])
        watched = answer("flwr-client", "monitor", "model", site, "--state", "state")
        assert_holds(watched, said[f"monitor {site}"] | {"new": 0})
    assert counted(Path("export"), Path("state")).patients == tuple(said["count"])
    assert not Path("state/blocks.sqlite").exists()


def test_the_lists_and_the_runs_of_its_folders_hold_at_once(said):
    Path("export/out.csv").write_text("")
    assert "held patients before" in command("flwr-client", "check", "ward", "--state", "state", status=2).stdout
    Path("export/out.csv").write_text("MRN\nH7100\nH7001\n")
    assert answer("flwr-client", "check", "ward", "--state", "state")["usable"] == 3
    assert not any(
        b"7001" in file.read_bytes() for file in Path("state").rglob("*") if file.suffix in (".films", ".sqlite")
    )
    used = answer("flwr-client", "check", "export", "--state", "state")["opt_out"]["earlier_runs"]
    assert used == {"20260101-000000-00000000": {"train": 1, "val": 0, "test": 0}}
