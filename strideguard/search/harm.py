"""The search for harm: what stock torch gets right over many calls must stay right when patched.

Its programs are the fuzzer's, but from call to call the batch changes, down to one row or none,
the inputs move through their storages, and they overlap in another way or not at all. Some
are chains of updates of one slice.
"""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Collection

import torch

from ..blame.trial import OF_RESULTS
from ..process.errors import Unchecked
from ..process.isolate import Died, isolated, stage
from . import updates
from .builder import Builder, Variable
from .case import MASKED, Case, Input, Turn
from .causes import Failure
from .chains import CHAIN
from .findings import SIDES
from .judge import Judged, judged
from .moves import MOVES, UPDATING, need_own_elements

CALLS = 8
_CHAIN_EVERY = 5  # seeds
MORE_COMPILES = 4  # than on stock torch: one for offsets that change, and three for overlaps
_EDITION = 2  # of the moves. Stored results name programs by their seed


def _unseen_update(b: Builder, x: Variable) -> str:
    need_own_elements(x)
    forms = ["with torch.no_grad(): {}.add_({} * 2)", "{}.data.lerp_({}.data.cos(), 0.5)"]
    return "do " + b.choice(forms).format(x, b.like(x))


class _ChangingCalls(Builder):
    def _choose_the_rest(self) -> None:
        self.updates = self.random() < 0.6
        self.moves = {
            **(UPDATING if self.updates else MOVES[_EDITION]),
            updates.another_input: 14 if self.updates else 2,
            _unseen_update: 3 if self.updates else 1,
        }
        sizes, moving = self.case.sizes, self.random() < 0.5
        backend = self.choice(["inductor"] * 24 + ["aot_eager"] * 14 + ["eager", "export"])
        plain = backend != "export"
        batches = [self.choice([4, 5]), *self.sample([0, 1, 2, 3, 6, 7], self.choice([0, 1, 1, 2]))]
        if sizes == "unbacked":
            batches += self.sample([0, 1, 2, 3, 6, MASKED], 2)
        turns = [
            self._turn(batches[:1] if n == 0 else batches, moving and plain) for n in range(CALLS)
        ]
        self.case = dataclasses.replace(
            self.case,
            grad=self.case.grad and plain,
            backend=backend,
            sliced=moving and plain,
            turns=tuple(turns),
        )

    def _turn(self, batches: list[int], moving: bool) -> Turn:
        start = self.randrange(24) if moving else None
        shift = (start or 0) + self.randrange(8) if self.random() < 0.7 else None
        return Turn(self.choice(batches), self.random() < 0.5, start, shift, self.random() < 0.3)

    @property
    def _may_overlap(self) -> bool:
        return self.case.backend != "export"

    def _picking(self, x: str, dim: int) -> str:
        rest = f"{x}.narrow({dim}, 0, {MASKED} - keep.sum().item())"
        kept = f"{x}[{':, ' * dim}keep]"
        forms = [kept] * 3 + [rest, f"{rest} * 2"]
        if len(self.case.inputs[0].shape) <= 3:  # all pairs, whose strides depend on the data too
            forms += [f"{kept}; v0 = v0.unsqueeze({dim}) - v0.unsqueeze({dim + 1}) * 2"] * 4
        return "v0 = " + self.choice(forms)


class _Chain(_ChangingCalls):
    _lines, _last = (6, 10), 0.2

    def _choose_the_rest(self) -> None:
        self.moves = CHAIN
        self.case = Case(
            grad=self.random() < 0.5,
            backend=self.choice(["inductor", "inductor", "aot_eager"]),
            sliced=True,
            turns=tuple(self._turn([4], moving=True) for _ in range(CALLS)),
        )

    def _start(self) -> None:
        layout = self.choice(["contiguous", "permuted", "stepped", "padded"])
        inputs = Input("x0", (4, 4), layout, buffer=True), Input("x1", (4, 4))
        self._with(inputs=inputs, lines=("v0 = x0",))
        self.names.append("v0")
        self._run()

    def _backward(self, sums: list[torch.Tensor]) -> None:
        super()._backward([each for each in sums if each.requires_grad])


def with_changing_calls(seed: int) -> Case:
    with warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")
        builder = _ChangingCalls if seed % _CHAIN_EVERY else _Chain
        return builder(seed, MOVES[_EDITION], UPDATING).build()


def _on_stock(device: str, ignore: Collection[str], case: Case) -> Judged:
    try:
        return judged(case, SIDES["stock"], device, ignore)
    except Unchecked as why:
        return Judged(Failure("unchecked", str(why)))


def against_stock(case: Case, device: str, seconds: float) -> dict[str, Failure | None]:
    """Stock torch is given the calls up to the one that fails, and is held to no more than that."""
    failure, calls, graphs = judged(case, SIDES["patched"], device)
    if not failure and graphs <= 1 + MORE_COMPILES:
        return {"patched": None}
    ignore = [kind for kind in OF_RESULTS if not failure or kind != failure.kind]
    stage("on stock torch", 2 * seconds)
    work = functools.partial(_on_stock, device, ignore)
    _, stock = next(isolated(work, [dataclasses.replace(case, turns=case.turns[:calls])], seconds))
    stock = Judged(Failure.of_death(stock)) if isinstance(stock, Died) else stock
    if failure:
        return {"patched": failure, "stock": stock.failure}
    if not stock.failure and graphs > stock.graphs + MORE_COMPILES:
        message = f"{graphs} graphs, and {stock.graphs} on stock torch"
        return {"patched": Failure("recompiles", message), "stock": None}
    return {"patched": None}
