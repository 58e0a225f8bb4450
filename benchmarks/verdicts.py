"""The comparison, on pairs of results whose truth is known: `make bench-verdicts`.

Exits with 1 on a false alarm, a miscompile that passes, or too few bfloat16 gradients found.
"""

from __future__ import annotations

import argparse
import collections
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

import strideguard
from strideguard.compare import rules
from strideguard.compare.compare import compare
from strideguard.compare.distance import Gap
from strideguard.compare.evidence import Proven
from strideguard.compare.runs import Key, Run
from strideguard.compare.verdict import Outcome
from strideguard.tensors.variation import PLAIN, Variation

from . import corpus
from .bfloat16 import fast_products
from .recording import Recorded
from .timing import table

SIZES, EXTENTS = (0.03, 0.1, 0.3, 1.0), ("one element", "one row", "all")
LEAST_FOUND = 0.9  # of the bfloat16 gradients that are all off by a tenth or more
_PLANTED_IN = 12  # values of each call


class Fault(NamedTuple):
    key: Key
    size: float
    extent: str

    def in_tensor(self, value: Tensor, want: Tensor) -> Tensor:
        """Returns `value`, too large where `want` has its largest element or row, or all over."""
        wrong = value.float().reshape(len(value) if value.dim() else 1, -1).clone()
        sizes = want.float().reshape(wrong.shape).abs()
        sizes = sizes.where(sizes < 1e4, 0)  # no fault is planted in a mask
        if self.extent == "one element":
            wrong.view(-1)[sizes.argmax()] *= 1 + self.size
        else:
            rows = slice(None) if self.extent == "all" else sizes.norm(dim=1).argmax()
            wrong[rows] *= 1 + self.size * (sizes[rows] > 0)
        return wrong.view(value.shape).to(value.dtype)


@dataclass
class Counting:
    """A recorded runner that counts its further runs, and may have a fault in its tested code."""

    recorded: Recorded
    fault: Fault | None = None
    runs: set[tuple[bool, Variation]] = field(default_factory=set)

    def __getattr__(self, name: str) -> object:
        return getattr(self.recorded, name)

    def eager(self, vary: Variation) -> Run:
        self.runs.add((False, vary._replace(only=None)))
        return self.recorded.eager(vary)

    def tested(self, vary: Variation) -> Run:
        self.runs.add((True, vary._replace(only=None)))
        run = self.recorded.tested(vary)
        if self.fault and (key := self.fault.key) in run.values:
            run.values[key] = self.fault.in_tensor(
                run.values[key], self.recorded.eager().values[key]
            )
        return run


def judge(runner: Counting, want: Run, got: Run, proven: Proven | None) -> Outcome:
    comparison = compare(runner, want, got, ("strides", "aliasing"), proven)  # type: ignore[arg-type]
    if comparison.faults:
        return Outcome.DIFFERENT
    return Outcome.INCONCLUSIVE if comparison.inconclusive() else Outcome.EQUAL


@dataclass
class Tally:
    outcomes: collections.Counter[Outcome] = field(default_factory=collections.Counter)
    runs: int = 0

    def add(
        self, recorded: Recorded, fault: Fault | None = None, proven: Proven | None = None
    ) -> None:
        runner, want = Counting(recorded, fault), recorded.eager()
        got = runner.tested(PLAIN)
        if fault:  # the others have been judged already
            got = Run({**want.values, fault.key: got.values[fault.key]})
        runner.runs.clear()
        self.outcomes[judge(runner, want, got, proven)] += 1
        self.runs += 1 + len(runner.runs)

    def __add__(self, other: Tally) -> Tally:
        return Tally(self.outcomes + other.outcomes, self.runs + other.runs)

    def row(self, *title: object) -> list[object]:
        calls, counts = self.outcomes.total(), self.outcomes
        different, inconclusive = counts[Outcome.DIFFERENT], counts[Outcome.INCONCLUSIVE]
        return [*title, calls, different, inconclusive, f"{self.runs / max(calls, 1):.1f}"]


