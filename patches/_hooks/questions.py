"""Lets rules answer what an op asks about a symbolic size. A rule with no answer returns None."""

from __future__ import annotations

from collections.abc import Callable

from torch.fx.experimental.sym_node import SymNode

from ...base.edit import Edit, Function, Rules

Rule = Callable[[SymNode, str, int], bool | None]  # given the file and the line that asks


def _first(rules: Rules[Rule], node: SymNode, file: str, line: int) -> bool | None:
    for _, rule in rules:
        if (answer := rule(node, file, line)) is not None:
            return answer
    return None


def _guard_bool(original: Function, self: SymNode, file: str, line: int) -> bool:
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    if (answer := _first(ASKED, self, file, line)) is not None:
        return answer
    try:
        return original(self, file, line)
    except GuardOnDataDependentSymNode:
        if (answer := _first(UNANSWERED, self, file, line)) is None:
            raise
        return answer


def _hook(edit: Edit) -> None:
    edit.wrap(SymNode, "guard_bool", _guard_bool)


ASKED = Rules[Rule](_hook)
UNANSWERED = Rules[Rule](_hook)  # torch has found that the answer depends on data
