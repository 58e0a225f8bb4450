"""Every write to torch goes through here, so that it is checked first and can be undone."""

from __future__ import annotations

import dis
import functools
import inspect
import math
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import suppress
from typing import Any, Generic, TypeVar

from torch._C._dynamo import eval_frame

Function = Callable[..., Any]
R = TypeVar("R")
_MISSING = object()


class SeamError(Exception):
    """What a patch wants to wrap is missing from this torch, or has changed."""


class _Slot:
    """An attribute of a module or class, or an entry of a table."""

    def __init__(self, owner: Any, key: Any, default: Function | None = None) -> None:
        self.owner, self.key = owner, key
        self.default = default  # what torch does while the slot is empty
        self.is_table = isinstance(owner, MutableMapping)
        self.identity = (id(owner), key)

    def __str__(self) -> str:
        if self.is_table:
            return f"the table entry for {self.key}"
        return f"{getattr(self.owner, '__name__', type(self.owner).__name__)}.{self.key}"

    def own(self) -> Any:
        return (self.owner if self.is_table else vars(self.owner)).get(self.key, _MISSING)

    def visible(self) -> Any:
        found = self.own()
        if found is _MISSING and not self.is_table:
            return inspect.getattr_static(self.owner, self.key, _MISSING)
        return found

    def put(self, value: Any) -> None:
        if self.is_table and value is _MISSING:
            del self.owner[self.key]
        elif self.is_table:
            self.owner[self.key] = value
        elif value is _MISSING:
            delattr(self.owner, self.key)
        else:
            setattr(self.owner, self.key, value)


def _function(value: Any) -> Any:
    return value.__func__ if isinstance(value, (classmethod, staticmethod)) else value


def hide_from_dynamo(function: Function) -> None:
    """Dynamo leaves torch's own frames alone, but would compile ours where torch calls them.

    That happens in a compiled function's eager parts, as when compiled autograd makes its fakes.
    """
    with suppress(AttributeError):  # a torch that has renamed these still gets its patches
        skip = eval_frame._FrameAction.SKIP
        with_its_calls = eval_frame._FrameExecStrategy(skip, skip)
        eval_frame.set_code_exec_strategy(function.__code__, with_its_calls)


class _Chain:
    """The one function that stands in a slot for all our wrappers, which come and go inside it."""

    def __init__(self, slot: _Slot) -> None:
        self.slot, self.displaced = slot, slot.own()
        self.claims: list[tuple[Edit, Function]] = []
        found = self.found = slot.visible()
        self.original = self.call = slot.default if found is _MISSING else _function(found)

        def entry(*args: Any, **kwargs: Any) -> Any:
            return self.call(*args, **kwargs)  # type: ignore[misc]

        hide_from_dynamo(entry)
        if self.original is not None and found is not _MISSING:
            functools.update_wrapper(entry, self.original)
        bound = isinstance(found, (classmethod, staticmethod))
        self.entry = type(found)(entry) if bound else entry

    @property
    def wrappers(self) -> list[Function]:
        """Innermost first. A hook is one wrapper, however many patches have asked for it."""
        claims = sorted(self.claims, key=lambda claim: claim[0].rank)
        return list(dict.fromkeys(wrapper for _, wrapper in claims))

    def link(self) -> None:
        call = self.original
        for wrapper in self.wrappers:
            call = functools.partial(wrapper, call)
        self.call = call


_chains: dict[tuple[int, Any], _Chain] = {}
_idle: MutableMapping[tuple[int, Any], _Chain] = weakref.WeakValueDictionary()


def _chain_for(slot: _Slot) -> _Chain:
    """The slot's last one, if it still fits: whoever saved its entry may yet put that back."""
    last = _idle.pop(slot.identity, None)
    if last and last.slot.default is slot.default:
        if slot.own() is last.entry:
            return last
        if slot.own() is last.displaced and slot.visible() is last.found:
            return last
    return _Chain(slot)


def _push(edit: Edit, slot: _Slot, wrapper: Function) -> None:
    if slot.identity not in _chains:
        _chains[slot.identity] = _chain_for(slot)
        slot.put(_chains[slot.identity].entry)
    chain = _chains[slot.identity]
    chain.claims.append((edit, wrapper))
    chain.link()


def _pop(edit: Edit, slot: _Slot, wrapper: Function) -> None:
    chain = _chains[slot.identity]
    chain.claims.remove((edit, wrapper))
    chain.link()
    if not chain.claims:
        _idle[slot.identity] = _chains.pop(slot.identity)
        # If another library has wrapped our entry, it stays, and from now on only passes calls on.
        if slot.own() is chain.entry:
            slot.put(chain.displaced)


def wrapped() -> list[tuple[str, list[Function]]]:
    """Each function of torch that is wrapped now, by name, with its wrappers."""
    return [(str(chain.slot), chain.wrappers) for chain in _chains.values()]


