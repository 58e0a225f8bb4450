"""The region of `torch.utils.checkpoint` that a call is in. Backward runs it again, and expects it
to save the same tensors, so a graph has to run there in the form that it had in forward.
"""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

from ..replay.graph import saved_tensors_hooks


class Region(NamedTuple):
    frame: Any  # torch's record of it, which both runs share
    is_recompute: bool
    saved: int  # tensors, so far

    @classmethod
    def current(cls) -> Region | None:
        hooks = saved_tensors_hooks()
        pack = inspect.unwrap(hooks[0]) if hooks else None
        if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
            return None
        held = inspect.getclosurevars(pack).nonlocals  # type: ignore[arg-type]
        if "target_frame_ref" in held:
            return cls(held["target_frame_ref"](), True, 0)
        frame = held.get("frame")
        return frame and cls(frame, False, len(frame.weak_holders))

    def forget_since(self) -> None:
        """Forgets the tensors that have been saved since this was made."""
        del self.frame.weak_holders[self.saved :]
        del self.frame.x_metadatas[self.saved :]
