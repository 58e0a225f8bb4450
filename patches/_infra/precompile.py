"""Keeps the patches apart in Dynamo's own cache, which TORCH_CACHING_PRECOMPILE switches on.

It is read when a function is decorated, before Inductor may have been imported, and a hit skips
every other cache.
"""

from __future__ import annotations

import gc
import hashlib
from typing import Any

from torch._C._dynamo.eval_frame import _reset_precompile_entries
from torch._dynamo.bytecode_transformation import unique_id
from torch._dynamo.package import CompilePackage, DynamoStore

from ...base.edit import Edit, Function
from .salt import salt, source_digest


def _key(original: Function, fn: Any) -> str:
    return hashlib.sha256(f"{original(fn)} {salt()}".encode()).hexdigest()


def _initialize(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    self.strideguard = salt()


def _is_ours(package: CompilePackage) -> bool:
    return getattr(package, "strideguard", None) == salt()


def _keep(original: Function, self: Any, package: Any) -> None:
    """A function that was decorated before the patches changed may hold entries from then."""
    if _is_ours(package):
        original(self, package)


def _avoid_names_in(scope: dict[str, Any]) -> None:
    """A package leaves numbered globals behind, and a compile refuses to use their names again."""
    taken = [int(name.rpartition("_")[2]) for name in scope if name.startswith("__builtins_dict__")]
    while taken and int(unique_id("").lstrip("_")) < max(taken):
        pass


def drop_foreign_entries() -> None:
    """Unload what decorators have loaded under other patches. torch keeps no list of it."""
    for package in gc.get_objects():
        if type(package) is CompilePackage and package.is_initialized() and not _is_ours(package):
            package.uninstall()
            for code in package._codes:  # also the functions that resume after graph breaks
                _reset_precompile_entries(code)
            _avoid_names_in(package._innermost_fn.__globals__)


def install(edit: Edit) -> None:
    source_digest()  # now, so that it describes the code that was imported
    edit.wrap(CompilePackage, "source_id_from_fn", _key)
    edit.wrap(CompilePackage, "initialize", _initialize)
    edit.wrap(DynamoStore, "record_package", _keep)
