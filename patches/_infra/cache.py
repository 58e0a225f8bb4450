"""Keeps graphs that were compiled with different patches apart in torch's disk caches.

The keys of the FX graph cache and the AOTAutograd cache both hash every attribute of
FxGraphHashDetails. `cache_key_tag` would not do: it is the user's, and it is per thread.
"""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path
from typing import Any

from torch._inductor import codecache

from .. import APPLIED
from .edit import Edit, Function


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _salted(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    self.strideguard = f"{_source_digest()} {' '.join(sorted(APPLIED))}"


def install(edit: Edit) -> None:
    _source_digest()  # now, so that it describes the code that was imported
    edit.wrap(codecache.FxGraphHashDetails, "__init__", _salted)
