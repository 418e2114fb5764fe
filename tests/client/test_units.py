"""The files in deploy/ that the hospital guide installs, run below a folder that stands for the root."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.support import ROOT, command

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


@pytest.mark.parametrize(("device", "ran"), [("", ["smi", "modprobe"]), ("cuda:1", ["smi", "modprobe"]), ("cpu", [])])
def test_the_service_leaves_the_driver_alone_if_it_is_to_use_the_cpu(installed, tmp_path, device, ran):
    for name in ("smi", "modprobe"):
        script(tmp_path / f"nvidia-{name}", f"echo {name}")
    unit = installed("flwr-client.service").replace("ExecStartPre=-+", "ExecStart=")
    assert printed(start_line(unit), PATH=str(tmp_path), CXRFED_DEVICE=device) == ran


@pytest.fixture
def install_in(tmp_path, monkeypatch):
    """Pretends that cxrfed is installed in a virtual environment of this name."""

    def install(name):
        for program in ("flwr-client", "flwr-server"):
            script(tmp_path / name / "bin" / program, "")
        monkeypatch.setattr(sys, "executable", str(tmp_path / name / "bin/python"))
        return tmp_path / name / "bin"

    return install


@pytest.mark.parametrize(("name", "count"), [("flwr-client", 7), ("flwr-server", 2)])
def test_a_command_writes_its_units_for_the_place_where_it_is_installed(install_in, tmp_path, name, count):
    programs, root, umask = install_in("venv"), tmp_path / "root", os.umask(0o077)
    try:
        command(name, "write-units", "--root", root)
    finally:
        os.umask(umask)
    written = [file for file in root.rglob("*") if file.is_file()]
    assert len(written) == count
    for file in written:
        place = ("usr/local/bin", 0o755) if file.name == name else ("etc/systemd/system", 0o644)
        assert (str(file.parent.relative_to(root)), file.stat().st_mode & 0o777) == place
        assert (f"{programs}/{name} " in file.read_text()) is (file.suffix != ".timer")
        assert file.read_text().replace(str(programs), "/opt/cxrfed/bin") == (ROOT / "deploy" / file.name).read_text()


def test_writing_again_keeps_a_copy_of_an_edited_unit_and_leaves_a_masked_one(install_in, tmp_path):
    install_in("venv")
    units = tmp_path / "etc/systemd/system"
    units.mkdir(parents=True)
    (units / "flwr-server.service").write_text("edited")
    (tmp_path / "null").touch()
    (units / "flwr-server@.service").symlink_to(tmp_path / "null")
    said = [command("flwr-server", "write-units", "--root", tmp_path).stdout for _ in range(2)]
    assert ["flwr-server.service.old" in each for each in said] == [True, False]
    assert (units / "flwr-server.service.old").read_text() == "edited"
    assert "ExecStart" in (units / "flwr-server.service").read_text()
    assert (units / "flwr-server@.service").is_symlink() and not (tmp_path / "null").read_text()


@pytest.mark.parametrize("folder", ["my venv", "100%", "it's", "$HOME", "no commands"])
def test_a_place_that_a_unit_cannot_name_is_refused(install_in, tmp_path, folder):
    if folder == "no commands":
        (install_in("system") / "flwr-client").unlink()
    else:
        install_in(folder)
    assert "such as /opt/cxrfed" in command("flwr-client", "write-units", "--root", tmp_path / "root", status=2).stderr
    assert not (tmp_path / "root").exists()
