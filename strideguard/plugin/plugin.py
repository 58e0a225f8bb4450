"""What `pytest --strideguard` does, once it has been asked for."""

from __future__ import annotations

import dataclasses
import importlib
import warnings
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from ..process import budget
from ..process.errors import limit_behind
from ..process.torch_errors import brief, names_a_device
from ..report.findings import Options
from ..report.known import KnownFailures
from ..report.report import Fault, count
from ..report.summary import Summary
from ..tensors.limits import cannot_interpret
from ..watching import monitor, wrapper_calls
from ..watching.session import Session
from . import defined, github

_NUMBERS = {"op_calls": int, "compiled_calls": int, "timeout": float, "budget": float}
_BUDGET = 20.0
_MOST_GAPS = 20


def _import_the_interpreter() -> None:
    with warnings.catch_warnings():  # Inductor's, which a suite may have made errors
        warnings.simplefilter("ignore")
        importlib.import_module("..triton.interpreter", __package__)


def emulate_cuda(config: pytest.Config) -> None:
    if problem := cannot_interpret():
        raise pytest.UsageError(f"strideguard: {problem}")
    stack = ExitStack()
    config.add_cleanup(stack.close)
    _import_the_interpreter()
    from ..triton.cuda import emulating

    stack.enter_context(emulating())


def _is_on(config: pytest.Config, name: str) -> bool:
    return bool(config.getoption(f"strideguard_{name}") or config.getini(f"strideguard_{name}"))


def _path(config: pytest.Config, name: str) -> Path | None:
    """Returns a file option.

    A flag's path counts from where pytest was started, and an ini option's from the ini file.
    """
    if given := config.getoption(f"strideguard_{name}"):
        return config.invocation_params.dir / given
    given = config.getini(f"strideguard_{name}")
    return (config.inipath.parent if config.inipath else config.rootpath) / given if given else None


def _options(config: pytest.Config) -> Options:
    given: dict[str, Any] = {"budget": _BUDGET} if _is_on(config, "emulate_cuda") else {}
    given["int32"] = _is_on(config, "int32")
    for name, number in _NUMBERS.items():
        if text := config.getini(f"strideguard_{name}"):
            try:
                given[name] = number(text)
            except ValueError:
                raise ValueError(f"strideguard_{name} must be a number, not {text!r}") from None
    names = [
        name for word in config.getini("strideguard_layouts") for name in word.split(",") if name
    ]
    return Options(layouts="all" if names in ([], ["all"]) else tuple(names), **given)


def _why_not_here(error: BaseException, emulated: bool) -> str | None:
    """Returns why the test could not run here, if that is what its error says."""
    if limit := limit_behind(error):
        return str(limit)
    return f"it needs a real GPU: {brief(error)}" if emulated and names_a_device(error) else None


def _is_whole(session: pytest.Session) -> bool:
    """Whether all tests of the chosen files have run, so that a fault that is there was met."""
    config = session.config
    options = (getattr(config.option, name, None) for name in ("keyword", "lf", "collectonly"))
    narrowed = any(options) or any("::" in arg for arg in config.args)
    stopped = session.shouldstop or session.shouldfail or session.exitstatus not in (0, 1)
    return not (narrowed or stopped)


