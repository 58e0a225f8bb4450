"""The known-failures file: faults, by op and torch version, that are not to fail a run."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch

from ..core.report import Fault

FORMAT = 1
_FIELDS = {"op", "torch", "kind", "reason"}


class KnownFailures:
    def __init__(self, path: Path | None = None) -> None:
        """Raises ValueError, with the file's name and what is wrong in it."""
        self._entries: list[dict[str, Any]] = []
        if path is not None:
            try:
                self._entries = _entries(json.loads(path.read_bytes()))
            except (OSError, ValueError) as error:
                raise ValueError(
                    f"cannot use the known-failures file {path}, so nothing was checked: {error}"
                ) from error

    def reason_for(self, fault: Fault) -> str | None:
        """Why the fault is known, or None if it is new."""
        ours = torch.__version__.partition("+")[0].split(".")
        for entry in self._entries:
            op = entry["op"].replace("::", ".")
            versions = [version.split(".") for version in _versions(entry)]
            if (
                op in (fault.op, (fault.op or "").rpartition(".")[0])
                and entry.get("kind", fault.kind) == fault.kind
                and (not versions or any(ours[: len(version)] == version for version in versions))
            ):
                return entry.get("reason") or "no reason given"
        return None


def _versions(entry: dict[str, Any]) -> Any:
    versions = entry.get("torch", [])
    return versions if isinstance(versions, list) else [versions]


def _entries(data: Any) -> list[dict[str, Any]]:
    if not isinstance(data, dict) or not isinstance(data.get("failures"), list):
        raise ValueError('it must be an object like {"format": 1, "failures": [...]}')
    if data.get("format") != FORMAT:
        raise ValueError(f"its format is {data.get('format')!r}, and this version reads {FORMAT}")
    for n, entry in enumerate(data["failures"], 1):
        if not isinstance(entry, dict) or "op" not in entry:
            raise ValueError(f'entry {n} has no "op"')
        if unknown := entry.keys() - _FIELDS:
            raise ValueError(
                f"entry {n} has the unknown field {min(unknown)!r}; "
                f"valid are {', '.join(sorted(_FIELDS))}"
            )
        texts = [*_versions(entry), *(value for key, value in entry.items() if key != "torch")]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError(
                f'entry {n} has a value that is not a string; write a version as "2.13"'
            )
    return data["failures"]
