"""ResNet-50 on the crops that a detector kept. How many there are depends on the data.

    python examples/kept_crops.py                  eager's numbers, and what the patches did
    STRIDEGUARD=0 python examples/kept_crops.py    as without the import: a stride assertion fails

Needs `transformers`, and downloads microsoft/resnet-50.
"""

import torch
from transformers import ResNetForImageClassification

import strideguard

device = "cuda" if torch.cuda.is_available() else "cpu"
model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
model = model.to(device, memory_format=torch.channels_last)


def classify(crops: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    kept = crops[scores > 0.5]
    torch._check(kept.size(0) >= 1)
    return model(kept).logits


compiled = torch.compile(classify, fullgraph=True)
crops = torch.rand(4, 3, 64, 64, device=device).contiguous(memory_format=torch.channels_last)
with torch.no_grad():
    for scores in torch.tensor([[0.9, 0.1, 0.8, 0.7], [0.2, 0.1, 0.6, 0.3]], device=device):
        logits = compiled(crops, scores)
        gap = (logits - classify(crops, scores)).abs().max()
        print(f"kept {len(logits)} of {len(crops)} crops; largest difference from eager {gap:.1e}")
    print(strideguard.explain(classify, (crops, scores)))
