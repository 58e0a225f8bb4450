"""Keeps a check out of the user's compiled functions, and out of their limits on recompiles."""

from __future__ import annotations

import collections
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._dynamo import convert_frame, eval_frame, pgo
from torch._dynamo.mutation_guard import GenerationTracker

from ..base.edit import Edit, Function

# These compile their bodies in eager too, and need that.
_OWN_COMPILES = (
    "torch._higher_order_ops.",
    "torch.nn.attention.",
    "torch.export.",
    "torch._export.",
)


def _entries() -> dict[int, tuple[Any, int]]:
    """Returns each function that Dynamo has seen, with the number of its compiled forms."""
    seen = filter(None, (ref() for ref in convert_frame.input_codes.seen))
    return {id(code): (code, len(eval_frame._debug_get_cache_entry_list(code))) for code in seen}


@contextmanager
def dynamo_kept() -> Iterator[None]:
    """Forget what Dynamo compiles in the block, and which sizes it has seen change.

    A function's compiled forms go only together, so one that had some before compiles again.
    Its count of calls is kept too: to CUDA graphs a new call ends the step, and frees its results.
    """
    before, sizes_seen, calls = _entries(), pgo._CODE_STATE, GenerationTracker.generation
    pgo._CODE_STATE = collections.defaultdict(pgo.CodeState)
    try:
        yield
    finally:
        pgo._CODE_STATE, GenerationTracker.generation = sizes_seen, calls
        for key, (code, count) in _entries().items():
            if count > before.get(key, (code, 0))[1]:
                eval_frame.reset_code(code)


def _is_called_by_torch() -> bool:
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__") in (__name__, Edit.__module__, eval_frame.__name__):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith(_OWN_COMPILES)


@contextmanager
def really_eager() -> Iterator[None]:
    """Runs what the user has compiled eagerly too, on this thread. A stance would reach all."""
    thread = threading.get_ident()

    def callback(original: Function, given: Any, /) -> Any:
        is_users = given and threading.get_ident() == thread and not _is_called_by_torch()
        return None if is_users else original(given)

    edit = Edit()
    edit.wrap(eval_frame, "_callback_from_stance", callback)
    # While a count is running, `fullgraph=True` does not complain that nothing was compiled.
    count = getattr(eval_frame, "set_fullgraph_compiled_frame_count", lambda _: None)
    before = count(0)
    try:
        with edit, dynamo_kept():
            yield
    finally:
        count(before)
