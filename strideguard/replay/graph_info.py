"""What can be told of a graph from its trace, before any call."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from ..activation import registry
from ..base import lines
from ..base.examples import example, has_unbacked
from ..base.layouts import is_strided
from ..graphs.backend import Backend
from ..graphs.captured import (
    Captured,
    is_opaque,
    is_written,
    may_write_unseen,
    name_of,
    returned,
    source_of,
    value_of,
)
from ..graphs.fused import fused
from ..graphs.unrolled import unrolled
from ..process import ranks
from ..tensors.subclasses import is_distributed, is_wrapper
from . import effects
from .setting import Setting

_CONTROL_FLOW = ("cond", "while_loop", "scan", "map_impl")
_DIFFERENTIATES = re.compile(r"^grad$|backward|hooks|nesting")
_ATENS_DRAWS = re.compile(
    r"bernoulli|binomial|cauchy|dirichlet|dropout\dd|(alpha|feature)_dropout|exponential|gamma$"
    r"|geometric|gumbel|multinomial|normal_?(\.|$)|poisson|random_|rrelu|uniform"
)


def _name(placeholder: Node, source: Any) -> str:
    """Names an input as the user would write it."""
    source = getattr(placeholder.meta.pop("grapharg", None), "source", source)
    text = (
        re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", source.name)
        if source
        else ""
    )
    text = re.sub(r"^.*\.cell_contents\.", "", text)
    return re.sub(r"\b[LG]\['(\w+)'\]", r"\1", text) or placeholder.name


class GraphInfo:
    def __init__(self, gm: GraphModule, backend: Backend, sources: Mapping[Any, Any]) -> None:
        """Reads the graph. `sources` tell where Dynamo has found the graph's attributes."""
        graphs = [module.graph for module in gm.modules() if isinstance(module, GraphModule)]
        calls = [node for graph in graphs for node in graph.nodes if node.op.startswith("call")]
        may_write = _writes_of(calls)
        attributes = [n for n in gm.graph.find_nodes(op="get_attr") if is_strided(value_of(n))]
        # Such as a compiled optimizer's parameters. As inputs, they can be copied.
        state = [n for n in attributes if may_write(value_of(n)) or _is_trained(value_of(n))]
        self.constants = [attrgetter(n.target)(gm) for n in attributes if n not in state]
        self.captured = captured = Captured.of(gm, state)  # before the backend rewrites it
        self.in_eager = unrolled(captured.gm)
        self.fused = functools.cache(functools.partial(fused, self.in_eager))  # by the seed
        self.fused(0)  # now, so that a check does not wait for it
        self.without_strides = _without_strides(captured.gm)
        inputs = captured.gm.graph.find_nodes(op="placeholder")
        lifted = [None] * len(captured.positions) + [sources.get(node.target) for node in state]
        names = list(map(_name, inputs, lifted))
        self.names = [f"{x} ({n})" if x in names[:n] else x for n, x in enumerate(names)]
        self.fakes = list(map(value_of, inputs))
        self.where = next(filter(None, map(source_of, captured.steps)), None) or lines.here()
        self.called = set(map(name_of, calls))
        self.is_opaque = any(is_opaque(node.target) for node in calls)
        self.is_plain = not self.is_opaque and len(graphs) == 1  # so its backward draws nothing
        self.is_forward_only = self.is_plain and not any(map(_DIFFERENTIATES.search, self.called))
        self.may_call_empty = self.is_opaque or any("empty" in name for name in self.called)
        self.may_draw_by_aten = any(map(_ATENS_DRAWS.search, self.called))
        self.may_write = list(map(may_write, self.fakes))
        self.obstacle = _obstacle(calls)
        values = [
            value for graph in graphs for n in graph.nodes for value in tree_leaves(value_of(n))
        ]
        self._values: list[Tensor] = list(filter(is_strided, values))
        self.dtypes = {value.dtype for value in self._values}
        self.devices = {value.device for value in self._values}
        self.has_wrappers = any(map(is_wrapper, self._values))
        self.has_effects = any(effects.is_effectful(node.target) for node in calls) or (
            ranks.has_peers() and any(map(is_distributed, self._values))
        )
        # Autograd then takes such an input for a result of the call, which cannot be undone.
        self.writes_with_history = any(
            may_write(fake) and getattr(fake, "grad_fn", None) and is_written(fake)
            for fake in self.fakes
        )
        self.backend = backend
        self.read_settings()

    def read_settings(self) -> None:
        """Keeps the settings of the compile, which may hold only while it lasts."""
        backend = self.backend
        config = {**torch._inductor.config._get_dict(skip_default=True), **backend.config}
        self.is_a_package = backend.name == "aoti"
        self.not_compared = ["strides"] if config.get("pad_outputs") else []  # kinds of faults
        self.not_compared += ["aliasing"] if self.is_a_package else []
        self.draws_as_eager = backend.name.startswith("aot_") or config.get("fallback_random")
        self.by_triton = config.get("cpu_backend") == "triton"
        on_gpu = any(device.type == "cuda" for device in self.devices)
        self.has_cuda_graphs = on_gpu and bool(config.get("triton.cudagraphs"))
        # A replay would overwrite the job's results. Only CUDA graph trees can be gone around.
        is_torchs = backend.name == "inductor" or backend.name.startswith("aot_")
        has_trees = config.get("triton.cudagraph_trees", True) and not config.get(
            "cudagraph_policy"
        )
        takes_copies = not self.captured.lifted
        self.may_run_again = is_torchs and takes_copies and (has_trees or not self.has_cuda_graphs)
        # Ops are seen where Python calls them.
        self.can_be_rehearsed = self.may_run_again and not (
            config.get("cpp_wrapper") or "aten._print.default" in self.called
        )
        kept = {k: v for k, v in config.items() if isinstance(v, (int, float, str)) or callable(v)}
        kept.pop("triton.cudagraphs", None)  # a new CUDA graph would free the results of others
        is_known = backend.name in torch._dynamo.list_backends(exclude_tags=())
        name = backend.name if is_known else "inductor"  # which most others call in the end
        self.setting = Setting(registry.wanted(), config=kept, backend=name)

    @property
    def needs_tape(self) -> bool:
        return self.has_effects or (self.is_opaque and ranks.has_peers())

    @functools.cached_property
    def sizes(self) -> list[int]:
        """The bytes of each tensor that it computes, at the sizes that it was traced for."""
        inputs = set(map(id, self.fakes))
        made = (v for v in self._values if id(v) not in inputs and not v._is_view())
        return [example([value.numel()], guess=8)[0] * value.itemsize for value in made]

    def source_of(self, name: str | None) -> str | None:
        """Returns the line that computes this output, or else the graph's first."""
        node = returned(self.captured.gm, name)
        return (node and source_of(node)) or self.where


