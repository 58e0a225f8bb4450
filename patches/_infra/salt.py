"""What tells code that was compiled with these patches from any other."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

from ... import base
from .. import CHOSEN


def sources() -> list[Path]:
    """The files that the patches are made of."""
    folders = Path(base.__file__).parent, Path(__file__).parent.parent
    return [path for folder in folders for path in sorted(folder.rglob("*.py"))]


@functools.cache
def source_digest() -> str:
    digest = hashlib.sha256()
    for path in sources():
        digest.update(path.read_bytes())
    return digest.hexdigest()


def salt() -> str:
    return f"{source_digest()} {' '.join(sorted(CHOSEN))}"
