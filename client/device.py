"""Where the arithmetic runs."""

import ctypes
import logging
import os
import platform
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from cxrfed.client import nvidia
from cxrfed.common.errors import Failure, InputError
from cxrfed.common.terminal import Command

log = logging.getLogger(__name__)

T = TypeVar("T")

_NO_ENGINE = "unable to find an engine"
# Only CUDA's own allocator raises torch.OutOfMemoryError. All the others raise a plain RuntimeError.
_OUT_OF_MEMORY = (
    "can't allocate memory",  # the CPU, on Linux and macOS
    "DefaultCPUAllocator: not enough memory",  # the CPU, on Windows
    "bad allocation",  # C++, on Windows
    "std::bad_alloc",
    "out of memory",  # the CUDA driver, and MPS
    "Invalid buffer size",  # MPS, for one tensor that is too large
    "_STATUS_ALLOC_FAILED",  # cuBLAS and cuDNN
    "_ALLOCATION_FAILED",  # cuDNN 9
    _NO_ENGINE,  # cuDNN, when there is no room for the workspace of any of them
    "Unable to find a valid cuDNN algorithm",
)
# The trial step needs next to no workspace, so there a missing engine means a GPU that cuDNN does not support.
_NO_KERNELS = ("no kernel image", "_STATUS_ARCH_MISMATCH", "not compatible with devices", _NO_ENGINE)
_GPUS_IN_USE: set[torch.device] = set()
_KEPT: WeakKeyDictionary[object, dict[Hashable, Any]] = WeakKeyDictionary()


def kept_on_device(owner: object) -> dict[Hashable, Any]:
    """A place for what is worth keeping between rounds. It lasts as long as its owner, or until memory is released."""
    return _KEPT.setdefault(owner, {})


def _reuse_freed_memory() -> None:
    """By default glibc hands each large tensor back to the kernel, and every batch pays for fresh pages."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        trim_threshold, mmap_threshold, mmap_max, never = -1, -3, -4, -1
        mallopt(trim_threshold, never)
        # Up to 2.34, glibc refuses a threshold over 32 MB, which is less than one batch's largest maps.
        if not mallopt(mmap_threshold, 1 << 28):
            mallopt(mmap_max, 0)


def release_freed_memory() -> None:
    """So that a client that waits for the next run does not hold what its last one needed."""
    _KEPT.clear()
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _why_no_cuda() -> str:
    if problem := nvidia.driver_problem():
        return problem
    if torch.version.cuda is None:
        return "This PyTorch was built without CUDA; install a CUDA build (pytorch.org/get-started)."
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return f"CUDA_VISIBLE_DEVICES is {os.environ['CUDA_VISIBLE_DEVICES']!r}, which may hide the GPU; unset it."
    if nvidia.driver() and not os.access("/dev/nvidiactl", os.R_OK | os.W_OK):
        return "The NVIDIA driver is loaded, but this process may not open /dev/nvidia*; let its service or container."
    return f"No NVIDIA driver for CUDA {torch.version.cuda} answered; check that `nvidia-smi` works and shows as much."


@cache
def log_once(message: str) -> None:
    log.info(message)


def present_devices() -> list[str]:
    """The last is the best. Asking starts CUDA's driver, which a forked process then cannot use."""
    present = ["cpu"]
    if torch.backends.mps.is_available():
        present.append("mps")
    if torch.cuda.is_available():
        present += [*(f"cuda:{index}" for index in range(torch.cuda.device_count())), "cuda"]
    return present


@torch.enable_grad()
def _failure_of_a_step(device: torch.device) -> RuntimeError | None:
    """Tries PyTorch's own kernels, cuDNN's and cuBLAS's, and draws no random number."""
    try:
        _make_current(device)
        weight = torch.ones(4, 4, 3, 3, device=device, requires_grad=True)
        maps = torch.nn.functional.conv2d(torch.ones(2, 4, 8, 8, device=device), weight).flatten(1)
        torch.autograd.grad((maps @ maps.T).sum(), weight)[0].sum().item()
    except RuntimeError as error:
        return error
    return None


