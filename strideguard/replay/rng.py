"""Gives an eager run the random numbers that compiled code has drawn.

Inductor's kernels take one seed from torch's generator for each `rand`, `randn` and `randint`, in
the graph's order, and get each element's number from that seed and its position, by Philox-4x32
(Salmon and others, 2011). Other random ops are decomposed into these, or left to ATen. Where this
does not hold, the results differ, and the graph is judged in another way.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..base.layouts import is_dense, order_of
from ..base.operators import is_custom, named_arguments
from ..patches import torch_version
from ..tensors import state
from ..tensors.trees import tensors
from .observer import Observer
from .philox import Stream

aten = torch.ops.aten
_MOST_SEEDS, _PEEK = 4096, 256
_ROUNDS_SCALARS = 2, 12  # from then on, Inductor compares with a scalar in the tensor's dtype
_SEEDS = torch.iinfo(torch.int64).min, torch.iinfo(torch.int64).max
_Numbers = Callable[[Stream], Tensor]


class _Draw(NamedTuple):
    """What an op's call has in common with that of its functional or in-place form."""

    family: str
    device: torch.device
    shape: torch.Size


class _Recorded(NamedTuple):
    draw: _Draw | None
    state: Tensor  # of the generator, before it


def _draw_of(op: Any, args: Any) -> _Draw | None:
    first = next(iter(tensors(args[:1])), None)
    family = op._schema.name.rstrip("_").removesuffix("_functional")
    return None if first is None else _Draw(family, first.device, first.shape)


def _is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def _state_of(device: torch.device) -> Tensor:
    return state.default_generators([device])[-1].get_state()


@contextmanager
def _drawing_from(device: torch.device, before: Tensor | None) -> Iterator[None]:
    generators = state.default_generators([device])
    with state.generators_kept(generators):
        if before is not None:
            state.set_state(generators[-1], before)
        yield


class Mask(NamedTuple):
    numel: int
    beginning: Tensor  # in the order of its memory


def masks_saved_for(results: Iterable[Tensor]) -> list[Mask]:
    """Returns the booleans that compiled code has saved for these results' backward."""
    nodes = {result.grad_fn for result in results}
    raw = (each for node in nodes for each in getattr(node, "_raw_saved_tensors", ()))
    saved = (each.data for each in raw if each.unpack_hook is None)  # a hook may recompute
    masks = (t for t in saved if type(t) is Tensor and t.dtype == torch.bool and is_dense(t))
    return [
        Mask(t.numel(), t.permute(list(order_of(t))).flatten()[:_PEEK].to("cpu", copy=True))
        for t in masks
    ]


@functools.cache
def _may_be_packed() -> bool:
    from torch._inductor.codegen.triton import TritonOverrides

    is_on = getattr(torch._inductor.config, "use_rand4x", True)
    return is_on and hasattr(TritonOverrides, "_can_use_4x_random")


