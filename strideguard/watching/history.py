"""What a graph's calls have shown, and the search for the cause of each fault."""

from __future__ import annotations

from ..blame import diagnosis
from ..blame.bisection import Blamed
from ..blame.diagnosis import Diagnosis, Recompiled, Result
from ..compare.evidence import Proven
from ..process import ranks
from ..replay.graph import Reference
from ..replay.graph_info import GraphInfo
from ..report.report import Fault, Report
from .session import Session

_LEAST_WAIT = 60  # seconds for a recompile, or as long as two of the graph's own compiles
_NOT_SHOWN = "a fresh compile does not show the fault, which may depend on the calls before"


class History:
    def __init__(self, info: GraphInfo, is_of_a_repair: bool = False) -> None:
        """A repair draws eager's random numbers, and its faults are nobody's concern but ours."""
        self.info, self.subject = info, f"the graph at {info.where}"
        self.is_of_a_repair = is_of_a_repair
        # Whether compiled code draws random numbers as `RngReplay` does, or by ATen's kernels. The
        # likelier answer comes first.
        self.guesses = [False] if info.draws_as_eager or is_of_a_repair else [True, False]
        self.faults: dict[str, Fault] = {}  # by kind
        self.proven: Proven = {}
        self.overflows = 0  # the calls whose checks showed nothing for that reason
        self.is_wrong = self.had_backward = False
        self.compile_seconds = 0.0
        self.guilty: Blamed | None = None
        # What a deterministic recompile has shown, or why it has shown nothing.
        self.recompiled: Recompiled | str | None = "it is a repair" if is_of_a_repair else None
        self._diagnoses: list[Diagnosis] = []

    def _report(self, fault: Fault) -> Report:
        return Report(self.subject, [self.faults[fault.kind]], ["a call of the program's"])

    def _tell(self, session: Session, fault: Fault) -> bool:
        """Returns whether this is the first rank to tell it."""
        fault.source = self.info.source_of(fault.argument)
        fault.seen_with = list(filter(None, [ranks.name()]))
        self.faults[fault.kind], self.is_wrong = fault, True
        if self.is_of_a_repair:
            return False
        is_first = session.announce(self.subject, fault)
        session.keep(self._report(fault))
        return is_first

    def found(self, session: Session, fault: Fault, reference: Reference) -> Report:
        """Tells a fault that is new to the graph, and only then has its cause looked for."""
        if fault.kind not in self.faults:
            is_first = self._tell(session, fault)
            if not self.is_of_a_repair and (is_first or not session.only_warns):
                _Search(self, session, fault, is_first).start(reference, self._diagnoses)
        for each in self._diagnoses if session.waits else ():
            each.wait(ranks.patience())
        if not self.is_of_a_repair:
            session.keep(self._report(fault))
        return self._report(fault)

    def settle(self, session: Session, doubt: Fault, reference: Reference) -> Recompiled | str:
        """Has the graph recompiled, to tell a difference from other random numbers.

        The job waits for that only if it would act on a fault, and then only so long.
        """
        if self.recompiled is None:
            self.recompiled = "it has not ended yet"
            session.say(
                f"{self.subject} differs from eager, perhaps only in its random numbers; "
                "it is recompiled deterministically, beside the job, to find out"
            )
            search = _Search(self, session, doubt, is_first=None).start(reference, self._diagnoses)
            if session.sweeps or not session.only_warns:
                least = diagnosis.SECONDS if session.sweeps else _LEAST_WAIT
                most = max(least, 2 * self.compile_seconds)
                search.wait(min(most, ranks.patience()), for_all=False)
        return self.recompiled


class _Search:
    """Hears from one diagnosis, mostly on its thread. `is_first` is None until there is a fault."""

    def __init__(
        self, history: History, session: Session, fault: Fault, is_first: bool | None
    ) -> None:
        self._history, self._session, self._fault = history, session, fault
        self._is_first, self._is_blamed = is_first, False

    def start(self, reference: Reference, others: list[Diagnosis]) -> Diagnosis:
        session, is_in_doubt = self._session, self._is_first is None
        self._say_it_begins()
        found = Diagnosis(self._fault, is_in_doubt, self._on_result, self._on_end)
        others.append(found)
        session.diagnoses.append(found)
        waits = session.sweeps if is_in_doubt else session.waits
        now = waits and ranks.patience() >= diagnosis.SECONDS
        found.start(self._history.info, reference, session.interpret, now)
        return found

    def _say(self, text: str) -> None:
        if self._is_first:
            self._session.say(text)

    def _say_it_begins(self) -> None:
        self._say(f"looking for the guilty op, which takes compiles: at most {diagnosis.SECONDS} s")

    def _on_result(self, result: Result) -> None:
        history = self._history
        if isinstance(result, Recompiled):
            if result.differences:
                self._fault = diagnosis.as_recompiled(self._fault, result)
                self._is_first = history._tell(self._session, self._fault)
                self._say_it_begins()
            history.recompiled = result
            return
        if not self._is_blamed:
            self._say(f"the guilty op is {result.fault.op}, at {result.fault.source}")
        vars(self._fault).update(vars(result.fault), seen_with=self._fault.seen_with)
        history.guilty, self._is_blamed = result, True

    def _on_end(self, obstacle: str) -> None:
        if self._is_blamed:
            self._say(
                f"{self._fault}" + (f"\n  no patch was found: {obstacle}" if obstacle else "")
            )
            self._session.hand_in()
        elif self._is_first is not None:
            self._say(f"no op was found: {obstacle or _NOT_SHOWN}")
        elif obstacle:
            self._history.recompiled = obstacle
