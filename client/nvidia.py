"""Whether NVIDIA's driver and the installed PyTorch suit each other, found without loading either."""

import importlib.util
import re
import runpy
import shlex
import sys
from pathlib import Path

DRIVER_FILE = Path("/proc/driver/nvidia/version")
# By CUDA's major version. A driver serves every minor version of its own.
_OLDEST_DRIVER = {12: 525, 13: 580}
_BUILDS = {12: "cu126", 13: "cu130"}


def driver() -> int | None:
    """Its major version, if one is loaded."""
    found = DRIVER_FILE.exists() and re.search(r"NVRM.* (\d+)\.\d+", DRIVER_FILE.read_text(errors="replace"))
    return int(found[1]) if found else None


def install_command(cuda: int) -> str:
    """PyTorch 2.14 is the last release with a build for CUDA 12."""
    build = _BUILDS[cuda]
    packages = f"torch==2.14.1+{build} torchvision==0.29.1+{build}"
    return f"`{shlex.quote(sys.executable)} -m pip install {packages} --index-url https://download.pytorch.org/whl/{build}`"


def _cuda_of_pytorch() -> str | None:
    """`torch.version.cuda`. That module imports nothing of PyTorch, and a wheel's own version may not name its CUDA."""
    package = importlib.util.find_spec("torch")
    assert package and package.origin
    return runpy.run_path(str(Path(package.origin).with_name("version.py")))["cuda"]


def driver_problem() -> str | None:
    """Why PyTorch cannot use the driver that is loaded, with the remedy."""
    if not (loaded := driver()):
        return None
    fitting = [major for major, oldest in _OLDEST_DRIVER.items() if oldest <= loaded]
    install = f"install a build that suits driver {loaded}: {install_command(max(fitting))}" if fitting else None
    if not (cuda := _cuda_of_pytorch()):
        remedy = install or f"upgrade NVIDIA's driver {loaded}, which is too old for every build"
        return f"The GPU cannot be used, since this PyTorch was built without CUDA. To use it, {remedy}."
    needed = _OLDEST_DRIVER.get(int(cuda.partition(".")[0]), 0)
    if loaded >= needed:
        return None
    return (
        f"The GPU cannot be used, since this PyTorch is built for CUDA {cuda} and needs NVIDIA's driver {needed} or "
        f"later. This machine has {loaded}. Upgrade the driver{f', or {install}' if install else ''}."
    )
