"""Errors that are about the check or the command, not about the program."""

# In the notes of what was not checked.
BROKEN = "the check itself failed"
REFUSES = "refuses this layout"


class Unchecked(Exception):
    """A limit of the check was met, which says nothing about the program either way."""


class UsageError(Exception):
    """The command cannot do what it was asked; the message says why."""


class OutOfTime(Exception):
    """The time that a search for a fault's cause was given is over."""
