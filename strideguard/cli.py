"""The command line. Each command's module is imported only when it is run."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from . import __version__
from .process.errors import UsageError


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "strideguard", description="Tensor layouts under torch.compile."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, allow_abbrev=False)

    doctor = command("doctor", "Show which faults this torch has, and whether they are fixed.")
    run = command("run", "Run a program, and check its custom ops and compiled functions.")
    ops = command("ops", "Compare the strides of torch's own ops, traced and in eager.")
    fuzz = command("fuzz", "Compare random programs, compiled and in eager, stock and patched.")
    for each in (doctor, ops, fuzz):
        each.add_argument("--device", help="cpu or cuda (default: cuda, if there is one)")
        workers = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2, 8)
        each.add_argument("--workers", type=_positive, default=workers, help="processes to use")
    for each in (doctor, run):
        each.add_argument(
            "--interpret", action="store_true", help="interpret Triton kernels on the CPU"
        )
    for each in (doctor, run, ops):
        each.add_argument("--json", type=Path, metavar="PATH", help="also write a JSON report")
    for each in (doctor, ops):
        each.add_argument(
            "-k", action="append", metavar="TEXT", help="only names that contain this"
        )

    run.add_argument("--known", type=Path, metavar="PATH", help="a file of faults that are known")
    run.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its arguments"
    )
    run.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")

    ops.add_argument("--backward", action="store_true", help="also check the backward ops")
    ops.add_argument("--modules", action="store_true", help="also check the ModuleInfo database")
    ops.add_argument("--stock", action="store_true", help="check torch without the patches")
    ops.add_argument("--dtype", default="float32")
    ops.add_argument("--samples", type=_positive, default=12, help="for each op (default: 12)")

    fuzz.add_argument(
        "--harm",
        action="store_true",
        help="look for programs that only the patches get wrong",
    )
    fuzz.add_argument("--count", type=_positive, default=100, help="programs (default: 100)")
    fuzz.add_argument("--seed", type=int, default=0, help="that of the first program (default: 0)")
    fuzz.add_argument(
        "--out",
        type=Path,
        default=Path("strideguard-fuzz"),
        metavar="FOLDER",
        help="for the results; a run resumes from it",
    )
    fuzz.add_argument(
        "--shrink", choices=("all", "patched", "none"), default="all", help="which failures"
    )
    fuzz.add_argument(
        "--timeout", type=_positive, default=120, metavar="SECONDS", help="for one compile"
    )
    fuzz.add_argument("--memory", type=_positive, default=4, metavar="GIB", help="for one worker")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        report = getattr(options, "json", None)
        if report and (report.is_dir() or not report.parent.is_dir()):
            raise UsageError(
                f"cannot write the report {report}: it must be a file in a folder that exists"
            )
        return import_module(f".commands.{options.command}", __package__).main(options)
    except UsageError as error:
        print(f"strideguard: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("strideguard: interrupted", file=sys.stderr)
        return 130
