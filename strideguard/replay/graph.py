"""One call of a graph, kept so that it can be made again, apart from the program."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..base.operators import is_custom
from ..compare.runner import Facts
from ..compare.runs import Run, gradient_key
from ..process import memory
from ..process.busy import checking
from ..process.errors import Unchecked
from ..process.gpu import may_use_tf32, without_cuda_graphs
from ..tensors import limits, state, storage
from ..tensors.copies import Copier
from ..tensors.storage import memory_of, same_bytes, storage_bytes, storage_id
from ..tensors.trees import tensors
from ..tensors.uninitialized import Uninitialized
from ..tensors.variation import PLAIN, Variation
from . import effects
from .eager_errors import failing_in_eager
from .graph_info import GraphInfo
from .observer import Observer
from .rng import AroundRandomOps, RngReplay
from .widened import Widened

_PLAIN = (int, float, str, type(None), torch.dtype, torch.device)


@contextmanager
def aside() -> Iterator[None]:
    """Hides the block from what the program has in force: modes, a tape, `checkpoint`'s hooks."""
    with ExitStack() as stack:
        stack.enter_context(checking())
        stack.enter_context(_disable_current_modes())
        stack.enter_context(effects.switched(None))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if torch._C._autograd._top_saved_tensors_default_hooks(False):
            hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
            stack.enter_context(hooks)
        yield


def _refuse_unusual(name: str, value: Any) -> None:
    if isinstance(value, Tensor):
        problem = limits.unusual(name, value)
        if problem or storage.overruns(value):
            raise Unchecked(problem or f"the memory of {name} has been freed")
    elif not isinstance(value, _PLAIN) and "distributed" not in type(value).__module__:
        raise Unchecked(f"{name} is a {type(value).__name__}, which cannot be copied")


