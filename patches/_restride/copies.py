"""Copies that are put in a trace only to set its strides right, marked as such.

While the program is traced they make every later op see eager's strides. At the end of the trace,
those that nothing can tell from their source are taken out again.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dispatch.python import no_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ...base import record
from ...base.edit import Edit
from ...base.examples import example
from ...base.formats import FORMATS, has_format, leads_to_channels_last, looks_channels_last
from ...base.layouts import dense, is_dense, is_slice, is_strided, may_overlap, order_of
from ...base.record import Action
from .._analysis import stride_uses
from .._analysis.aliases import NOW
from .._hooks.fakes import FAKE
from .._hooks.op_rules import OpRule, one_of
from .._hooks.tracing import TRACED

_KEY = "strideguard_restride"
_INHERITED = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "tensor_meta")
aten = torch.ops.aten
_COPIES = (
    aten.clone.default,
    aten.copy.default,
    aten.copy_.default,
    aten.as_strided_scatter.default,
)
_SIMPLE_VIEWS = (aten.view.default, aten.permute.default, aten.expand.default)


class _Thread(threading.local):
    in_inference = False  # of AOTAutograd, where `early_write` has the last word


thread = _Thread()


class Why(NamedTuple):
    patch: str
    op: object
    what: str


def is_marked(node: Node) -> bool:
    """A pass that folds a constant hands the mark on to a node that is no copy."""
    return _KEY in node.meta and node.target in _COPIES


def source_of(node: Node) -> Node:
    """What a marked node is a copy of."""
    return stride_uses.argument(node, 0 if node.target is aten.clone.default else 1)


def tell(node: Node, copies: bool) -> None:
    if node.meta[_KEY]:
        done = Action(*node.meta[_KEY])
        record.add(done._replace(what=f"{done.what}; {record.cost(copies)}"))


def marked(why: Why, op: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Call a copying op, and mark its node if it gets one."""
    mode = get_proxy_mode()
    graph = mode.tracer.graph if mode else None
    last = graph and next(iter(reversed(graph.nodes)), None)
    copy = op(*args, **kwargs)
    node = graph and next(iter(reversed(graph.nodes)), None)
    if node and node is not last and node.target is op:
        node.meta[_KEY] = tuple(record.action(*why)) if record.is_program() else ()
    else:
        record.note_traced(*why)
    return copy


def in_order(tensor: Tensor, order: Sequence[int], call: Callable[..., Any]) -> Any:
    """The ops that copy `tensor` into `order`, each made as `call(op, last result, ...)`."""
    rank, sizes = tensor.dim(), example(tensor.shape)
    wanted = dense(sizes, order)
    if looks_channels_last(sizes, wanted):
        return call(aten.clone.default, tensor, memory_format=FORMATS[rank])
    significant = [d for d in order if sizes[d] != 1]
    if significant == sorted(significant) and not leads_to_channels_last(sizes, wanted):
        return call(aten.clone.default, tensor, memory_format=torch.contiguous_format)
    permuted = call(aten.permute.default, tensor, list(order))
    copy = call(aten.clone.default, permuted, memory_format=torch.contiguous_format)
    return call(aten.permute.default, copy, [list(order).index(d) for d in range(rank)])


def node_in_order(node: Node, order: Sequence[int], before: Node) -> Node:
    """The same, as nodes that are put in a finished graph."""

    def call(op: Any, source: Node | Tensor, *args: Any, **kwargs: Any) -> Node:
        source = source if isinstance(source, Node) else node
        new = node.graph.call_function(op, (source, *args), kwargs)
        new.meta.update({key: node.meta[key] for key in _INHERITED if key in node.meta})
        fake = source.meta["val"]
        stride_uses.set_value(new, stride_uses.fake_of(fake.fake_mode, op, fake, *args, **kwargs))
        return new

    with node.graph.inserting_before(before):
        return in_order(node.meta["val"], order, call)


def reordered(tensor: Tensor, order: Sequence[int], why: Why) -> Tensor:
    """The tensor, dense and with its dimensions in `order`."""

    def call(op: Any, *args: Any, **kwargs: Any) -> Tensor:
        return marked(why, op, *args, **kwargs) if op is aten.clone.default else op(*args)

    return tensor if has_format(tensor, order) else in_order(tensor, order, call)


def relaid(tensor: Tensor, like: Tensor, why: Why, with_offset: bool = False) -> Tensor:
    """The tensor with the strides of `like`, a tensor of the same trace that may have gaps."""
    if is_dense(like) and not with_offset:
        return reordered(tensor, order_of(like), why)
    copy = marked(why, aten.copy.default, like, tensor)
    if isinstance(copy, FakeTensor) and not copy._has_symbolic_sizes_strides:
        setattr(copy.untyped_storage(), _KEY, True)
    return copy


