"""Makes torch.compile and torch.export get tensor layouts right, and proves it against eager.

Importing this package activates the patches, as far as the variable STRIDEGUARD allows, and
starts the watch that STRIDEGUARD_WATCH asks for. It does not import torch.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .activation import registry as _registry
from .activation import watching as _watching
from .activation.registry import activate, deactivate, disabled, status

if TYPE_CHECKING:
    from .checks.check import check
    from .checks.check_op import check_op
    from .checks.explain import explain
    from .report.report import LayoutError, Report
    from .watching.watch import watch

__version__ = "0.1.0"
__all__ = [
    "LayoutError",
    "Report",
    "activate",
    "check",
    "check_op",
    "deactivate",
    "disabled",
    "explain",
    "status",
    "watch",
]

_LAZY = {
    "check": "checks.check",
    "explain": "checks.explain",
    "check_op": "checks.check_op",
    "watch": "watching.watch",
    "Report": "report.report",
    "LayoutError": "report.report",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(f".{_LAZY[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _watch_this_process(on_fault: str) -> None:
    import_module(".watching.watch", __name__).Watch(on_fault, unasked=True)


_registry.activate_from_environment()
_watching.from_variable(_watch_this_process)
