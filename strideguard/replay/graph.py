"""One call of a graph, kept so that it can be made again, apart from the program."""

from __future__ import annotations

import copy
import functools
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
from ..graphs.captured import is_written
from ..process import memory
from ..process.busy import checking
from ..process.errors import Unchecked
from ..process.gpu import has_cuda_graphs, may_use_tf32, without_cuda_graphs
from ..tensors import limits, state, storage
from ..tensors.copies import Copier
from ..tensors.storage import memory_of, same_bytes, storage_bytes, storage_id
from ..tensors.subclasses import is_wrapper, map_parts, named_parts, parts
from ..tensors.uninitialized import Uninitialized
from ..tensors.variation import PLAIN, Variation
from . import effects
from .collectives import no_collectives
from .eager_errors import failing_in_eager
from .function import seeds_for
from .graph_info import GraphInfo
from .observer import Observer
from .rng import AroundRandomOps, Mask, RngReplay, masks_saved_for
from .widened import Widened

Seeds = dict[str, Tensor]  # the incoming gradients, by the names of the results
Gradients = dict[str, Tensor | None]  # by the names of the inputs
ANY_SEEDS: Seeds = {}  # stands for the same made-up ones in every run
_is_graph_kept = torch._C._autograd._get_current_graph_task_keep_graph
_PLAIN = (int, float, str, type(None), torch.dtype, torch.device)


def saved_tensors_hooks() -> Any:
    """Returns the pair that is in force, if any."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


@contextmanager
def aside() -> Iterator[None]:
    """Hides the block from what the program has in force: modes, a tape, `checkpoint`'s hooks."""
    with ExitStack() as stack:
        stack.enter_context(checking())
        stack.enter_context(_disable_current_modes())
        stack.enter_context(effects.switched(None))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if saved_tensors_hooks():
            hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
            stack.enter_context(hooks)
        yield


def _refuse_unusual(name: str, value: Any) -> None:
    if isinstance(value, Tensor):
        problem = limits.unusual_part(name, value)
        if problem or any(map(storage.overruns, parts(value))):
            raise Unchecked(problem or f"the memory of {name} has been freed")
    elif not isinstance(value, _PLAIN) and "distributed" not in type(value).__module__:
        raise Unchecked(f"{name} is a {type(value).__name__}, which cannot be copied")


def _tensors(inputs: Sequence[Any]) -> list[Tensor]:
    return [value for value in inputs if isinstance(value, Tensor)]


