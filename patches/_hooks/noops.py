"""Lets rules keep a copy that Inductor's `remove_noop_ops` would replace by its source."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._inductor.fx_passes import post_grad
from torch.fx import Node

from ...base.edit import Edit, Function, Rules


def _same_meta(original: Function, copy: Any, source: Any, /, *args: Any, **kwargs: Any) -> bool:
    is_noop = isinstance(copy, Node) and copy.target in post_grad.noop_registry
    same = original(copy, source, *args, **kwargs)
    return same and not (is_noop and any(rule(copy, source) for _, rule in KEEP))


def _hook(edit: Edit) -> None:
    name = "same_tensor_meta" if hasattr(post_grad, "same_tensor_meta") else "same_meta"
    edit.need(post_grad, "noop_registry")
    edit.wrap(post_grad, name, _same_meta)


KEEP = Rules[Callable[[Node, Node], bool]](_hook)  # given the copy and its source
