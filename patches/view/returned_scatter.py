"""A returned `slice_scatter` of a slice has offset 0, and uninitialized memory in its gaps.

Eager's copies the whole storage of its argument. Here an empty `as_strided` view is cut from the
result, and stands for those that the caller may cut: the patches for such views do the rest.

    y = slice_scatter(x, v)         y = slice_scatter(x, v)
    return y                   ->   y.as_strided((0,), (1,), 0)
                                    return y
"""

from __future__ import annotations

import torch
from torch import Tensor

from ...base import record
from ...base.edit import Edit
from ...base.examples import example
from ...base.layouts import is_slice
from .._analysis.names import name_of
from .._analysis.traits import Trait, named_has
from .._hooks.dynamo import CAPTURED, Captured, values_of
from .._infra.demo import Demo, rand

_EMPTY_WINDOW = (0,), (1,), 0


def _cut_windows(graph: Captured) -> None:
    if torch.compiler.is_exporting():  # a package has no guard on its caller's offset
        return
    scatters = {
        fake.untyped_storage(): node
        for _, node in graph.calls
        if named_has(name_of(node), Trait.COPIES_STORAGE)
        for fake in values_of(node)
        if type(fake) is torch._subclasses.FakeTensor and is_slice(fake)
        if 0 not in example(fake.shape)  # generated code gets a null pointer for an empty input
    }
    output = graph.gm.graph.output_node()
    for result in output.all_input_nodes if scatters else ():
        for fake in values_of(result):
            if scatter := scatters.pop(fake.untyped_storage(), None):
                with graph.gm.graph.inserting_before(output):
                    window = graph.gm.graph.call_method("as_strided", (result, *_EMPTY_WINDOW))
                with fake.fake_mode:  # type: ignore[attr-defined]
                    window.meta = {**scatter.meta, "example_value": fake.as_strided(*_EMPTY_WINDOW)}
                window.meta.pop("unbacked_bindings", None)
                graph.calls.append(("as_strided", window))
                graph.gm.recompile()
                what = "is returned with the memory around its elements, as in eager"
                record.note("view.returned_scatter", scatter, what, copies=True)


def install(edit: Edit) -> None:
    edit.register(CAPTURED, _cut_windows)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> tuple[Tensor]:
        return (x.select_scatter(x[1] * 2, 0, 0),)

    return Demo(fn, [(rand(device, 5, 6)[1:, 2:],)], then=lambda y: y.as_strided((9,), (1,), 0) + 1)
