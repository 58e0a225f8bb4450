"""A function that updates an input is wrong once its inputs overlap otherwise than at first.

AOTAutograd builds into the graph which inputs overlap, and at which offsets, but neither guards nor
cache keys hold that. Here both do, for a graph that writes to an input. Inputs that it cannot merge
into their base, or whose overlap keeps changing, get a graph that is right for any: see `_parts`.
These further graphs do not count towards the recompile limit.

https://github.com/pytorch/pytorch/issues/139789
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._dynamo import convert_frame, guards
from torch._dynamo.source import GradSource, NumpyTensorSource, is_from_optimizer_source
from torch._dynamo.symbolic_convert import tls
from torch._dynamo.utils import ExactWeakKeyDictionary
from torch._guards import CompileContext
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx import GraphModule

from ...base import record
from ...base.edit import Edit, Function
from ...base.layouts import is_strided
from .._hooks.dynamo import CAPTURED, Captured, Guard, written_by
from .._infra.cache import KEYS
from .._infra.demo import Demo, rand
from ._merging import can_merge, leave_apart
from ._parts import update_in_order
from ._sharing import History, Merged, Sharing, base_layout, groups_in, storage_of
from ._windows import stays_in, windows_on_inputs

_NAME = "alias.inputs"
_histories = ExactWeakKeyDictionary()  # by code object


def _can_be_guarded(arg: Any) -> bool:
    """Not a tensor that the frame makes itself, as it does a new parameter."""
    fake, origin = arg.fake_tensor, arg.source.guard_source.name
    is_plain = type(fake) is FakeTensor and not torch._C._functorch.is_functorch_wrapped_tensor(
        fake
    )
    is_number = arg.pass_arg_as_tensor and not isinstance(arg.source, NumpyTensorSource)
    return is_plain and not is_number and origin.startswith(("LOCAL", "GLOBAL"))


def _name(arg: Any) -> str:
    """An expression for its tensor. Dynamo's own for an array takes several times as long."""
    is_array = isinstance(arg.source, NumpyTensorSource)
    return f"torch.as_tensor({arg.source.base.name})" if is_array else arg.source.name


def _example(arg: Any) -> Tensor:
    """As the guard will see it. Of a read-only array, Dynamo has only a copy."""
    if not isinstance(arg.source, NumpyTensorSource):
        return arg.example
    output = tls.current_tx.output
    scope = {**guards._get_closure_vars(), "G": output.global_scope, "L": output.local_scope}
    with unset_fake_temporarily():
        return eval(_name(arg), scope)


def _is_state(arg: Any) -> bool:
    """Parameters, buffers and an optimizer's tensors stay where they are from call to call."""
    source = arg.source
    return (
        isinstance(arg.example, torch.nn.Parameter)
        or isinstance(source, GradSource)
        or is_from_optimizer_source(source)
        or hasattr(arg.example, "_dynamo_static_input_type")
        or "._buffers[" in source.name
    )


def _numbers(values: Sequence[Any]) -> list[Any]:
    return [None if isinstance(value, torch.SymInt) else value for value in values]


def _sorted_inputs(graph: Captured, history: History) -> tuple[list[Any], Sharing]:
    """In the order that `Sharing` counts them in."""
    written = {storage_of(fake) for node in graph.gm.graph.nodes for fake in written_by(node)}

    def rank(arg: Any) -> int:
        return 0 if storage_of(arg.fake_tensor) in written else 1 + _is_state(arg)

    args = sorted(filter(_can_be_guarded, graph.inputs if written else ()), key=rank)
    ranks, fakes = list(map(rank, args)), [arg.fake_tensor for arg in args]
    windows = windows_on_inputs(graph) if 0 in ranks and len(args) > 1 else []
    reaching = {id(given) for view, given in windows if not stays_in(view, given)}
    return args, Sharing(
        history,
        written=ranks.count(0),
        moving=len(args) - ranks.count(2),
        symbolic=[n for n, fake in enumerate(fakes) if fake._has_symbolic_sizes_strides],
        reaching={n for n, fake in enumerate(fakes) if id(fake) in reaching},
    )


def _is_tracked(fakes: list[Tensor]) -> bool:
    """Whether autograd records updates of their base, and so changes the history of them all."""
    return any(fake._base is not None and fake._base.grad_fn is not None for fake in fakes)


