"""Backward raises "modified by an inplace operation" for a tensor that eager has not saved.

The partitioner may save a result or an input of the graph in place of what eager computes from it,
and the caller is free to update that. A copy at every call would cost every program its memory. So
only a graph's first calls keep one, on the host, and later calls if the caller has made an update.

https://github.com/pytorch/pytorch/pull/197039
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...base import record
from ...base.edit import Edit, Function
from ...base.layouts import is_strided, may_overlap
from .._hooks.dynamo import CAPTURED, Captured, values_of
from .._infra.demo import Demo, rand
from ._backward import saved_by, steps_behind
from ._sharing import storage_of, storages_of

_MOST_TRIES = 3  # first calls that no backward follows, as in a warm-up
_MOST_PARAMETER_BYTES = 2**28  # with weights that backward dequantizes again, all are at risk
_NO_COPY = (
    "strideguard: if eager does not raise here, only the compiled backward saves this tensor. "
    "A copy is kept if the first step updates it too, but of no more than "
    f"{_MOST_PARAMETER_BYTES >> 20} MiB of parameters. Update a clone, or update after backward."
)


def _saved_in_eager(graph: Captured, fakes: list[Tensor]) -> set[int]:
    """Also what a checkpoint or an autograd function's `ctx` holds: backward sees its updates."""
    steps = steps_behind(fakes)
    bodies = [
        getattr(node.graph.owning_module, str(node.all_input_nodes[1].target))
        for name, node in graph.calls
        if name == "autograd_function_apply"
    ]
    checkpoints = [node for name, node in graph.calls if name == "tag_activation_checkpoint"]
    return storages_of(
        [
            *(fake for node in checkpoints for n in node.all_input_nodes for fake in values_of(n)),
            *(saved.data for step in steps for saved in saved_by(step)),
            *tree_leaves([getattr(step, "__dict__", None) for step in steps]),
            *(fake for body in bodies for node in body.graph.nodes for fake in values_of(node)),
        ]
    )


class _Kept:
    """A saved tensor, with a copy of what it held."""

    def __init__(self, caller: _Caller, tensor: Tensor) -> None:
        self.caller, self.tensor, self.version = caller, tensor, tensor._version
        self.copy = tensor.detach().to(tensor.device if caller.updates else "cpu", copy=True)
        caller.waiting.add(self)

    def is_updated(self) -> bool:
        return self.tensor._version != self.version

    def unpack(self) -> Tensor:
        x = self.tensor
        if not torch.compiler.is_compiling():  # compiled autograd cannot trace the question
            self.caller.look(in_backward=True)
            if not self.is_updated():
                return x
        if (self.copy.device, self.copy.stride()) == (x.device, x.stride()):
            return self.copy
        return self.copy.new_empty_strided(x.shape, x.stride(), device=x.device).copy_(self.copy)


class _Caller:
    """What one graph's caller has been seen to do between forward and backward."""

    def __init__(self, inputs: list[int], results: list[int], action: record.Action) -> None:
        self.inputs, self.results, self.action = inputs, results, action
        self.updates, self.tries = False, _MOST_TRIES
        self.waiting: weakref.WeakSet[_Kept] = weakref.WeakSet()
        self.is_harmless = False

    def look(self, in_backward: bool = False) -> None:
        if not self.updates and any(kept.is_updated() for kept in list(self.waiting)):
            self.updates = True
            record.add(self.action)
        if in_backward:
            self.tries = 0

    def protect(self, args: Sequence[Any], results: Sequence[Any]) -> None:
        self.look()
        if not self.updates and (self.waiting or not self.tries):
            self.is_harmless = not self.waiting
            return
        self.tries = max(self.tries - 1, 0)
        exposed = storages_of(
            [*(args[n] for n in self.inputs), *(results[n] for n in self.results)]
        )
        tensors = (x if x._base is None else x._base for x in results if is_strided(x))
        for step in {x.grad_fn for x in tensors if _is_compiled(x.grad_fn)}:
            at_risk = [
                saved
                for saved in saved_by(step)
                if _can_be_copied(saved.data) and storage_of(saved.data) in exposed
            ]
            if at_risk:
                _explain_errors(step)
            at_risk = _affordable(at_risk, args)
            for saved in at_risk if at_risk and _is_intact(step) else ():
                saved.register_hooks(functools.partial(_Kept, self), _Kept.unpack)

    def around(self, compiled: Function) -> Function:
        @functools.wraps(compiled)
        def run(*args: Any) -> Any:
            results = compiled(*args)
            if not self.is_harmless:
                self.protect(args, results)
            return results

        return run


