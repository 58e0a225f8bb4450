"""`make gpu-report`: the most telling checks for a machine with a GPU, and one page about them.

A call ends within its seconds, and leaves an archive. The next one goes on where it has stopped.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import textwrap
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PASSED, FAILED, CUT_OFF, NOT_RUN = "passed", "FAILED", "CUT OFF", "not run"
_FAMILIES = ("conv", "view", "ops", "padding")
_LEAST_SHARE = 1 / 10  # of a call's time, without which no part is begun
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
    resumes: bool = False  # after it has been cut off, and need not begin again


def parts_for(device: str, folder: Path, workers: int, is_rehearsal: bool) -> dict[str, Part]:
    """The most telling first. A rehearsal runs the same commands, on little."""
    on = f"--device={device}"

    def little(*flags: str, otherwise: Sequence[str] = ()) -> Sequence[str]:
        return flags if is_rehearsal else otherwise

    def command(name: str, *flags: str, share: int = 1) -> list[str]:
        return ["-m", "strideguard", name, on, f"--workers={max(workers // share, 1)}", *flags]

    def doctor(name: str, families: Sequence[str], few: str) -> list[str]:
        chosen = little(f"-k{few}", otherwise=[f"-k{family}." for family in families])
        return command("doctor", f"--json={folder}/{name}.json", *chosen, share=2)

    def tests(name: str, shards: int, *chosen: str) -> list[list[str]]:
        flags = ["-q", "-p", "no:cacheprovider", "--tb=short", on, "--takes-device", "-m", ""]
        return [
            [
                "-m",
                "pytest",
                *flags,
                *chosen,
                f"--shard={n}/{shards}",
                f"--journal={folder}/{name}.{n}.txt",
            ]
            for n in range(1 if is_rehearsal else shards)
        ]

    def bench(name: str, *flags: str) -> list[list[str]]:
        return [["-m", f"benchmarks.{name}", on, f"--seconds={1 if is_rehearsal else 4}", *flags]]

    seeds = [f"tests/patches/test_{family}.py" for family in _FAMILIES]
    training = "tests/gpu_path/test_training.py"
    rest = [f"--ignore={file}" for file in (*seeds, training)]
    cost = "--offline", "--compiles=1", "--builds=1"
    fuzz = f"--count={1 if is_rehearsal else 10 * workers}", "--shrink=none", f"--out={folder}/fuzz"
    return {
        "families": Part(
            "convolutions, views, custom ops and padding against eager: demos and tests",
            [
                doctor("families", _FAMILIES, "view.dtype"),
                *tests("families", max(workers // 2, 1), *little(seeds[-1], otherwise=seeds)),
            ],
        ),
        "training": Part("watched training runs", tests("training", 4, training), resumes=True),
        "watch": Part("what a watch costs", bench("watch", *little("-ktiny", otherwise=["-kGPT"]))),
        "cost": Part(
            "what the patches cost", bench("cost", *cost, "--healthy", *little("-kcache"))
        ),
        "masked": Part("a masked batch against static shapes", bench("cost", *cost, "-kmasked")),
        "padded": Part("padded against unpadded batches", bench("cost", *cost, "-kpadded")),
        "strides": Part(
            "the other demos, and the strides of kernels against the trace",
            [
                doctor("others", ("aten", "alias"), "aten.rules"),
                ["-m", "tests.gpu_path.strides", f"{folder}/strides.jsonl", on, *little("-kroll")],
            ],
        ),
        "tests": Part(
            "the other tests that take a device",
            tests("tests", workers, *little("tests/harness/test_draws.py", otherwise=rest)),
            resumes=True,
        ),
        "ops": Part(
            "the sweep of torch's ops",
            [command("ops", f"--json={folder}/ops.json", *little("-kxlogy"))],
        ),
        "fuzz": Part("a slice of the fuzzer", [command("fuzz", *fuzz)], resumes=True),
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
            with (folder / log).open("a") as file:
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
    is_cut = None in statuses
    verdict = FAILED if any(statuses) else CUT_OFF if is_cut else PASSED
    took = round(time.monotonic() - start)
    return {"verdict": verdict, "seconds": took, "logs": logs, "is_open": is_cut}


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


def _archive_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.tar.gz")


def _earlier(folder: Path, state: dict[str, Any]) -> dict[str, Any]:
    """Returns the state of the last call: from its folder, or else from its archive."""
    kept = folder / "state.json"
    if not kept.exists() and _archive_of(folder).exists():
        shutil.unpack_archive(_archive_of(folder), folder, filter="data")
    earlier = json.loads(kept.read_text()) if kept.exists() else {**state, "parts": {}}
    if any(earlier[key] != value for key, value in state.items()):
        sys.exit(f"{folder} holds a report of another device or other versions: name a new folder")
    return earlier


def report(
    parts: dict[str, Part], names: list[str], folder: Path, state: dict[str, Any], seconds: float
) -> bool:
    """Runs the named parts afresh, or else those that are left. Returns whether all have passed."""
    end, earlier = time.monotonic() + seconds, _earlier(folder, state)
    results = earlier["parts"]
    for name in names:
        for file in folder.glob(f"{name}.*"):
            file.unlink()
    left = names or [name for name in parts if results.get(name, {}).get("is_open", True)]

    def save() -> None:
        (folder / "state.json").write_text(json.dumps(earlier, indent=2) + "\n")
        (folder / "report.md").write_text(page(earlier, parts, folder))
        with tarfile.open(_archive_of(folder), "w:gz") as archive:
            archive.add(folder, ".")

    for name in left:
        if (time_left := end - time.monotonic()) < _LEAST_SHARE * seconds:
            break
        results[name] = {"verdict": CUT_OFF, "logs": []}  # if this process is ended meanwhile
        save()
        results[name] = run(name, parts[name], folder, time_left)
        if name == left[0] and not parts[name].resumes:  # another call would get no further
            results[name]["is_open"] = False
        print("{}: {verdict} after {seconds} s".format(name, **results[name]), flush=True)
    save()
    if still := [name for name in parts if results.get(name, {}).get("is_open", True)]:
        print(f"Call it again for: {', '.join(still)}")
    print(f"The page is {folder / 'report.md'}, and all of it is in {_archive_of(folder)}")
    return all(results.get(name, {}).get("verdict") == PASSED for name in names or parts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="to run afresh; by default, those that are left")
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), metavar="FOLDER")
    parser.add_argument("--seconds", type=float, default=520, help="for this call")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 16))
    parser.add_argument("--rehearsal", action="store_true", help="run each part on very little")
    options = parser.parse_args()
    folder, start = options.out.resolve(), time.monotonic()
    parts = parts_for(options.device, folder, options.workers, options.rehearsal)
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
    state = {"device": options.device, "machine": machine, "workers": options.workers}
    state["is_rehearsal"] = options.rehearsal
    seconds = options.seconds - (time.monotonic() - start)
    return int(not report(parts, options.parts, folder, state, seconds))


if __name__ == "__main__":
    sys.exit(main())
