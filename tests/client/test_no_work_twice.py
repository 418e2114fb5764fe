"""Work that a command must not repeat, or do at all. How long the rest takes is for benchmarks/commands.py."""

import gzip
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing

import pytest

from cxrfed.client.hospital import Hospital
from cxrfed.client.patients.register import known_folders, register
from cxrfed.client.state import StateFolder
from cxrfed.common.errors import InputError
from tests.dicoms import check
from tests.support import save_film


@pytest.mark.parametrize("settings", ["", "sheet: [labels.csv.tar.gz/a.csv, labels.csv.tar.gz/b.csv]"])
def test_a_packed_sheet_is_unpacked_once_a_reading(tmp_path, monkeypatch, settings):
    site, names = tmp_path / "site", "ab" if settings else "a"
    for seed, name in enumerate(names):
        save_film(site / f"{name}.png", seed)
        (tmp_path / f"{name}.csv").write_text(f"file,label,patient_id\n{name}.png,normal,{seed + 1}\n")
    with tarfile.open(site / "labels.csv.tar.gz", "w:gz") as archive:
        for name in names:
            archive.add(tmp_path / f"{name}.csv", f"{name}.csv")
    (site / "site.yaml").write_text(settings)
    opened, start = [], gzip.GzipFile.__init__
    monkeypatch.setattr(gzip.GzipFile, "__init__", lambda *given, **named: opened.append(1) or start(*given, **named))
    assert (check(site)["usable"], len(opened)) == (len(names), 1)


def test_the_register_stays_open_but_sees_every_change(tmp_path):
    state = StateFolder(tmp_path / "state")
    file, first = state.folder / "patients.sqlite", Hospital(state, None).id
    with register(state) as outer, register(state) as inner:
        assert inner is not outer
    with register(state) as again:
        assert again is outer

    with closing(sqlite3.connect(file)) as other, other:
        other.execute("INSERT INTO folders (id) VALUES ('new')")
    assert [folder.id for folder in known_folders(state)] == ["new"]
    shutil.rmtree(state.folder)
    assert Hospital(state, None).id != first
    file.write_bytes(b"no database" * 100)
    with pytest.raises(InputError, match="is damaged"):
        known_folders(state)


def test_commands_that_run_no_model_do_not_load_pytorch(tmp_path):
    code = """
import sys
from pathlib import Path
from cxrfed.client.cli import app
from cxrfed.client.oversight.ledger import Ledger, Release
Ledger(Path("state/ledger.json")).create([Release("", "run", "site", "step", noise_multiplier=4.0, sample_rate=0.1)])
Path("state/ledger.path").write_text("state/ledger.json")
for words in ("check site", "use site", "studies", "ledger", "erase-cache"):
    app([*words.split(), "--state", "state"], standalone_mode=False)
import cxrfed.client.oversight.audit_report, cxrfed.client.transport.fleet
assert "torch" not in sys.modules
"""
    save_film(tmp_path / "site/normal/0.png", 0)
    (tmp_path / "state").mkdir()
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
