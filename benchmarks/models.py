"""The three models that cost and false alarms are measured on."""

from __future__ import annotations

from collections.abc import Iterator

import torch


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
