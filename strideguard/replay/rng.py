"""Gives an eager run the random numbers that Inductor's kernels have drawn.

Those take one seed from torch's generator for each random op, in the graph's order, and get each
element's number from that seed and its position, by Philox-4x32 (Salmon and others, 2011). Where
this does not hold, the results differ, and the graph is judged in another way.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..base.layouts import order_of
from ..base.operators import is_custom, named_arguments
from ..patches import torch_version
from ..tensors import state
from ..tensors.trees import tensors
from .observer import Observer

aten = torch.ops.aten
_WORD = 2**32 - 1
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_MOST_SEEDS = 4096
_ROUNDS_SCALARS = 2, 12  # from then on, Inductor compares with a scalar in the tensor's dtype


def _philox(counters: Tensor, key: tuple[int, int]) -> Tensor:
    """Returns the first word of each block."""
    zeros = torch.zeros_like(counters)
    a, b, c, d = counters, zeros, zeros, zeros
    for turn in range(10):
        low, high = (
            (word + turn * step) & _WORD for word, step in zip(key, _KEY_STEPS, strict=True)
        )
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a = (second >> 32).bitwise_xor_(b).bitwise_xor_(low).bitwise_and_(_WORD)
        c = (first >> 32).bitwise_xor_(d).bitwise_xor_(high).bitwise_and_(_WORD)
        b, d = second, first
    return a


def uniform(seed: int, length: int, device: torch.device, by_triton: bool) -> Tensor:
    """Returns a kernel's random numbers.

    Triton keys with the whole seed, and C++ with its low word. They drop a bit differently.
    """
    key = seed & _WORD, (seed >> 32) & _WORD if by_triton else 0
    numbers = torch.empty(length, dtype=torch.float32, device=device)
    step = 2**16 if device.type == "cpu" else 2**23  # to stay in the cache, or to fill a GPU
    for start in range(0, length, step):
        words = _philox(torch.arange(start, min(start + step, length), device=device), key)
        kept = torch.minimum(words, _WORD - words) if by_triton else words & (_WORD >> 1)
        numbers[start : start + step] = kept.float() * 4.6566127342e-10
    return numbers


class RngReplay:
    """Those of one call. `rewind` comes before each eager run of it."""

    def __init__(self, by_triton: bool) -> None:
        """With `by_triton`, counts as Triton does on a CPU too."""
        self._by_triton = by_triton
        self._masks: dict[tuple[torch.device, int], Tensor] = {}
        self.rewind()

    def rewind(self) -> None:
        self._seeds: dict[torch.device, list[int]] = {}

    def _next_seed(self, device: torch.device) -> int:
        if device not in self._seeds:
            limits = torch.iinfo(torch.int64)
            with state.generators_kept(state.default_generators([device])):
                seeds = torch.randint(limits.min, limits.max, [_MOST_SEEDS], device=device)
            self._seeds[device] = seeds.tolist()[::-1]
            torch.randint(limits.min, limits.max, [1], device=device)  # as far as a GPU's moves on
        return self._seeds[device].pop()

    def _like(self, tensor: Tensor, seed: int) -> Tensor:
        """Returns a number for each element. The numbers are counted in the order of its memory."""
        by_triton, order = self._by_triton or not tensor.is_cpu, list(order_of(tensor))
        numbers = uniform(seed, tensor.numel(), tensor.device, by_triton)
        ordered = numbers.view([tensor.size(dim) for dim in order])
        return ordered.permute([order.index(dim) for dim in range(tensor.dim())])

    def _kept(self, tensor: Tensor, p: float) -> Tensor:
        key = tensor.device, self._next_seed(tensor.device)
        if key not in self._masks:
            if torch_version() >= _ROUNDS_SCALARS:
                p = float(torch.tensor(p, dtype=tensor.dtype, device="cpu"))
            self._masks[key] = self._like(tensor, key[1]) > p
        return self._masks[key]

    def draw(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Returns the result, or NotImplemented for an op that is to run."""
        if op is aten.bernoulli_.float and args[0].is_cpu:  # eager's dropout on a CPU
            keep = named_arguments(op, args, kwargs).get("p", 0.5)
            return args[0].copy_(self._kept(args[0], 1 - keep))
        if op is aten.native_dropout.default and args[2] is not False and 0 < args[1] < 1:
            mask = self._kept(args[0], args[1])
            return args[0] * mask * (1 / (1 - args[1])), mask.clone()
        if op is aten.rand.default or op is aten.rand_like.default:
            empty = aten.empty.memory_format if op is aten.rand.default else aten.empty_like.default
            result = empty(*args, **kwargs)
            return result.copy_(self._like(result, self._next_seed(result.device)))
        return NotImplemented


@functools.cache
def _may_draw(name: str) -> bool:
    packet = getattr(aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return True
    overloads = (getattr(packet, each) for each in packet.overloads())
    return any(torch.Tag.nondeterministic_seeded in op.tags for op in overloads)


class AroundRandomOps(TorchFunctionMode):
    """Puts an observer in force only around the functions that may draw, and not in backward.

    Under an observer each op costs a call of Python, and autograd adds up gradients out of place.
    """

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_atens = isinstance(func, (BuiltinFunctionType, MethodDescriptorType))
        if func is torch.autograd.grad or (is_atens and not _may_draw(func.__name__)):
            return func(*args, **kwargs or {})
        with self._observer:
            return func(*args, **kwargs or {})


def drawn_in(run: Callable[[], object]) -> list[Tensor]:
    """Calls `run`, and returns copies of the results of the ops that have moved a generator on."""
    drawn: list[Tensor] = []

    def states() -> list[Tensor]:
        return [generator.get_state() for generator in state.default_generators()]

    def on_call(op: Any, args: Any, kwargs: Any) -> Any:
        if torch.Tag.nondeterministic_seeded not in op.tags and not is_custom(op):
            return op(*args, **kwargs)
        before, result = states(), op(*args, **kwargs)
        if not all(map(torch.equal, before, states())):
            drawn.extend(tensor.detach().clone() for tensor in tensors(result))
        return result

    with Observer(on_call):
        run()
    return drawn
