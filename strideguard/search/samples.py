"""The sample calls in torch's OpInfo and ModuleInfo databases."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from ..process.errors import UsageError
from ..tensors.calls import Call
from ..tensors.limits import obstacle
from ..tensors.trees import tensors

MODULE = "module "  # starts the name of an entry of ModuleInfo


class Sample(NamedTuple):
    op: Callable[..., Any]
    call: Call


@functools.cache
def databases() -> dict[str, Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            from torch.testing._internal.common_methods_invocations import op_db
            from torch.testing._internal.common_modules import module_db
        except ModuleNotFoundError as error:
            raise UsageError(
                f"torch's samples need a package that is missing: pip install {error.name}"
            ) from error
    return {
        **{info.full_name: info for info in op_db},
        **{MODULE + info.name: info for info in module_db},
    }


def _samples(name: str, device: str, dtype: torch.dtype, grad: bool) -> Iterator[Sample]:
    info = databases()[name]
    if not name.startswith(MODULE):
        for sample in info.sample_inputs(
            device, dtype, requires_grad=grad and info.supports_autograd
        ):
            yield Sample(info.op, ((sample.input, *sample.args), sample.kwargs))
        return
    yield from _fast_paths(info.module_cls, device, dtype)
    for sample in info.module_inputs_func(
        info, device=device, dtype=dtype, requires_grad=grad, training=False
    ):
        if sample.forward_input is not None and not info.is_lazy:
            made = sample.constructor_input
            module = info.module_cls(*made.args, **made.kwargs).to(device, dtype).eval()
            yield Sample(module, (sample.forward_input.args, sample.forward_input.kwargs))


def _fast_paths(kind: type, device: str, dtype: torch.dtype) -> Iterator[Sample]:
    """Attention has fused kernels for inference, which torch's samples do not all reach."""
    nn, x = torch.nn, torch.randn(2, 5, 8, device=device).to(dtype)
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True).to(device, dtype).eval()
    if kind is nn.TransformerEncoderLayer:
        yield Sample(layer, ((x,), {}))
    elif kind is nn.TransformerEncoder:
        yield Sample(nn.TransformerEncoder(layer, 2).eval(), ((x,), {}))
    elif kind is nn.MultiheadAttention:
        for weights in (True, False):
            yield Sample(
                lambda x, **kwargs: layer.self_attn(x, x, x, **kwargs),
                ((x,), {"need_weights": weights}),
            )


def _has_a_layout(sample: Sample) -> bool:
    inputs = tensors(sample.call)
    small = all(t.numel() < 100_000 for t in inputs)
    return (
        small
        and not obstacle([sample.call])
        and any(sum(n > 1 for n in t.shape) > 1 for t in inputs)
    )


def _changed(sample: Sample, change: Callable[[torch.Tensor], torch.Tensor]) -> Sample:
    """With the change made to its first tensor, and to those of that shape."""
    op, call = sample
    shape = tensors(call)[0].shape

    def one(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape != shape:
            return tensor
        return change(tensor.detach()).contiguous().requires_grad_(tensor.requires_grad)

    return Sample(op, tree_map_only(torch.Tensor, one, call))


def _grown(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.expand(*(2, 3)[: 4 - tensor.dim()], *tensor.shape)


def _of_rank(samples: list[Sample], *ranks: int) -> list[Sample]:
    return [sample for sample in samples if tensors(sample.call)[0].dim() in ranks]


def images_for(chosen: list[Sample], samples: list[Sample]) -> list[Sample]:
    """Many ops treat channels-last apart, and none of the chosen samples may be able to show it."""
    if _of_rank(chosen, 4):
        return []
    if images := _of_rank(samples, 4):
        return images
    small = _of_rank(chosen, 2, 3)
    # A grown sample may be invalid, and an op that trusts its caller would read out of bounds.
    return [_changed(sample, _grown) for sample in small if "unsafe" not in sample.call[1]]


def one_channel(samples: list[Sample]) -> list[Sample]:
    """Such an image lies in both memory formats, and only its strides say which it suggests."""

    def can_narrow(call: Call) -> bool:  # a tensor of another shape would no longer fit
        first, *rest = tensors(call)
        return first.dim() in (4, 5) and all(t.shape in (first.shape, ()) for t in rest)

    return [_changed(sample, lambda t: t[:, :1]) for sample in samples if can_narrow(sample.call)]


def samples_of(name: str, device: str, dtype: torch.dtype, grad: bool) -> list[Sample]:
    """Of the entry's first hundred samples, the small ones that can be laid out in other ways."""
    return list(filter(_has_a_layout, itertools.islice(_samples(name, device, dtype, grad), 100)))
