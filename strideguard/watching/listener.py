"""Takes what the interceptors of graphs see to the session that is in force."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.fx import GraphModule

from ..graphs.backend import Backend
from ..intercept.graphs import Code, Interposer
from ..process.busy import is_checking
from ..report.reasons import Reason
from .session import SESSIONS, guarding


class _Listener:
    guarding = staticmethod(guarding)

    def is_listening(self) -> bool:
        return bool(SESSIONS) and not is_checking()

    def graph(
        self, gm: GraphModule, backend: Backend, sources: Mapping[Any, Any]
    ) -> Interposer | None:
        from ..replay.graph_info import GraphInfo
        from .fallback import REPAIR
        from .graph_calls import WatchedGraph

        if not self.is_listening() or backend.is_eager or backend.name == REPAIR:
            return None
        info = GraphInfo(gm, backend, sources)
        return WatchedGraph(info) if info.devices else None  # or else it only switches modes

    def frame(self, graph: Interposer, where: str, obstacle: str | None) -> Code | None:
        from .frame_check import FrameCheck
        from .graph_calls import WatchedGraph

        if SESSIONS[-1].sweeps:  # of a test suite, where `check` does that
            return None
        assert isinstance(graph, WatchedGraph)
        check = FrameCheck(graph, where)
        if obstacle := obstacle or check.obstacle:
            SESSIONS[-1].skip(Reason.UNSUPPORTED, check.subject, obstacle)
            return None
        return check.begin()

    def compiled_autograd(self) -> None:
        """Takes our hooks off. That graph is checked like any other."""
        from .gradients import detach_all

        detach_all()

    def unseen(self, subject: str, why: str) -> None:
        if self.is_listening():
            SESSIONS[-1].skip(Reason.UNSUPPORTED, subject, why)


LISTENER = _Listener()