def _without_strides(gm: GraphModule) -> set[str]:
    """Returns the outputs whose strides in eager depend on the data, so that no compiler can have
    them.
    """
    after: set[Node] = set()
    for node in gm.graph.nodes:
        name, value = name_of(node) if node.op.startswith("call") else "", value_of(node)
        picks_a_kernel = name.startswith("conv") and is_strided(value) and has_unbacked(value)
        if picks_a_kernel or name in _CONTROL_FLOW or not after.isdisjoint(node.all_input_nodes):
            after.add(node)
    results = enumerate(tree_leaves(gm.graph.output_node().args[0]))
    return {f"output[{n}]" for n, node in results if node in after}


def _obstacle(calls: list[Node]) -> str | None:
    for node in calls:
        if node.op == "call_module":
            return f"it calls the module {node.target}, whose state is not among its inputs"
        if isinstance(node.target, torch._ops.HigherOrderOperator) and effects.is_effectful(
            node.target
        ):
            return f"{node.target} has effects, which would happen again"
    return None


def _writes_of(calls: list[Node]) -> Callable[[Any], bool]:
    """Whether these calls may write to a traced value. A norm updates its statistics unseen."""
    unseen = any(map(may_write_unseen, calls))
    has_norms = any("_norm" in name_of(node) for node in calls)

    def may_write(fake: Any) -> bool:
        is_flat = isinstance(fake, Tensor) and fake.dim() < 2 and not fake.requires_grad
        return unseen or is_written(fake) or (has_norms and is_flat)

    return may_write


def _is_trained(fake: Tensor) -> bool:
    return fake.requires_grad and torch.is_grad_enabled()
