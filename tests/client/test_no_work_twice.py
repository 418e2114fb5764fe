"""Work that a command must not repeat, or do at all. How long the rest takes is for benchmarks/commands.py."""

import gc
import gzip
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import ExitStack, closing

import pytest

from cxrfed.client.hospital import Hospital
from cxrfed.client.patients.register import known_folders, register
from cxrfed.client.state import StateFolder
from cxrfed.common.errors import InputError
from cxrfed.common.quick_start import keeping_objects
from tests.dicoms import check
from tests.support import command, save_film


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


@pytest.mark.slow
def test_predict_does_not_load_pytorchs_compiler_and_leaves_it_whole(tiny_run, tmp_path):
    code = """
import sys
from cxrfed.client.cli import app
app(["predict", *sys.argv[1:], "--csv", "cold.csv"], standalone_mode=False)
assert not [name for name in sys.modules if name.startswith("torch._dynamo")]
import torch
is_supported = sys.modules["torchvision.ops.roi_align"].is_compile_supported("cpu")
assert is_supported == torch._dynamo.utils.is_compile_supported("cpu")
assert torch.compiler.disable.__module__ == "torch.compiler"
"""
    words = [tiny_run / "model", save_film(tmp_path / "film.png", 0)]
    subprocess.run([sys.executable, "-c", code, *words], cwd=tmp_path, check=True)
    command("flwr-client", "predict", *words, "--csv", tmp_path / "warm.csv", status=0)
    assert (tmp_path / "cold.csv").read_text() == (tmp_path / "warm.csv").read_text()


def test_overlapping_readings_leave_the_garbage_collector_as_it_was():
    before, first, second = gc.get_threshold(), ExitStack(), ExitStack()
    first.enter_context(keeping_objects())
    second.enter_context(keeping_objects())
    assert gc.get_threshold() != before
    first.close()
    second.close()
    assert gc.get_threshold() == before
