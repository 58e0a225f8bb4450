"""The fuzzer's results on disk: a line of JSON for each event, so that a run can resume."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ..process.errors import UsageError

FORMAT = 2  # the same lines as in 1, for programs from the next edition of the generator
_EDITIONS = {1: 1, 2: 2}


class Journal:
    def __init__(self, folder: Path, run: dict[str, Any]) -> None:
        """`run` says what was tested. Results for anything else are not mixed with these."""
        self.path = folder / "results.jsonl"
        self.edition = _EDITIONS[FORMAT]  # of the generator, whose seeds these are
        self.records: dict[int, dict[str, Any]] = {}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            data = self.path.read_bytes() if self.path.exists() else b""
        except OSError as error:
            raise UsageError(f"cannot keep results in {folder}: {error}") from error
        *lines, torn = data.split(b"\n")
        head = {"format": FORMAT, **run}
        for number, line in enumerate(lines, 1):
            try:
                record = json.loads(line)
                if number > 1:
                    self.records.setdefault(record["seed"], {}).update(record)
            except (ValueError, KeyError, TypeError) as error:
                raise UsageError(
                    f"line {number} of {self.path} is damaged; remove it, or give another --out"
                ) from error
            if number == 1 and any(record == {**head, "format": each} for each in _EDITIONS):
                self.edition = _EDITIONS[record["format"]]
            elif number == 1:
                raise UsageError(
                    f"{self.path} holds results for {record}, not for {head}; give another --out"
                )
        if torn and lines:  # the run was killed in the middle of a line
            with self.path.open("r+b") as file:
                file.truncate(len(data) - len(torn))
        elif torn:
            raise UsageError(f"{self.path} is not a file of results; give another --out")
        if not lines:
            self._append(head)

    def _append(self, record: dict[str, Any]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def add(self, seed: int, **fields: Any) -> None:
        self._append({"seed": seed, **fields})
        self.records.setdefault(seed, {}).update(json.loads(json.dumps(fields)), seed=seed)
