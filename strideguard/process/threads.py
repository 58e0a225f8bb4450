"""The other threads of this process."""

from __future__ import annotations

import threading

THREAD = "strideguard"  # the name of each of ours
# Their threads only show progress, or wait for worker processes.
_IDLE = ("tqdm.", "torch._inductor.compile_worker.")


def _runs_the_program(thread: threading.Thread) -> bool:
    module = getattr(getattr(thread, "_target", None), "__module__", type(thread).__module__)
    return thread.name != THREAD and not str(module).startswith(_IDLE)


def is_alone() -> bool:
    """Whether no other thread is there that could compile, or run a model."""
    others = set(threading.enumerate()) - {threading.current_thread()}
    return not any(map(_runs_the_program, others))