def _view_of_relaid(mode: Any, op: Any, args: Any, kwargs: Any) -> Any:
    """By ATen's kernel, in a tenth of the time of the fake's rule, whose cache would miss them."""
    if kwargs or not isinstance(source := args[0], FakeTensor):
        return NotImplemented
    is_plain = is_strided(source) and not source._has_symbolic_sizes_strides
    if not (is_plain and hasattr(source.untyped_storage(), _KEY)) or any(
        type(n) is not int for n in args[1]
    ):
        return NotImplemented
    with no_python_dispatcher(), in_kernel_invocation_manager(mode):
        view = op(*args)
    return mode.fake_tensor_converter.from_meta_and_device(mode, view, source.device)


def _copy_of_slice(mode: Any, op: Any, args: Any, kwargs: Any) -> Any:
    """By ATen's kernels too, since the fakes' cache keeps no result that has an offset."""
    if not all(isinstance(x, FakeTensor) for x in args[:2]):
        return NotImplemented
    like, source = args[:2]
    if (
        not is_strided(like)
        or like._has_symbolic_sizes_strides
        or source._has_symbolic_sizes_strides
    ):
        return NotImplemented
    room = like.untyped_storage().nbytes()
    if (
        type(room) is not int
        or like.shape != source.shape
        or not like.storage_offset()
        or may_overlap(like)
    ):
        return NotImplemented
    with no_python_dispatcher(), in_kernel_invocation_manager(mode):
        memory = torch.empty(room, dtype=torch.uint8, device="meta").untyped_storage()
        copy = torch.empty(0, dtype=like.dtype, device="meta")
        copy.set_(memory, like.storage_offset(), like.shape, like.stride())
    return mode.fake_tensor_converter.from_meta_and_device(mode, copy, like.device)


def _drop(node: Node, source: Node) -> bool:
    """Put `source` in the node's place, unless something could tell."""
    value: Any = source.meta.get("val")
    # The fake of aten.copy has memory around a slice, but Inductor's result has none.
    surrounds = node.target is aten.as_strided_scatter.default and is_slice(value)
    if surrounds and any("as_strided" in str(user.target) for _, user in NOW.readers(node)):
        return False
    changed = stride_uses.consequences(node, value)
    if changed is None:
        return False
    for each, value in changed.items():
        stride_uses.set_value(each, value)
    users = node.replace_all_uses_with(source)
    node.graph.erase_node(node)
    for user in users if source.target is aten.permute.default else ():
        _drop_permutes(source, user)
    return True


def _drop_permutes(there: Node, back: Node) -> None:
    """Those that `in_order` puts around its copy, once that is gone."""
    if back.target is aten.permute.default and len(there.users) == 1:
        first, second = (stride_uses.argument(each, 1) for each in (there, back))
        if [first[d] for d in second] == list(range(len(first))):
            back.replace_all_uses_with(stride_uses.argument(there, 0))
            back.graph.erase_node(back)
            there.graph.erase_node(there)


def _earlier_copy(node: Node) -> Node | None:
    """One that a decomposition ends with, to give a layout that this node now replaces."""
    found = source_of(node)
    while found.target is aten.permute.default and len(found.users) == 1:
        found = stride_uses.argument(found, 0)
    only_a_layout = found.target is aten.clone.default and "memory_format" in found.kwargs
    return found if only_a_layout and len(found.users) == 1 and not is_marked(found) else None


def _detach_target(scatter: Node) -> None:
    """ATen's kernel refuses a strided tensor that needs a gradient, as a view of an input may."""
    target = stride_uses.argument(scatter, 0)
    with scatter.graph.inserting_before(scatter):
        detached = scatter.graph.call_function(aten.detach.default, (target,))
    detached.meta.update({key: scatter.meta[key] for key in _INHERITED if key in scatter.meta})
    stride_uses.set_value(detached, target.meta["val"])
    scatter.update_arg(0, detached)


def close(gm: GraphModule, in_place: Collection[Node]) -> None:
    """Record the marked copies that are left in a graph which no later stage of ours will see."""
    for module in gm.modules():
        for node in filter(
            is_marked, module.graph.nodes if isinstance(module, GraphModule) else ()
        ):
            tell(node, copies=node not in in_place)
            del node.meta[_KEY]
            if node.target is aten.as_strided_scatter.default:
                _detach_target(node)
                module.recompile()


def _settle(gm: GraphModule) -> bool:
    nodes = [node for node in gm.graph.nodes if is_marked(node)]
    if not nodes:
        return False
    for node in nodes:
        if node.target is aten.copy.default:  # of its first argument, only the layout counts
            node.update_arg(0, stride_uses.root(node))
    for node in reversed(nodes):
        if not _drop(node, source_of(node)) and (earlier := _earlier_copy(node)):
            _drop(earlier, stride_uses.argument(earlier, 0))
    if not (record.thread.in_inductor or thread.in_inference):
        close(gm, in_place=())
    return True


def install(edit: Edit) -> None:
    edit.register(TRACED, _settle)
    edit.register(FAKE, OpRule(one_of(*_SIMPLE_VIEWS), _view_of_relaid))
    edit.register(FAKE, OpRule(one_of(aten.copy.default), _copy_of_slice))
