"""Drivers, builds and the choice of a device, on a machine that may have no GPU."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import get_ident
from unittest import mock

import numpy as np
import pytest
import torch

from cxrfed.client import device, nvidia
from cxrfed.client.oversight.activity import announced
from cxrfed.client.state import StateFolder
from cxrfed.common.errors import InputError
from cxrfed.common.kit import Kit
from cxrfed.simulation.phantoms import PhantomSite, write_site
from tests.client.fitted import phantom_site
from tests.support import TINY, command

CLOSED = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  {}.216.03  Thu Apr  3 01:14:19 UTC 2025\n"
OPEN = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {}.13  Release Build  (me@10.0.0.1)  Tue Jun 25\n"
KIT = Kit("east", "one.example.org", 443, False, "an authority", None)


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        yield


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives the machine this driver, and a PyTorch whose files say that it is built for this CUDA."""

    def install(driver, cuda, wording=CLOSED):
        monkeypatch.setattr(nvidia, "DRIVER_FILE", tmp_path / "driver")
        if driver:
            nvidia.DRIVER_FILE.write_text(wording.format(driver) + "GCC version:  gcc version 14.2.1 20240801\n")
        (tmp_path / "version.py").write_text(f"cuda = {cuda!r}")
        monkeypatch.setattr(torch.__spec__, "origin", str(tmp_path / "__init__.py"))

    return install


@pytest.mark.parametrize("wording", [CLOSED, OPEN])
@pytest.mark.parametrize(
    ("driver", "cuda", "cause", "build"),
    [
        (None, "13.0", None, None),
        (None, None, None, None),
        (580, "13.2", None, None),
        (525, "12.6", None, None),
        (610, "14.0", None, None),
        (575, "13.0", "driver 580 or later. This machine has 575", "cu126"),
        (525, "13.0", "driver 580", "cu126"),
        (470, "13.0", "driver 580", None),
        (470, "12.6", "driver 525", None),
        (580, None, "without CUDA", "cu130"),
        (550, None, "without CUDA", "cu126"),
        (470, None, "too old for every build", None),
    ],
)
def test_the_build_that_is_named_suits_the_driver(machine, wording, driver, cuda, cause, build):
    machine(driver, cuda, wording)
    problem = nvidia.driver_problem()
    assert cause in problem if cause else problem is None
    assert f"+{build} " in problem if build else "pip install" not in (problem or "")


def test_check_status_and_the_choice_of_a_device_name_the_build(machine, tmp_path, monkeypatch):
    machine(550, "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    problem, state = nvidia.driver_problem(), StateFolder(tmp_path / "state")
    site = phantom_site(tmp_path / "site", (1, 1, 1))
    assert f"warning: {problem}" in command("flwr-client", "check", site, "--state", state.folder).stdout
    with announced(state, site, KIT, "cpu"):
        assert f"warning: {problem}" in command("flwr-client", "status", "--state", state.folder).stdout
        shown = json.loads(command("flwr-client", "status", "--json", "--state", state.folder).stdout)
    assert shown["warnings"] == [problem]
    with pytest.raises(InputError, match="whl/cu126"):
        device.choose_device("cuda")


def test_the_installed_build_is_read_without_loading_pytorch(tmp_path):
    (tmp_path / "driver").write_text(CLOSED.format(470))
    program = (
        "import pathlib, sys; from cxrfed.client import nvidia; nvidia.DRIVER_FILE = pathlib.Path(sys.argv[1]);"
        "print(nvidia.driver_problem()); sys.exit('torch' in sys.modules)"
    )
    said = subprocess.check_output([sys.executable, "-c", program, tmp_path / "driver"], text=True)
    assert f"CUDA {torch.version.cuda or ''}".strip() in said


def test_a_command_on_the_cpu_trains_beside_a_broken_gpu(tmp_path, monkeypatch):
    """As with CUDA's driver, the first question fixes which GPUs the process sees."""
    seen = []

    def is_available():
        seen.append(os.environ.get("CUDA_VISIBLE_DEVICES") != "")
        return seen[0]

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.accelerator, "current_stream", mock.Mock(side_effect=RuntimeError("CUDA error")))
    data = write_site(tmp_path / "data" / "one", PhantomSite((10, 10, 0))).parent
    words = [*TINY, "recipe=fedavg", "rounds=1", "device=cpu", f"data={data}", f"out={tmp_path / 'run'}"]
    command("flwr-sim", "run", *words)
    assert set(seen) == {False}


def test_a_users_program_keeps_its_gpus():
    device.choose_device("cpu")
    assert "CUDA_VISIBLE_DEVICES" not in os.environ


def test_the_environment_chooses_a_device_unless_the_option_does(tmp_path):
    os.environ["CXRFED_DEVICE"] = "cuda:1"
    for words, chosen in (([], "cuda:1"), (["--device", "cpu"], "cpu")):
        with mock.patch("cxrfed.client.service.serve") as serve:
            command("flwr-client", "run", tmp_path, "--kit", "site.kit", *words)
        assert chosen in serve.call_args.args


def test_float32_is_not_tf32():
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    device.choose_device("auto")
    assert "tf32" not in (torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision)


def test_each_thread_makes_its_gpu_current_and_only_queues_its_copy(monkeypatch):
    second, current, pinned = torch.device("cuda:1"), {}, mock.MagicMock()
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: current.update({get_ident(): gpu}))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda films: current[get_ident()] and pinned)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(device.to_input, np.zeros((2, 8, 8), np.uint8), second).result()
    assert list(current.values()) == [second]
    pinned.to.assert_called_once_with(second, non_blocking=True)


@pytest.mark.parametrize("largest_threshold", [32 << 20, 1 << 62], ids=["glibc 2.34", "glibc 2.35"])
def test_large_tensors_stay_on_the_heap_with_any_glibc(monkeypatch, largest_threshold):
    threshold, most_mapped = -3, -4
    options = {threshold: 128 << 10, most_mapped: 65536}

    def mallopt(option, value):
        if is_taken := option != threshold or value <= largest_threshold:
            options[option] = value
        return is_taken

    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", ""))
    monkeypatch.setattr("ctypes.CDLL", lambda name: mock.Mock(mallopt=mallopt))
    device.choose_device("cpu")
    assert options[threshold] > 200 << 20 or not options[most_mapped]
