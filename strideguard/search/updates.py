"""Moves that make tensors share memory or part with it, and that read what they write."""

from __future__ import annotations

from .builder import Builder, Variable
from .moves import move, need_own_elements


def _window(b: Builder, x: Variable) -> tuple[str, str]:
    """Two subscripts that pick as many elements."""
    skipped = ":, " * b.randrange(x.rank)
    pair = b.choice([("1:", ":-1"), (":-1", "1:"), ("2:", ":-2"), (":1", "-1:"), ("0", "1")])
    return f"[{skipped}{pair[0]}]", f"[{skipped}{pair[1]}]"


def _rows(b: Builder, x: Variable) -> str:
    """Distinct rows: eager has no single answer for two writes to one."""
    rows = f"torch.arange({x}.size(0), device={x}.device)"
    return b.choice([f"{rows}.flip(0)", f"(({rows} + 1) % {x}.size(0))"])


@move(1, since=2, updating=8)
def update_from_itself(b: Builder, x: Variable) -> str:
    need_own_elements(x)
    (to, at), dim, other = _window(b, x), b.randrange(x.rank), b.choice([x, x, b.like(x)])
    forms = [
        f"{x}{to} = {other}{at}.clone()",
        f"{x}{to} += {other}{at} * 2",
        f"{x}.sub_({other}.flip({dim}))",
        f"{x}.copy_({other}.roll(1, {dim}))",
        f"{x}.copy_({other}.transpose(0, -1).clone())",
        f"{x}.add_({other}.amax({dim}, keepdim=True))",
        f"{x}[{_rows(b, x)}] = {other}.clone()",
        f"{x}[{_rows(b, x)}[:1]] = {other}[-1:] * 2",
        f"{x}.index_add_(0, {_rows(b, x)}, {other} + 1)",
    ]
    if not b.case.grad:
        forms += [
            f"torch._foreach_add_([{x}], [{other}.flip({dim})])",
            f"rotate_({x}, {other}.clone())",
        ]
    return "do " + b.choice(forms)


@move(1, since=2, updating=6)
def overwrite(b: Builder, x: Variable) -> str:
    need_own_elements(x)
    other = b.like(x)
    forms = [
        f"{x}.copy_({other}.clone())",
        f"{x}[0:] = {other} + 0",
        f"{x}.fill_(3)",
        f"{x}.add_(1)",
    ]
    if not b.case.grad:
        forms += [f"{x}.expand(2, *{x}.shape).fill_(2)", f"{x}.expand(2, *{x}.shape)[1].mul_(3)"]
    return "do " + b.choice(forms)


@move(1, since=2, updating=5)
def scatter(b: Builder, x: Variable) -> str:
    other, dim = b.like(x), b.randrange(x.rank)
    forms = [
        f"{x}.slice_scatter({other}.narrow({dim}, 0, 1), {dim}, 1, 2)",
        f"{x}.slice_scatter({other}, {dim})",
        f"{x}.select_scatter({other}.select({dim}, 0), {dim}, 1)",
        f"{x}.diagonal_scatter({other}.diagonal().flip(-1))",
        f"{x}.index_put(({_rows(b, x)},), {other})",
        f"{x}.index_add(0, {_rows(b, x)}, {other})",
    ]
    return b.choice(forms)


@move(1, since=2, updating=6)
def needless_copy(b: Builder, x: Variable) -> str:
    forms = [
        f"{x}.clone()",
        f"{x}.clone()",
        f"({x} + torch.zeros_like({x}))",
        f"({x} * 1)",
        f"({x} ** 1)",
        f"torch.cat([{x}])",
        f"torch.cat({x}.split(1, {b.fixed_dim(x)}), {b.fixed_dim(x)})",
        f"{x}.repeat({'1, ' * x.rank})",
        f"F.pad({x}, (0, 0))",
    ]
    return b.choice(forms)


@move(0, since=2, updating=4)
def another_input(b: Builder, x: Variable) -> str:
    return b.new_input(x.shape, within=b.random() < 0.6)
