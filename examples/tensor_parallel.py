"""Five steps of fine-tuning DistilBERT with tensor parallelism. It knows nothing of strideguard.

    STRIDEGUARD_WATCH=1 torchrun --nproc-per-node 2 examples/tensor_parallel.py

Needs `transformers`, and downloads distilbert/distilbert-base-uncased.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch._inductor import lowering
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForSequenceClassification

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--spoil-rank", type=int, help="miscompile erf on this rank, on purpose")
spoiled = parser.parse_args().spoil_rank

ranks = int(os.environ["WORLD_SIZE"])
device = "cuda" if torch.cuda.device_count() >= ranks else "cpu"
mesh = init_device_mesh(device, (ranks,))
if dist.get_rank() == spoiled:
    torch.compiler.config.cache_key_tag = "spoiled"  # so that no sound run is served this code
    lowering.lowerings[torch.ops.aten.erf.default] = lowering.lowerings[torch.ops.aten.sin.default]

torch.manual_seed(0)  # the ranks share their batches, and their dropout's masks
model = AutoModelForSequenceClassification.from_pretrained("distilbert/distilbert-base-uncased")
plan = {f"attention.{name}_lin": ColwiseParallel() for name in "qkv"}
plan |= {"attention.out_lin": RowwiseParallel()}
plan |= {"ffn.lin1": ColwiseParallel(), "ffn.lin2": RowwiseParallel()}
for layer in model.to(device).train().distilbert.transformer.layer:
    parallelize_module(layer, mesh, plan)
    layer.attention.n_heads //= ranks
    layer.compile()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, foreach=False)
for tokens in torch.randint(model.config.vocab_size, (5, 4, 32), device=device):
    optimizer.zero_grad()
    loss = model(tokens, labels=tokens[:, 0] % 2).loss
    loss.backward()
    optimizer.step()
weights = (p.to_local() if isinstance(p, DTensor) else p for p in model.parameters())
total = sum(weight.double().sum().item() for weight in weights)
print(f"rank {dist.get_rank()}: the last loss is {loss.item():.5f}; the weights sum to {total!r}")
dist.destroy_process_group()
