"""Outputs appear whole or not at all, and no damaged or locked file of the state folder stops the work for good."""

import csv
import logging
import os
import resource
import shlex
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch

from cxrfed.client import database
from cxrfed.client.inference.listing import written
from cxrfed.client.inference.predict import Prediction
from cxrfed.client.training.round_state import OptimizerState
from cxrfed.common.errors import InputError
from cxrfed.common.models.folder import load_model
from cxrfed.common.storage import whole_file, whole_folder, write_whole
from tests.client.fitted import fitted_model, phantom_site
from tests.processes import Forked, die_while_writing
from tests.support import command


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return fitted_model(tmp_path_factory.mktemp("whole") / "model")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return phantom_site(tmp_path_factory.mktemp("site"), (12, 0, 0))


@contextmanager
def room_for(size):
    """No file can grow past this, as on a disk that is nearly full."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with mock.patch.object(sys, "dont_write_bytecode", True):  # Python would keep a .pyc file that was cut short
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("earlier", [None, "", "file,prediction,\n"])
def test_two_tables_written_at_once_are_each_whole(tmp_path, earlier):
    out = tmp_path / "out.csv"
    if earlier is not None:
        out.write_text(earlier)
    one, other = (written([Prediction(name * 9000, "normal")] * 3, (), out) for name in "ab")
    for _ in range(3):
        next(one), next(other)
        assert (out.read_text() if out.exists() else None) == earlier
    for rest, name in ((one, "a"), (other, "b")):
        list(rest)
        assert [row["file"] for row in csv.DictReader(out.open())] == [name * 9000] * 3
    assert list(tmp_path.iterdir()) == [out]


def test_many_writers_never_tear_a_file(tmp_path):
    out = tmp_path / ("n" * 255)

    def write(number):
        write_whole(out, bytes([number]) * 50_000)
        content = out.read_bytes()
        return len(content), len(set(content))

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write, range(200))) == {(50_000, 1)}
    assert list(tmp_path.iterdir()) == [out]


def test_a_table_can_go_through_a_link_or_into_a_pipe(model, site, tmp_path):
    (tmp_path / "link").symlink_to("real.csv")
    command("flwr-client", "predict", model, site, "--csv", tmp_path / "link")
    reading, writing = os.pipe()
    command("flwr-client", "predict", model, site, "--csv", f"/dev/fd/{writing}")
    os.close(writing)
    with open(reading, "rb") as pipe:
        assert pipe.read() == (tmp_path / "real.csv").read_bytes()


@pytest.mark.parametrize(
    ("room", "line"),
    [
        (500, "flwr-client predict {model} {site} --csv out"),
        (200_000, "flwr-client calibrate {model} {site} --specificity 0.8 --out out"),
        (200_000, "flwr-client calibrate {model} {site} --specificity 0.8 --out ."),
        (400, "flwr-server init out --host localhost --port 9092"),
    ],
)
def test_a_full_disk_leaves_nothing_and_the_command_can_be_repeated(
    model, site, tmp_path_factory, monkeypatch, room, line
):
    # The state folder that other tests share has files larger than this room.
    monkeypatch.setenv("CXRFED_STATE", str(tmp_path_factory.mktemp("state")))
    tmp_path = tmp_path_factory.mktemp("out")
    words = line.format(model=model, site=site).split()
    if "predict" in words:
        command(*words[:-2])  # enters the site in the state folder, which this room could not hold
    with room_for(room):
        said = command(*words, cwd=tmp_path, status=1).stderr
    assert "has grown past" in said and "partial" not in said and not contents(tmp_path)
    command(*words, cwd=tmp_path)
    assert contents(tmp_path) and not list(tmp_path.rglob(".*"))


def test_a_kit_or_key_whose_other_half_was_not_stored_is_not_left(tmp_path, monkeypatch):
    command("flwr-server", "init", tmp_path / "fed", "--host", "localhost", "--port", 9092)
    sync = os.fsync

    def full(descriptor):
        if any(name in os.readlink(f"/proc/self/fd/{descriptor}") for name in ("federation.json", ".pub")):
            raise OSError(28, "full")
        sync(descriptor)

    for line in ("flwr-server invite fed north --out north.kit", "flwr-client keygen own.key"):
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full)
            assert "the disk is full" in command(*line.split(), cwd=tmp_path, status=1).stderr
        assert not (tmp_path / line.split()[-1]).exists()
        command(*line.split(), cwd=tmp_path)


@pytest.mark.slow
def test_a_killed_command_leaves_no_output_and_its_repeat_clears_the_draft(model, site, tmp_path):
    table, folder = tmp_path / "out.csv", tmp_path / "new"
    for name, words in (
        ("out.csv", ["predict", model, site, "--csv", table]),
        ("model.json", ["calibrate", model, site, "--specificity", 0.8, "--out", folder]),
    ):
        with Forked("flwr-client", *words, prepare=partial(die_while_writing, name)) as process:
            assert process.wait(120) == -signal.SIGKILL
        assert not words[-1].exists()
        command("flwr-client", *words)
    assert set(tmp_path.iterdir()) == {table, folder} and load_model(folder)[1].cutoffs


def test_a_folder_has_one_writer_and_a_failed_one_changes_nothing(tmp_path):
    out = tmp_path / "out"
    with whole_folder(out) as draft:
        (draft / "a").write_text("1")
        with pytest.raises(InputError, match="another command"), whole_folder(out):
            pass
    (out / "own").write_text("the user's")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="already exists"), whole_folder(out) as draft:
        (draft / "a").write_text("2")
    with pytest.raises(KeyboardInterrupt), whole_folder(out, replace=True) as draft, whole_file(draft / "a"):
        raise KeyboardInterrupt
    assert contents(tmp_path) == before
    with whole_folder(out, replace=True) as draft:
        (draft / "a").write_text("3")
    assert contents(tmp_path) == before | {out / "a": b"3"}


def _stored(change):
    """As 0.4.0 stored it, without a checksum."""
    return lambda content: safetensors.torch.save(change(safetensors.torch.load(content)), {"format": "1"})


DAMAGE = {
    "none": (lambda content: content, 3),
    "of 0.4.0": (_stored(dict), 3),
    "empty": (lambda content: b"", 2),
    "cut": (lambda content: content[:-5], 2),
    "one bit": (lambda content: content[:-6] + bytes([content[-6] ^ 1]) + content[-5:], 2),
    "a name": (lambda content: content.replace(b"exp_avg_sq", b"exp_avg_sr"), 2),
    "shape": (_stored(lambda tensors: tensors | {"0.exp_avg": torch.ones(1)}), 2),
    "index": (_stored(lambda tensors: tensors | {"9.exp_avg": torch.ones(3)}), 2),
    "diverged": (_stored(lambda tensors: tensors | {"0.exp_avg": torch.full((3,), torch.nan)}), 2),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_optimiser_file_is_named_and_costs_no_round(tmp_path, caplog, monkeypatch, damage):
    monkeypatch.setattr(logging.getLogger("cxrfed"), "propagate", True)
    (change, steps), file = DAMAGE[damage], tmp_path / "0-00001.optimizer"
    for number in (1, 2, 3):
        weights = torch.ones(3, requires_grad=True)
        optimizer, saved = torch.optim.Adam([weights]), OptimizerState(tmp_path, 0, number)
        saved.restore(optimizer)
        weights.sum().backward()
        optimizer.step()
        saved.save(optimizer)
        if number == 1:
            file.write_bytes(change(file.read_bytes()))
    assert optimizer.state[weights]["step"] == steps
    assert (f"{file}: is damaged" in caplog.text) == (steps == 2)


@pytest.mark.parametrize("lock", ["BEGIN EXCLUSIVE", "BEGIN IMMEDIATE", "BEGIN; SELECT * FROM t"])
def test_a_locked_database_is_waited_for_aloud_and_never_called_damaged(tmp_path, caplog, monkeypatch, lock):
    monkeypatch.setattr(logging.getLogger("cxrfed"), "propagate", True)
    monkeypatch.setattr(database, "_TRY_SECONDS", 0.1)
    file = tmp_path / "a.sqlite"

    def add():
        with database.transaction(file, "CREATE TABLE t (x);", 1, "Delete it.") as connection:
            connection.executemany("INSERT INTO t VALUES (?)", ((x,) for x in (1, 2)))

    add()
    with closing(sqlite3.connect(file, check_same_thread=False)) as other:
        other.executescript(lock)
        with monkeypatch.context() as patch, pytest.raises(InputError, match="is locked by another") as caught:
            patch.setattr(database, "LOCK_SECONDS", 0.3)
            add()
        assert "Delete" not in str(caught.value)
        threading.Timer(0.5, other.rollback).start()
        add()
        assert other.execute("SELECT sum(x) FROM t").fetchone() == (6,)
    assert f"Waiting up to 10 min for another program to finish with {file}" in caplog.text


def test_a_database_that_cannot_be_written_is_not_called_damaged(tmp_path):
    with room_for(10), pytest.raises(InputError, match="Check the disk") as caught:
        database.Database(tmp_path / "a.sqlite", "CREATE TABLE t (x);", 1, "Delete it.")
    assert "Delete" not in str(caught.value)


STUCK = """
import os, threading
from concurrent.futures import ThreadPoolExecutor
from cxrfed.common import terminal

