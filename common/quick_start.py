"""Shortening the start of a command."""

import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

_COMPILER = "torch._dynamo.utils"
_NEVER = 2**30


@contextmanager
def keeping_objects() -> Iterator[None]:
    """For work that makes many objects and keeps them. The garbage collector meanwhile searches only the new ones."""
    before = gc.get_threshold()
    gc.set_threshold(*before[:2], _NEVER)
    try:
        yield
    finally:
        if before[2] != _NEVER:  # else another thread began first, and restores it
            gc.set_threshold(*before)


class _DeferredCompiler(ModuleType):
    """Stands in for that module until something of it is used."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self.withdraw()
        return getattr(importlib.import_module(self.__name__), name)

    def is_compile_supported(self, device_type: str) -> bool:
        return self.__getattr__("is_compile_supported")(device_type)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


def _undecorated(fn: Any = None, *_: Any, **__: Any) -> Any:
    return fn or _undecorated


def load_networks() -> None:
    """Import PyTorch and timm, for a command that compiles nothing. Call it before the command starts a thread.

    They would import PyTorch's compiler, which takes nearly as long as PyTorch: torchvision for one function that only
    its RoIAlign calls, and timm to mark one function as not to be compiled.
    """
    if "torch" in sys.modules:
        return
    with keeping_objects():
        import torch

        disable, torch.compiler.disable = torch.compiler.disable, _undecorated
        sys.modules.setdefault(_COMPILER, deferred := _DeferredCompiler(_COMPILER))
        try:
            import timm  # noqa: F401
        finally:
            torch.compiler.disable = disable
            deferred.withdraw()
        gc.freeze()  # all of it stays to the end
