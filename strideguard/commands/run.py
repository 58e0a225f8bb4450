"""`strideguard run`: any program, with its custom ops and compiled functions checked."""

from __future__ import annotations

import argparse
import importlib.util
import math
import os
import runpy
import sys
import traceback
from collections.abc import Callable
from typing import Any

from ..activation import job, watching
from ..process import ranks
from ..process.errors import UsageError
from ..report.known import KnownFailures
from ..report.summary import Summary
from ..tensors.limits import cannot_interpret
from ..watching import monitor, wrapper_calls
from ..watching.session import Session


def _program(options: argparse.Namespace) -> Callable[[], Any]:
    """Set up the arguments and the path as `python` would, and return what starts the program."""
    argv = (options.module or []) + options.script
    argv = argv[1:] if argv[:1] == ["--"] else argv
    if not argv:
        raise UsageError("give a script to run, or -m and a module")
    name, sys.argv = argv[0], argv
    if not options.module:
        if not os.path.exists(name):
            raise UsageError(f"there is no script {name!r}")
        sys.path[0] = os.path.dirname(os.path.realpath(name))
        return lambda: runpy.run_path(name, run_name="__main__")
    sys.path[0] = os.getcwd()
    if not name or importlib.util.find_spec(name.partition(".")[0]) is None:
        raise UsageError(f"there is no module {name!r}")
    return lambda: runpy.run_module(name, run_name="__main__", alter_sys=True)


def _exit_status(start: Callable[[], Any]) -> int:
    try:
        start()
    except SystemExit as end:
        if end.code is None or isinstance(end.code, int):
            return end.code or 0
        print(end.code, file=sys.stderr)
        return 1
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1 if isinstance(error, Exception) else 130
    return 0


def main(options: argparse.Namespace) -> int:
    try:
        summary = Summary(KnownFailures(options.known), options.interpret)
    except ValueError as error:
        raise UsageError(error) from error
    if options.interpret and (problem := cannot_interpret()):
        raise UsageError(problem)
    report = options.json and options.json.resolve()  # the program may change directory
    start = _program(options)
    name = sys.argv[0]
    on_fault = os.environ[watching.VARIABLE] = watching.asked_for() or watching.WARN
    job.begin()
    session = Session(
        interpret=options.interpret, sweeps=True, on_fault=on_fault, known=summary.known
    )
    end = monitor.start(session)
    with wrapper_calls.watched(session):
        status = _exit_status(start)
    end()
    session.finish_diagnoses(math.inf)
    if not job.is_first():  # a fork of the program's has come to its end
        ranks.hand_in(session.take().to_dict())
        return status
    for where, findings in [(name, session.take().to_dict()), *ranks.handed_in()]:
        summary.add(where, findings)
    sys.stdout.flush()
    print("\n".join(["", "strideguard", *summary.lines(in_full=True)]), file=sys.stderr)
    if report:
        summary.write(report)
    return status or int(summary.has_new_faults)
