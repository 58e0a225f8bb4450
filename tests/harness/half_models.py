"""Small models whose rounding under autocast is hard to judge."""

import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import lowering

from tests.harness import miscompiled

rounded_up = miscompiled.op("rounded_up", miscompiled.double)
miscompiled.drop(rounded_up, lambda x: lowering.mul(x, 2 + 2**-21))


class Block(nn.Module):
    """The true gradient of its key's bias is 0."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(96, 96) for _ in range(3))
        self.norm = nn.LayerNorm(96)

    def forward(self, x):
        weights = (self.query(x) @ self.key(x).mT / 10).softmax(-1)
        y = weights @ self.value(x)
        return self.norm(x + y * y.sigmoid())


class Tipped(nn.Module):
    """Compiled, the last bit of its gate falls the other way, which doubles the result."""

    def __init__(self, then=lambda x: x):
        super().__init__()
        self.embedding, self.block, self.then = nn.Embedding(10, 96), Block(), then
        self.gate = nn.Parameter(torch.tensor([0.25]))

    def forward(self, tokens):
        gate = rounded_up(self.gate.detach())
        with torch.autocast(tokens.device.type, torch.bfloat16):
            y = self.block(F.dropout(self.embedding(tokens), 0.1, self.training))
        return self.then(y * (1 + ((gate > 0.5) & (gate < 0.500001))) + 0 * self.gate)
