"""Makes a failing program as small as it can be while it still fails."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from .case import Case, Input


def _words(text: str) -> list[str]:
    return re.findall(r"\b(?:[xv]\d+|keep|flag)\b", text)


def _defined(line: str) -> str | None:
    match = re.match(r"(v\d+) = ", line)
    return match[1] if match else None


def _tidy(case: Case) -> Case:
    """Without the lines and inputs that neither an output nor an update needs."""
    needed = set(case.outputs)
    lines: list[str] = []
    for line in reversed(case.lines):
        if _defined(line) in (*needed, None):
            needed.update(_words(line))
            lines.insert(0, line)
    needed.update(each.within for each in case.inputs if each.name in needed)
    inputs = tuple(each for each in case.inputs if each.name in needed)
    return dataclasses.replace(
        case, inputs=inputs, lines=tuple(lines), outputs=tuple(dict.fromkeys(case.outputs))
    )


def _simpler(case: Case) -> Iterator[Case]:
    def change(**parts: Any) -> Case:
        return _tidy(dataclasses.replace(case, **parts))

    for output in case.outputs if len(case.outputs) > 1 else ():
        yield change(outputs=(output,))
    for n, line in reversed(list(enumerate(case.lines))):
        rest, name = case.lines[:n] + case.lines[n + 1 :], _defined(line)
        if name is None:
            yield change(lines=rest)
        else:  # what used the line's result uses its first operand
            operand = next(word for word in _words(line)[1:] if word != "flag")
            bypass = functools.partial(re.sub, rf"\b{name}\b", operand)
            yield change(lines=tuple(map(bypass, rest)), outputs=tuple(map(bypass, case.outputs)))
    for n in reversed(range(len(case.turns))) if len(case.turns) > 1 else ():
        yield change(turns=case.turns[:n] + case.turns[n + 1 :])
    if case.grad:
        yield change(grad=False)
    if case.sliced:
        yield change(sliced=False)
    if case.caller:
        yield change(caller=False)
    if case.dtype != "float32":
        yield change(dtype="float32")
    if case.padding:
        yield change(padding=False)
    if case.sizes == "dynamic":
        yield change(sizes="static")
    for each in case.inputs:
        if each != (plain := Input(each.name, each.shape)):
            yield change(inputs=tuple(plain if other is each else other for other in case.inputs))


def shrink(case: Case, fails: Callable[[Case], bool]) -> Case:
    """Greedily, and with each candidate tried once: a try costs a compile."""
    tried = {case}
    while True:
        for candidate in _simpler(case):
            if candidate not in tried and candidate.lines:
                tried.add(candidate)
                if fails(candidate):
                    case = candidate
                    break
        else:
            return case