class Reference:
    def __init__(
        self, info: GraphInfo, inputs: Sequence[Any], compiled: Callable[..., Any]
    ) -> None:
        """Keeps the `inputs`, before the real call of `compiled` on them."""
        for name, value in zip(info.names, inputs, strict=True):
            _refuse_unusual(name, value)
        self._info, self._compiled = info, compiled
        self.rng: RngReplay | None = None
        self.tape = effects.Tape() if info.needs_tape else None
        self._grad = torch.is_grad_enabled()
        kinds = filter(torch.amp.is_autocast_available, {d.type for d in info.devices})
        self._autocast = [
            (k, torch.get_autocast_dtype(k), torch.is_autocast_enabled(k)) for k in kinds
        ]
        self._generators = state.default_generators(info.devices)
        self._states = [generator.get_state() for generator in self._generators]
        self._is_random = False  # in a run that has been made here
        self._lent = self._to_borrow(inputs)
        borrowed = [t for t in tensors(inputs) if storage_id(t) in self._lent] + info.constants
        self._versions = [(t.detach(), t._version) for t in borrowed if not t.is_inference()]
        self._need_room(inputs, copies=2)
        self.inputs = self._copied(inputs, Copier(lent=self._lent))

    def _to_borrow(self, inputs: Sequence[Any]) -> set[int]:
        """Returns the storages that are only read, and dear to copy: weights, and data around a
        batch.
        """
        verdicts: dict[int, bool] = {}
        for tensor, may_write in zip(inputs, self._info.may_write, strict=True):
            if isinstance(tensor, Tensor):
                is_part = storage_bytes(tensor) > max(2 * tensor.nbytes, 2**20)
                is_dear = is_part or isinstance(tensor, torch.nn.Parameter)
                verdicts[storage_id(tensor)] = (
                    verdicts.get(storage_id(tensor), True) and is_dear and not may_write
                )
        return {storage for storage, lent in verdicts.items() if lent}

    def _need_room(self, inputs: Sequence[Any], copies: int, vary: Variation = PLAIN) -> None:
        found, sizes, widen = tensors(inputs), self._info.sizes, vary.widen
        lent = () if widen or vary.perturb else self._lent
        storages = {storage_id(t): storage_bytes(t) for t in found}
        copied = sum(size for key, size in storages.items() if key not in lent)
        gradients = sum(t.nbytes for t in found if t.requires_grad and self._grad)
        computed = sum(sizes) if gradients else 3 * max(sizes, default=0)
        device = max(self._info.devices, key=lambda each: each.type == "cuda")
        size = (copies * copied + gradients + computed) * (widen.itemsize // 2 if widen else 1)
        memory.need_room(size // 2, device, "an eager run of it")

    @staticmethod
    def _copied(inputs: Sequence[Any], copier: Copier) -> list[Any]:
        return [copier(value) if isinstance(value, Tensor) else value for value in inputs]

    def has_drawn(self) -> bool:
        """Whether a generator has moved on since before the call."""
        pairs = zip(self._generators, self._states, strict=True)
        return not all(torch.equal(generator.get_state(), before) for generator, before in pairs)

    @contextmanager
    def as_then(self) -> Iterator[None]:
        """Sets grad mode and autocast as they were at the call."""
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for kind, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            yield

    def shown_by(self, inputs: Sequence[Any], result: Any) -> Run:
        """Returns the run that a call has made, but for the inputs that both sides share."""
        named = {
            n: t for n, t in zip(self._info.names, inputs, strict=True) if isinstance(t, Tensor)
        }
        run = Run.of(named, result)
        has_windows = any("as_strided" in name for name in self._info.called)
        for (name, tensor), kept in zip(named.items(), tensors(self.inputs), strict=True):
            if storage_id(kept) in self._lent:
                del run.values["mutation", name]
            elif has_windows and storage_bytes(tensor) > tensor.nbytes:
                whole = storage.whole(tensor)
                run.values["mutation", f"the memory around {name}"] = whole
        return run

    def run(
        self,
        vary: Variation = PLAIN,
        seeds: dict[str, Tensor] | None = None,
        wanted: Collection[str] = (),
        taped: bool = True,
        compiled: bool = False,
    ) -> Run:
        """Makes the call again.

        With `seeds` for its results, returns the gradients of the `wanted` inputs.
        """
        if any(t._version != version or storage.overruns(t) for t, version in self._versions):
            raise Unchecked("a parameter or an input has changed since the call")
        in_eager = (vary.fused and self._info.fused(vary.seed)) or self._info.in_eager
        graph = self._compiled if compiled else in_eager
        copier, widen = Copier(vary, self._lent), vary.widen
        self._need_room(self.inputs, copies=1, vary=vary)
        inputs = self._copied(self.inputs, copier)
        is_filled = not compiled and (self.tape or vary.fill is not None)
        uninitialized = Uninitialized(vary.fill or 0) if is_filled else None
        tape = self.tape and (self.tape if taped else effects.Tape())
        player = effects.Player(tape, vary, uninitialized) if tape else None
        with (
            state.generators_kept(self._generators),
            effects.switched(player),
            _observed(player, None if compiled else self.rng, uninitialized, self._info.is_plain),
            without_cuda_graphs(tensors((inputs, seeds))) if compiled else nullcontext(),
        ):
            for generator, before in zip(self._generators, self._states, strict=True):
                generator.set_state(before)
                if vary.reseed:  # with any seed but the program's own
                    generator.manual_seed(generator.initial_seed() ^ 1)
            with self.as_then(), Widened(copier) if widen else nullcontext(), failing_in_eager():
                result = graph(*inputs)
            self._is_random |= not vary.reseed and self.has_drawn()
            run = self.shown_by(inputs, result)
            if seeds is not None:
                named = dict(zip(self._info.names, inputs, strict=True))
                if vary.only is not None and not self.tape:  # a tape has to be played in full
                    wanted = [name for name in wanted if gradient_key(name) in vary.only]
                leaves = {name: copier.leaves[id(named[name])] for name in wanted}
                with failing_in_eager():
                    run = _backward({**named, **run.outputs}, seeds, leaves)
        run.values.update({("values", n): t for n, t in player.arguments.items()} if player else {})
        return run.detached()

    def facts(self, seeds: dict[str, Tensor] | None) -> Facts:
        info = self._info
        # On a GPU, compiled code has generators of its own for these, and a run would move them on.
        draws_in_a_checkpoint = self._is_random and "tag_activation_checkpoint" in info.called
        return Facts(
            tensors((self.inputs, seeds)),
            info.dtypes,
            hidden=[torch.float16] if may_use_tf32(info.devices, info.called) else [],
            can_fuse=info.fused(0) is not None,
            can_retry=info.may_run_again and not draws_in_a_checkpoint,
            may_call_empty=info.may_call_empty,
        )

    def put_back(self, inputs: Sequence[Any]) -> None:
        """Undo the real call's writes to its inputs."""
        for real, kept in zip(tensors(inputs), tensors(self.inputs), strict=True):
            now, before = memory_of(real), memory_of(kept)
            if now.shape == before.shape and not same_bytes(now, before):
                now.copy_(before)


@dataclass(frozen=True)
class GraphRunner:
    """The call's forward or, with the `seeds` of its results, its gradients of the `wanted`."""

    reference: Reference
    seeds: dict[str, Tensor] | None = None
    wanted: Collection[str] = ()

    @property
    def facts(self) -> Facts:
        return self.reference.facts(self.seeds)

    def eager(self, vary: Variation = PLAIN) -> Run:
        return self.reference.run(vary, self.seeds, self.wanted)

    def tested(self, vary: Variation = PLAIN) -> Run:
        return self.reference.run(vary, self.seeds, self.wanted, compiled=True)

    def draw_alike(self) -> bool:
        """Says no: what Inductor's kernels have drawn can only be guessed."""
        return False


def _observed(
    player: effects.Player | None,
    rng: RngReplay | None,
    uninitialized: Uninitialized | None,
    is_plain: bool,
) -> Any:
    if rng:
        rng.rewind()

    def on_call(op: Any, args: Any, kwargs: Any) -> Any:
        for stand_in in (player and player.play, rng and rng.draw):
            if stand_in and (result := stand_in(op, args, kwargs)) is not NotImplemented:
                return result
        with effects.no_collectives() if player and is_custom(op) else nullcontext():
            return uninitialized.call(op, args, kwargs) if uninitialized else op(*args, **kwargs)

    if player or uninitialized or (rng and not is_plain):
        return Observer(on_call)
    return AroundRandomOps(Observer(on_call)) if rng else nullcontext()


def _backward(results: dict[str, Any], seeds: dict[str, Tensor], leaves: dict[str, Tensor]) -> Run:
    ends = {name: results[name] for name in seeds if results[name].requires_grad}
    given = [seeds[name].to(end.dtype) for name, end in ends.items()]
    found: Any = [None] * len(leaves)
    if ends:
        found = torch.autograd.grad([*ends.values()], [*leaves.values()], given, allow_unused=True)
    return gradients_of(dict(zip(leaves, found, strict=True)), leaves)


def gradients_of(found: dict[str, Tensor | None], like: dict[str, Tensor]) -> Run:
    """Returns them as a run. One that is None counts as zeros."""
    run = Run()
    for name, grad in found.items():
        zeros = like[name].new_zeros(()).expand(like[name].shape)
        run.values[gradient_key(name)] = zeros if grad is None else grad.to_dense()
    return run
