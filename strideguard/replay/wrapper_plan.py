"""The calls that are made of a library's plain function.

It has no schema, so the suite's own call is the one that is known to be right: others are compared
with that, and each must update the arguments that it updates.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator

from torch import Tensor

from ..base.layouts import is_dense
from ..tensors.calls import Call
from ..tensors.derived import GIVEN, REPEATING, derive, lay, layout_for
from ..tensors.layout import Layout
from ..tensors.storage import storage_id
from ..tensors.trees import map_tensors, named_leaves
from .op_plan import CONTIGUOUS, Plan, Step

_A_STRIDE = re.compile(r"stride|pitch|\bld[a-z]\b", re.IGNORECASE)  # by an argument's name


def _lies_within(inner: Tensor, outer: Tensor) -> bool:
    start = inner.data_ptr() - outer.data_ptr()
    is_inside = 0 <= start < (outer.nbytes if is_dense(outer) else 1)
    return storage_id(inner) == storage_id(outer) and is_inside


class WrapperPlan(Plan):
    sample = "the suite's own call"

    @functools.cached_property
    def described(self) -> list[str]:
        """The tensors whose strides the caller may be passing beside them, as numbers."""
        leaves = named_leaves(self.call[1])
        told = {n for name, n in leaves if type(n) is int and n > 1 and _A_STRIDE.search(name)}
        return [name for name, t in self.inputs(self.call).items() if told & {*t.stride()}]

    def _layouts_of(self, name: str, layouts: list[str]) -> Iterator[str]:
        """Integers keep their values. Arguments that overlap stay where they are."""
        inputs = self.inputs(self.call)
        tensor = inputs.pop(name)
        if any(_lies_within(tensor, t) or _lies_within(t, tensor) for t in inputs.values()):
            return
        seen = [Layout.of(tensor), None]
        for layout in layouts:
            is_free = name not in self.contiguous or layout in CONTIGUOUS
            keeps_values = layout not in REPEATING or tensor.is_floating_point()
            laid = layout_for(tensor, layout)
            if laid and name in self.described and laid.stride != tensor.stride():
                continue
            if is_free and keeps_values and laid not in seen:
                seen.append(laid)
                yield layout

    def _steps(self, layouts: list[str]) -> Iterator[Step]:
        """Each call changes all arguments, and each to another layout than its neighbours'."""
        yield Step(GIVEN)
        queues = []
        for n, name in enumerate(self.names):
            steps = [Step(layout, name) for layout in self._layouts_of(name, layouts)]
            self.last_steps += [step for step in steps if step.layout in REPEATING]
            steps = [step for step in steps if step.layout not in REPEATING]
            queues.append(steps[n % 3 :] + steps[: n % 3])
        for row in itertools.zip_longest(*queues):
            yield Step.joined([*filter(None, row)])

    def arguments(self, step: Step) -> Call:
        layouts = {each.argument: each.layout for each in step.together or [step]}
        names = iter(self.names)
        return map_tensors(
            lambda tensor: derive(tensor, layouts.get(next(names), GIVEN)), self.call
        )

    def in_sample(self, name: str, tensor: Tensor) -> Tensor:
        given = Layout.of(self.inputs(self.call)[name])
        return tensor if Layout.of(tensor) == given else lay(tensor, given)

    def may_spare(self, name: str) -> bool:
        return False