def _plan(graph: Captured) -> Guard:
    compile_id = CompileContext.current_compile_id()
    if not (compile_id and compile_id.frame_compile_id):
        _histories[graph.code] = History()
    history = _histories[graph.code] = _histories.get(graph.code) or History()
    refused, history.refused = history.refused, False
    args, sharing = _sorted_inputs(graph, history)
    if not sharing.written or len(args) < 2:
        return None
    examples, needed = [*map(_example, args)], False
    needs_grad = any(arg.fake_tensor.requires_grad for arg in graph.inputs)
    for group in (group for group in groups_in(examples) if group[0] < sharing.written):
        fakes, real = [args[n].fake_tensor for n in group], [examples[n] for n in group]
        clash, tracked = sharing.clash(examples, group), _is_tracked(fakes)
        is_settled = not (refused and history.merged) and sharing.reaching.isdisjoint(group)
        one_of_each = {storage_of(examples[n]): args[n].example for n in group}.values()
        is_settled &= len(one_of_each) == 1
        if is_settled and not tracked and can_merge(fakes, real[0], needs_grad):
            if clash or len(compute_overlapping_tensors(real)) > 1:
                offsets = _numbers([fake.storage_offset() for fake in fakes])
                sharing.merged.append(Merged(group, (*_numbers(base_layout(fakes)),), offsets))
        elif clash or tracked:
            sharing.in_order.update(group)
            needed |= not clash
        else:
            leave_apart(one_of_each)
    if sharing.in_order:
        if refused and history.in_parts:  # other inputs overlap than last time
            sharing.in_order.update(range(sharing.moving))
            sharing.merged.clear()
        sharing.only_for_overlap = not needed
        fakes = [args[n].fake_tensor for n in sharing.in_order]
        update_in_order(graph.gm, fakes, _NAME, "inputs share its memory")
    return lambda _: _guard(args, sharing, refused)


def _guard(args: list[Any], sharing: Sharing, refused: bool) -> None:
    history = sharing.history
    history.extra += refused
    history.merged |= bool(sharing.merged)
    history.in_parts |= bool(sharing.in_order)
    if refused or sharing.merged:
        record.note(_NAME, "the inputs", "are guarded on how they share memory")
    build = partial(_build, names=[*map(_name, args)], sharing=sharing)
    guards.install_guard(args[0].source.make_guard(build))


def _build(builder: Any, guard: Any, names: list[str], sharing: Sharing) -> None:
    scope = {**guards._get_closure_vars(), "G": builder.scope["G"]}

    def picker(expression: str, **known: Any) -> Any:
        return eval(f"lambda L: {expression}", {**scope, **known})

    text = f"___inputs_overlap_as_before({', '.join(names[: min(sharing.moving, 8)])})"
    builder.guard_manager.root.add_epilogue_lambda_guard(sharing.guard(names, picker), [text], None)


def _cache_size(original: Function, frame: Any, /, *args: Any, **kwargs: Any) -> Any:
    size, history = original(frame, *args, **kwargs), _histories.get(frame.f_code)
    count = size.num_cache_entries_with_same_id_matched_objs
    if history is None or count < 2:
        return size
    counted = max(count - history.extra - history.refused, 1)
    return dataclasses.replace(size, num_cache_entries_with_same_id_matched_objs=counted)


def _key(gm: GraphModule, inputs: Sequence[Any]) -> object:
    tensors = [
        x for x in inputs if is_strided(x) and type(x) in (Tensor, torch.nn.Parameter, FakeTensor)
    ]
    tensors = [x for x in tensors if torch._C._has_storage(x)]
    return [[(n, str(tensors[n].storage_offset())) for n in group] for group in groups_in(tensors)]


def install(edit: Edit) -> None:
    edit.need(guards, "_get_closure_vars")
    edit.wrap(convert_frame, "compute_cache_size", _cache_size)
    edit.register(CAPTURED, _plan)
    edit.register(KEYS, _key)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(a: Tensor, b: Tensor) -> Tensor:
        return a.add_(5) * b

    pool = rand(device, 9)
    return Demo(fn, [(rand(device, 6), rand(device, 6)), (pool[:6], pool[3:])])
