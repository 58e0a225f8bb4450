"""What `pytest --strideguard` does, once it has been asked for."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from ..core.limits import cannot_interpret
from ..core.report import Fault
from . import monitor
from .findings import Options
from .known import KnownFailures
from .session import Session
from .summary import Summary

_NUMBERS = {"op_calls": int, "compiled_calls": int, "timeout": float}


def _path(config: pytest.Config, name: str) -> Path | None:
    """A flag's path counts from where pytest was started, and an ini option's from the ini file."""
    if given := config.getoption(f"strideguard_{name}"):
        return config.invocation_params.dir / given
    given = config.getini(f"strideguard_{name}")
    return (config.inipath.parent if config.inipath else config.rootpath) / given if given else None


def _options(config: pytest.Config) -> Options:
    given: dict[str, Any] = {}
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


class Plugin:
    def __init__(self, config: pytest.Config) -> None:
        interpret = config.getoption("strideguard_interpret") or config.getini(
            "strideguard_interpret"
        )
        try:
            self.options = _options(config)
            self.summary = Summary(KnownFailures(_path(config, "known")), interpret)
            if interpret and (problem := cannot_interpret()):
                raise ValueError(problem)
        except ValueError as error:
            raise pytest.UsageError(f"strideguard: {error}") from error
        self.report_path = _path(config, "json")
        self.session = Session(self.options, interpret, sweeps=True, tells=False)
        config.add_cleanup(monitor.start(self.session))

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

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        with warnings.catch_warnings():  # the fault says it in full
            if self.session.options.compiled:
                warnings.filterwarnings("ignore", "strideguard: .* but its fake promised")
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if call.when == "setup" and report.passed:
            return report  # what a fixture meets counts for the test
        findings = self.session.take()
        report.strideguard = findings.to_dict()  # xdist carries it to the controller
        new: list[Fault] = [f for f in findings.faults if not self.summary.known.reason_for(f)]
        text = "\n\n".join(map(str, new))
        if new and report.passed and not hasattr(report, "wasxfail"):
            report.outcome, report.longrepr = "failed", f"strideguard: {text}"
        elif new:
            report.sections.append(("strideguard", text))
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if findings := getattr(report, "strideguard", None):
            self.summary.add(report.nodeid, findings)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.report_path and not hasattr(session.config, "workerinput"):
            self.summary.write(self.report_path)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("strideguard")
        for line in self.summary.lines():
            terminalreporter.line(line)
