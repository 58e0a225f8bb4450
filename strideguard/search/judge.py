"""Compiles one of the fuzzer's programs, and says how it fails."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from ..blame.trial import trial
from ..tensors.trees import tensors
from .case import Case
from .causes import EAGER_VARIES, ROUNDING, Failure, excuse_for

_MOST_COMPILES = 2  # one for the first offset, and one for any
# Layouts are settled before C++ is generated, and without vector code that compiles faster.
_QUICK = {"compile_threads": 1, "cpp.simdlen": 1}


def _contiguous(gradients: Any) -> tuple[Any, ...]:
    return tuple(None if each is None else each.contiguous() for each in gradients)


def _with_contiguous_gradients(fn: Callable[..., Any]) -> Callable[..., Any]:
    """In eager, each step of its backward is handed contiguous gradients."""

    def run(*args: Any) -> Any:
        results = fn(*args)
        if not torch.compiler.is_compiling():
            queue, seen = [tensor.grad_fn for tensor in tensors(results)], set()
            while queue:
                if (step := queue.pop()) is not None and step not in seen:
                    seen.add(step)
                    step.register_prehook(_contiguous)
                    queue += [before for before, _ in step.next_functions]
        return results

    return run


def _where(error: str) -> str:
    """The place in torch that the error names after its first line."""
    if lowering := re.search(r"target: (\S+)", error):
        return f", in the lowering of {lowering[1]}"
    guard = re.search(r"Caused by: .*:\d+ in (\w+)\)", error)
    return f", in {guard[1]}" if guard else ""


def _is_below(limit: float, failure: Failure) -> bool:
    largest = re.search(r"by up to (\S+)$", failure.message) if failure.kind == "values" else None
    return largest is not None and float(largest[1]) < limit


def _may_be_rounding(case: Case, failure: Failure) -> bool:
    """Below 1e-4, for inputs near 1, in a program that float64 inputs make all float64."""
    return _is_below(1e-4, failure) and not re.search(r"\.float\(|\.view\(torch\.", case.source())


def _explained(found: list[Failure], again: list[Failure], kind: str) -> list[Failure]:
    """If the first failure was gone at a second try, it is of this kind, and that try counts."""
    if any(failure.kind == found[0].kind for failure in again):
        return found
    return [found[0]._replace(kind=kind), *again]


class Judged(NamedTuple):
    failure: Failure | None  # the first that has no excuse, if there is one
    calls: int = 0  # how many were made
    graphs: int = 0


def judged(
    case: Case, patches: frozenset[str], device: str, ignore: Collection[str] = ()
) -> Judged:
    """Raises Unchecked if eager fails too."""
    outcomes = []

    def attempt(fn: Callable[..., Any], dtype: torch.dtype | None = None) -> list[Failure]:
        with warnings.catch_warnings(), torch.set_grad_enabled(case.grad):
            warnings.simplefilter("ignore")
            with torch._inductor.config.patch(_QUICK):
                outcome = trial(fn, case.calls(device, dtype), case.setting(patches), ignore)
        outcomes.append(outcome)
        relaid = (
            case.backend == "export" and outcome.calls_made > 1
        )  # it keeps its example's strides
        where = _where(str(outcome.error))
        found = [
            Failure(fault.kind, fault.message + where)
            for fault in outcome.differences
            if not (relaid and fault.kind == "strides")
        ]
        if case.sliced and not case.turns and outcome.graphs > _MOST_COMPILES:
            found.append(
                Failure("recompiles", f"{outcome.graphs} graphs for {outcome.calls_made} slices")
            )
        return found

    fn = case.function()
    found = attempt(fn)
    if found and found[0].kind == "gradient":
        fn = _with_contiguous_gradients(case.function())
        found = _explained(found, attempt(fn), EAGER_VARIES)
    if found and _may_be_rounding(case, found[0]):
        again = [f for f in attempt(fn, dtype=torch.float64) if not _is_below(1e-12, f)]
        found = _explained(found, again, ROUNDING)
    first = min(found, key=lambda failure: bool(excuse_for(case, failure)), default=None)
    return Judged(first, outcomes[-1 if len(found) > 1 else 0].calls_made, outcomes[0].graphs)


def failure_of(case: Case, patches: frozenset[str], device: str) -> Failure | None:
    return judged(case, patches, device).failure
