"""The files in deploy/ that the hospital guide installs, run below a folder that stands for the root."""

import os
import re
import shlex
import subprocess

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs a POSIX shell")


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}")
    path.chmod(0o755)


@pytest.fixture
def installed(tmp_path):
    """A deploy file's text, with a client that prints what it was given."""
    script(tmp_path / "opt/cxrfed/bin/flwr-client", 'printf "%s\\n" "$@" $CXRFED_STATE')
    script(tmp_path / "sudo", 'test "$1 $2" = "-u cxrfed" && shift 2 && exec "$@"')
    script(tmp_path / "etc/cxrfed/client.env", "")
    return lambda name: re.sub("/(opt|etc)/", rf"{tmp_path}/\1/", (ROOT / "deploy" / name).read_text())


def printed(words, **environment):
    return subprocess.run(words, env=environment, capture_output=True, text=True, check=True).stdout.splitlines()


def start_line(unit):
    return shlex.split(re.search("^ExecStart=(.*)", unit, re.MULTILINE)[1].replace("$$", "$"))


@pytest.mark.parametrize("key", [[], ["--key", "/my keys/site.key"]])
def test_the_service_passes_every_kit_and_a_key_only_if_there_is_one(installed, key, tmp_path):
    kits = [tmp_path / "etc/cxrfed" / name for name in ("second study.kit", "site.kit")]
    for kit in kits:
        kit.touch()
    environment = {"SITE": "/chest films"} | ({"KEY": key[1]} if key else {})
    words = printed(start_line(installed("flwr-client.service")), **environment)
    assert words == [
        "run",
        "/chest films",
        "--kit",
        str(kits[0]),
        "--kit",
        str(kits[1]),
        *key,
        "--state",
        "/var/lib/cxrfed",
    ]


def test_commands_and_the_nightly_pull_use_the_state_folder_of_the_service(installed, tmp_path):
    state = start_line(installed("flwr-client.service"))[-1].split()[-1]
    assert start_line(installed("flwr-client-pull.service"))[-2:] == ["--state", state]
    words = printed(["/bin/sh", "-c", installed("flwr-client"), "", "check", "/chest films"], PATH=str(tmp_path))
    assert words == ["check", "/chest films", state]
