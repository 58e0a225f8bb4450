"""A first eager run, watched op by op, to learn what the program touches."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._autograd import _unsafe_set_version_counter
from torch.utils._pytree import tree_leaves

from ..base import lines
from ..base.layouts import is_strided
from ..base.operators import is_custom, named_arguments, written_arguments
from ..compare import fakes
from ..process.gpu import may_use_tf32
from ..process.torch_errors import brief
from ..report import repro
from ..report.reasons import Note, Reason
from ..report.report import Fault
from ..tensors.layout import Layout
from ..tensors.state import Places, default_generators
from ..tensors.storage import saved, storage_id
from ..tensors.uninitialized import is_uninitialized


def _strided(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if is_strided(leaf)]


def _is_default(generator: Any) -> bool:
    return generator._cdata in map(attrgetter("_cdata"), default_generators())


class _Written(NamedTuple):
    tensor: Tensor
    restore_data: Callable[[], object]
    version: int


class Trained(NamedTuple):
    parameter: Tensor
    grad: Tensor | None  # before the run


class _Generator(NamedTuple):
    generator: torch.Generator
    state: Tensor  # before the run


class FirstRun:
    """Notes the tensors from outside that a run reads or writes, and checks the ops' fakes."""

    def __init__(self, inputs: list[Tensor], builtins_too: bool = False) -> None:
        self.parameters: dict[int, Trained] = {}
        self.written: dict[int, _Written] = {}  # by storage
        self.wrong_fakes: list[Fault] = []
        self.not_compared: list[Note] = []
        self.places = Places()
        self.dtypes: set[torch.dtype] = set()
        self.is_random = self.calls_empty = False
        self.uses_tf32 = False  # which has the 10 bits of float16
        self._builtins_too = builtins_too
        self._own = {storage_id(tensor) for tensor in inputs}
        self._outside: set[int] = set()
        self._compared: set[str] = set()
        self._generators: dict[int, _Generator] = {}

    def __call__(self, op: Any, args: Any, kwargs: Any) -> Any:
        inputs = _strided((args, kwargs))
        if op is not torch.ops.aten.lift_fresh.default:
            self._note_outsiders(op, named_arguments(op, args, kwargs))
        result = op(*args, **kwargs)
        for tensor in _strided(result):
            self.dtypes.add(tensor.dtype)
            if storage_id(tensor) not in self._outside:
                self._own.add(storage_id(tensor))
        self.is_random |= torch.Tag.nondeterministic_seeded in op.tags
        self.calls_empty |= is_uninitialized(op, result)
        names = [
            "matmul" if is_custom(op) else "",
            op._schema.name,
        ]  # its kernel's calls are hidden
        self.uses_tf32 |= may_use_tf32(
            (t.device for t in inputs if t.dtype == torch.float32), names
        )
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
            if isinstance(value, torch.Generator) and not _is_default(value):
                self._generators.setdefault(value._cdata, _Generator(value, value.get_state()))  # type: ignore[attr-defined]
            for tensor in _strided(value):
                if (key := storage_id(tensor)) in self._own:
                    continue
                self._outside.add(key)
                whole = tensor if tensor._base is None else tensor._base
                self.places.note(whole)
                if tensor.requires_grad and tensor.is_leaf and id(tensor) not in self.parameters:
                    self.parameters[id(tensor)] = Trained(tensor, tensor.grad)
                if name in written and key not in self.written:
                    version = 0 if whole.is_inference() else whole._version
                    self.written[key] = _Written(whole, saved(whole), version)

    def _compare(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        try:
            fault = fakes.first_difference(op, args, kwargs, result)
        except Exception as error:
            text = f"the fake of {op}, which raised {brief(error)}"
            self.not_compared.append(Note(Reason.UNSUPPORTED, text))
            return
        if fault:
            fault.source, fault.repro = lines.here(), repro.of_call(op, args, kwargs, fault)
            self.wrong_fakes.append(fault)

    def restore(self) -> None:
        self.places.restore()
        for generator, state in self._generators.values():
            generator.set_state(state)
        for tensor, restore_data, version in self.written.values():
            restore_data()
            if not tensor.is_inference():
                _unsafe_set_version_counter((tensor,), (version,))
        for parameter, grad in self.parameters.values():
            parameter.grad = grad
