"""Control flow that is plain Python in eager, where torch's own would trace. Repros contain it."""

from typing import Any

import torch
from torch._higher_order_ops.scan import scan
from torch.utils.checkpoint import checkpoint


def branch(flag: torch.Tensor, first: Any, second: Any, x: torch.Tensor) -> torch.Tensor:
    if torch.compiler.is_compiling():
        y = torch.cond(flag, first, second, (x,))
    else:
        y = first(x) if flag else second(x)
    return y.clone(memory_format=torch.contiguous_format)  # no one layout is right for both


def loop(kind: str, step: Any, x: torch.Tensor) -> torch.Tensor:
    if not torch.compiler.is_compiling():
        y = step(step(x))
    elif kind == "scan":  # it refuses a carry that backward saves as well
        y = scan(lambda t, n: (step(t).clone(), n + 1), x, x.new_zeros(2, 1))[0]
    else:
        start = torch.zeros((), dtype=torch.long, device=x.device)
        y = torch.while_loop(lambda n, t: n < 2, lambda n, t: (n + 1, step(t)), (start, x))[1]
    return y.clone(memory_format=torch.contiguous_format)


@torch.compiler.nested_compile_region
def _nested(body: Any, x: torch.Tensor) -> torch.Tensor:
    return body(x)


def region(kind: str, body: Any, x: torch.Tensor) -> torch.Tensor:
    if not torch.compiler.is_compiling():
        return body(x)
    return checkpoint(body, x, use_reentrant=False) if kind == "checkpoint" else _nested(body, x)


@torch.compiler.disable
def caller(*results: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """It writes to each result, outside the graph."""
    for result in results:
        result[(0,) * result.dim()] += 5
    return results
