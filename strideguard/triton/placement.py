"""Tensors that are asked for on a GPU are made on the CPU, and pass for a GPU's.

Their `device` is the CPU, so results cannot be told apart by where they would lie. A tensor counts
as the host's only if the user's code has just made it there, or has moved it there.
"""

from __future__ import annotations

import ctypes
import functools
import gc
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import trace_rules
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch.jit import _builtins
from torch.utils import _device

from ..process import budget
from ..tensors.copies import HOST, is_hosts
from .callers import is_users, put

_LIKE = ["empty", "full", "ones", "rand", "randint", "randn", "zeros"]
_MORE = ["normal", "from_file", *(f"{name}_like" for name in _LIKE)]
_METHODS = ["new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros"]


def is_cuda(device: Any) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


def on_cpu(device: Any) -> Any:
    return "cpu" if is_cuda(device) else device


def _placed(tensor: Any, device: Any) -> Any:
    """Resolves a device argument.

    The name "cpu" is the host, and the object may be a `tensor.device` that stands for CUDA.
    """
    if isinstance(tensor, Tensor) and not torch.compiler.is_compiling():
        if isinstance(device, str) and device == "cpu":
            vars(tensor)[HOST] = True
        elif not tensor.is_meta:
            budget.need_elements(tensor.numel())
    return tensor


def _default() -> Any:
    modes = reversed(torch.overrides._get_current_function_mode_stack())
    return next((mode.asked_for for mode in modes if hasattr(mode, "asked_for")), "cpu")


def _count(args: Any, kwargs: Any) -> int:
    size = kwargs.get("size") or next((a for a in args if isinstance(a, (tuple, list))), args)
    return torch.Size(size).numel() if all(type(n) is int for n in size) else 0


def _factory(original: Any, inherits: bool) -> Any:
    is_sized = original.__name__.removeprefix("new_") in _LIKE

    @functools.wraps(original)
    def make(*args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if is_cuda(device):
            kwargs["device"] = "cpu"
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if torch.compiler.is_compiling() or not is_users():
            return original(*args, **kwargs)
        budget.need_time("the test")
        if device is None and not any(isinstance(arg, Tensor) for arg in args):
            device = _default()
        if is_sized and str(device) != "meta":  # before it is allocated
            budget.need_elements(_count(args[inherits:], kwargs))
        result = original(*args, **kwargs)
        return result if any(result is arg for arg in args) else _placed(result, device)

    if name := _builtins._find_builtin(original):
        _builtins._register_builtin(make, name)
    return make


def _moved(tensor: Tensor, result: Tensor, device: Any) -> Tensor:
    """Moves a tensor. Between the host and a GPU there is always a copy."""
    to_host = isinstance(device, str) and device == "cpu"
    if torch.compiler.is_compiling() or (result is tensor and is_hosts(tensor) == to_host):
        return result
    return _placed(tensor.clone() if result is tensor else result, device)


def _to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    given = args[0] if args and isinstance(args[0], (str, int, torch.device)) else None
    device = kwargs.get("device") if given is None else given
    if given is not None:
        args = on_cpu(given), *args[1:]
    elif device is not None:
        kwargs["device"] = on_cpu(device)
    result = torch._C.TensorBase.to(tensor, *args, **kwargs)
    if device is None:
        return _placed(result, "cpu") if is_hosts(tensor) else result
    return _moved(tensor, result, device) if is_cuda(device) or is_users() else result


def _cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
    return tensor.to("cuda", **options)


def _cpu(tensor: Tensor, **options: Any) -> Tensor:
    result = torch._C.TensorBase.cpu(tensor, **options)
    return _moved(tensor, result, "cpu") if is_users() else result


def _is_on_the_gpu(tensor: Tensor) -> bool:
    return is_users() and not tensor.is_meta and not is_hosts(tensor)


def _get_device(tensor: Tensor) -> int:
    return 0 if is_users() and not (tensor.is_meta or is_hosts(tensor)) else -1


def _device_index(stack: ExitStack) -> None:
    """Libraries look a GPU up by `x.device.index`. Python lets nobody assign to this class."""
    attributes = gc.get_referents(vars(torch.device))[0]
    original = attributes["index"]

    def index(device: torch.device) -> int | None:
        return 0 if is_users() and device == torch.device("cpu") else original.__get__(device)

    def assign(value: Any) -> None:
        attributes["index"] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.device))

    assign(property(index))
    stack.callback(assign, original)


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __call__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator(on_cpu(device))

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch._C.Generator)

    def __eq__(cls, other: object) -> bool:  # as an annotation, which `custom_op` looks up
        return other is cls or other is torch._C.Generator

    def __hash__(cls) -> int:
        return hash(torch._C.Generator)


def _default_device(stack: ExitStack) -> None:
    make = _device.DeviceContext.__init__

    def made(self: Any, device: Any) -> None:
        make(self, on_cpu(device))
        self.asked_for = str(device)

    put(stack, _device.DeviceContext, "__init__", made)


def install(stack: ExitStack) -> None:
    # Both are made at their first use, and are to hold torch's own functions.
    constructors: Any = _device._device_constructors()
    trace_rules.get_torch_obj_rule_map()
    names = [name for name, value in vars(torch).items() if any(value is f for f in constructors)]
    for name in {*names, *_MORE}:
        put(stack, torch, name, _factory(getattr(torch, name), name.endswith("_like")))
    for name in _METHODS:
        put(stack, Tensor, name, _factory(getattr(Tensor, name), inherits=True))
    methods: dict[str, Any] = {
        "to": _to,
        "cuda": _cuda,
        "cpu": _cpu,
        "get_device": _get_device,
        "is_cuda": property(_is_on_the_gpu),
    }
    methods |= {"pin_memory": lambda t, *_: t, "record_stream": lambda *_: None}
    for name, method in methods.items():
        put(stack, Tensor, name, method)
    put(stack, TensorVariable, "method_attr_is_cuda", lambda *_: ConstantVariable.create(True))
    put(stack, torch, "Generator", _AnyGenerator("Generator", (), {"__module__": "torch"}))
    _default_device(stack)
    _device_index(stack)
