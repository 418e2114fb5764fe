"""A stand-in for a GPU, on PyTorch's PrivateUse1 backend. It computes on the CPU, and refuses what a GPU refuses.

Its tensors do not mix with the CPU's, do not become NumPy arrays and, as on Apple's GPUs, cannot be float64.
PyTorch cannot forget a backend, so call `install` only in a process of its own.
"""

from functools import partial

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from cxrfed.client import device

NAME = "standin"
aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_kept = []  # a library's registrations last as long as it does
_ran = set()
_fault = {"from": None, "message": ""}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        if held.dtype == torch.float64:
            raise TypeError("the stand-in has no float64")
        self = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=f"{NAME}:0"
        )
        self.held = held
        return self

    def __repr__(self):
        return f"OnDevice({self.held})"

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, *args, **kwargs or {})


def _refuse_mixing(operator, args, kwargs):
    """A GPU takes from the CPU only copies, indices, and single numbers that are not written to."""
    if operator.overloadpacket is aten.copy_:
        return
    indexed = operator.overloadpacket in _INDEXING
    if (indexed or operator._schema.is_mutable) and type(args[0]) is torch.Tensor:
        raise RuntimeError(f"{operator}: a tensor on the CPU was indexed or changed by one on {NAME}")
    for each in tree_leaves((args[2:] if indexed else args, kwargs)):
        if isinstance(each, torch.Tensor) and not isinstance(each, OnDevice) and each.ndim:
            raise RuntimeError(f"{operator}: expected all tensors to be on the same device, but found {NAME} and cpu")


def _run(operator, *args, **kwargs):
    name = operator.overloadpacket.__name__
    if name not in _ran:
        _ran.add(name)
        print(f"{NAME} ran {name}", flush=True)
    if _fault["from"] in _ran:
        raise RuntimeError(_fault["message"])
    _refuse_mixing(operator, args, kwargs)
    changed = tree_leaves((args, kwargs)) if operator._schema.is_mutable else []
    given = {id(getattr(each, "held", each)): each for each in changed}
    on_cpu, options = tree_map_only(OnDevice, lambda each: each.held, (args, kwargs))
    target = options.get("device")
    result = operator(*on_cpu, **options | ({"device": torch.device("cpu")} if target else {}))
    if target and target.type == "cpu":
        return result
    result = tree_map_only(torch.Tensor, lambda each: given[id(each)] if id(each) in given else OnDevice(each), result)
    if torch.Tag.inplace_view in operator.tags:
        return return_and_correct_aliasing(operator, args, kwargs, result)
    return result


def _copy(source, target, non_blocking=False):
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


def install(fails_from=None, message=""):
    """Makes it the device that `auto` takes. From the operator `fails_from` on, all fail, as after a fatal error."""
    _fault.update({"from": fails_from, "message": message})
    _setup_privateuseone_for_python_backend(NAME)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    library = torch.library.Library("aten", "IMPL")
    for operator in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start):
        library.impl(operator, partial(_run, operator), "PrivateUse1")
    library.impl(aten._copy_from.default, _copy, "PrivateUse1")
    _kept.append(library)
    device.present_devices = lambda: ["cpu", NAME]
