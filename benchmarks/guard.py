"""What the guard of `alias.inputs` costs for many views. Exits with 1 if the limit is missed."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from strideguard.activation import registry
from strideguard.activation.selection import DEFAULT

from .timing import STOCK, parser_of, ratios, table

LIMIT = 3
SHAPES: dict[str, Callable[[int], list[torch.Tensor]]] = {
    "columns": lambda count: list(torch.zeros(4, count).unbind(1)),
    "rows": lambda count: list(torch.zeros(count, 4).unbind(0)),
}


def _idle(gm: torch.fx.GraphModule, inputs: Any) -> Any:
    """A backend whose code does nothing, so that no kernel dilutes the guard."""
    result = torch.zeros(())
    return make_boxed_func(lambda *args: [result])


def _contender(patches: frozenset[str], pools: list[list[torch.Tensor]]) -> Callable[[], Any]:
    def step(total: torch.Tensor, views: list[torch.Tensor]) -> torch.Tensor:
        return total.add_(torch.stack(views).sum(0)).sum()

    step.__code__ = step.__code__.replace()
    backend = aot_autograd(fw_compiler=_idle, keep_inference_input_mutations=True)
    compiled = torch.compile(step, backend=backend, fullgraph=True)
    calls = [functools.partial(compiled, views[0], views[1:]) for views in pools]
    with registry.only(patches):
        for call in calls:
            call()
    turns = itertools.cycle(calls)
    return lambda: next(turns)()


def main() -> int:
    parser = parser_of(__doc__)
    parser.add_argument("--views", type=int, default=5000)
    parser.add_argument("--seconds", type=float, default=10, help="of timing for each ratio")
    options = parser.parse_args()
    found = {}
    for name in (name for name in SHAPES if options.k in name):
        pools = [SHAPES[name](options.views) for _ in range(2)]
        sides = {str(bool(patches)): _contender(patches, pools) for patches in (STOCK, DEFAULT)}
        found[name] = ratios(sides, options.seconds)["True"]
    table((f"{options.views} views", "call time"), *((n, f"{r:.2f}") for n, r in found.items()))
    return int(max(found.values()) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
