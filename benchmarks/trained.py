"""A watch on trained models under autocast, whose rounding is uneven: part of `make real-world`.

Exits with 1 on an alarm, or if a step is not checked.
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import strideguard

from .bfloat16 import fast_products
from .timing import parser_of, table, watching
from .watch import CHECK_LIMIT, added_steps, forget_earlier_checks, skips_of

_ROWS, _TOKENS, _PIXELS = 4, 64, 112
_CLASSES = {"problem_type": "single_label_classification"}
_MODELS = {
    "distilbert/distilgpt2": (transformers.AutoModelForCausalLM, {"use_cache": False}),
    "google-t5/t5-small": (transformers.AutoModelForSeq2SeqLM, {"use_cache": False}),
    "distilbert/distilbert-base-uncased": (
        transformers.AutoModelForSequenceClassification,
        _CLASSES,
    ),
    "facebook/dinov2-small": (transformers.AutoModelForImageClassification, _CLASSES),
}


def _inputs(name: str, model: Any) -> Iterator[Tensor]:
    """Random images, or the prose of Python's reference."""
    while model.main_input_name == "pixel_values":
        yield torch.randn(_ROWS, 3, _PIXELS, _PIXELS)
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split())
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text).input_ids)
    for batch in tokens.split(_ROWS * _TOKENS)[:-1]:
        yield batch.view(_ROWS, _TOKENS).clone()


def _row(name: str, dropout: bool, steps: int, device: str) -> tuple[list[Any], bool]:
    torch.manual_seed(0)
    torch._dynamo.reset()
    kind, settings = _MODELS[name]
    model = kind.from_pretrained(name, **settings).to(device).train(dropout)
    loss = torch.autocast(device, torch.bfloat16)(lambda x, labels: model(x, labels=labels).loss)
    compiled, costs, alarms, skipped = torch.compile(loss), [], 0, 0

    def step_of(fn: Any, *batch: Tensor) -> Any:
        return lambda: torch.autograd.grad(fn(*batch), [*model.parameters()], allow_unused=True)

    with watching(calls=0) as session:
        for n, x in zip(range(steps), _inputs(name, model), strict=False):
            labels = torch.randint(2, (_ROWS,)) if settings is _CLASSES else x.clone()
            run, eager = (step_of(fn, x.to(device), labels.to(device)) for fn in (compiled, loss))
            if not n:
                run(), eager()
            forget_earlier_checks()
            try:
                costs.append(added_steps(session, run, eager))
            except strideguard.LayoutError:
                alarms += 1
            for text in skips_of(session):
                print(f"not checked: {text}", file=sys.stderr)
            skipped += bool(skips_of(session))
            session.findings.not_checked.clear()
    sizes = (f"{of(costs or [0]):.1f}" for of in (statistics.median, statistics.mean, max))
    over = sum(cost > CHECK_LIMIT for cost in costs)
    title = name.partition("/")[2] + ", without dropout" * (not dropout)
    return [title, n + 1, alarms, skipped, " / ".join(sizes), over], not (alarms or skipped)


def main() -> int:
    parser = parser_of(__doc__)
    parser.add_argument("--steps", type=int, default=30, help="for each model")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    runs = [(name, True) for name in _MODELS] + [("google-t5/t5-small", False)]
    if not (runs := [(name, dropout) for name, dropout in runs if options.k in name]):
        parser.error(f"-k {options.k!r} matches no model")
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    rows = []
    with fast_products(options.device):
        for name, dropout in runs:
            rows.append(_row(name, dropout, options.steps, options.device))
            print(*rows[-1][0], sep=" | ", file=sys.stderr, flush=True)  # for a run that is cut off
    cost = "eager steps for a check: median / mean / most"
    head = "model", "steps", "alarms", "not checked", cost, f"checks over {CHECK_LIMIT}"
    table(head, *(row for row, _ in rows))
    return int(not all(quiet for _, quiet in rows))


if __name__ == "__main__":
    sys.exit(main())
