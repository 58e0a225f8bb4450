"""What `--strideguard` costs a test suite. Run it in that suite's folder, with pytest's arguments.

Each side runs twice with a cache of its own, first empty and then warm. It exits with 1 if a ratio
is above the limit.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time

LIMIT = 2


def _seconds(arguments: list[str], cache: str) -> float:
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *arguments],
        env={**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache},
        capture_output=True,
        text=True,
    )
    if done.returncode not in (0, 1):
        sys.exit(f"pytest could not run the suite:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - start


def main() -> int:
    ratios = []
    with tempfile.TemporaryDirectory() as own, tempfile.TemporaryDirectory() as checked:
        for cache in ("empty", "warm"):
            alone = _seconds(sys.argv[1:], own)
            ratios.append(_seconds([*sys.argv[1:], "--strideguard"], checked) / alone)
            print(f"{cache} cache: {ratios[-1]:.2f} times {alone:.0f} s", flush=True)
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
