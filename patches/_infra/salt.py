"""What tells code that was compiled with these patches from any other."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

from .. import CHOSEN


@functools.cache
def source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def salt() -> str:
    return f"{source_digest()} {' '.join(sorted(CHOSEN))}"
