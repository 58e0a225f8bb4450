"""Has a package look whether an input that it updates shares elements with another input.

Its code takes them to be apart. If the program reads the other one only before the update, a copy
of that gives eager's result, and none is needed if the code keeps that order too. If both read it
only after the update, the code is right as it is. Any other such call is refused.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch._inductor import ir
from torch._inductor.virtualized import V
from torch._ops import HigherOrderOperator
from torch.fx import Node

from ...base import record
from .._analysis import traced
from .._analysis.aliases import NOW
from ._package_overlap_code import APART
from ._update_times import Times, kept_on

_PAIRS = "strideguard_in_place"
_ANY_TIME = [0, 2**31]


def _in_the_program(node: Node, has_windows: bool) -> Times:
    """What a Triton kernel or control flow does is not seen. No copy serves a view that leaves."""
    if any(isinstance(user.target, HigherOrderOperator) for _, user in NOW.readers(node)):
        return Times(uses=_ANY_TIME)
    times = kept_on(traced.value(node))
    later = _ANY_TIME[1:] if has_windows or NOW.is_returned(node) else []
    return Times(uses=[*times.uses, *later], updates=times.updates)


def _in_the_code(scheduler: Any) -> Mapping[str, Times]:
    found: dict[str, Times] = collections.defaultdict(Times)
    for step, kernel in enumerate(scheduler.nodes):
        for read in kernel.read_writes.reads:
            found[read.name].uses.append(step)
        for buffer in kernel.get_buffer_names():
            found[scheduler.mutation_real_name.get(buffer)].updates.append(step)
    return found


def _span(times: Times, is_updated: bool) -> str:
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
