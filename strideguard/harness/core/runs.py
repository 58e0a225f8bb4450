"""All that one call shows, and how one such run departs from eager's."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...patches._strides.layouts import is_strided
from . import closeness
from .copies import Variation
from .errors import Unchecked
from .limits import is_out_of_memory
from .report import Fault, Layout, brief
from .trees import named_leaves

Key = tuple[str, str]  # the kind of fault, and a name
Proven = dict[Key, tuple[float, float]]  # the distances that a wider run has shown to be rounding
_EXACT = (type(None), bool, int, str, bytes, enum.Enum, range)
_OF_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_FEW, _SHAKES = 64, 6
_LEEWAY = 2, 4  # times a proven distance: on average, and at the worst element, which varies more


@dataclass
class Run:
    values: dict[Key, Tensor] = field(default_factory=dict)
    plain: dict[str, Any] = field(default_factory=dict)  # results that are no tensors
    shares_with: dict[str, str] = field(default_factory=dict)
    same_as: dict[str, str] = field(default_factory=dict)  # an earlier result, as an object
    not_compared: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, inputs: dict[str, Tensor], result: Any, called: str = "output") -> Run:
        """The results, still attached to autograd, and the inputs as the call has left them."""
        run, outputs = cls(), {}
        for name, leaf in named_leaves(result, called):
            if is_strided(leaf):
                run.values["values", name] = outputs[name] = leaf
            elif isinstance(leaf, (float, complex)):  # mostly an `.item()`, and so rounded
                run.values["values", name] = torch.tensor(leaf, device="cpu")
            elif isinstance(leaf, (*_EXACT, *_OF_TORCH)):
                run.plain[name] = leaf
            else:
                kind = f"{leaf.layout} tensor" if isinstance(leaf, Tensor) else type(leaf).__name__
                run.not_compared.append(f"{name}, whose type is {kind.removeprefix('torch.')}")
        run.values.update({("mutation", name): tensor for name, tensor in inputs.items()})
        run.shares_with = _sharing({**inputs, **outputs})
        first: dict[int, str] = {}
        run.same_as = {name: first.setdefault(id(t), name) for name, t in outputs.items()}
        return run

    @property
    def outputs(self) -> dict[str, Tensor]:
        return {name: tensor for (kind, name), tensor in self.values.items() if kind == "values"}

    def detached(self) -> Run:
        self.values = {key: tensor.detach() for key, tensor in self.values.items()}
        return self


def _sharing(named: dict[str, Tensor]) -> dict[str, str]:
    """For each tensor, the first one before it with the same storage."""
    first: dict[int, str] = {}
    owners = {
        n: first.setdefault(t.untyped_storage()._cdata, n) for n, t in named.items() if t.numel()
    }
    return {name: owner for name, owner in owners.items() if owner != name}


class Judge:
    """Tells a difference from rounding, by running eager again in a wider type."""

    def __init__(
        self,
        rerun: Callable[[Variation], Run],
        dtypes: Collection[torch.dtype],
        uses_tf32: bool,
        scale: float,
        proven: Proven | None = None,
    ) -> None:
        """`dtypes` are all that the program computes in, and `scale` is the size of its inputs.

        `proven` is shared by the judges of one graph's calls.
        """
        self._rerun, self._scale, self._proven = rerun, scale, proven
        self._tf32 = [torch.float16] * uses_tf32  # which has the same 10 bits
        self.coarsest = closeness.tolerance([*dtypes, *self._tf32])
        self._has_halves = any(dtype.is_floating_point and dtype.itemsize < 4 for dtype in dtypes)
        self._runs: dict[Variation, Run] = {}

    def _value(self, key: Key, vary: Variation) -> Tensor | None:
        if vary not in self._runs:
            try:
                self._runs[vary] = self._rerun(vary)
            except Exception as error:
                if is_out_of_memory(error):
                    why = "the run that its rounding is judged by does not fit in memory"
                    raise Unchecked(f"{why}: {brief(error)}") from error
                self._runs[vary] = Run()  # not every op has a kernel for a wider type
        return self._runs[vary].values.get(key)

    def _within_spread(self, key: Key, got: Tensor, want: Tensor, shakes: Iterable[int]) -> bool:
        """Whether eager itself moves about as far, for inputs that differ within the tolerance."""
        for n in shakes if want.is_floating_point() else ():
            size = self.coarsest / 4 * (1 if self._has_halves else 2 ** (n // 2))
            shaken = self._value(key, Variation(shake=size, seed=n))
            if shaken is not None and closeness.is_within_spread(got, want, shaken):
                return True
        return False

    def _is_as_before(self, key: Key, got: Tensor, want: Tensor) -> bool:
        if not (self._proven and key in self._proven):
            return False
        limits = zip(closeness.distance(got, want), self._proven[key], _LEEWAY, strict=True)
        return all(now <= min(times * before, self.coarsest) for now, before, times in limits)

    def _remember(self, key: Key, got: Tensor, want: Tensor) -> None:
        if self._proven is None or not self._has_halves or not want.is_floating_point():
            return
        if max(distance := closeness.distance(got, want)) <= self.coarsest:
            self._proven[key] = distance

    def _difference(self, key: Key, got: Tensor, want: Tensor) -> str | None:
        if self._is_as_before(key, got, want):
            return None
        tol = closeness.tolerance([want.dtype, *self._tf32])
        # A gradient jumps where rounding takes a value across the kink of a ReLU or a maximum.
        jumps = key[0] == "gradient" and not self._has_halves
        is_sound = functools.partial(self._within_spread, key, got, want, [0] * jumps)
        asked: list[torch.dtype] = []

        def exact(wide: torch.dtype) -> Tensor | None:
            asked.append(wide)
            return self._value(key, Variation(wide))

        for wide in [*[torch.float32] * self._has_halves, torch.float64]:  # the cheaper one first
            wider = functools.partial(exact, wide)
            how = closeness.difference(got, want, tol, wider, self._scale, self.coarsest, is_sound)
            if asked and not how:
                self._remember(key, got, want)
            if not (how and asked):  # or else it is not about rounding
                return how
        # Of a loss, or a few values, eager's one error says little: it may just have been lucky.
        is_few = want.numel() <= _FEW and (self._has_halves or bool(self._tf32))
        if (jumps or is_few) and self._within_spread(key, got, want, range(_SHAKES)):
            return None
        if any(vary.widen and run.values for vary, run in self._runs.items()):
            return how
        return closeness.difference(got, want, max(tol, self.coarsest))

    def differences(self, want: Run, got: Run, ignore: Collection[Any] = ()) -> Iterator[Fault]:
        """How `got` departs from eager's run `want`. `ignore` holds kinds, and keys of values."""
        for key, expected in want.values.items():
            kind, name = key
            if kind in ignore or key in ignore:
                continue
            if key not in got.values:
                yield Fault(kind, f"{name} is missing")
            elif how := self._difference(key, got.values[key], expected):
                yield Fault(kind, f"{name} {how}", argument=name)
        for name, value in want.plain.items():
            if name not in got.plain:
                yield Fault("values", f"{name} is missing")
            elif got.plain[name] != value:
                message = f"{name} is {got.plain[name]!r}, in eager {value!r}"
                yield Fault("values", message, argument=name)
        yield from (fault for fault in _layouts(want, got) if fault.kind not in ignore)

    def varying(self, want: Run, again: Run) -> set[Key]:
        """What differs between two eager runs."""
        return {
            key
            for key, value in want.values.items()
            if key not in again.values
            or closeness.difference(again.values[key], value, self.coarsest)
        } | {("values", name) for name, v in want.plain.items() if again.plain.get(name) != v}


def _layouts(want: Run, got: Run) -> Iterator[Fault]:
    results = got.outputs
    for name, expected in want.outputs.items():
        if name not in results:
            continue
        eager, compiled = Layout.of(expected), Layout.of(results[name])
        if eager.size == compiled.size and not eager.agrees_with(compiled):
            message = f"{name} has other strides than in eager"
            yield Fault("strides", message, argument=name, eager=eager, compiled=compiled)
        before, after = (run.shares_with.get(name, "nothing") for run in (want, got))
        if before != after:
            message = f"{name} shares memory with {after}, in eager with {before}"
            yield Fault("aliasing", message, argument=name)
        elif want.same_as.get(name) != want.same_as.get(first := got.same_as.get(name, name)):
            # `t_` or `resize_` would change both
            message = f"{name} is the very tensor {first}, and in eager a view of it"
            yield Fault("aliasing", message, argument=name)
