"""Arguments that hold tensors, and that no tree opens: modules, and other callable objects."""

from __future__ import annotations

import copy
import gc
import inspect
import logging
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from ..tensors.trees import named_tensors, need_to_be_small, tensors
from ..triton.launches import is_kernel

_STATELESS = (type, FunctionType, ModuleType, logging.Logger)


def held_by(owner: Any) -> dict[str, Tensor]:
    """Returns its tensors, by attribute."""
    modules = owner.named_modules() if isinstance(owner, nn.Module) else [("", owner)]
    found: dict[str, Tensor] = {}
    for prefix, each in modules:
        own = {**vars(each), **getattr(each, "_parameters", {}), **getattr(each, "_buffers", {})}
        need_to_be_small(own)
        for name, value in own.items():
            if name not in ("_parameters", "_buffers"):
                found.update(named_tensors(value, f"{prefix}.{name}".lstrip(".")))
    return found


def may_be_an_owner(value: Any) -> bool:
    is_code = inspect.isroutine(value) or inspect.isclass(value) or is_kernel(value)
    return callable(value) and hasattr(value, "__dict__") and not is_code


def _is_a_handle(value: Any) -> bool:
    """Whether it is of a kind that cannot be copied, as a lock, a file or a stream is."""
    if callable(value) or isinstance(value, Tensor):
        return False
    try:
        value.__reduce_ex__(4)
    except TypeError:
        return not tensors(value)
    return False


def _shared_by_copies(owner: Any) -> dict[int, Any]:
    shared, seen, queue = {}, {id(owner)}, [owner]
    for each in queue:
        if isinstance(each, _STATELESS) or is_kernel(each) or _is_a_handle(each):
            shared[id(each)] = each
        elif not isinstance(each, Tensor):
            inner = {id(part): part for part in gc.get_referents(each) if id(part) not in seen}
            seen.update(inner)
            queue += inner.values()
    return shared


def copy_of(owner: Any, held: Iterable[Tensor]) -> Any:
    """Returns a deep copy that holds these tensors, which are in the order of `held_by`."""
    pairs = zip(held_by(owner).values(), held, strict=True)
    return copy.deepcopy(owner, _shared_by_copies(owner) | {id(old): new for old, new in pairs})
