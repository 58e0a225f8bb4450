"""Gives the result of a decomposition the strides of the op that it stands for."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import proxy_tensor
from torch.utils._pytree import tree_leaves, tree_map

from ...base import record
from ...base.edit import Function
from ...base.examples import example, is_unbacked
from ...base.formats import passes_on_channels_last
from ...base.layouts import is_strided, lies_in, order_of
from .._restride.copies import reordered
from ._fakes import by_rule, has_order, why
from ._layouts import device_of, tensors_in
from ._table import NAMES, rule_for

_UNREPEATABLE = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def _plainly_contiguous(tensor: Tensor) -> bool:
    """Not channels-last as well, as a tensor with dimensions of size 1 can be."""
    return lies_in(tensor, range(tensor.dim())) and not passes_on_channels_last(tensor)


def _reordered(op: Any, result: Tensor, order: Sequence[int]) -> Tensor:
    return reordered(result, order, why(op, order))


def early(op: Any, original: Function, *args: Any, **kwargs: Any) -> Any:
    """One that the Python dispatcher runs in place of the op, before any mode sees the op."""
    if op is torch.ops.aten.max_pool1d.default and is_unbacked(args[0].shape):
        # Without gradients, its C++ reads the sizes as plain integers.
        record.note_traced("aten.rules", op, "is traced for a data-dependent size")
        results = torch.ops.aten.max_pool1d_with_indices(*args, **kwargs)[0]
    else:
        results = original(*args, **kwargs)
    return by_rule(op, args, kwargs, results, partial(_reordered, op))


def traced(original: Function, proxy_mode: Any, op: Any, args: Any, kwargs: Any) -> Any:
    results = original(proxy_mode, op, args, kwargs)
    if results is NotImplemented or not isinstance(op, torch._ops.OpOverload):
        return results
    tensors = tensors_in((args, kwargs, results))
    if op._name in NAMES and rule_for(op._name, device_of(tensors)):
        with proxy_mode:
            return by_rule(op, args, kwargs, results, partial(_reordered, op))
    if (
        proxy_mode.decomp_layers
        or any(argument.alias_info for argument in op._schema.arguments)
        or not all(is_strided(t) and hasattr(t, "fake_mode") for t in tensors)
        or all(map(_plainly_contiguous, tensors))
        or _UNREPEATABLE.intersection(op.tags)
    ):
        return results
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    try:
        with proxy_tensor.disable_proxy_modes_tracing():
            fakes = iter(tree_leaves(op(*args, **kwargs)))
    except GuardOnDataDependentSymNode:  # only the decomposition can take this size
        return results

    def mend(result: Any) -> Any:
        fake: Any = next(fakes, None)
        if not (has_order(result) and has_order(fake)):
            return result
        if example(fake.shape) != example(result.shape) or not lies_in(fake, order_of(fake)):
            return result
        return _reordered(op, result, order_of(fake))

    with proxy_mode:
        return tree_map(mend, results)
