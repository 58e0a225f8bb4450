"""Keeps the patches apart in Dynamo's own cache, which TORCH_CACHING_PRECOMPILE switches on.

It is read when a function is decorated, before Inductor may have been imported, and a hit skips
every other cache.
"""

from __future__ import annotations

import hashlib
from typing import Any

from torch._dynamo.package import CompilePackage, DynamoStore

from .edit import Edit, Function
from .salt import salt, source_digest


def _key(original: Function, fn: Any) -> str:
    return hashlib.sha256(f"{original(fn)} {salt()}".encode()).hexdigest()


def _initialize(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    self.strideguard = salt()


def _keep(original: Function, self: Any, package: Any) -> None:
    """A function that was decorated before the patches changed may hold entries from then."""
    if getattr(package, "strideguard", None) == salt():
        original(self, package)


def install(edit: Edit) -> None:
    source_digest()  # now, so that it describes the code that was imported
    edit.wrap(CompilePackage, "source_id_from_fn", _key)
    edit.wrap(CompilePackage, "initialize", _initialize)
    edit.wrap(DynamoStore, "record_package", _keep)