class RngReplay:
    """Those of one call. `rewind` comes before each eager run of it."""

    def __init__(
        self, by_triton: bool, saved: Sequence[Mask] = (), earlier: RngReplay | None = None
    ) -> None:
        """With `by_triton`, counts as Triton does on a CPU too. The masks are the call's `saved`.

        After an `earlier` replay of the graph, it moves generators on as compiled code does.
        """
        self._by_triton, self._saved = by_triton, saved
        self._known_counts: Mapping[torch.device, int] = earlier.counts if earlier else {}
        # By the device and the seed's position.
        self._is_packed: dict[tuple[torch.device, int], bool] = (
            earlier._is_packed if earlier else {}
        )
        self._masks: dict[tuple[torch.device, int], Tensor] = {}
        self._recorded: list[_Recorded] = []
        self._recorded_seeds: dict[torch.device, list[int]] = {}
        self.rewind()

    def rewind(self) -> None:
        self._seeds = {device: seeds[::-1] for device, seeds in self._recorded_seeds.items()}
        self._left_to_aten = self._recorded.copy()
        self.counts: collections.Counter[torch.device] = collections.Counter()

    def record(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Makes a call of compiled code's. One that draws is noted, since their order is free."""
        if not _is_random(op):
            return op(*args, **kwargs)
        first = next(iter(tensors((args, kwargs))), None)
        device = first.device if first is not None else torch.device(kwargs.get("device", "cpu"))
        before, result = _state_of(device), op(*args, **kwargs)
        if op is aten.randint.low_out and args[:2] == _SEEDS:
            self._recorded_seeds.setdefault(device, []).extend(result.tolist())
        else:
            self._recorded.append(_Recorded(_draw_of(op, args), before))
        return result

    def _next_seed(self, device: torch.device) -> int:
        if not self._seeds.get(device):
            with _drawing_from(device, None):
                seeds = torch.randint(*_SEEDS, [_MOST_SEEDS], device=device)
            self._seeds[device] = seeds.tolist()[::-1]
            # A GPU's generator moves as far for one seed as for many.
            torch.randint(*_SEEDS, [self._known_counts.get(device, 1)], device=device)
        self.counts[device] += 1
        return self._seeds[device].pop()

    def _stream(self, tensor: Tensor, seed: int) -> Stream:
        by_triton, draw = self._by_triton or not tensor.is_cpu, self._latest(tensor.device)
        is_packed = self._is_packed.get(draw, tensor.is_cuda and _may_be_packed())
        return Stream(seed, tensor.numel(), tensor.device, by_triton, is_packed)

    def _latest(self, device: torch.device) -> tuple[torch.device, int]:
        return device, self.counts[device]

    def _learn_packing(self, tensor: Tensor, seed: int, p: float) -> None:
        """That depends on the kernel which the draw was fused into. Its saved mask tells."""
        stream = self._stream(tensor, seed)._replace(length=min(tensor.numel(), _PEEK))
        saved = [mask.beginning for mask in self._saved if mask.numel == tensor.numel()]
        for is_packed in (False, True) if stream.by_triton and saved else ():
            beginning = (stream._replace(is_packed=is_packed).uniform() > p).cpu()
            if any(torch.equal(beginning, each) for each in saved):
                self._is_packed[self._latest(tensor.device)] = is_packed

    def _like(self, tensor: Tensor, seed: int, numbers: _Numbers = Stream.uniform) -> Tensor:
        """Returns a number for each element. The numbers are counted in the order of its memory."""
        order, flat = list(order_of(tensor)), numbers(self._stream(tensor, seed))
        ordered = flat.view([tensor.size(dim) for dim in order])
        return ordered.permute([order.index(dim) for dim in range(tensor.dim())])

    def _kept(self, tensor: Tensor, p: float) -> Tensor:
        seed = self._next_seed(tensor.device)
        if (key := (tensor.device, seed)) not in self._masks:
            if torch_version() >= _ROUNDS_SCALARS:
                p = float(torch.tensor(p, dtype=tensor.dtype, device="cpu"))
            self._learn_packing(tensor, seed, p)
            self._masks[key] = self._like(tensor, seed) > p
        return self._masks[key]

    def _by_a_kernel(self, op: Any, args: Any, kwargs: Any, numbers: _Numbers) -> Tensor:
        with state.generators_kept(state.default_generators()):
            result = op(*args, **kwargs)  # for its size and layout
        return result.copy_(self._like(result, self._next_seed(result.device), numbers))

    def _decomposed(self, op: Any, args: Any, kwargs: Any) -> Any:
        from torch._inductor.decomposition import fast_random_decomps

        decomposition = fast_random_decomps().get(op)
        if decomposition is None:
            return NotImplemented

        def on_call(inner: Any, args: Any, kwargs: Any) -> Any:
            result = NotImplemented if inner is op else self.draw(inner, args, kwargs)
            return inner(*args, **kwargs) if result is NotImplemented else result

        with Observer(on_call):
            return decomposition(*args, **kwargs)

    def draw(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Returns the result, or NotImplemented for an op that is to run."""
        if not _is_random(op) or kwargs.get("generator") is not None:
            return NotImplemented
        draw = _draw_of(op, args)
        for n, (recorded, before) in enumerate(self._left_to_aten):
            if draw and recorded == draw:
                del self._left_to_aten[n]
                with _drawing_from(draw.device, before):
                    return op(*args, **kwargs)
        # Eager's dropout on a CPU. On a GPU, Inductor decomposes this op.
        if op is aten.bernoulli_.float and args[0].is_cpu:
            keep = named_arguments(op, args, kwargs).get("p", 0.5)
            return args[0].copy_(self._kept(args[0], 1 - keep))
        if op is aten.native_dropout.default:
            if args[2] is False or not 0 < args[1] < 1:
                return NotImplemented
            mask = self._kept(args[0], args[1])
            return args[0] * mask * (1 / (1 - args[1])), mask.clone()
        if op is aten.rand.default or op is aten.rand_like.default:
            return self._by_a_kernel(op, args, kwargs, Stream.uniform)
        if op is aten.randn.default or op is aten.randn_like.default:
            return self._by_a_kernel(op, args, kwargs, Stream.normal)
        if op is aten.randint.default or op is aten.randint.low:
            low, high = (0, *args[:-1])[-2:]
            return self._by_a_kernel(op, args, kwargs, lambda each: each.integers(low, high))
        return self._decomposed(op, args, kwargs)


@functools.cache
def _may_draw(name: str) -> bool:
    packet = getattr(aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return True
    overloads = (getattr(packet, each) for each in packet.overloads())
    return any(map(_is_random, overloads))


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
        if not (_is_random(op) or is_custom(op)):
            return op(*args, **kwargs)
        before, result = states(), op(*args, **kwargs)
        if not all(map(torch.equal, before, states())):
            drawn.extend(tensor.detach().clone() for tensor in tensors(result))
        return result

    with Observer(on_call):
        run()
    return drawn
