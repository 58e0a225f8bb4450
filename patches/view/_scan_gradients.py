"""The backward of a `scan` fails to trace: "scan might be aliasing the input or the output".

The zeros that stand for the gradient of an operand that needs none are saved in forward, and the
backward body returns what it was given. Here it returns a copy. Inductor does not save them.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch

from ...base import record
from ...base.edit import Edit, Function


def _init(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    body = self.hop_partitioned_graph.bw_gm
    output = body.graph.output_node()
    for given in body.graph.find_nodes(op="placeholder"):
        if output in given.users and isinstance(given.meta.get("val"), torch.Tensor):
            output.replace_input_with(given, self._insert_clone(given, output))
            body.recompile()
            record.note_traced("view.carries", "scan", "returns a gradient of its own", copies=True)


def install(edit: Edit) -> None:
    backward = import_module("torch._higher_order_ops.scan").ScanAutogradImpl
    edit.need(backward, "_insert_clone")
    edit.wrap(backward, "__init__", _init)