def _explain_errors(step: Any) -> None:
    """Of one graph's autograd function, for the updates that find no copy."""
    function = step._forward_cls
    backward = function.backward

    @functools.wraps(backward)
    def explaining(*args: Any) -> Any:
        try:
            return backward(*args)
        except RuntimeError as error:
            if "modified by an inplace operation" in str(error):
                error.args = (f"{error}\n{_NO_COPY}",)
            raise

    if not hasattr(backward, "strideguard_explains"):
        explaining.strideguard_explains = True  # type: ignore[attr-defined]
        function.backward = staticmethod(explaining)


def _affordable(at_risk: list[Any], args: Sequence[Any]) -> list[Any]:
    """All but the parameters, and of those the smallest."""
    parameters = storages_of(x for x in args if isinstance(x, torch.nn.Parameter))
    chosen, spent = [], 0
    for saved in sorted(at_risk, key=lambda saved: saved.data.nbytes):
        is_parameter = storage_of(saved.data) in parameters
        spent += saved.data.nbytes if is_parameter else 0
        if not is_parameter or spent <= _MOST_PARAMETER_BYTES:
            chosen.append(saved)
    return chosen


def _is_compiled(step: Any) -> bool:
    return hasattr(getattr(step, "_forward_cls", None), "_aot_id")


def _is_intact(step: Any) -> bool:
    """A hook would switch off torch's error for an update that has been made already."""
    try:
        return bool(step.saved_tensors)
    except RuntimeError:
        return False


def _can_be_copied(x: Tensor) -> bool:
    if type(x) not in (Tensor, torch.nn.Parameter) or x.is_meta or may_overlap(x):
        return False
    is_freed = not x.untyped_storage().nbytes()  # as by FSDP, until backward
    return not (is_freed or (x.is_cuda and torch.cuda.is_current_stream_capturing()))


def _plan(graph: Captured) -> None:
    output = graph.gm.graph.output_node()
    ends = output.args[0] if isinstance(output.args[0], (tuple, list)) else ()
    fakes = [fake for node in output.all_input_nodes for fake in values_of(node)]
    if all(fake.grad_fn is None for fake in fakes):
        return
    saved = _saved_in_eager(graph, fakes)

    def unsaved(nodes: Iterable[Any]) -> list[int]:
        values = (values_of(node) if isinstance(node, torch.fx.Node) else [] for node in nodes)
        return [n for n, found in enumerate(values) if storages_of(found) - saved]

    what = "are copied for backward, because the caller updates them"
    action = record.action("alias.saved", "inputs or results", f"{what}; {record.cost(True)}")
    inputs = unsaved(graph.gm.graph.find_nodes(op="placeholder"))
    graph.wrappers.append(_Caller(inputs, unsaved(ends), action).around)


def install(edit: Edit) -> None:
    edit.need(torch._C._autograd.SavedTensor, "data", "unpack_hook", "register_hooks")  # type: ignore[attr-defined]
    edit.register(CAPTURED, _plan)


SYMPTOM = "crash: has been modified by an inplace operation"


def demo(device: str) -> Demo:
    def fn(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        logits = x @ weight
        return logits, (logits + 1).sin().sum()

    call = rand(device, 3, 4), rand(device, 4, 5, grad=True)
    return Demo(fn, [call], then=lambda logits, loss: (logits.div_(2), loss))
