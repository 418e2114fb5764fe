import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.deployed import free_port
from tests.processes import Forked
from tests.support import THREE_ROUNDS, TINY, weights


def on_ray(tmp_path, address, *words, status=0):
    """In a process of its own, since Ray keeps state for a whole one."""
    words = [*words, "backend=ray", f"ray_address={address}", f"out={tmp_path / 'run'}"]
    with Forked("flwr-sim", "run", *words, log=tmp_path / "log") as process:
        ended = process.wait(300)
    said = (tmp_path / "log").read_text()
    assert ended == status and "Traceback" not in said, said
    return said


def test_a_simulation_joins_a_cluster_of_two_nodes(tiny_run, sites, tmp_path, monkeypatch):
    with tempfile.TemporaryDirectory() as logs:  # short, since Ray puts its sockets there
        env = {
            "RAY_TMPDIR": logs,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        start = [sys.executable, "-P", Path(__file__).with_name("two_nodes.py")]
        with subprocess.Popen(start, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as cluster:
            said = on_ray(tmp_path, cluster.stdout.readline().strip(), *THREE_ROUNDS, f"data={sites}")
        started = {file.stem for file in Path(logs, "ray/session_latest/logs").iterdir()}
    assert "2 Ray workers on 2 nodes" in said
    assert "dashboard" not in started
    assert np.array_equal(weights(tmp_path / "run"), weights(tiny_run))


def test_an_address_where_nothing_answers_is_refused_at_once(sites, tmp_path):
    assert "nothing answers there" in on_ray(tmp_path, f"127.0.0.1:{free_port()}", *TINY, f"data={sites}", status=2)
