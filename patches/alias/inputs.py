"""A function that updates an input is wrong once its inputs overlap otherwise than at first.

AOTAutograd builds into the graph which inputs overlap, and at which offsets, but neither guards nor
cache keys hold that. Here both do, for a graph that writes to an input.

https://github.com/pytorch/pytorch/issues/139789
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._dynamo import guards
from torch._dynamo.source import GradSource, is_from_optimizer_source
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule

from ...base.edit import Edit
from ...base.layouts import is_strided
from .._hooks.dynamo import GUARDS, Compiled, depend_on_offset, is_written
from .._infra.cache import KEYS
from .._infra.demo import Demo, rand
from ._sharing import Sharing, base_of, groups_in, overlapping, storage_of

_NAME = "alias.inputs"


def _is_plain(fake: Any) -> bool:
    return type(fake) is FakeTensor and not torch._C._functorch.is_functorch_wrapped_tensor(fake)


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


def _handed_to_triton(graph: Compiled) -> set[int]:
    """Dynamo does not know which of these a kernel writes to."""
    kernels = (node for name, node in graph.calls if name == "triton_kernel_wrapper_mutation")
    values = (each.meta.get("example_value") for node in kernels for each in node.all_input_nodes)
    return {storage_of(value) for value in values if is_strided(value) and _is_plain(value)}


def _is_merged(tensors: list[Tensor]) -> bool:
    """Whether AOTAutograd passes their base in their place. It errs on the side of overlap."""
    exact = overlapping(tensors, [*range(len(tensors))])
    return len(compute_overlapping_tensors(tensors)) > 1 or any(exact)


def _guard(graph: Compiled) -> None:
    args = [a for a in graph.inputs if _is_plain(a.fake_tensor) and not a.pass_arg_as_tensor]
    kernels = _handed_to_triton(graph)

    def may_be_written(arg: Any) -> bool:
        return is_written(arg.fake_tensor) or storage_of(arg.fake_tensor) in kernels

    kinds = {(a.fake_tensor.dtype, a.fake_tensor.device) for a in args if may_be_written(a)}
    args = [a for a in args if (a.fake_tensor.dtype, a.fake_tensor.device) in kinds]
    shared = {n for group in groups_in([a.example for a in args]) for n in group}
    args = [a for n, a in enumerate(args) if n in shared or may_be_written(a) or not _is_state(a)]
    if len(args) < 2 or all(map(_is_state, args)):
        return
    merged, together = [], []
    for group in groups_in([a.example for a in args]):
        members = [args[n] for n in group]
        if _is_merged([a.example for a in members]):
            together.append(group)
            if any(is_written(a.fake_tensor) for a in members):
                fixed = not base_of([a.fake_tensor for a in members]).is_symbolic
                merged.append((group, base_of([a.example for a in members]) if fixed else None))
                # Without a base, AOTAutograd makes one of their storage, and needs its size.
                for_good = all(a.example._base is None for a in members)
                for arg in members:
                    depend_on_offset(_NAME, graph, arg, "inputs that overlap", for_good)
    written = {n for n, arg in enumerate(args) if may_be_written(arg)}
    check = Sharing(written, together, merged)
    build = partial(_build, names=[a.source.name for a in args], check=check)
    guards.install_guard(args[0].source.make_guard(build))


def _build(builder: Any, guard: Any, names: list[str], check: Sharing) -> None:
    code = f"___inputs_overlap_as_before({', '.join(names)})"
    if not check.merged:  # the usual answer, without a call
        storages = ", ".join(f"{name}.untyped_storage()" for name in names)
        code = f"({{{storages}}}.__len__() == {len(names)} or {code})"
    scope = {**guards._get_closure_vars(), "___inputs_overlap_as_before": check.holds}
    scope["G"] = builder.scope["G"]
    builder.guard_manager.root.add_epilogue_lambda_guard(
        eval(f"lambda L: {code}", scope), [code], None
    )


def _key(gm: GraphModule, inputs: Sequence[Any]) -> object:
    tensors = [
        x for x in inputs if is_strided(x) and type(x) in (Tensor, torch.nn.Parameter, FakeTensor)
    ]
    tensors = [x for x in tensors if torch._C._has_storage(x)]
    return [[(n, str(tensors[n].storage_offset())) for n in group] for group in groups_in(tensors)]


def install(edit: Edit) -> None:
    edit.need(guards, "_get_closure_vars")
    edit.register(GUARDS, _guard)
    edit.register(KEYS, _key)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(a: Tensor, b: Tensor) -> Tensor:
        return a.add_(5) * b

    pool = rand(device, 9)
    return Demo(fn, [(rand(device, 6), rand(device, 6)), (pool[:6], pool[3:])])
