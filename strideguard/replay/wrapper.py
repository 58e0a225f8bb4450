"""A library's plain function, as an op whose arguments have names."""

from __future__ import annotations

import inspect
import types
from typing import Any, NamedTuple

from ..tensors.calls import Call
from ..tensors.copies import attributes_of
from ..tensors.trees import named_tensors, need_to_be_small, tensors
from .owners import copy_of, held_by, may_be_an_owner


class _Attribute(NamedTuple):
    tensor: int  # the place of the one that has it, among those of the arguments
    name: str


class Wrapper:
    """It is called by keywords. An object among them that no tree opens is copied at each call.

    The attributes of tensors are further arguments, such as `weight.grad`.
    """

    def __init__(self, function: Any, shown: Any) -> None:
        self.function, self.__wrapped__ = function, shown
        self.__qualname__ = shown.__qualname__.rpartition("<locals>.")[2]
        self._signature = inspect.signature(shown, follow_wrapped=False)
        self._owners: dict[str, Any] = {}
        self._attributes: dict[str, _Attribute] = {}

    def named(self, args: Any, kwargs: Any) -> Call:
        """Returns the call that this takes, for one of the function."""
        named = dict(self._signature.bind(*args, **kwargs).arguments)
        need_to_be_small(named)
        for name, value in named.items():
            if may_be_an_owner(value) and (held := held_by(value)):
                self._owners[name], named[name] = value, types.SimpleNamespace(**held)
        given = [pair for key, value in named.items() for pair in named_tensors(value, key)]
        for place, (path, tensor) in enumerate(given):
            for name, value in attributes_of(tensor).items():
                named[key := f"{path}.{name}"] = value
                self._attributes[key] = _Attribute(place, name)
        return (), named

    def freeze(self) -> None:
        """Keeps those objects as they are now, but for their tensors, which the call brings."""
        for name, owner in self._owners.items():
            self._owners[name] = copy_of(owner, held_by(owner).values())

    def unnamed(self, named: dict[str, Any]) -> Call:
        """Returns the call that the function takes, for one of this."""
        named, given = dict(named), tensors(named)
        for key, (place, name) in self._attributes.items():
            setattr(given[place], name, named.pop(key))
        for name, owner in self._owners.items():
            named[name] = copy_of(owner, tensors(named[name]))
        bound = inspect.BoundArguments(self._signature, named)
        return bound.args, bound.kwargs

    def __call__(self, /, **named: Any) -> Any:
        args, kwargs = self.unnamed(named)
        return self.function(*args, **kwargs)
