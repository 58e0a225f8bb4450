"""The known-failures file: faults, by op and torch version, that are not to fail a run."""

from __future__ import annotations

import json
import operator
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .report import KINDS, Fault

FORMAT = 2  # format 1 has neither "argument" nor "contiguous"
_FIELDS = {"op", "torch", "kind", "argument", "reason"}
_OP = r"(?!torch\.)[\w<>]+(\.[\w<>]+)*"
_VERSION = r"v?(\d+(?:\.\d+){0,2})(?:\.[*x]|(?:\.?(?:dev|rc|a|b)\d+)?(?:\+[\w.]+)?)"
_SIGNS: dict[str, Callable[[Any, Any], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
}


class Entry(NamedTuple):
    op: str
    kind: str | None
    argument: str | None
    for_this_torch: bool
    reason: str
    label: str  # its place in the file, and what it names

    def is_of(self, op: str | None) -> bool:
        """Whether it names the op.

        The op may be named without its overload, or by its bare name.
        """
        parts = (op or "").lower().split(".")
        names = ".".join(parts), ".".join(parts[:-1]), *parts[1:2]
        return self.for_this_torch and self.op in names

    def names(self, argument: str | None) -> bool:
        """Whether it names the argument. A list of tensors may be named as a whole."""
        name = (argument or "").lower()
        return self.argument in (None, name, name.rpartition("[")[0])

    def matches(self, fault: Fault) -> bool:
        """Whether it covers the fault.

        An op that only passes its layouts on to a faulty one needs no entry of its own.
        """
        if self.is_of(fault.via) and self.kind != "fake":
            return True
        is_named = self.is_of(fault.op) and self.names(fault.argument)
        return is_named and self.kind in (None, fault.kind)


class KnownFailures:
    def __init__(self, path: Path | None = None) -> None:
        """Raises ValueError, with the file's name and what is wrong in it."""
        self._data: dict[str, Any] = {"format": FORMAT, "failures": []}
        try:
            self._data = self._data if path is None else json.loads(path.read_bytes())
            self.failures, self.contiguous = _entries(self._data)
        except (OSError, ValueError) as error:
            raise ValueError(
                f"cannot use the known-failures file {path}, so nothing was checked: {error}"
            ) from error

    def reason_for(self, fault: Fault) -> str | None:
        """Returns why the fault is known, or None if it is new."""
        return next((entry.reason for entry in self.failures if entry.matches(fault)), None)

    def spares(self, op: str, argument: str) -> bool:
        """Whether the argument is declared to be contiguous."""
        return any(entry.is_of(op) and entry.names(argument) for entry in self.contiguous)

    def add(self, faults: Iterable[Fault]) -> None:
        """Adds an entry for each that is new and has an op."""
        for fault in faults:
            if fault.op and re.fullmatch(_OP, fault.op) and not self.reason_for(fault):
                named = {"op": fault.op, "kind": fault.kind, "argument": fault.argument}
                fields = {key: value for key, value in named.items() if value}
                self._data["failures"].append({**fields, "reason": fault.message})
                self.failures, _ = _entries(self._data)

    def write(self, path: Path) -> None:
        text = json.dumps({**self._data, "format": FORMAT}, indent=2, ensure_ascii=False)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n", encoding="utf-8")


def _holds(sign: str, version: str) -> bool:
    """Compares torch's version with this one.

    Only as many numbers count as are given, so that 2.13.1 is "2.13" and "<=2.13".
    """
    given = [int(number) for number in version.split(".")]
    ours = [int(number) for number in re.findall(r"\d+", torch.__version__)[: len(given)]]
    return _SIGNS[sign](ours, given)


def _is_this_torch(text: str) -> bool:
    """Whether the text names this torch.

    Of what commas part, one plain version or span must hold, and all comparisons.
    """
    choices, limits = [], []
    for part in text.lower().strip().removeprefix("torch").split(","):
        if span := re.fullmatch(rf"\s*{_VERSION}\s*(?:-|\u2013|\.\.|to)\s*{_VERSION}\s*", part):
            choices.append(_holds(">=", span[1]) and _holds("<=", span[2]))
        elif onward := re.fullmatch(rf"\s*{_VERSION}\+\s*", part):
            choices.append(_holds(">=", onward[1]))
        elif plain := re.fullmatch(rf"\s*(?:==)?\s*{_VERSION}\s*", part):
            choices.append(_holds("==", plain[1]))
        elif limit := re.fullmatch(rf"\s*({'|'.join(_SIGNS)})\s*{_VERSION}\s*", part):
            limits.append(_holds(limit[1], limit[2]))
        else:
            raise ValueError(f'the version {text!r}; write "2.13", "2.11-2.13" or ">=2.11,<2.14"')
    return all(limits) and any(choices or [True])


def _entry(fields: dict[str, Any], place: str) -> Entry:
    """Parses one entry. The message of its ValueError goes on from "has"."""
    if unknown := fields.keys() - _FIELDS:
        valid = ", ".join(sorted(_FIELDS))
        raise ValueError(f"the unknown field {min(unknown)!r}; valid are {valid}")
    versions = fields.get("torch", [])
    versions = versions if isinstance(versions, list) else [versions]
    texts = [*versions, *(value for key, value in fields.items() if key != "torch")]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError('a value that is not a string; write a version as "2.13"')
    op = re.sub(r"\s*(::|\.)\s*", ".", fields["op"].strip().lower()).removeprefix("torch.ops.")
    if not re.fullmatch(_OP, op):
        raise ValueError(f'the op {fields["op"]!r}; name one op as a report does: "mylib::scale"')
    kind = fields["kind"].strip().lower() if "kind" in fields else None
    if kind not in (None, *KINDS):
        raise ValueError(f"the kind {fields['kind']!r}; valid are {', '.join(KINDS)}")
    holds = list(map(_is_this_torch, versions))
    if sum(bool(re.match(r"\s*(?:[<>]|!=)[^,]*$", text)) for text in versions) > 1:
        raise ValueError(f'the versions {versions}; write one range as "{",".join(versions)}"')
    argument = " ".join(fields["argument"].lower().split()) if "argument" in fields else None
    if argument == "":
        raise ValueError('an empty "argument"; leave the field out to mean any')
    label = ", ".join(fields[key].strip() for key in ("op", "kind", "argument") if key in fields)
    reason = fields.get("reason") or "no reason given"
    return Entry(op, kind, argument, any(holds or [True]), reason, f"{place} ({label})")


def _listed(items: Any, title: str, *needed: str) -> list[Entry]:
    entries = []
    for n, fields in enumerate(items, 1):
        for key in needed:
            if not isinstance(fields, dict) or key not in fields:
                raise ValueError(f'{title} {n} has no "{key}"')
        try:
            entries.append(_entry(fields, f"{title} {n}"))
        except ValueError as error:
            raise ValueError(f"{title} {n} has {error}") from None
    return entries


def _entries(data: Any) -> tuple[list[Entry], list[Entry]]:
    if not isinstance(data, dict) or not isinstance(data.get("failures"), list):
        raise ValueError('it must be an object like {"format": 2, "failures": [...]}')
    if data.get("format") not in (1, FORMAT):
        raise ValueError(f"its format is {data.get('format')!r}, and this version reads 1 and 2")
    if not isinstance(declared := data.get("contiguous", []), list):
        raise ValueError('"contiguous" must be a list like [{"op": ..., "argument": ...}]')
    failures = _listed(data["failures"], "entry", "op")
    return failures, _listed(declared, "contiguous entry", "op")
