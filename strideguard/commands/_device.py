"""The device that a command runs on."""

from __future__ import annotations

import torch

from ..patches import OLDEST, torch_version
from ..process.errors import UsageError


def device_for(name: str | None) -> str:
    if torch_version() < OLDEST:
        raise UsageError("torch {} is older than {}.{}".format(torch.__version__, *OLDEST))
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name.partition(":")[0] not in ("cpu", "cuda"):
        raise UsageError(f"the device must be cpu or cuda, not {name!r}")
    if name != "cpu" and not torch.cuda.is_available():
        raise UsageError(f"--device {name} was given, but torch sees no CUDA device")
    return name
