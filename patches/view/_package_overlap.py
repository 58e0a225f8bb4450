"""Has a package look whether an input that it updates shares elements with another input.

Its code takes them to be apart. If the program reads the other one only before the update, a copy
of that gives eager's result, and none is needed if the code keeps that order too. If both read it
only after the update, the code is right as it is. Any other such call is refused.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch._inductor import ir
from torch._inductor.virtualized import V
from torch._ops import HigherOrderOperator
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ...base import record
from ...base.layouts import is_strided
from ...base.operators import named_arguments, written_arguments
from .._analysis import traced
from .._analysis.aliases import NOW
from .._analysis.traits import Trait, has
from .._analysis.updates import base_of, value_of
from .._hooks.functionalize import Call
from ._package_overlap_code import APART

_NOW, _STORAGE, _TIMES = "strideguard_now", "strideguard_first_storage", "strideguard_times"
_PAIRS = "strideguard_in_place"
_ANY_TIME = [0, 2**31]


@dataclass
class _Times:
    """In the program, time is counted in updates. In the code, it is counted in kernels."""

    trace: int = 0  # torch makes several
    uses: list[int] = field(default_factory=list)
    updates: list[int] = field(default_factory=list)


def _times_of(call: Call, values: Any) -> Iterator[_Times]:
    """They are kept on the storage that each had at first, which for an input the graph has."""
    for tensor in tree_leaves(values):
        if isinstance(tensor, FunctionalTensor) and is_strided(base := base_of(tensor)):
            if not hasattr(base, _STORAGE):
                setattr(base, _STORAGE, value_of(base).untyped_storage())
            storage = getattr(base, _STORAGE)
            if getattr(storage, _TIMES, _Times()).trace != id(call.mode):
                setattr(storage, _TIMES, _Times(id(call.mode)))
            yield getattr(storage, _TIMES)


def keep_time(call: Call) -> None:
    if V.aot_compilation is not True or has(call.op, Trait.VIEW | Trait.READS_NO_ELEMENTS):
        return
    now = getattr(call.mode, _NOW, 0)
    for times in _times_of(call, [call.args, [*call.kwargs.values()]]):
        times.uses.append(now)
    if has(call.op, Trait.WRITES):
        named = named_arguments(call.op, call.args, call.kwargs)
        for times in _times_of(call, [named.get(name) for name in written_arguments(call.op)]):
            times.updates.append(now)
        setattr(call.mode, _NOW, now + 1)


def _in_the_program(node: Node, has_windows: bool) -> _Times:
    """What a Triton kernel or control flow does is not seen. No copy serves a view that leaves."""
    if any(isinstance(user.target, HigherOrderOperator) for _, user in NOW.readers(node)):
        return _Times(uses=_ANY_TIME)
    times = getattr(traced.value(node).untyped_storage(), _TIMES, _Times())
    later = _ANY_TIME[1:] if has_windows or NOW.is_returned(node) else []
    return _Times(uses=[*times.uses, *later], updates=times.updates)


def _in_the_code(scheduler: Any) -> Mapping[str, _Times]:
    found: dict[str, _Times] = collections.defaultdict(_Times)
    for step, kernel in enumerate(scheduler.nodes):
        for read in kernel.read_writes.reads:
            found[read.name].uses.append(step)
        for buffer in kernel.get_buffer_names():
            found[scheduler.mutation_real_name.get(buffer)].updates.append(step)
    return found


def _span(times: _Times, is_updated: bool) -> str:
    """What no kernel reads is at most returned, at the end."""
    known = (times.updates or _ANY_TIME) if is_updated else (times.uses or _ANY_TIME[1:])
    return f"{{{min(known)}, {max(known)}}}"


def _uses(nodes: Mapping[Any, Node], with_windows: Collection[Node]) -> Iterator[str]:
    code = _in_the_code(V.graph.scheduler)
    for number, (name, value) in enumerate(V.graph.graph_inputs.items()):
        if not isinstance(value, ir.TensorBox):
            continue
        program = _in_the_program(nodes[name], nodes[name] in with_windows)
        if (is_updated := name in V.graph.mutated_inputs) or program.uses:
            spans = _span(program, is_updated), _span(code[name], is_updated)
            fields = f"&{name}", number, value.get_dtype().itemsize, str(is_updated).lower(), *spans
            yield f"{{{', '.join(map(str, fields))}}}"


@contextmanager
def checking_overlap(
    wrapper: Any, nodes: Mapping[Any, Node], with_windows: Collection[Node]
) -> Iterator[None]:
    """Around the code that may put copies in the place of inputs."""
    uses = [*_uses(nodes, with_windows)] if V.graph.mutated_inputs else []
    if len(uses) > 1:
        wrapper.header.splice(APART)
        wrapper.prefix.writeline(f"auto {_PAIRS} = strideguard_apart({{{', '.join(uses)}}});")
        what = f"an input shares memory with one that is updated; {record.cost(True)}"
        record.add_check(record.action("view.exported_inputs", "the package", what))
    yield
    if len(uses) > 1:
        wrapper.prefix.writeline(f"strideguard_still_in_place({_PAIRS});")
