"""Opening what a release stored, and comparing with what it said."""

import csv
import hashlib
import json
import lzma
import re
import tarfile
from pathlib import Path

import numpy as np
import pytest

from tests.deployed import free_port
from tests.support import command


def decompressed(version, tmp_path_factory):
    file = tmp_path_factory.mktemp("released") / f"{version}.tar"
    file.write_bytes(lzma.decompress(Path(__file__).with_name(f"{version}.tar.xz").read_bytes()))
    return file


def unpacked(archive, tmp_path, monkeypatch):
    """The files as if that release had written them here, which is also the working folder."""
    root = tmp_path / "stored"
    with tarfile.open(archive) as tar:
        tar.extraction_filter = getattr(tarfile, "tar_filter", None)  # Debian 12's Python has none
        tar.extractall(root)
    for file in root.rglob("*"):
        if file.suffix in (".json", ".yaml", ".path", ".csv"):
            file.write_bytes(file.read_bytes().replace(b"@ROOT@", bytes(root)))
    for folder in list(root.rglob("*-SITE-*")):
        run, name = folder.name.split("-SITE-")
        folder.rename(folder.with_name(f"{run}-{hashlib.sha256(bytes(root / 'sites' / name)).hexdigest()[:8]}"))
    monkeypatch.chdir(root)
    return root


def move_to_a_free_port(root):
    port = str(free_port()).encode()
    for file in (root / "fed/federation.json", *root.glob("kits/*.kit")):
        file.write_bytes(re.sub(rb'(?<="port": )\d+', port, file.read_bytes()))


def expected(name):
    return json.loads(Path("expected", f"{name}.json").read_text())


def answer(*words):
    return json.loads(command(*words, "--json").stdout)


def assert_holds(now, before, place="the answer"):
    """Every key is still there with its value. More may have come."""
    if isinstance(before, dict):
        for key, value in before.items():
            assert key in now, f"{place} lacks {key}"
            assert_holds(now[key], value, key)
    elif isinstance(before, list):
        assert len(now) == len(before), place
        for pair in zip(now, before):
            assert_holds(*pair, place)
    else:
        assert now == (pytest.approx(before) if isinstance(before, float) else before), place


def predicted_again(run, classes):
    """Insists on the same columns and probabilities. Returns the predictions of then and of now."""
    command("flwr-client", "predict", f"runs/{run}/model", "sites/east/images", "--csv", "now.csv", "--device", "cpu")
    before, now = (
        list(csv.DictReader(Path(file).read_text("utf-8-sig").splitlines()))
        for file in (f"expected/{run}.csv", "now.csv")
    )
    assert list(now[0])[: len(before[0])] == list(before[0])
    assert [row["file"] for row in now] == [row["file"] for row in before]
    then, today = (np.array([[float(row[name]) for name in classes] for row in rows]) for rows in (before, now))
    assert np.ptp(then, axis=0).max() > 0.01, "the model must tell films apart for this to show anything"
    np.testing.assert_allclose(today, then, atol=2e-4)
    return ([row["prediction"] for row in rows] for rows in (before, now))