terminal.STOP_SECONDS = 0.3
app = terminal.Command("")

@app.command()
def work():
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(threading.Event().wait)
        print(flush=True)
        reading.result()

app(args=["work"])
"""


def test_sigterm_ends_a_command_whose_thread_is_stuck():
    with subprocess.Popen([sys.executable, "-c", STUCK], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            process.terminate()
            assert process.wait(20) == -signal.SIGTERM
        finally:
            process.kill()


def test_the_dockerfiles_instructions_leave_a_key_only_where_it_is_private(tmp_path):
    """A container's commands run here, with folders for its volumes. The host's own are run by a shell."""
    lines = (Path(__file__).parents[2] / "deploy/Dockerfile").read_text().splitlines()
    volume, received = tmp_path / "volume", tmp_path / "north.kit"
    volume.mkdir()

    def keys():
        files = filter(Path.is_file, tmp_path.rglob("*.kit"))
        return {str(file.relative_to(tmp_path)): file.stat().st_mode & 0o777 for file in files}

    for line in (each[4:] for each in lines if each.startswith("#   ")):
        line = line.replace(" /srv/", f" {tmp_path}/srv/").replace(" /etc/", f" {tmp_path}/etc/")
        words = shlex.split(line)
        if words[0] != "docker":
            subprocess.run(["sh", "-c", line.replace("10001", str(os.getuid()))], cwd=tmp_path, check=True, umask=0o22)
        elif {"init", "invite"} & set(words):
            mounts = {word.split(":")[1]: word.split(":")[0] for word in words if ":/" in word}
            given = " ".join(words[words.index("cxrfed-server") + 1 :]).replace("/kits", mounts.get("/kits", ""))
            command("flwr-server", *given.split(), cwd=volume)
            if "invite" in words:
                assert keys() == {"srv/kits/north.kit": 0o600}
                (tmp_path / "srv/kits/north.kit").rename(received)
                received.chmod(0o644)  # as it may arrive
    assert keys() == {"etc/cxrfed/site.kit": 0o600}
