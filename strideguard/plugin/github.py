"""Faults as GitHub Actions' workflow commands, which it shows at their lines."""

from __future__ import annotations

import os
from pathlib import Path

from ..report.report import Fault

_IN_TEXT = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTY = {**_IN_TEXT, **str.maketrans({":": "%3A", ",": "%2C"})}


def are_wanted() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def annotation(fault: Fault, known: str | None) -> str:
    properties = {}
    if fault.source:
        file, _, line = fault.source.rpartition(":")
        path, root = Path(file).resolve(), Path(os.environ.get("GITHUB_WORKSPACE", "")).resolve()
        path = path.relative_to(root) if path.is_relative_to(root) else path
        properties = {"file": path.as_posix(), "line": line}
    properties["title"] = f"strideguard: {fault.op or 'compiled code'}"
    given = ",".join(f"{key}={value.translate(_IN_PROPERTY)}" for key, value in properties.items())
    level, text = ("notice", f"{fault}\n  known:     {known}") if known else ("error", str(fault))
    return f"::{level} {given}::{text.translate(_IN_TEXT)}"