class Plugin:
    def __init__(self, config: pytest.Config) -> None:
        emulated = _is_on(config, "emulate_cuda")
        interpret = emulated or _is_on(config, "interpret")
        written = config.getoption("strideguard_write_known")
        self.known_path = written and config.invocation_params.dir / written
        try:
            self.options = _options(config)
            goes_on = self.known_path and self.known_path.exists()
            self.known = KnownFailures(self.known_path if goes_on else _path(config, "known"))
            if interpret and (problem := cannot_interpret()):
                raise ValueError(problem)
        except ValueError as error:
            raise pytest.UsageError(f"strideguard: {error}") from error
        if interpret:
            _import_the_interpreter()
        self.summary = Summary(self.known, interpret, emulated)
        self.report_path, self.is_strict = _path(config, "json"), _is_on(config, "strict")
        self.defined: set[str] = set()  # the labels of the entries whose ops exist
        self.endings: list[str] = []
        self.session = Session(self.options, interpret, sweeps=True, tells=False, known=self.known)
        config.add_cleanup(monitor.start(self.session))

    def pytest_collection_finish(self) -> None:
        if entries := [*self.known.failures, *self.known.contiguous]:
            names = defined.names()
            self.defined = {entry.label for entry in entries if any(map(entry.is_of, names))}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        self.session.options = self.options
        if marker := item.get_closest_marker("strideguard"):
            given = dict(marker.kwargs)
            if not given.pop("enabled", marker.args[0] if marker.args else True):
                given.update(ops=False, compiled=False)
            try:
                self.session.options = dataclasses.replace(self.options, **given)
            except (TypeError, ValueError) as error:
                valid = ", ".join(["enabled", *(f.name for f in dataclasses.fields(Options))])
                message = f"bad strideguard marker: {error}. Its options are {valid}"
                yield
                pytest.fail(message, pytrace=False)
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_fixture_setup(self) -> Generator[None, Any, Any]:
        with wrapper_calls.watched(self.session):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        with (
            warnings.catch_warnings(),
            budget.of(self.session.options.budget),
            wrapper_calls.watched(self.session),
        ):
            if self.session.options.compiled:  # the fault says it in full
                warnings.filterwarnings("ignore", "strideguard: .* but its fake promised")
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        if call.when == "setup" and report.passed:
            return report  # what a fixture meets counts for the test
        error = call.excinfo.value if call.excinfo and report.failed else None
        if error and (limit := _why_not_here(error, self.summary.emulated)):
            file, line = item.reportinfo()[:2]
            report.outcome = "skipped"
            report.longrepr = str(file), (line or 0) + 1, f"strideguard: {limit}"
            self.session.count(skipped_tests=1)
        findings = self.session.take()
        # xdist carries it to the controller
        report.strideguard = {**findings.to_dict(), "defined": sorted(self.defined)}
        if self.known_path:
            self.known.add(sorted(findings.faults, key=lambda fault: bool(fault.via)))
        new: list[Fault] = []
        for fault in findings.faults:
            if reason := self.known.reason_for(fault):
                text = f"{fault.op}: {fault.kind}: {fault.argument}, at {fault.source}: {reason}"
                for holder in (item, report):  # for JUnit
                    holder.user_properties.append(("strideguard known fault", text))
            else:
                new.append(fault)
        text = "\n\n".join(map(str, new))
        if new and not report.failed and not hasattr(report, "wasxfail"):
            report.outcome, report.longrepr = "failed", f"strideguard: {text}"
        elif new:
            report.sections.append(("strideguard", text))
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if findings := getattr(report, "strideguard", None):
            self.summary.add(report.nodeid, findings)
            self.defined.update(findings["defined"])

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(session.config, "workerinput"):
            return
        summary = self.summary
        stale = list(summary.stale(self.defined)) if _is_whole(session) else []
        self.endings += [f"stale: {text}" for text in stale]
        if self.known_path:
            self.known.add(summary.distinct())
            self.known.write(self.known_path)
            entries = count(self.known.failures, "known fault")
            self.endings.append(f"wrote {entries} to {self.known_path}")
        if self.report_path:
            summary.write(self.report_path, stale)
        complaints = [] if summary.has_checked else ["nothing was checked"]
        if summary.has_only_launched:
            complaints.append("kernels were launched, but no layout was tried")
        if summary.broken_checks:
            complaints.append(f"{count(summary.broken_checks, 'check')} broke")
        if stale:
            complaints.append("the known-failures file is stale")
        if self.is_strict and complaints and not session.config.option.collectonly:
            self.endings.append(f"--strideguard-strict fails this run: {'; '.join(complaints)}")
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("strideguard")
        most = None if terminalreporter.verbosity > 0 else _MOST_GAPS
        lines = [*self.summary.lines(most_gaps=most), *(" ".join(x.split()) for x in self.endings)]
        if github.are_wanted():
            faults = self.summary.distinct()
            lines += [github.annotation(fault, self.known.reason_for(fault)) for fault in faults]
        for line in lines:
            terminalreporter.line(line)
