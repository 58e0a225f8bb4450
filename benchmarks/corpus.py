"""The programs whose results `make bench-verdicts` judges."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tests.harness.half_models import Block, Tipped, rounded_up

Built = tuple[Callable[..., Any], list[tuple[Tensor, ...]]]  # a function, and its calls
_CALLS, _ROWS, _TOKENS = 3, 2, 32
_HALVES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_TRAINED = {
    "google-t5/t5-small": "Seq2SeqLM",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "SequenceClassification",
    "distilbert/distilgpt2": "CausalLM",
}


class Entry(NamedTuple):
    name: str
    dtype: str
    build: Callable[[], Built]
    calls: int = _CALLS
    has_gradients: bool = True
    gets_faults: bool = True  # whether faults are planted in its results


def _cast(fn: Callable[..., Any], dtype: str) -> Callable[..., Any]:
    return torch.autocast("cpu", _HALVES[dtype])(fn) if dtype in _HALVES else fn


def _on_noise(fn: Callable[..., Any], *size: int, dtype: torch.dtype = torch.float32) -> Built:
    return fn, [(torch.randn(size).to(dtype),) for _ in range(_CALLS)]


def _blocks(dtype: str) -> Built:
    model = nn.Sequential(Block(), Block())
    return _on_noise(_cast(lambda x: model(x), dtype), 4, 16, 96)


def _masked_attention(dtype: str) -> Built:
    project, above = nn.Linear(64, 192), torch.ones(32, 32).triu(1).bool()

    def attend(x: Tensor) -> tuple[Tensor, ...]:
        q, k, v = project(x).chunk(3, -1)
        scores = (q @ k.mT / 8).masked_fill(above, torch.finfo(q.dtype).min)
        return scores, scores.softmax(-1) @ v

    return _on_noise(_cast(attend, dtype), 2, 32, 64)


def _convolutions(dtype: str) -> Built:
    def layer(channels: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(channels, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())

    model = nn.Sequential(layer(3), *(layer(16) for _ in range(7)))
    head, labels = nn.Linear(16, 4), torch.randint(4, (8,))
    fn = _cast(lambda x: F.cross_entropy(head(model(x).mean((2, 3))), labels), dtype)
    return _on_noise(fn, 8, 3, 16, 16)


def _pointwise(dtype: str) -> Built:
    weight = nn.Parameter(torch.randn(128, dtype=_HALVES[dtype]))

    def fn(x: Tensor) -> tuple[Tensor, ...]:
        y = ((x * weight).sin() * 3 + x).tanh() * x - x.cos()
        return y, y.sum(), (y * y).mean(-1)

    return _on_noise(fn, 64, 128, dtype=_HALVES[dtype])


def _router() -> Built:
    block, gate = Block(), nn.Linear(96, 8)

    def route(x: Tensor) -> tuple[Tensor, ...]:
        experts = gate(block(x)).float().topk(2).indices
        return experts, F.one_hot(experts, 8).sum((0, 1, 2)), experts.flatten().argsort(stable=True)

    return _on_noise(_cast(route, "bfloat16"), 16, 32, 96)


def _ties() -> Built:
    def fn(x: Tensor) -> tuple[Tensor, ...]:
        y = rounded_up(x)
        first = torch.stack([torch.full_like(y, 0.5), y]).argmax(0)
        return y > 0.5, (y > 0.5).sum(), first, (y * 16).ceil() / 16

    return fn, [(torch.cat([torch.tensor([0.25]), torch.rand(199) / 2]),) for _ in range(_CALLS)]


def _cancelling() -> Built:
    def fn(x: Tensor) -> tuple[Tensor, ...]:
        return (x - x.mean(-1, keepdim=True)).sum(-1), rounded_up(x) - x * 2

    return _on_noise(fn, 16, 300)


def _rare_rounding() -> Built:
    model = Tipped().eval()
    return lambda tokens: model(tokens), [(torch.randint(10, (2, 5)),) for _ in range(_CALLS)]


def _trained(name: str, kind: str, dtype: str) -> Built:
    import transformers

    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name).eval()
    model.config.use_cache = False
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split())[:20_000]
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text).input_ids)
    batches = [each.view(_ROWS, -1).clone() for each in tokens.split(_ROWS * _TOKENS)[:_CALLS]]

    def loss(x: Tensor) -> Tensor:
        more = {"decoder_input_ids": x.roll(1, 1)} if model.config.is_encoder_decoder else {}
        logits = model(x, **more).logits.float()
        labels = x.roll(0 if more else -1, 1) if logits.dim() == 3 else x[:, 3] % 2
        return F.cross_entropy(logits.flatten(0, -2), labels.flatten())

    return _cast(loss, dtype), [(batch,) for batch in batches]


def sound() -> Iterator[Entry]:
    for dtype in ("float32", *_HALVES):
        yield Entry("two blocks", dtype, functools.partial(_blocks, dtype))
        yield Entry("masked attention", dtype, functools.partial(_masked_attention, dtype))
    for dtype in ("float32", "bfloat16"):
        yield Entry("eight convolutions", dtype, functools.partial(_convolutions, dtype))
    for dtype in _HALVES:
        yield Entry("pointwise ops", dtype, functools.partial(_pointwise, dtype))
    yield Entry("a router", "bfloat16", _router, has_gradients=False, gets_faults=False)
    yield Entry("ties", "float32", _ties, has_gradients=False, gets_faults=False)
    yield Entry("terms that cancel", "float32", _cancelling, has_gradients=False, gets_faults=False)
    yield Entry("a rare rounding", "bfloat16", _rare_rounding, gets_faults=False)
    for name, kind in _TRAINED.items():
        title = "-".join(name.partition("/")[2].split("-")[:2])
        yield Entry(title, "bfloat16", functools.partial(_trained, name, kind, "bfloat16"))


def miscompiled() -> Iterator[Entry]:
    """Yields programs that stock torch 2.13 gets wrong on a CPU."""
    nan, ramp = torch.nan, torch.arange(1.0, 41)

    def pooled() -> Built:
        image = nn.Parameter(torch.randn(1, 3, 8, 8))
        return lambda x: F.avg_pool2d(image * x, 3, 2, ceil_mode=True), [(torch.tensor(1.5),)]

    programs: dict[str, tuple[Callable[..., Any], ...]] = {
        "floor division": (lambda x, y: x // y, lambda: (ramp / 2, torch.full((40,), 0.1))),
        "remainder": (lambda x, y: x % y, lambda: (ramp * 1e9, torch.full((40,), 7.0))),
        "least byte": (lambda x: x.min(), lambda: (torch.randint(40, 200, (20,)).byte(),)),
        "tiny deviation": (lambda x: x.std(-1).log(), lambda: (torch.randn(3, 40) * 1e-28,)),
        "NaN times 0": (lambda x, y: x + y * 0, lambda: (ramp, ramp.where(ramp != 7, nan))),
        "nearest pixels": (
            lambda x: F.interpolate(x.sin(), scale_factor=(1.2, 1.75)),
            lambda: (torch.randn(1, 2, 4, 4),),
        ),
        "dtype of a cumsum": (
            lambda x: (torch.ones(x.shape).bool().cumsum(0, dtype=torch.half), x + 1),
            lambda: (ramp,),
        ),
    }
    for name, (fn, inputs) in programs.items():
        build = functools.partial(lambda fn, inputs: (fn, [inputs()]), fn, inputs)
        yield Entry(name, "float32", build, calls=1, has_gradients=False)
    yield Entry("overhanging pool", "float32", pooled, calls=1)