class Reference:
    def __init__(
        self, info: GraphInfo, inputs: Sequence[Any], compiled: Callable[..., Any]
    ) -> None:
        """Keeps the `inputs`, before the real call of `compiled` on them."""
        for name, value in zip(info.names, inputs, strict=True):
            _refuse_unusual(name, value)
        self._info, self.compiled = info, compiled
        self.rng: RngReplay | None = None
        self.tape = effects.Tape() if info.needs_tape else None
        self._grad = torch.is_grad_enabled()
        kinds = filter(torch.amp.is_autocast_available, {d.type for d in info.devices})
        self._autocast = [
            (k, torch.get_autocast_dtype(k), torch.is_autocast_enabled(k)) for k in kinds
        ]
        self._generators = state.default_generators(info.devices)
        self._states = [generator.get_state() for generator in self._generators]
        self.masks: list[Mask] = []  # that compiled code has saved
        self.states_after: list[Tensor] = []  # of the generators, in a rehearsal
        self.is_random = False  # in a run that has been made here
        self._lent = self._to_borrow(inputs)
        borrowed = [t for t in _tensors(inputs) if self._lent & {*map(storage_id, parts(t))}]
        borrowed += info.constants
        self._versions = [(t.detach(), t._version) for t in borrowed if not t.is_inference()]
        self._need_room(inputs, copies=2)
        self.inputs = self._copied(inputs, Copier(lent=self._lent))
        self.trained = [n for n, t in self.named(inputs).items() if t.requires_grad and self._grad]

    def with_code(self, compiled: Callable[..., Any]) -> Reference:
        """Returns the same call, of other compiled code."""
        other = copy.copy(self)
        other.compiled = compiled
        return other

    def in_eager(self) -> Reference:
        """Returns the same call, with eager's own random numbers."""
        other = copy.copy(self)
        other.rng = None
        return other

    def for_a_rehearsal(self) -> Reference:
        other = self.in_eager()
        other.tape = self.tape and effects.Tape(dry=True, is_aside=True)
        return other

    def _to_borrow(self, inputs: Sequence[Any]) -> set[int]:
        """Returns the storages that are only read, and dear to copy: weights, and data around a
        batch.
        """
        verdicts: dict[int, bool] = {}
        for tensor, may_write in zip(inputs, self._info.may_write, strict=True):
            for part in parts(tensor) if isinstance(tensor, Tensor) else ():
                is_piece = storage_bytes(part) > max(2 * part.nbytes, 2**20)
                is_dear = (is_piece and not has_cuda_graphs(part.device)) or isinstance(
                    tensor, torch.nn.Parameter
                )
                key = storage_id(part)
                verdicts[key] = verdicts.get(key, True) and is_dear and not may_write
        for group in storage.in_one_memory(parts(_tensors(inputs))):
            verdicts |= dict.fromkeys(group, all(map(verdicts.get, group)))
        return {key for key, lent in verdicts.items() if lent}

    def _need_room(self, inputs: Sequence[Any], copies: int, vary: Variation = PLAIN) -> None:
        found, sizes, widen = _tensors(inputs), self._info.sizes, vary.widen
        lent = () if widen or vary.perturb else self._lent
        storages = {storage_id(t): storage_bytes(t) for t in parts(found)}
        copied = sum(size for key, size in storages.items() if key not in lent)
        gradients = sum(
            t.nbytes for t in parts([t for t in found if t.requires_grad and self._grad])
        )
        computed = sum(sizes) if gradients else 3 * max(sizes, default=0)
        device = max(self._info.devices, key=lambda each: each.type == "cuda")
        size = (copies * copied + gradients + computed) * (widen.itemsize // 2 if widen else 1)
        memory.need_room(size // 2, device, "an eager run of it")

    def has_room_beside(self) -> bool:
        """Whether another process could compile and run the graph, and leave the job as much."""
        try:
            self._need_room(self.inputs, copies=4, vary=Variation(torch.float32))
        except MemoryError:
            return False
        return True

    @staticmethod
    def _copied(inputs: Sequence[Any], copier: Copier) -> list[Any]:
        copier.expecting(_tensors(inputs))
        return [copier(value) if isinstance(value, Tensor) else value for value in inputs]

    def has_drawn(self) -> bool:
        """Whether a generator has moved on since before the call."""
        pairs = zip(self._generators, self._states, strict=True)
        return not all(torch.equal(generator.get_state(), before) for generator, before in pairs)

    def note_draws(self, compiled: Run) -> None:
        """Looks at a run of compiled code that has just been made."""
        self.is_random = self.has_drawn()
        self.masks = masks_saved_for(compiled.ends.values()) if self.is_random else []

    @contextmanager
    def as_then(self) -> Iterator[None]:
        """Sets grad mode and autocast as they were at the call."""
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for kind, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            yield

    @contextmanager
    def rewound(self, reseed: bool = False) -> Iterator[None]:
        """Has the block draw the random numbers that eager would have in the call, or others."""
        with state.generators_kept(self._generators):
            for generator, before in zip(self._generators, self._states, strict=True):
                state.set_state(generator, before)
                if reseed:  # with any seed but the program's own
                    state.set_seed(generator, generator.initial_seed() ^ 1)
            yield

    def named(self, inputs: Sequence[Any]) -> dict[str, Tensor]:
        pairs = zip(self._info.names, inputs, strict=True)
        return {name: value for name, value in pairs if isinstance(value, Tensor)}

    def _named_parts(self, inputs: Sequence[Any]) -> list[tuple[str, Tensor]]:
        return [part for name, t in self.named(inputs).items() for part in named_parts(t, name)]

    def not_borrowed(self, inputs: Sequence[Any]) -> dict[str, Tensor]:
        """Returns, by name, the plain tensors among them or in them that each run has a copy of."""
        given = self._named_parts(inputs)
        return {name: part for name, part in given if storage_id(part) not in self._lent}

    def shown_by(self, inputs: Sequence[Any], result: Any) -> Run:
        """Returns the run that a call has made, but for the inputs that both sides share."""
        run, given = Run.of(self.named(inputs), result), self._named_parts(inputs)
        has_windows = any("as_strided" in name for name in self._info.called)
        for (name, tensor), kept in zip(given, parts(_tensors(self.inputs)), strict=True):
            if storage_id(kept) in self._lent:
                del run.values["mutation", name]
            elif has_windows and storage_bytes(tensor) > tensor.nbytes:
                whole = storage.whole(tensor)
                run.values["mutation", f"the memory around {name}"] = whole
        return run

    def _fresh_inputs(self, vary: Variation = PLAIN) -> tuple[list[Any], Copier]:
        for tensor, version in self._versions:
            if tensor._version != version or any(map(storage.overruns, parts(tensor))):
                raise Unchecked("a parameter or an input has changed since the call")
        self._need_room(self.inputs, copies=1, vary=vary)
        copier = Copier(vary, self._lent)
        return self._copied(self.inputs, copier), copier

    def _gradients(
        self, inputs: Sequence[Any], copier: Copier, run: Run, seeds: Seeds, wanted: Collection[str]
    ) -> Gradients:
        """Uses up the run of forward, whose results need not take memory during backward."""
        named = self.named(inputs)
        if seeds is ANY_SEEDS:
            seeds = dict(zip(run.ends, seeds_for([*run.ends.values()]), strict=True))
        results = {name: t for name, t in {**named, **run.ends}.items() if t.requires_grad}
        ends = [_edge_of(results[name]) for name in seeds if name in results]
        given = [seed.to(results[name].dtype) for name, seed in seeds.items() if name in results]
        leaves = [copier.leaves[id(named[name])] for name in wanted]
        for holder in (results, run.ends, run.values):
            holder.clear()
        if not ends:
            return dict.fromkeys(wanted)
        # Compiled code that is first run without it may never again be run with it.
        retain = _is_graph_kept() if isinstance(effects.current(), effects.Tape) else None
        found = torch.autograd.grad(ends, leaves, given, retain_graph=retain, allow_unused=True)
        return dict(zip(wanted, found, strict=True))

    def run(
        self,
        vary: Variation = PLAIN,
        seeds: Seeds | None = None,
        wanted: Collection[str] = (),
        taped: bool = True,
        compiled: bool = False,
    ) -> Run:
        """Makes the call again.

        With `seeds` for its results, returns the gradients of the `wanted` inputs.
        """
        in_eager = (vary.fused and self._info.fused(vary.seed)) or self._info.in_eager
        graph = self.compiled if compiled else in_eager
        inputs, copier = self._fresh_inputs(vary)
        is_filled = not compiled and (self.tape or vary.fill is not None)
        uninitialized = Uninitialized(vary.fill or 0) if is_filled else None
        tape = self.tape and (self.tape if taped else effects.Tape())
        player = effects.Player(tape, vary, uninitialized) if tape else None
        is_plain = self._info.is_plain and not self._info.has_wrappers
        with (
            self.rewound(bool(vary.reseed)),
            effects.switched(player),
            _observed(player, None if compiled else self.rng, uninitialized, is_plain),
            without_cuda_graphs(parts((_tensors(inputs), seeds))) if compiled else nullcontext(),
        ):
            with (
                self.as_then(),
                Widened(copier) if vary.widen else nullcontext(),
                _nothing_saved() if seeds is None and self._info.is_forward_only else nullcontext(),
                failing_in_eager(),
            ):
                result = graph(*inputs)
            self.is_random |= not vary.reseed and self.has_drawn()
            run = self.shown_by(inputs, result)
            del result
            if seeds is not None:
                named = self.named(inputs)
                if vary.only is not None and not self.tape:  # a tape has to be played in full
                    wanted = [
                        name
                        for name in wanted
                        if gradient_key(name) in vary.only or is_wrapper(named[name])
                    ]
                with failing_in_eager():
                    run = gradients_of(self._gradients(inputs, copier, run, seeds, wanted), named)
        if player:
            run.values.update({("values", name): t for name, t in player.arguments.items()})
        return run.detached()

    def is_repeatable(self, seeds: Seeds | None = None, wanted: Collection[str] = ()) -> bool:
        """Whether eager can run every op again: none has effects, or holds a collective."""
        try:
            if self.tape:
                self.run(PLAIN, seeds, wanted, taped=False)
        except Unchecked:
            return False
        return True

    @contextmanager
    def _after_forward(self, live: bool) -> Iterator[tuple[list[Any], Copier, Run]]:
        """Runs eager's forward, for a backward in the block. If `live`, that has collectives."""
        inputs, copier = self._fresh_inputs()
        player = effects.Player(self.tape, PLAIN, Uninitialized()) if self.tape else None
        with self.rewound(), effects.switched(player), _observed(player, self.rng, None, False):
            with self.as_then():
                run = self.shown_by(inputs, self._info.in_eager(*inputs))
            if player:
                player.is_live = live
            yield inputs, copier, run

    def gradients(self, seeds: Seeds, wanted: Collection[str], live: bool) -> Gradients:
        """Returns eager's gradients, for the program. If `live`, backward makes its collectives."""
        with self._after_forward(live) as (inputs, copier, run):
            found = self._gradients(inputs, copier, run, seeds, wanted)
            parts(found)  # which waits for their collectives
        return found

    def updated_in_backward(self, seeds: Seeds, wanted: Collection[str]) -> set[str]:
        """Returns the inputs that eager's backward writes to, though it may change no value."""
        with self._after_forward(live=False) as (inputs, copier, run):
            own = self.not_borrowed(inputs)
            before = {name: (t._version, memory_of(t).clone()) for name, t in own.items()}
            self._gradients(inputs, copier, run, seeds, wanted)
            updated = {
                storage_id(own[name])
                for name, (version, old) in before.items()
                if own[name]._version != version or not same_bytes(memory_of(own[name]), old)
            }
        return {name for name, t in own.items() if storage_id(t) in updated}

    def rehearse(
        self, seeds: Seeds | None = None, wanted: Collection[str] = (), in_eager: bool = False
    ) -> Run:
        """Makes the call in place of the program, on copies and with stand-ins for collectives.

        It is for a reference from `for_a_rehearsal`, and returns what `run` does. Code that is
        `in_eager` has its collectives replaced below autograd, so that backward has its own.
        """
        inputs, copier = self._fresh_inputs()
        tape = self.tape or effects.Tape(dry=True, is_aside=True)

        def on_call(op: Any, args: Any, kwargs: Any) -> Any:
            make = functools.partial(op, *args, **kwargs)
            return tape.call(op, (args, kwargs), make) if effects.is_effectful(op) else make()

        with (
            self.rewound(),
            Observer(on_call) if in_eager and self.tape else effects.switched(tape),
            no_collectives(),
            without_cuda_graphs(parts((_tensors(inputs), seeds))),
        ):
            with self.as_then():
                run = self.shown_by(inputs, self.compiled(*inputs))
            self.note_draws(run)
            self.states_after = [generator.get_state() for generator in self._generators]
            if seeds is None:
                return run
            found = self._gradients(inputs, copier, run, seeds, wanted)
            return gradients_of(found, self.named(inputs))

    def record_draws(self, rng: RngReplay) -> None:
        """Runs compiled code on copies, to learn in which order it draws."""
        inputs, _ = self._fresh_inputs()
        with (
            self.rewound(),
            self.as_then(),
            without_cuda_graphs(parts(_tensors(inputs))),
            Observer(rng.record),
        ):
            self.compiled(*inputs)

    def facts(self, seeds: Seeds | None) -> Facts:
        info = self._info
        # On a GPU, compiled code has generators of its own for these, and a run would move them on.
        draws_in_a_checkpoint = self.is_random and "tag_activation_checkpoint" in info.called
        return Facts(
            parts((_tensors(self.inputs), seeds)),
            info.dtypes,
            hidden=[torch.float16] if may_use_tf32(info.devices, info.called) else [],
            can_fuse=info.fused(0) is not None,
            can_retry=info.may_run_again and not draws_in_a_checkpoint,
            may_call_empty=info.may_call_empty,
        )

    def changed(self, inputs: Sequence[Any]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each input whose memory the real call has changed, with its copy from before."""
        for real, kept in zip(parts(_tensors(inputs)), parts(_tensors(self.inputs)), strict=True):
            if storage_id(kept) not in self._lent:
                now, before = memory_of(real), memory_of(kept)
                if now.shape == before.shape and not same_bytes(now, before):
                    yield real, kept

    def copies_to_write(self, inputs: Sequence[Any]) -> dict[str, Tensor]:
        """Returns, by name, fresh copies from before the call of the inputs that it may write."""
        changed = {storage_id(real) for real, _ in self.changed(inputs)}
        kept = self.named(self.inputs)
        copier = Copier(lent=self._lent).expecting(kept)
        fakes = dict(zip(self._info.names, self._info.fakes, strict=True))
        return {
            name: copier(kept[name])
            for name, real in self.named(inputs).items()
            if storage_id(real) in changed or is_written(fakes[name])
        }

    def undo(self, inputs: Sequence[Any]) -> None:
        """Undoes the real call's writes to its inputs, and its draws of random numbers."""
        for real, kept in self.changed(inputs):
            memory_of(real).copy_(memory_of(kept))
        for generator, before in zip(self._generators, self._states, strict=True):
            if not torch.equal(generator.get_state(), before):
                generator.set_state(before)

    def with_compiled_draws(self) -> Callable[..., Any]:
        """Returns the graph in eager, as a function that draws what compiled code would."""
        info, counting = self._info, self.in_eager()
        counting.rng = earlier = RngReplay(info.by_triton, self.masks)
        counting.run()

        def run(*inputs: Any) -> Any:
            with _observed(None, RngReplay(info.by_triton, (), earlier), None, is_plain=False):
                return info.in_eager(*inputs)

        return run

    def from_the_tape(self, form: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        """Runs a form of the graph on the program's inputs, and repeats none of its effects."""
        assert self.tape
        player = effects.Player(self.tape, PLAIN, Uninitialized())
        with effects.switched(player), _observed(player, None, None, False):
            return form(*inputs)


@dataclass(frozen=True)
class GraphRunner:
    """The call's forward or, with the `seeds` of its results, its gradients of the `wanted`."""

    reference: Reference
    seeds: Seeds | None = None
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
        with no_collectives() if player and is_custom(op) else nullcontext():
            return uninitialized.call(op, args, kwargs) if uninitialized else op(*args, **kwargs)

    if player or uninitialized or (rng and not is_plain):
        return Observer(on_call)
    return AroundRandomOps(Observer(on_call)) if rng else nullcontext()


def _edge_of(result: Tensor) -> Any:
    is_plain = result.grad_fn and not is_wrapper(result)
    return torch.autograd.graph.get_gradient_edge(result) if is_plain else result


def _nothing_saved() -> Any:
    """Keeps no activations, in a run that has no backward."""
    return torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: None)


def gradients_of(found: Gradients, like: dict[str, Tensor]) -> Run:
    """Returns them as a run. One that is None counts as zeros."""
    run = Run()
    for name, grad in found.items():
        if grad is None:
            grad = map_parts(lambda part: part.new_zeros(()).expand(part.shape), like[name])
        run.add(gradient_key(name), grad.to_dense())
    return run
