"""The programs that cost and false alarms are measured on."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from strideguard.patches._infra.demo import any_batch


def models(
    device: str, offline: bool = False
) -> Iterator[tuple[str, torch.nn.Module, torch.Tensor]]:
    """Each with its name and an input. `offline` gives the same networks with random weights."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    def load(name: str, config: object) -> torch.nn.Module:
        auto = transformers.AutoModel
        model = auto.from_config(config) if offline else auto.from_pretrained(name)
        model.config.use_cache = False
        return model.eval().to(device, torch.float32)

    resnet = load("microsoft/resnet-50", transformers.ResNetConfig())
    yield "ResNet-50", resnet, torch.randn(2, 3, 224, 224, device=device)
    whisper = load("openai/whisper-tiny", transformers.WhisperConfig())
    yield "whisper-tiny encoder", whisper.encoder, torch.randn(1, 80, 3000, device=device)
    gpt = load("distilbert/distilgpt2", transformers.GPT2Config(n_layer=6))
    yield "distilgpt2", gpt, torch.randint(50257, (2, 64), device=device)


class Workload(NamedTuple):
    name: str
    fn: Callable[..., Any]
    args: tuple[torch.Tensor, ...]
    sizes: str = "static"
    trained: tuple[torch.Tensor, ...] = ()  # the parameters, if backward is part of it
    fullgraph: bool = True
    compiles_quickly: bool = False


def _training(name: str, model: nn.Module, x: torch.Tensor) -> Workload:
    def loss(x: torch.Tensor) -> torch.Tensor:
        return model(x).last_hidden_state.square().mean()

    return Workload(f"{name}, training", loss, (x,), trained=tuple(model.train().parameters()))


def classifiers(device: str) -> Iterator[Workload]:
    """Training with a real loss, whose gradients are more than rounding. Weights are random."""
    import transformers

    layers = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    # Left open, its first call would set this, and its second would compile again.
    config = transformers.ResNetConfig(**layers, problem_type="single_label_classification")
    resnet = transformers.ResNetForImageClassification(config)
    small = transformers.GPT2Config(n_layer=3, n_embd=384, n_head=6, use_cache=False)
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
    bert = transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=3, **sizes))
    on_cpu = device == "cpu"  # a GPU gets batches that keep it busy
    tokens = torch.randint(50257, (2, 64) if on_cpu else (16, 512))
    images = torch.randn((8, 3, 128, 128) if on_cpu else (256, 3, 224, 224))
    for name, model, *args in [
        ("ResNet-18", resnet, images, torch.randint(2, (len(images),))),
        (
            "GPT-2 of 3 layers, with dropout",
            transformers.GPT2LMHeadModel(small),
            tokens,
            tokens.clone(),
        ),
        ("BERT of 3 layers, with dropout", bert, tokens % 30522, tokens % 30522),
    ]:
        trained = tuple(model.to(device).train().parameters())
        yield Workload(
            name,
            _loss_of(model),
            tuple(t.to(device) for t in args),
            trained=trained,
            fullgraph=False,
        )


def _loss_of(model: nn.Module) -> Callable[..., torch.Tensor]:
    return lambda x, labels: model(x, labels=labels).loss


def _deep_unbacked(device: str) -> Workload:
    """No convolution and no norm, with which stock torch would fail."""
    gain = torch.rand(32, 1, 1, device=device)

    def fn(x: torch.Tensor, keep: torch.Tensor) -> torch.Tensor:
        y = x[keep]
        for _ in range(40):
            y = (y * gain).tanh() + y.mean((2, 3), keepdim=True)
        return y

    x = torch.randn(16, 32, 16, 16, device=device)
    return Workload("40 blocks, unbacked batch", fn, (x, torch.arange(16, device=device) % 2 == 0))


def _cache_update(device: str) -> Workload:
    def step(keys: torch.Tensor, new: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        keys.copy_(new)
        keys.mul_(0.125)
        return keys @ weight

    cache = torch.zeros(32, 32, 512, 128, device=device)
    new, weight = torch.randn(32, 32, 1, 128, device=device), torch.randn(128, 128, device=device)
    args = cache[:, :, 9:10], new, weight
    return Workload("a step of a 256 MiB cache", step, args, compiles_quickly=True)


def _optimizer_step(device: str) -> Workload:
    layers = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8))).to(device)
    for parameter in layers.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.AdamW(layers.parameters(), lr=1e-6, foreach=True)
    optimizer.step()
    return Workload("a step of AdamW on 16 tensors", optimizer.step, (), fullgraph=False)


def _activation(device: str) -> Workload:
    def fn(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return nn.functional.hardtanh_(x.add_(bias))

    x, bias = torch.randn(2048, 2048, device=device), torch.randn(2048, device=device)
    return Workload("an in-place activation", fn, (x, bias), compiles_quickly=True)


def workloads(device: str, offline: bool, only: str = "") -> Iterator[Workload]:
    """Those whose name contains `only`. The real architectures need `transformers`."""
    found = [
        _deep_unbacked(device),
        _cache_update(device),
        _optimizer_step(device),
        _activation(device),
    ]
    if importlib.util.find_spec("transformers"):
        import transformers

        pretrained = list(models(device, offline))
        found[:0] = [Workload(name, model, (x,)) for name, model, x in pretrained]
        name, gpt, tokens = pretrained[-1]
        found.append(Workload(f"{name}, dynamic batch", gpt, (any_batch(tokens.clone()),), "auto"))
        layers = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
        resnet = transformers.ResNetModel(transformers.ResNetConfig(**layers)).to(device)
        found.append(_training("ResNet-18", resnet, torch.randn(4, 3, 96, 96, device=device)))
        small = transformers.GPT2Config(n_layer=3, n_embd=384, n_head=6, use_cache=False)
        found.append(
            _training("GPT-2 of 3 layers", transformers.GPT2Model(small).to(device), tokens)
        )
    return (each for each in found if only in each.name)
