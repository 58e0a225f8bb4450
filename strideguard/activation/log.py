"""STRIDEGUARD_LOG, which sends the logger `strideguard` to standard error."""

from __future__ import annotations

from .selection import OFF, ON


def from_variable(value: str) -> str:
    """Switch the log on if the value asks for it, and return any complaint about the value."""
    word = value.strip().lower()
    if word in ("", *OFF):
        return ""
    if word not in ON:
        return f"STRIDEGUARD_LOG is {value!r}. Valid values: {', '.join((*ON, *OFF))}"
    import logging

    handler, log = logging.StreamHandler(), logging.getLogger("strideguard")
    handler.setFormatter(logging.Formatter("strideguard: %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False  # or a handler of the program's would print each line again
    return ""
