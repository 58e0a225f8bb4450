"""A library's plain function, as an op whose arguments have names."""

from __future__ import annotations

import copy
import inspect
import types
from typing import Any

from torch import Tensor, nn

from ..tensors.calls import Call
from ..tensors.trees import named_tensors, tensors


def _held_by(owner: Any) -> dict[str, Tensor]:
    """Returns, by attribute, the tensors in a module or in another object that can be called."""
    modules = owner.named_modules() if isinstance(owner, nn.Module) else [("", owner)]
    found: dict[str, Tensor] = {}
    for prefix, each in modules:
        own = {**vars(each), **getattr(each, "_parameters", {}), **getattr(each, "_buffers", {})}
        for name, value in own.items():
            if name not in ("_parameters", "_buffers"):
                found.update(named_tensors(value, f"{prefix}.{name}".lstrip(".")))
    return found


class Wrapper:
    """It is called by keywords. An object among them that no tree opens is copied at each call."""

    def __init__(self, function: Any, shown: Any) -> None:
        self.function, self.__wrapped__ = function, shown
        self.__qualname__ = shown.__qualname__.rpartition("<locals>.")[2]
        self._signature = inspect.signature(shown, follow_wrapped=False)
        self._owners: dict[str, Any] = {}

    def named(self, args: Any, kwargs: Any) -> Call:
        """Returns the call that this takes, for one of the function."""
        named = dict(self._signature.bind(*args, **kwargs).arguments)
        for name, value in named.items():
            is_closed = callable(value) and not (inspect.isroutine(value) or inspect.isclass(value))
            if is_closed and hasattr(value, "__dict__") and (held := _held_by(value)):
                self._owners[name], named[name] = value, types.SimpleNamespace(**held)
        return (), named

    def freeze(self) -> None:
        """Keeps those objects as they are now, but for their tensors, which the call brings."""
        for name, owner in self._owners.items():
            self._owners[name] = copy.deepcopy(owner, {id(t): t for t in _held_by(owner).values()})

    def unnamed(self, named: dict[str, Any]) -> Call:
        """Returns the call that the function takes, for one of this."""
        named = dict(named)
        for name, owner in self._owners.items():
            pairs = zip(_held_by(owner).values(), tensors(named[name]), strict=True)
            named[name] = copy.deepcopy(owner, {id(old): new for old, new in pairs})
        bound = inspect.BoundArguments(self._signature, named)
        return bound.args, bound.kwargs

    def __call__(self, /, **named: Any) -> Any:
        args, kwargs = self.unnamed(named)
        return self.function(*args, **kwargs)
