"""Turns names from the user, given in a call or in STRIDEGUARD, into a set of patches."""

from __future__ import annotations

from collections.abc import Iterable

from ..patches import ALWAYS, FAMILIES, PATCHES, SUPPORT

ON = ("1", "true", "on", "yes", "all")
OFF = ("0", "false", "off", "no")
DEFAULT = frozenset(name for name, patch in PATCHES.items() if not patch.opt_in)


def _meaning(word: str) -> frozenset[str] | None:
    word = word.strip().lower()
    if word in ON:
        return DEFAULT
    if word in FAMILIES:
        return frozenset(name for name in DEFAULT if name.startswith(f"{word}."))
    return frozenset([word]) if word in PATCHES else None


def _split(words: Iterable[str]) -> tuple[frozenset[str], str]:
    """The patches that the words name, and a complaint about the words that name none."""
    meanings = {word: _meaning(word) if isinstance(word, str) else None for word in words}
    unknown = ", ".join(repr(word) for word, found in meanings.items() if found is None)
    valid = ", ".join(["all", *FAMILIES, *PATCHES])
    chosen = frozenset(name for found in meanings.values() for name in found or ())
    return chosen, unknown and f"unknown patch name {unknown}. Valid names: {valid}"


def from_names(names: Iterable[str]) -> frozenset[str]:
    chosen, complaint = _split(names)
    if complaint:
        raise ValueError(complaint)
    return chosen


def from_variable(value: str) -> tuple[frozenset[str], str]:
    """What a value of STRIDEGUARD selects once the package is imported, and any complaint."""
    if value.strip().lower() in OFF:
        return frozenset(), ""
    return _split([word.strip() for word in value.split(",") if word.strip()] or ["all"])


def needs(name: str) -> tuple[str, ...]:
    """What has to be in place for `name` to be applied."""
    if name in SUPPORT:
        return SUPPORT[name].requires
    return (*ALWAYS, *PATCHES[name].requires)


def with_needs(names: Iterable[str]) -> frozenset[str]:
    found = set(names)
    queue = list(found)
    while queue:
        fresh = set(needs(queue.pop())) - found
        found |= fresh
        queue += fresh
    return frozenset(found)
