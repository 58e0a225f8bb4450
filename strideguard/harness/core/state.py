"""Leaves the user's modules, random numbers and compiled functions as a check found them."""

from __future__ import annotations

import collections
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo import convert_frame, eval_frame, pgo


def modules_behind(fn: Any) -> list[torch.nn.Module]:
    """The modules that a function is, is bound to, closes over or names."""
    candidates = [fn, getattr(fn, "__self__", None), *getattr(fn, "args", ())]
    for cell in getattr(fn, "__closure__", None) or ():
        try:
            candidates.append(cell.cell_contents)
        except ValueError:  # not yet assigned
            continue
    if hasattr(fn, "__code__") and hasattr(fn, "__globals__"):
        candidates += [fn.__globals__.get(name) for name in fn.__code__.co_names]
    return [m for c in candidates if isinstance(c, torch.nn.Module) for m in c.modules()]


@contextmanager
def attributes_kept(modules: list[torch.nn.Module]) -> Iterator[None]:
    """Undo assignments to the modules, and changes to the lists and dicts that they hold."""
    holders: list[Any] = [vars(module) for module in modules]
    holders += [v for h in holders for v in h.values() if isinstance(v, (dict, list))]
    saved = [holder.copy() for holder in holders]
    try:
        yield
    finally:
        for holder, before in zip(holders, saved, strict=True):
            if isinstance(holder, list):
                holder[:] = before
            else:
                for key in holder.keys() - before.keys():
                    del holder[key]
                holder.update(before)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    on_gpu = torch.cuda.is_initialized()
    python = random.getstate()
    with torch.random.fork_rng(range(torch.cuda.device_count()) if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.manual_seed_all(seed)
        random.seed(seed)
        try:
            yield
        finally:
            random.setstate(python)


def _compiled_code() -> dict[int, Any]:
    seen = (ref() for ref in convert_frame.input_codes.seen)
    return {
        id(code): code for code in seen if code and eval_frame._debug_get_cache_entry_list(code)
    }


@contextmanager
def dynamo_kept() -> Iterator[None]:
    """Forget what Dynamo compiles in the block, and which sizes it has seen change."""
    before, sizes_seen = _compiled_code(), pgo._CODE_STATE
    pgo._CODE_STATE = collections.defaultdict(pgo.CodeState)
    try:
        yield
    finally:
        pgo._CODE_STATE = sizes_seen
        for key, code in _compiled_code().items():
            if key not in before:
                eval_frame.reset_code(code)
