"""Keeps graphs that were compiled with different patches apart, and each with its record.

The keys of the FX graph cache and the AOTAutograd cache both hash every attribute of
FxGraphHashDetails. `cache_key_tag` would not do: it is the user's, and it is per thread.
Every other cache and saved artifact of Inductor's holds the CompiledFxGraph that is stamped here.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from ...base import record
from ...base.edit import Edit, Function, Rules
from ...base.record import Action
from . import salt

_STAMP = "strideguard_record"
_FOREIGN = (
    "strideguard: a saved compiled graph was loaded that was not compiled with the patches that "
    "are active now, and they cannot change it. Compile and save it again."
)
# What else the code for this graph and these inputs depends on. They come with the salt.
KEYS = Rules[Callable[[GraphModule, Sequence[Any]], object]](lambda edit: None)


def _key(
    original: Function,
    self: Any,
    gm: GraphModule | None,
    example_inputs: Sequence[Any],
    *args: Any,
    **kwargs: Any,
) -> None:
    original(self, gm, example_inputs, *args, **kwargs)
    more = [rule(gm, example_inputs) for _, rule in KEYS] if isinstance(gm, GraphModule) else []
    self.strideguard = f"{salt.salt()} {more}"


def _compile(original: Function, model_: GraphModule, *args: Any, **kwargs: Any) -> Any:
    graphs = (module.graph for module in model_.modules() if isinstance(module, GraphModule))
    record.current().stack_traces = [n.meta.get("stack_trace") for g in graphs for n in g.nodes]
    before, record.thread.in_inductor = record.thread.in_inductor, True
    try:
        return original(model_, *args, **kwargs)
    finally:
        record.thread.in_inductor = before


def _lines(now: record.Record) -> list[str | None]:
    known = {trace: record.line_in(trace) for trace in set(now.stack_traces)}
    return [known[trace] for trace in now.stack_traces]


def _stamp(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    """In plain values, which a process without strideguard can unpickle."""
    original(self, *args, **kwargs)
    now = record.current()
    actions, checks = ([tuple(each) for each in found] for found in (now.actions, now.checks))
    setattr(self, _STAMP, (salt.salt(), actions, checks, _lines(now) if actions or checks else []))


def _replay(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Keys leave line numbers out, so the graph may now come from other lines than it did."""
    stamp = getattr(self, _STAMP, None)
    if stamp is None or stamp[0] != salt.salt():
        warnings.warn(_FOREIGN, RuntimeWarning, stacklevel=1)
    elif stamp[1] or stamp[2]:
        _, actions, checks, then = stamp
        now = _lines(record.current())
        lines = dict(zip(then, now, strict=True)) if len(then) == len(now) else {}

        def here(done: Action) -> Action:
            return done._replace(source=lines.get(done.source) or done.source)

        for done in map(Action._make, actions):
            record.add(here(done))
        record.moved.update({check: here(check) for check in map(Action._make, checks)})
    return original(self, *args, **kwargs)


def install(edit: Edit) -> None:
    from torch._inductor import codecache, compile_fx
    from torch._inductor.output_code import CompiledFxGraph

    edit.wrap(codecache.FxGraphHashDetails, "__init__", _key)
    edit.wrap(compile_fx, "_compile_fx_main", _compile)
    edit.wrap(CompiledFxGraph, "__init__", _stamp)
    edit.wrap(CompiledFxGraph, "after_deserialization", _replay)
