"""Export loses track of `x.data`, and drops `x.data = y`.

Neither is an op, so the tracer takes the first for a constant, which has no values, and does not
see the second. Here they are traced as `detach`, and as a `set_` that autograd does not see.
`_assigned_state` has what follows for buffers and parameters.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import PreDispatchTorchFunctionMode, get_proxy_slot

from ...base import record
from ...base.edit import Edit
from ...base.layouts import is_strided, same_layout, same_place
from .._hooks.dynamo import CAPTURED, Captured
from .._hooks.exporting import EXPORTED, Arguments, Call
from .._infra.demo import Demo, rand
from ._assigned_state import FITS
from ._sharing import storage_of

_NAME = "alias.exported_data"
_DATA: Any = vars(torch._C.TensorBase)["data"]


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
    get_proxy_slot(x, tracer).proxy.node.meta[FITS] = fits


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


def install(edit: Edit) -> None:
    edit.register(EXPORTED, _in_export)
    edit.register(CAPTURED, _in_dynamo)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> Tensor:
        y = x * 2
        y.data = x.round()
        return y + 1

    return Demo(fn, [(rand(device, 3, 4),)], export=True)
