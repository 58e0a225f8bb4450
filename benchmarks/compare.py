"""`check_op` beside opcheck and CrossRefFakeMode, on planted faults: `make compare`.

Each tool is given the same ordinary sample: contiguous, as a test would make it.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch._subclasses import CrossRefFakeMode

import strideguard
from strideguard.process.isolate import Died, isolated
from tests.harness import planted

from .timing import table

FAULTS = {
    "fake_misses_transpose": "the kernel always returns a transposed result; the fake does not",
    "fake_follows_input": "the fake copies the input's strides; the kernel returns contiguous",
    "fake_is_contiguous": "the fake is contiguous; the kernel follows its input",
    "ignores_strides": "the kernel reads its second argument as if contiguous",
    "ignores_offset": "the kernel ignores the storage offset",
    "ignores_row_padding": "the kernel checks only that the last stride is 1",
    "ignores_broadcast": "the kernel cannot take a stride of 0",
    "trusts_unit_stride": "the kernel trusts the stride of a dimension of size 1",
    "gradient_ignores_strides": "backward reads the gradient as if contiguous",
    "writes_its_input": "the strided path uses its input as scratch space",
    "loses_the_write": "an in-place op writes to a contiguous copy",
    "returns_its_input": "one path returns an alias that the schema lacks",
    "wrongly_flexible": "tagged `flexible_layout`, but needs contiguous input",
    "segfaults": "an unaligned input crashes the process",
    "hangs": "an unaligned input never returns",
}


def _sample(name: str) -> tuple[Any, tuple[torch.Tensor, ...]]:
    op = getattr(planted, name)
    count = len(op._opoverload._schema.arguments)
    return op, tuple(
        torch.randn(3, 1, 4, 5, requires_grad="gradient" in name) for _ in range(count)
    )


def _rival(task: tuple[str, str]) -> str:
    op, args = _sample(task[0])
    try:
        if task[1] == "opcheck":
            torch.library.opcheck(op, args)
        else:
            with CrossRefFakeMode(check_strides=True, only_check_ops_with_meta=False):
                op(*args)
    except Exception:
        return "found"
    return "missed"


def main() -> int:
    rivals = ("opcheck", "CrossRefFakeMode")
    verdicts = dict(isolated(_rival, [(name, tool) for name in FAULTS for tool in rivals], 120))
    rows, missed = [("planted fault", *rivals, "`check_op`")], 0
    for name, text in FAULTS.items():
        faults = strideguard.check_op(*_sample(name), raise_exception=False, timeout=5).faults
        ours = f"{faults[0].kind}: {faults[0].seen_with[0]}" if faults else "missed"
        missed += not faults or faults[0].op != f"planted.{name}.default"
        theirs = ("dies" if isinstance(v := verdicts[name, tool], Died) else v for tool in rivals)
        rows.append((text, *theirs, ours))
    table(*rows)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
