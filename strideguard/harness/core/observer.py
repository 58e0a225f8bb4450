"""A first eager run, watched op by op, to learn what the program touches."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import _unsafe_set_version_counter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...patches._infra import lines
from ...patches._infra.operators import is_custom, named_arguments, written_arguments
from ...patches._strides.layouts import is_strided
from . import fakes, repro
from .report import Fault, Layout


def _strided(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if is_strided(leaf)]


def _may_use_tf32(op: Any, inputs: list[Tensor]) -> bool:
    if not any(t.is_cuda and t.dtype == torch.float32 for t in inputs):
        return False
    if "convolution" in op.name():
        return torch.backends.cudnn.conv.fp32_precision == "tf32"
    return op.name().endswith("mm") and torch.backends.cuda.matmul.fp32_precision == "tf32"


class Observer(TorchDispatchMode):
    """Calls `on_call(op, args, kwargs)` in place of each op, and lets `torch.cond` through."""

    supports_higher_order_operators = True

    def __init__(self, on_call: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self.on_call = on_call

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.OpOverload):
            return self.on_call(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


class Watch:
    """Notes the tensors from outside that a run reads or writes, and checks the ops' fakes."""

    def __init__(self, inputs: list[Tensor], builtins_too: bool = False) -> None:
        self.parameters: dict[int, tuple[Tensor, Tensor | None]] = {}  # each with its .grad
        self.written: dict[int, tuple[Tensor, Any, int]] = {}  # each with its data and version
        self.wrong_fakes: list[Fault] = []
        self.dtypes: set[torch.dtype] = set()
        self.is_random = False
        self.uses_tf32 = False  # which has the 10 bits of float16
        self._builtins_too = builtins_too
        self._own = {tensor.untyped_storage()._cdata for tensor in inputs}
        self._outside: set[int] = set()
        self._compared: set[str] = set()

    def __call__(self, op: Any, args: Any, kwargs: Any) -> Any:
        inputs = _strided((args, kwargs))
        if op is not torch.ops.aten.lift_fresh.default:
            self._note_outsiders(op, named_arguments(op, args, kwargs))
        result = op(*args, **kwargs)
        for tensor in _strided(result):
            self.dtypes.add(tensor.dtype)
            if tensor.untyped_storage()._cdata not in self._outside:
                self._own.add(tensor.untyped_storage()._cdata)
        self.is_random |= torch.Tag.nondeterministic_seeded in op.tags
        self.uses_tf32 |= _may_use_tf32(op, inputs)
        if is_custom(op) or (self._builtins_too and not op._schema.is_mutable):
            scalars = [leaf for leaf in tree_leaves((args, kwargs)) if not is_strided(leaf)]
            key = repr((op, [(Layout.of(t), t.dtype) for t in inputs], scalars))
            if key not in self._compared:
                self._compared.add(key)
                self._compare(op, args, kwargs, result)
        return result

    def _note_outsiders(self, op: Any, named: dict[str, Any]) -> None:
        # Batch norm updates its running statistics, and its schema does not say so.
        written = written_arguments(op) | {"running_mean", "running_var"}
        for name, value in named.items():
            for tensor in _strided(value):
                storage = tensor.untyped_storage()
                if storage._cdata in self._own:
                    continue
                self._outside.add(storage._cdata)
                if tensor.requires_grad and tensor.is_leaf and id(tensor) not in self.parameters:
                    self.parameters[id(tensor)] = tensor, tensor.grad
                if name in written and storage._cdata not in self.written:
                    whole = tensor if tensor._base is None else tensor._base
                    version = 0 if whole.is_inference() else whole._version
                    self.written[storage._cdata] = whole, storage.clone(), version

    def _compare(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        fault = None
        with contextlib.suppress(Exception):  # compiling meets the same error, and reports it
            fault = fakes.first_difference(op, args, kwargs, result)
        if fault:
            fault.source, fault.repro = lines.here(), repro.of_call(op, args, kwargs, fault)
            self.wrong_fakes.append(fault)

    def restore(self) -> None:
        for tensor, data, version in self.written.values():
            tensor.untyped_storage().copy_(data)
            if not tensor.is_inference():
                _unsafe_set_version_counter((tensor,), (version,))
        for parameter, grad in self.parameters.values():
            parameter.grad = grad
