"""The known-failures file: faults, by op and torch version, that are not to fail a run."""

from __future__ import annotations

import json
import operator
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..core.report import KINDS, Fault

FORMAT = 1
_FIELDS = {"op", "torch", "kind", "reason"}
_VERSION = r"v?(\d+(?:\.\d+){0,2})(?:\.[*x]|(?:\.?(?:dev|rc|a|b)\d+)?(?:\+[\w.]+)?)"
_SIGNS: dict[str, Callable[[Any, Any], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
}


class _Entry(NamedTuple):
    op: str
    kind: str | None
    for_this_torch: bool
    reason: str

    def matches(self, fault: Fault) -> bool:
        """The op may be named without its overload, or by its bare name."""
        parts = (fault.op or "").lower().split(".")
        names = ".".join(parts), ".".join(parts[:-1]), *parts[1:2]
        return self.op in names and self.kind in (None, fault.kind) and self.for_this_torch


class KnownFailures:
    def __init__(self, path: Path | None = None) -> None:
        """Raises ValueError, with the file's name and what is wrong in it."""
        self._entries: list[_Entry] = []
        if path is not None:
            try:
                self._entries = _entries(json.loads(path.read_bytes()))
            except (OSError, ValueError) as error:
                raise ValueError(
                    f"cannot use the known-failures file {path}, so nothing was checked: {error}"
                ) from error

    def reason_for(self, fault: Fault) -> str | None:
        """Why the fault is known, or None if it is new."""
        return next((entry.reason for entry in self._entries if entry.matches(fault)), None)


def _holds(sign: str, version: str) -> bool:
    """Only as many numbers count as are given, so that 2.13.1 is "2.13" and "<=2.13"."""
    given = [int(number) for number in version.split(".")]
    ours = [int(number) for number in re.findall(r"\d+", torch.__version__)[: len(given)]]
    return _SIGNS[sign](ours, given)


def _is_this_torch(text: str) -> bool:
    """Of what commas part, one plain version or span must hold, and all comparisons."""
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


def _entry(fields: dict[str, Any]) -> _Entry:
    """The message of its ValueError goes on from "has"."""
    if unknown := fields.keys() - _FIELDS:
        valid = ", ".join(sorted(_FIELDS))
        raise ValueError(f"the unknown field {min(unknown)!r}; valid are {valid}")
    versions = fields.get("torch", [])
    versions = versions if isinstance(versions, list) else [versions]
    texts = [*versions, *(value for key, value in fields.items() if key != "torch")]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError('a value that is not a string; write a version as "2.13"')
    op = re.sub(r"\s*(::|\.)\s*", ".", fields["op"].strip().lower()).removeprefix("torch.ops.")
    if not re.fullmatch(r"[\w<>]+(\.[\w<>]+)*", op) or op.startswith("torch."):
        raise ValueError(f'the op {fields["op"]!r}; name one op as a report does: "mylib::scale"')
    kind = fields["kind"].strip().lower() if "kind" in fields else None
    if kind not in (None, *KINDS):
        raise ValueError(f"the kind {fields['kind']!r}; valid are {', '.join(KINDS)}")
    holds = list(map(_is_this_torch, versions))
    if sum(bool(re.match(r"\s*(?:[<>]|!=)[^,]*$", text)) for text in versions) > 1:
        raise ValueError(f'the versions {versions}; write one range as "{",".join(versions)}"')
    return _Entry(op, kind, any(holds or [True]), fields.get("reason") or "no reason given")


def _entries(data: Any) -> list[_Entry]:
    if not isinstance(data, dict) or not isinstance(data.get("failures"), list):
        raise ValueError('it must be an object like {"format": 1, "failures": [...]}')
    if data.get("format") != FORMAT:
        raise ValueError(f"its format is {data.get('format')!r}, and this version reads {FORMAT}")
    entries = []
    for n, fields in enumerate(data["failures"], 1):
        if not isinstance(fields, dict) or "op" not in fields:
            raise ValueError(f'entry {n} has no "op"')
        try:
            entries.append(_entry(fields))
        except ValueError as error:
            raise ValueError(f"entry {n} has {error}") from None
    return entries
