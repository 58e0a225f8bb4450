"""What the patches cost: `make bench`. Exits with 1 if a limit is missed."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import re
import statistics
import sys
from collections.abc import Iterator

import torch
from torch import nn

from strideguard.activation.selection import DEFAULT
from strideguard.patches._infra.demo import PADDING, any_batch

from .compile_time import compile_ratios
from .models import workloads
from .timing import STOCK, Build, build, build_of, parser_of, ratios, table

COMPILE_LIMIT, RUN_LIMIT, MASKED_LIMIT = 1.05, 1.01, 1.10


def _counts(built: Build) -> tuple[int, int]:
    calls = "".join(re.findall(r"(?s)def call\(.*?\n(?=\S)", built.source))  # backward's too
    kernels = r"^\s+(?:\w+ = )?(?:cpp_\w+|triton_\w+\.run|extern_kernels\.\w+|torch\.ops\.[\w.]+)\("
    return len(re.findall(r"= empty_strided_", calls)), len(
        re.findall(kernels, calls, re.MULTILINE)
    )


def _run_all(builds: list[Build]) -> None:
    for each in builds:
        each.run()


def healthy_programs(options: argparse.Namespace) -> Iterator[bool]:
    rows = [("program", "allocations, stock → patched", "kernels", "compile time", "run time")]
    measured = {}
    for work in workloads(options.device, options.offline, options.k):
        builds: dict[frozenset[str], list[Build]] = {STOCK: [], DEFAULT: []}
        for patches in [*builds] * options.builds:
            builds[patches].append(build_of(work, patches))
        # Every build of a side is timed: where its buffers happen to lie is worth a percent or two.
        sides = {str(bool(p)): functools.partial(_run_all, each) for p, each in builds.items()}
        _, run_time = ratios(sides, options.seconds).values()
        pairs = list(zip(_counts(builds[STOCK][0]), _counts(builds[DEFAULT][0]), strict=True))
        measured[work.name] = pairs, run_time
        print(f"{work.name}: counts {pairs}, run time {run_time:.3f}", file=sys.stderr, flush=True)
    if not measured:
        return
    for name, rounds in compile_ratios(options).items():
        pairs, run_time = measured[name]
        compile_time = statistics.median(rounds)
        spread = f"{compile_time:.3f} ({min(rounds):.3f} to {max(rounds):.3f})"
        rows.append((name, *(f"{a} → {b}" for a, b in pairs), spread, f"{run_time:.3f}"))
        yield (
            all(a == b for a, b in pairs)
            and compile_time <= COMPILE_LIMIT
            and run_time <= RUN_LIMIT
        )
    table(*rows)


def masked_stack(options: argparse.Namespace) -> Iterator[bool]:
    blocks = [(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()) for _ in range(4)]
    stack = nn.Sequential(*(layer for block in blocks for layer in block)).eval()
    stack = stack.to(options.device, memory_format=torch.channels_last)
    x = torch.randn(16 if options.device == "cpu" else 256, 64, 56, 56, device=options.device)
    x = x.contiguous(memory_format=torch.channels_last)
    keep = torch.arange(len(x), device=options.device) % 2 == 0

    def static(x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return stack(x[rows])

    def masked(x: torch.Tensor, keep: torch.Tensor) -> torch.Tensor:
        rows = x[keep]
        torch._check(rows.size(0) >= 1)
        return stack(rows)

    runs = {
        "static shapes, gathered by index": build(static, [x, keep.nonzero()[:, 0]], STOCK).run,
        "masked, patched": build(masked, [x, keep], DEFAULT).run,
        "masked, eager": lambda: masked(x, keep),
    }
    try:
        workaround = build(masked, [x, keep], STOCK, layout_optimization=False)
        runs["masked, stock with `layout_optimization=False`"] = workaround.run
    except (AssertionError, RuntimeError) as error:
        print(f"Stock torch fails even with layout_optimization=False: {type(error).__name__}\n")
    times = ratios(runs, options.seconds)
    table(
        ("channels-last conv stack", "run time"), *((name, f"{r:.3f}") for name, r in times.items())
    )
    yield times["masked, patched"] <= MASKED_LIMIT


def padded_batches(options: argparse.Namespace) -> None:
    on_cpu = options.device == "cpu"
    width, dtype = 1026, torch.float32 if on_cpu else torch.bfloat16
    layers = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.GELU())]
    mlp = nn.Sequential(*layers).to(options.device, dtype)
    x = any_batch(torch.randn(256 if on_cpu else 16384, width, device=options.device, dtype=dtype))
    runs = {
        "not padded": build(mlp, [x], DEFAULT, **PADDING).run,
        "`padding.intermediates`": build(
            mlp, [x], DEFAULT | {"padding.intermediates"}, **PADDING
        ).run,
    }
    times = ratios(runs, options.seconds / 2)
    table(
        ("MLP of width 1026, dynamic batch", "run time"),
        *((name, f"{r:.3f}") for name, r in times.items()),
    )


def main() -> int:
    parser = parser_of(__doc__)
    parser.add_argument("--offline", action="store_true", help="random weights, and no download")
    parser.add_argument("--compiles", type=int, default=6, help="rounds for each compile time")
    parser.add_argument("--builds", type=int, default=2, help="timed on each side for a run time")
    parser.add_argument("--healthy", action="store_true", help="not the masked and padded batches")
    parser.add_argument("--seconds", type=float, default=40, help="of timing for each ratio")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    card = (
        torch.cuda.get_device_name()
        if options.device == "cuda"
        else f"CPU, {torch.get_num_threads()} threads"
    )
    print(f"torch {torch.__version__}, {card}\n")
    with torch.no_grad():
        within = [] if options.k in ("masked", "padded") else list(healthy_programs(options))
        if options.k in "masked" and not options.healthy:
            within += masked_stack(options)
        if options.k in "padded" and not options.healthy:
            padded_batches(options)
            if not within:
                return 0  # it has no limit
    if not options.k and not importlib.util.find_spec("transformers"):
        print("The real architectures were not measured: transformers is not installed.")
    if not within:
        parser.error(f"-k {options.k!r} matches no program")
    print("Every limit is met." if all(within) else "A limit is missed.")
    return int(not all(within))


if __name__ == "__main__":
    sys.exit(main())
