"""Has the Python kernels that a library registers for CUDA run on emulated tensors."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch

from ..base.edit import Edit, Function
from ..base.operators import is_custom_namespace
from ..tensors.copies import is_hosts
from ..tensors.trees import tensors

_OF_NUMBERS = {bool: torch.bool, int: torch.long, float: torch.double, complex: torch.cdouble}
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key


def _is_for_the_program() -> bool:
    """Whether the op that asks was called by the program, and not by a check or the interpreter."""
    frame: Any = sys._getframe(2)
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] != "torch" and module != "strideguard.triton.placement":
            return module.partition(".")[0] not in ("strideguard", "triton")
        if module.startswith("torch.testing"):
            return False
        frame = frame.f_back
    return True


def _as_tensors(schema: Any, args: tuple[Any, ...]) -> Iterator[Any]:
    """Yields the arguments. Python is given a number in place of a tensor that ATen made of one."""
    first = next((arg for arg in args if isinstance(arg, torch.Tensor)), None)
    for parameter, arg in zip(schema.arguments, args, strict=False):
        if isinstance(arg, (int, float, complex)) and "Tensor" in str(parameter.type):
            dtype = _OF_NUMBERS[type(arg)]
            # Such a tensor must not widen the result.
            if first is not None and not (first.dim() and first.is_floating_point()):
                dtype = torch.result_type(first, arg)
            arg = torch.scalar_tensor(arg, dtype=dtype, device="cpu")
        yield arg


def _beside_atens(name: str, override: Function, takes_keys: bool) -> Function:
    """Returns a kernel for the CPU that leaves the host's tensors, and our own ops, to ATen's."""
    has_one = torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, "CPU")
    atens = torch.library.get_kernel(name, "CPU") if has_one else None

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        given = _is_for_the_program() and tensors((args, kwargs))
        if atens and (not given or all(map(is_hosts, given))):
            return atens.call_boxed(keys, *_as_tensors(atens.op_handle.schema(), args), **kwargs)
        return override(keys, *args, **kwargs) if takes_keys else override(*args, **kwargs)

    return kernel


def install(stack: ExitStack) -> None:
    """A custom op's kernel for CUDA serves the CPU too, unless it has one of its own for that."""
    lent: dict[str, torch.library.Library] = {}

    def impl(
        original: Function, self: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any
    ) -> None:
        name = op_name if isinstance(op_name, str) else op_name.name()
        name = name if "::" in name else f"{self.ns}::{name}"
        key = dispatch_key or self.dispatch_key
        if key in ("CPU", "CUDA") and name in lent:
            lent.pop(name)._destroy()
        original(self, op_name, fn, dispatch_key, **options)
        is_torchs = str(getattr(fn, "__module__", "")).startswith("torch.")
        if key == "CUDA" and not is_custom_namespace(self.ns) and not is_torchs:
            kernel = _beside_atens(name, fn, options.get("with_keyset", False))
            original(self, op_name, kernel, "CPU", with_keyset=True, allow_override=True)
        elif key == "CUDA" and is_custom_namespace(self.ns) and not _has_kernel(name, "CPU"):
            lent[name] = torch.library.Library(self.ns, "IMPL")
            original(lent[name], op_name, fn, "CPU", **options)

    edit = Edit()
    edit.wrap(torch.library.Library, "impl", impl)
    stack.callback(lambda: [library._destroy() for library in lent.values()])
    stack.enter_context(edit)
