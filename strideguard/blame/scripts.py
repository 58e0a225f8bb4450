"""Standalone scripts that compile a graph, and compare it with eager."""

from __future__ import annotations

import inspect
import re
import textwrap

import torch
from torch.fx import GraphModule

from ..graphs.autocast import with_blocks
from ..graphs.cuts import without_unused_inputs
from ..process.source import custom_ops
from ..replay.setting import Setting
from ..report.report import Fault
from ..report.repro import calls_function, definitions, literal, script, verdict_of
from ..tensors.calls import Call
from ..tensors.subclasses import is_wrapper
from ..tensors.trees import tensors
from .trial import Outcome


def _module(gm: GraphModule, name: str) -> list[str]:
    parts, setup = [], ["super().__init__()"]
    for target in dict.fromkeys(
        n.target for n in gm.graph.nodes if n.op in ("get_attr", "call_module")
    ):
        value = getattr(gm, target)
        if isinstance(value, GraphModule):
            parts += _module(value, f"{name}_{target}")
        made = f"{name}_{target}()" if isinstance(value, GraphModule) else literal(value)
        setup.append(f"self.{target} = {made}")
    code = with_blocks(gm).graph.python_code("self")
    forward = re.sub(r";  [\w =]+ = None$", "", code.src.strip(), flags=re.MULTILINE)
    for alias, value in code.globals.items():
        if alias != "torch" and re.search(rf"(?<![\w.]){alias}\b", forward):
            if inspect.ismodule(value):
                parts.append(f"import {value.__name__} as {alias}")
            elif hasattr(value, "__name__"):
                parts.append(f"from {value.__module__} import {value.__name__} as {alias}")
            else:
                parts.append(f"{alias} = {literal(value)}")
    init = "def __init__(self):\n" + textwrap.indent("\n".join(setup), "    ")
    methods = f"{init}\n\n{forward}" if len(setup) > 1 else forward
    return [*parts, f"class {name}(torch.nn.Module):\n{textwrap.indent(methods, '    ')}"]


def comparison(
    fn: str, calls: str, setting: Setting, breaks: bool = False, fault: Fault | None = None
) -> str:
    """Returns the lines that compile `fn` as the setting says, and compare it with eager."""
    options = {
        "dynamic": {"static": False, "dynamic": True}.get(setting.sizes),
        "config": setting.plain().inductor_config() or None,
        "export": setting.export or None,
        "fullgraph": False if breaks else None,
        "backend": None if setting.backend == "inductor" else setting.backend,
        "verdict": fault and verdict_of(fault),
    }
    given = "".join(f", {key}={value!r}" for key, value in options.items() if value is not None)
    line = "import strideguard  # the fault shows with the patches on\n\n"
    patched = line if setting.patches else ""
    grad = f"torch.set_grad_enabled({torch.is_grad_enabled()})"
    return f"{patched}{grad}\nagainst_eager({fn}, {calls}{given})"


def of_graph(
    gm: GraphModule, calls: list[Call], setting: Setting, fault: Fault, outcome: Outcome
) -> str | None:
    """Returns the script of a graph's outcome. Wrappers among its inputs cannot be written."""
    gm, calls = without_unused_inputs(gm, calls)
    if any(map(is_wrapper, tensors(calls))):
        return None
    graphs = [module for module in gm.modules() if isinstance(module, GraphModule)]
    targets = [node.target for module in graphs for node in module.graph.nodes]
    return script(
        f"{fault.op}: {fault.message}",
        definitions(custom_ops(targets)),
        *_module(gm, "Repro"),
        calls_function(calls),
        comparison("Repro()", "calls", setting, fault=outcome.differences[0]),
    )