def _faults(recorded: Recorded) -> Iterator[Fault]:
    """Leaves out the values that are mostly eager's own rounding, such as a gradient that is 0."""
    wider = torch.float64 if recorded.entry.dtype == "float32" else torch.float32
    want, exact = recorded.eager().values, recorded.eager(Variation(wider)).values
    gaps = {key: Gap(exact[key].to(value.dtype), value) for key, value in want.items()}
    keys = [
        k
        for k, gap in gaps.items()
        if gap.want.is_floating_point() and gap.size.rms and gap.is_near_miss
    ]
    chosen = keys[:: -(-len(keys) // _PLANTED_IN) or 1]
    return itertools.starmap(Fault, itertools.product(chosen, SIZES, EXTENTS))


def _calls(entry: corpus.Entry) -> Iterator[Recorded]:
    for call, is_backward in itertools.product(range(entry.calls), (False, True)):
        if entry.has_gradients or not is_backward:
            yield Recorded(entry, call, is_backward)


def _sound(entries: list[corpus.Entry]) -> dict[corpus.Entry, Tally]:
    """Judges each program's calls as a watch does, which remembers what they have shown."""
    tallies: dict[corpus.Entry, Tally] = collections.defaultdict(Tally)
    for entry in entries:
        proven: Proven = {}
        for recorded in _calls(entry):
            tallies[entry].add(recorded, proven=proven)
    return tallies


def _ablations(entries: list[corpus.Entry]) -> Iterator[list[object]]:
    whole = rules.RULES.copy()
    for rule in whole:
        rules.RULES[:] = [each for each in whole if each is not rule]
        yield sum(_sound(entries).values(), Tally()).row(rule.__name__)
    rules.RULES[:] = whole


def _all(tallies: dict[tuple, Tally], chosen: Callable[..., bool]) -> Tally:
    return sum((tally for key, tally in tallies.items() if chosen(*key)), Tally())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", metavar="TEXT", help="only programs named with this")
    parser.add_argument("--ablate", action="store_true", help="also leave out each rule in turn")
    options = parser.parse_args()
    strideguard.deactivate()
    entries = [entry for entry in corpus.sound() if options.k in entry.name]
    wrong = [entry for entry in corpus.miscompiled() if options.k in entry.name]
    if not entries + wrong:
        parser.error(f"-k {options.k!r} matches no program")
    sound: dict[corpus.Entry, Tally] = {}
    planted: dict[tuple, Tally] = collections.defaultdict(Tally)
    real: dict[str, Tally] = collections.defaultdict(Tally)
    with fast_products("cpu"):
        for entry in entries:
            print(entry.name, entry.dtype, file=sys.stderr, flush=True)
            sound |= _sound([entry])
            for recorded in _calls(entry) if entry.gets_faults else ():
                for fault in _faults(recorded):
                    planted[entry.dtype, fault.key[0], fault.extent, fault.size].add(
                        recorded, fault
                    )
        for entry in wrong:
            real[entry.name].add([*_calls(entry)][-1])
        ablations = [*_ablations(entries)] if options.ablate else []
    columns = "inconclusive", "eager runs for each"
    total = sum(sound.values(), Tally())
    rows = (tally.row(*entry[:2]) for entry, tally in sound.items())
    table(("sound", "dtype", "calls", "false alarms", *columns), *rows, total.row("all", ""))
    groups = dict.fromkeys(key[:3] for key in planted)
    found = {key: f"{tally.outcomes[Outcome.DIFFERENT]}" for key, tally in planted.items()}
    table(
        ("planted", "in", "extent", "of each size", *(f"found at {size:.0%}" for size in SIZES)),
        *(
            [*g, planted[(*g, 1.0)].outcomes.total(), *(found[(*g, s)] for s in SIZES)]
            for g in groups
        ),
    )
    aimed_at = _all(
        planted, lambda *key: key[:3] == ("bfloat16", "gradient", "all") and key[3] >= 0.1
    )
    table(
        ("faulty", "calls", "found", *columns),
        *(tally.row(name) for name, tally in real.items()),
        _all(planted, lambda *_: True).row("all planted"),
        aimed_at.row("bfloat16 gradients, all off by 10% or more"),
    )
    if ablations:
        table(("without the rule", "sound calls", "false alarms", *columns), *ablations)
    finds_enough = aimed_at.outcomes[Outcome.DIFFERENT] >= LEAST_FOUND * aimed_at.outcomes.total()
    misses = sum(tally.outcomes[Outcome.EQUAL] for tally in real.values())
    return int(bool(total.outcomes[Outcome.DIFFERENT] or misses or not finds_enough))


if __name__ == "__main__":
    sys.exit(main())