def _first_line(error: RuntimeError) -> str:
    return str(error).partition("\n")[0].rstrip(".")


def _make_current(device: torch.device) -> None:
    """Each thread has its own current GPU, at first cuda:0. Adam, autocast and pinned memory use that one."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)


def choose_device(name: str) -> torch.device:
    _reuse_freed_memory()
    if name == "cpu":
        # Even on a CPU, each of Adam's steps starts any GPU that it can see. A user's program may want its GPU later.
        if Command.is_running:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return torch.device(name)
    # So that a round can be repeated on a GPU too.
    torch.backends.cudnn.deterministic = True
    # TF32 keeps 10 of float32's 23 bits, enough to move a film across a cut-off that was set on another device.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    present = present_devices()
    if name not in (*present, "auto"):
        cause = f" {_why_no_cuda()}" if name.startswith("cuda") and "cuda" not in present else ""
        raise InputError(f"device {name}: is not on this machine.{cause} Choose auto, {', '.join(present)}.")
    device = torch.device(present[-1] if name == "auto" else name)
    if device.type == "cpu":
        if nvidia.driver():
            log_once(f"This machine has an NVIDIA driver, but the CPU is used. {_why_no_cuda()}")
        return device
    error = _failure_of_a_step(device)
    if error and any(words in str(error) for words in _NO_KERNELS):
        cause = (
            f"PyTorch {torch.__version__} has no kernels for this GPU ({_first_line(error)}). Install a build that "
            "supports it (pytorch.org/get-started); an older GPU, such as a V100 or P100, needs one for CUDA 12.6: "
            f"{nvidia.install_command(12)}."
        )
        if name != "auto":
            raise InputError(f"device {name}: {cause} Or choose the device cpu.")
        log_once(f"The CPU is used. {cause}")
        return torch.device("cpu")
    # A GPU that another program fills for now may have room by the first request.
    if error and not is_out_of_memory(error):
        raise Failure(
            f"device {device}: failed a trial step ({_first_line(error)}). "
            "Check the GPU with `nvidia-smi`, or choose the device cpu."
        )
    _GPUS_IN_USE.add(device)
    return device


def check_gpus() -> None:
    """After an error. A fatal one, whatever its words, makes CUDA fail all further work of this process."""
    for device in _GPUS_IN_USE:
        if (error := _failure_of_a_step(device)) and not is_out_of_memory(error):
            raise Failure(
                f"device {device}: has stopped working ({_first_line(error)}). Start the same command again; a "
                "service does so by itself. If this happens again, check the GPU with `nvidia-smi`."
            )


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{device} ({card.name}, {card.total_memory / 2**30:.0f} GB)"
    return f"cpu ({torch.get_num_threads()} threads)" if device.type == "cpu" else str(device)


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device computes in it natively. Emulated, it is slower than float32."""
    if device.type == "cpu":
        return torch.cpu._is_avx512_bf16_supported()
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def to_input(pixels: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Every thread that computes comes through here. A copy from pinned memory does not wait for the GPU."""
    _make_current(device)
    films = torch.as_tensor(pixels)
    if device.type == "cuda" and films.is_cpu:
        films = films.pin_memory().to(device, non_blocking=True)
    return films.to(device)[:, None].float() / 255


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)


def in_batches_that_fit(work: Callable[[int], T], size: int) -> T:
    """`work(size)`, begun again with half the batch size whenever memory runs out."""
    while True:
        try:
            return work(size)
        except (RuntimeError, MemoryError) as error:
            if size == 1 or not is_out_of_memory(error):
                raise
        size //= 2
        release_freed_memory()
        log_once(f"Memory ran out, so films are now taken {size} at a time.")
