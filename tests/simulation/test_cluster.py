import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.deployed import free_port
from tests.support import THREE_ROUNDS, TINY, command, weights


def test_a_simulation_joins_a_cluster_of_two_nodes(tiny_run, sites, tmp_path):
    with tempfile.TemporaryDirectory() as logs:  # short, since Ray puts its sockets there
        env = {
            "RAY_TMPDIR": logs,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        start = [sys.executable, "-P", Path(__file__).with_name("two_nodes.py")]
        with subprocess.Popen(
            start, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | env
        ) as cluster:
            address = cluster.stdout.readline().strip()
            words = [*THREE_ROUNDS, "backend=ray", f"ray_address={address}", f"data={sites}", f"out={tmp_path}"]
            done = command("flwr-sim", "run", *words, env=env)
        started = {file.stem for file in Path(logs, "ray/session_latest/logs").iterdir()}
    assert "2 Ray workers on 2 nodes" in done.stderr
    assert "dashboard" not in started
    assert np.array_equal(weights(tmp_path), weights(tiny_run))


def test_an_address_where_nothing_answers_is_refused_at_once(sites, tmp_path):
    words = [*TINY, "backend=ray", f"ray_address=127.0.0.1:{free_port()}", f"data={sites}", f"out={tmp_path}"]
    assert "nothing answers there" in command("flwr-sim", "run", *words, status=2).stderr
