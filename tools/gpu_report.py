"""`make gpu-report`: the most telling checks for a machine with a GPU, and one page about them."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PASSED, FAILED, CUT_OFF, NOT_RUN = "passed", "FAILED", "CUT OFF", "not run"
_TAIL = 25  # lines of each log on the page
_MACHINE = """
import importlib.metadata, json, platform, torch
triton = [d.version for d in importlib.metadata.distributions() if "triton" in (d.name or "")]
print(json.dumps({
    "GPU": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
    "torch": torch.__version__, "CUDA": torch.version.cuda, "cuDNN": torch.backends.cudnn.version(),
    "Triton": next(iter(triton), None), "Python": platform.python_version(),
}))
"""


class Part(NamedTuple):
    what: str
    commands: list[list[str]]  # arguments of Python, which run side by side


def parts_for(device: str, folder: Path, workers: int) -> dict[str, Part]:
    """The most telling first."""
    on, apart = f"--device={device}", f"--workers={workers}"
    tests = [
        "-m",
        "pytest",
        "-v",
        "-p",
        "no:cacheprovider",
        "--tb=short",
        on,
        "--takes-device",
        "-m",
        "",
        "-k",
    ]
    training = "test_a_watched_training_ends_with_the_same_weights"
    bench = ["-m", "benchmarks.cost", on, "--offline", "--compiles=1", "--builds=1", "--seconds=8"]

    def command(name: str, *flags: str) -> list[list[str]]:
        return [["-m", "strideguard", name, on, apart, *flags]]

    def shards(half: int) -> list[list[str]]:
        numbers = range(half, 2 * workers, 2)
        return [[*tests, f"not {training}", f"--shard={n}/{2 * workers}"] for n in numbers]

    return {
        "doctor": Part("each patch's demo", command("doctor", f"--json={folder}/doctor.json")),
        "strides": Part(
            "the strides of convolutions and other kernels, against the trace",
            [["-m", "tests.gpu_path.strides", f"{folder}/strides.jsonl", on]],
        ),
        "ops": Part("the sweep of torch's ops", command("ops", f"--json={folder}/ops.json")),
        "tests-1": Part("half of the tests that take a device", shards(0)),
        "tests-2": Part("the other half", shards(1)),
        "training": Part("a watched training, with and without CUDA graphs", [[*tests, training]]),
        "fuzz": Part(
            "a slice of the fuzzer",
            command("fuzz", f"--count={10 * workers}", "--shrink=none", f"--out={folder}/fuzz"),
        ),
        "padded": Part("padded against unpadded batches", [[*bench, "-k", "padded"]]),
        "masked": Part("a masked batch against static shapes", [[*bench, "-k", "masked"]]),
        "cost": Part("what the patches cost", [[*bench, "--healthy"]]),
        "watch": Part("what a watch costs", [["-m", "benchmarks.watch", on, "--seconds=8"]]),
    }


def _environment(folder: Path, threads: int) -> dict[str, str]:
    path = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    if not importlib.util.find_spec("expecttest"):  # torch's samples want its base class only
        (folder / "stand-ins").mkdir(exist_ok=True)
        (folder / "stand-ins/expecttest.py").write_text("from unittest import TestCase\n")
        path.append(str(folder / "stand-ins"))
    settings = {"PYTHONPATH": os.pathsep.join(path), "PYTHONUNBUFFERED": "1"}
    return {"OMP_NUM_THREADS": str(threads), **os.environ, **settings}


def run(name: str, part: Part, folder: Path, seconds: float) -> dict[str, Any]:
    start, processes = time.monotonic(), []
    logs = [f"{name}.{n}.log" for n in range(len(part.commands))]
    environment = _environment(folder, max(1, min(8, (os.cpu_count() or 1) // len(logs))))
    try:
        for command, log in zip(part.commands, logs, strict=True):
            with (folder / log).open("w") as file:
                options = {"stdout": file, "stderr": file, "cwd": ROOT, "env": environment}
                processes.append(
                    subprocess.Popen([sys.executable, *command], start_new_session=True, **options)
                )
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, start + seconds - time.monotonic()))
        statuses = [process.poll() for process in processes]
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its workers
            process.wait()
    verdict = FAILED if any(statuses) else CUT_OFF if None in statuses else PASSED
    return {"verdict": verdict, "seconds": round(time.monotonic() - start), "logs": logs}


def page(state: dict[str, Any], parts: dict[str, Part], folder: Path) -> str:
    machine, results = state["machine"], state["parts"]
    title = machine["GPU"] if state["device"] == "cuda" else "the CPU: nothing here ran on a GPU"
    versions = ", ".join(f"{key} {v}" for key, v in machine.items() if v and key != "GPU")
    lines = [f"# strideguard on {title}", "", versions, ""]
    lines += ["| part | what | result | seconds |", "| --- | --- | --- | --- |"]
    for name, part in parts.items():
        result = results.get(name, {"verdict": NOT_RUN})
        lines.append(
            f"| {name} | {part.what} | {result['verdict']} | {result.get('seconds', '')} |"
        )
    for result in filter(None, map(results.get, parts)):
        for log in result["logs"]:
            tail = (folder / log).read_text(errors="replace").strip().splitlines()[-_TAIL:]
            lines += ["", f"## The end of {log}", "", textwrap.indent("\n".join(tail), "    ")]
    return "\n".join(lines) + "\n"


def report(
    parts: dict[str, Part], names: list[str], folder: Path, state: dict[str, Any], seconds: float
) -> bool:
    """Run these parts. The page keeps the others' results from the same machine."""
    kept = folder / "state.json"
    earlier = json.loads(kept.read_text()) if kept.exists() else {**state, "parts": {}}
    if any(earlier[key] != value for key, value in state.items()):
        sys.exit(f"{folder} holds a report of another device or other versions: name a new folder")
    results = earlier["parts"]

    def save() -> None:
        kept.write_text(json.dumps(earlier, indent=2) + "\n")
        (folder / "report.md").write_text(page(earlier, parts, folder))

    for name in names:
        results[name] = {"verdict": CUT_OFF, "logs": []}  # if this process is ended meanwhile
        save()
        results[name] = run(name, parts[name], folder, seconds)
        save()
        print("{}: {verdict} after {seconds} s".format(name, **results[name]), flush=True)
    print(f"The page is {folder / 'report.md'}")
    return all(results[name]["verdict"] == PASSED for name in names)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="default: all")
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), metavar="FOLDER")
    parser.add_argument("--seconds", type=float, default=460, help="after which a part is cut off")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 12))
    options = parser.parse_args()
    folder = options.out.resolve()
    parts = parts_for(options.device, folder, options.workers)
    if unknown := [name for name in options.parts if name not in parts]:
        parser.error(f"unknown part {unknown[0]!r}; valid are {', '.join(parts)}")
    asked = subprocess.run([sys.executable, "-c", _MACHINE], capture_output=True, text=True)
    if asked.returncode:
        sys.exit(f"{sys.executable} cannot use torch:\n{asked.stderr}")
    machine = json.loads(asked.stdout)
    if options.device == "cuda" and not machine["GPU"]:
        parser.error("torch sees no CUDA device; DEVICE=cpu tries the command without one")
    folder.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the workers are ended
    state = {"device": options.device, "machine": machine}
    return int(not report(parts, options.parts or list(parts), folder, state, options.seconds))


if __name__ == "__main__":
    sys.exit(main())