def _check_signature(slot: _Slot, original: Function, wrapper: Function) -> None:
    try:
        signature = inspect.signature(original)
    except ValueError:  # a builtin
        return
    theirs = list(signature.parameters.values())
    if theirs and theirs[0].kind is inspect.Parameter.VAR_POSITIONAL:
        return  # another library's wrapper, which hides the signature
    ours = list(inspect.signature(wrapper).parameters.values())[1:]
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    names = [p.name for p in theirs if p.kind not in variadic]
    # A positional-only parameter of ours matches one of any name.
    expected = [
        names[n] if p.kind is p.POSITIONAL_ONLY and n < len(names) else p.name
        for n, p in enumerate(ours)
        if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    if any(p.kind is p.VAR_POSITIONAL for p in theirs):
        expected = expected[: len(names)]
    takes_the_rest = any(p.kind in variadic for p in ours)
    if (names[: len(expected)] if takes_the_rest else names) != expected:
        raise SeamError(f"{slot} takes ({', '.join(names)}), not ({', '.join(expected)})")


def _instances_have(owner: Any, name: str) -> bool:
    """Whether it is a class that declares this attribute, or assigns it in a method."""
    for cls in owner.__mro__ if isinstance(owner, type) else ():
        methods = (inspect.unwrap(each) for each in vars(cls).values() if inspect.isfunction(each))
        codes = (method.__code__ for method in methods if inspect.isfunction(method))
        steps = (step for code in codes if name in code.co_names for step in dis.Bytecode(code))
        if name in getattr(cls, "__dataclass_fields__", ()) or any(
            (step.opname, step.argval) == ("STORE_ATTR", name) for step in steps
        ):
            return True
    return False


class Rules(Generic[R]):
    """What the patches have handed to a hook, in the catalogue's order."""

    def __init__(self, hook: Callable[[Edit], None]) -> None:
        self.hook = hook
        self._set([])

    def _set(self, entries: list[tuple[Edit, R]]) -> None:
        """A hook's own rule runs once, however many patches have asked for that hook."""
        self._entries = entries
        first: dict[R, tuple[str, R]] = {}
        for edit, rule in entries:
            first.setdefault(rule, (edit.name, rule))
        self._named = tuple(first.values())  # threads walk it

    def __iter__(self) -> Iterator[tuple[str, R]]:
        """Each rule, after the name of its patch."""
        return iter(self._named)

    def add(self, edit: Edit, rule: R) -> None:
        self._set(sorted([*self._entries, (edit, rule)], key=lambda entry: entry[0].rank))

    def discard(self, edit: Edit) -> None:
        self._set([entry for entry in self._entries if entry[0] is not edit])


class Edit:
    """A set of changes that are applied together or not at all."""

    def __init__(self, name: str = "", rank: float = math.inf) -> None:
        """A patch's edit has its name, and its place in the catalogue."""
        self.name, self.rank = name, rank
        self._rules: list[tuple[Rules[Any], Any]] = []
        self._wraps: list[tuple[_Slot, Function]] = []
        self._refreshers: list[Callable[[], object]] = []

    def need(self, owner: Any, *keys: Any) -> None:
        """Declare what the patch uses without wrapping it.

        That is an entry of a table, or an attribute of a module, of a class or of its instances.
        """
        for key in keys:
            if _Slot(owner, key).visible() is _MISSING and not _instances_have(owner, key):
                raise SeamError(f"{_Slot(owner, key)} is missing")

    def wrap(self, owner: Any, key: Any, wrapper: Function) -> None:
        """Route calls through `wrapper(original, ...)`, whose parameters have torch's names."""
        slot = _Slot(owner, key)
        if slot.visible() is _MISSING:
            raise SeamError(f"{slot} is missing")
        original = _function(slot.visible())
        if not callable(original):
            raise SeamError(f"{slot} is not a function")
        _check_signature(slot, original, wrapper)
        self._wraps.append((slot, wrapper))

    def register(self, rules: Rules[R], rule: R) -> None:
        """Give a hook a rule. The hook wraps torch for as long as it has any."""
        rules.hook(self)
        self._rules.append((rules, rule))

    def replace(self, owner: Any, key: Any, function: Function) -> None:
        """Put `function` in the slot, whether or not there is one in it."""
        self._wraps.append((_Slot(owner, key), lambda _, /, *a, **k: function(*a, **k)))

    def fill(self, owner: Any, key: Any, wrapper: Function, default: Function) -> None:
        """Wrap an empty slot. A table that has copied it still gets `default` after the undo."""
        self._wraps.append((_Slot(owner, key, default), wrapper))

    def refresh(self, refresher: Callable[[], object]) -> None:
        """Call `refresher` after applying and after undoing: for caches that hold the original."""
        self._refreshers.append(refresher)

    def apply(self) -> None:
        for rules, rule in self._rules:
            rules.add(self, rule)
        for slot, wrapper in self._wraps:
            _push(self, slot, wrapper)
        for refresher in self._refreshers:
            refresher()

    def undo(self) -> None:
        for slot, wrapper in reversed(self._wraps):
            _pop(self, slot, wrapper)
        for rules, _ in self._rules:
            rules.discard(self)
        for refresher in self._refreshers:
            refresher()

    def __enter__(self) -> Edit:
        self.apply()
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()
