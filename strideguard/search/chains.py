"""Lines for a chain of updates and copies of one square input, such as a cache.

Inductor makes such updates in place and drops such copies, each by looking at one op. What goes
wrong takes five or more of them on the same memory, which the other moves seldom line up.
"""

from __future__ import annotations

from .builder import Builder, Move, Variable
from .updates import needless_copy, overwrite, scatter, update_from_itself


def _view_or_product(b: Builder, x: Variable) -> str:
    forms = ["{0}[:]", "{0}.t()", "{0}.t().clone()", "{0}.contiguous()", "{0}.detach()"]
    return b.choice([*forms, "({0} @ {0}).tanh()"]).format(x)


def _update(b: Builder, x: Variable) -> str:
    forms = [
        "{0}[0].zero_()",
        "{0}.cumsum_(0)",
        "{0}.t().tril_()",
        "{0}[1:].copy_({0}[1:].cumsum(1))",
        "{0}.copy_(({0} @ {0}).tanh())",
        "torch._foreach_mul_([{0}], 2.0)",
        "sense_({0}, False)",
        "sense_({0}[1:], False)",
    ]
    return "do " + b.choice(forms).format(x)


def _copy_back(b: Builder, x: Variable) -> str:
    to, source = b.choice([b.variable("v0"), x]), b.like(x)
    target, value = to.values[0], source.values[0]
    # Eager has no single answer for a copy onto its own transpose.
    is_turned = target.data_ptr() == value.data_ptr() and target.stride() != value.stride()
    return f"do {to}.copy_({source}{'.clone()' if is_turned or b.random() < 0.3 else ''})"


def _weighted(b: Builder, x: Variable) -> str:
    """Backward saves the value that `x` has here."""
    return f"({x}.{b.choice(['clone', 'clone', 'sin'])}() * x1)"


CHAIN: dict[Move, int] = {
    needless_copy: 4,
    _view_or_product: 4,
    scatter: 1,
    _update: 5,
    update_from_itself: 2,
    overwrite: 1,
    _copy_back: 4,
    _weighted: 4,
}
