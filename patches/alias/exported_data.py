"""Export loses track of `x.data`, and drops `x.data = y`.

Neither is an op, so the tracer takes the first for a constant, which has no values, and does not
see the second. Here they are traced as `detach`, and as a `set_` that autograd does not see.

A package cannot give a parameter or a buffer another storage. Where the program cannot tell, it
gets the values by `copy_`, as with export's own `self.buffer = y`.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import PreDispatchTorchFunctionMode, get_proxy_slot

from ...base import record
from ...base.edit import Edit
from ...base.layouts import is_strided, same_layout, same_place
from .._analysis.aliases import NOW
from .._analysis.stride_uses import argument
from .._analysis.traits import Trait, has
from .._hooks.dynamo import CAPTURED, Captured
from .._hooks.exporting import EXPORTED, FINISHED, Arguments, Call
from .._infra.demo import Demo, rand
from ._sharing import storage_of

aten = torch.ops.aten
_NAME = "alias.exported_data"
_DATA: Any = vars(torch._C.TensorBase)["data"]
_FITS = "strideguard_fits_the_old_storage"


def _refusal(what: str) -> RuntimeError:
    return RuntimeError(f"strideguard: {record.line_of()}: in export, `.data =` cannot {what}.")


def _assign(tracer: Any, x: Tensor, new: Tensor) -> None:
    if (x.dtype, x.device) != (new.dtype, new.device):
        raise _refusal("change a dtype or a device. Convert it before the export")
    if get_proxy_slot(x, tracer, None) is None:
        raise _refusal("change a constant. Register it as a buffer")
    if storage_of(x) == storage_of(new) and same_place(x, new):
        return  # as with `x.data = x.data.to(x.device)`
    record.note(_NAME, "an assignment to .data", "is traced")
    fits = same_layout(x, new)
    with PreDispatchTorchFunctionMode(tracer), torch.no_grad():
        x.set_(new.detach())
    get_proxy_slot(x, tracer).proxy.node.meta[_FITS] = fits


def _in_export(tracer: Any, func: Any, call: Call, arguments: Arguments) -> Any:
    if getattr(func, "__self__", None) is not _DATA or not is_strided(arguments[0][0]):
        return call(arguments)
    x, *new = arguments[0]
    if not new:
        record.note(_NAME, ".data", "is traced as detach")
        return x.detach()
    return _assign(tracer, x, *new) if is_fake(*new) else call(arguments)


def _in_dynamo(graph: Captured) -> None:
    """For strict export, and for the bodies of control flow."""
    for name, node in graph.calls if torch.compiler.is_exporting() else ():
        if name == "_get_data_attr" and (module := node.graph.owning_module):
            record.note(_NAME, ".data", "is traced as detach", at=node)
            node.target = torch.detach
            module.recompile()


def _can_copy(assignment: Node, user_inputs: Collection[str]) -> bool:
    """Whether no view of the old memory is used later, and neither side is updated later."""
    old, new = (NOW.base(argument(assignment, n)) for n in (0, 1))
    is_state = old.op == "placeholder" and old.name not in user_inputs
    is_itself = all(has(n.target, Trait.WRITES) for n in NOW.chain(assignment)[:-1])
    if not (is_state and is_itself and new.op != "placeholder"):
        return False
    later = (user for node in (assignment, new) for _, user in NOW.readers(node))
    return not any(user > assignment for _, user in NOW.readers(old, assignment)) and not any(
        user > assignment and has(user.target, Trait.WRITES) for user in later
    )


def _copy_into_state(gm: GraphModule, user_inputs: Collection[str]) -> None:
    for node in gm.graph.find_nodes(op="call_function", target=aten.set_.source_Tensor):
        if node.meta.pop(_FITS, False) and _can_copy(node, user_inputs):
            node.target = aten.copy_.default
            gm.recompile()


def install(edit: Edit) -> None:
    edit.register(EXPORTED, _in_export)
    edit.register(CAPTURED, _in_dynamo)
    edit.register(FINISHED, _copy_into_state)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> Tensor:
        y = x * 2
        y.data = x.round()
        return y + 1

    return Demo(fn, [(rand(device, 3, 4),)], export=True)
