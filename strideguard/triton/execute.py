"""One launch of a Triton kernel, a program of its grid at a time."""

from __future__ import annotations

import math
import threading
import time
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from ..base.edit import Edit
from ..process import budget
from ..process.busy import is_checking
from ..process.errors import Unchecked
from ..process.source import unprofiled
from ..process.torch_errors import brief
from . import language, launches, memory, overflow
from .replay import Replay
from .rewrite import as_python

_SAMPLE = 0.25  # seconds of a launch, from which the rest of it is estimated
_one_at_a_time = threading.RLock()
_followed: set[tuple[Any, ...]] = set()


class _NotCompiled:
    """What a launch returns. A library may keep it, and launch it again with all the arguments."""

    def __init__(self, kernel: Any, arguments: dict[str, Any]) -> None:
        self._kernel = kernel
        self._constants = {p.name: arguments[p.name] for p in kernel.params if p.is_constexpr}

    def __getitem__(self, grid: Any) -> Any:
        def launch(*args: Any, stream: Any = None) -> None:
            names = self._kernel.arg_names
            if len(args) < len(names):
                names = [name for name in names if name not in self._constants]
            given = self._constants | dict(zip(names, args, strict=True))
            _launch(self._kernel, grid=grid, warmup=False, **given)

        return launch

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise Unchecked(f"an interpreted kernel has no {name}: it was not compiled for a GPU")


def _converted(name: str, value: Any, extents: list[memory.Extent]) -> Any:
    """Returns an argument as the kernel sees it."""
    if isinstance(value, tuple):
        items = [_converted(f"{name}[{n}]", item, extents) for n, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else tl.tuple(items)
    if isinstance(value, (bool, float)):
        dtype = tl.int1 if isinstance(value, bool) else tl.float32
        return interpreter.interpreter_semantic.scalar_constant(value, dtype)
    result = interpreter._implicit_cvt(value)
    if isinstance(tensor := getattr(value, "base", value), torch.Tensor):  # or a wrapper of one
        extents.append(memory.Extent(name, tensor))
        if isinstance(result, tl.tensor):
            extents[-1].tag(result)
    return result


def _programs(kernel: Any, sizes: list[int], values: dict[str, Any], around_first: Any) -> None:
    builder, function = interpreter.interpreter_builder, as_python(kernel.fn)
    builder.set_grid_dim(*sizes)
    start, count = time.monotonic(), math.prod(sizes)
    for done in range(count):
        if done > 1 and (spent := time.monotonic() - start) > _SAMPLE:
            budget.need_time(kernel.fn.__name__, spent / done * (count - done))
        builder.set_grid_idx(*map(int, np.unravel_index(done, sizes)))
        with nullcontext() if done else around_first:
            function(**values)


def _following(launch: launches.Launch | None, arguments: dict[str, Any], constants: Any) -> Any:
    """Returns a context that looks for overflows, once for each of a kernel's specializations."""
    if launch is None or is_checking():
        return nullcontext()
    key = launch.definition, *(repr(arguments[name]) for name in sorted(constants))
    if key in _followed:
        return nullcontext()
    _followed.add(key)
    return overflow.following(launch)


def _run(kernel: Any, grid: Any, arguments: dict[str, Any]) -> None:
    name, constants = kernel.fn.__name__, {p.name for p in kernel.params if p.is_constexpr}
    sizes = [*map(int, grid(arguments) if callable(grid) else grid), 1, 1][:3]
    launch = launches.Launch.of(kernel, arguments, is_interpreted=True)
    extents: list[memory.Extent] = []
    try:
        # Masked lanes compute rubbish, as on a GPU.
        with _one_at_a_time, unprofiled(), language.interpreted(), np.errstate(all="ignore"):
            values = {
                key: value if key in constants else _converted(key, value, extents)
                for key, value in arguments.items()
            }
            for p in kernel.params:
                if p.annotation_type in ("i64", "u64") and isinstance(values[p.name], tl.tensor):
                    values[p.name] = values[p.name].to(tl.int64)
            replay = Replay(kernel.fn, sizes, arguments, extents) if launch else None
            if replay and (earlier := replay.repeat()):
                launch = earlier
            else:
                with memory.guarding(name, launch, extents) as guard:
                    _programs(kernel, sizes, values, _following(launch, arguments, constants))
                if replay and launch and guard.is_plain:
                    replay.keep(launch)
    except (Unchecked, AssertionError, MemoryError):  # an assertion fails on a GPU too
        raise
    except Exception as error:
        if isinstance(error, IndexError) and not launch:
            raise
        raise Unchecked(f"the interpreter cannot run {name}: {brief(error)}") from error
    launches.tell(launch)


def _launch(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    bound = kernel.signature.bind(**launches.arguments_of(kernel, args, kwargs))
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    if warmup:
        return _NotCompiled(kernel, arguments)
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    if all(getattr(value, "is_cpu", True) for value in arguments.values()):
        _run(kernel, grid, arguments)
    else:
        ferry = interpreter.GridExecutor(kernel.fn, kernel.arg_names, grid)
        _, on_host = ferry._init_args_hst((), arguments)
        _run(kernel, grid, on_host)
        ferry._restore_args_dev((), (), arguments, on_host)
    return _NotCompiled(kernel, arguments)


def _first_config(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs an autotuned kernel with its first config.

    Nothing is timed, and so nothing is put in the autotuner's caches.
    """
    self.nargs = named = dict(zip(self.arg_names, args, strict=False))
    self.best_config = chosen = (self.prune_configs(kwargs) if self.configs[1:] else self.configs)[
        0
    ]
    self.nargs = None
    if chosen.pre_hook:
        chosen.pre_hook({**named, **kwargs, **chosen.all_kwargs()})
    return self.fn.run(*args, **{**chosen.all_kwargs(), **kwargs})


def _untimed(self: Any, /, *_: Any, **__: Any) -> list[float]:
    """Finds all configs equally fast, for a library's own tuner, which then takes its first."""
    return [1.0, 1.0, 1.0]  # the median and two quantiles


def install(edit: Edit) -> None:
    edit.replace(JITFunction, "__call__", lambda self, /, *a, **k: as_python(self.fn)(*a, **k))
    edit.replace(JITFunction, "run", _launch)
    edit.replace(Autotuner, "run", _first_config)
    edit.replace(Autotuner, "_bench", _untimed)
