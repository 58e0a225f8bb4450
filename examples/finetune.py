"""Five steps of fine-tuning distilgpt2 under DDP. It knows nothing of strideguard.

    STRIDEGUARD_WATCH=warn torchrun --nproc-per-node 2 examples/finetune.py

Needs `transformers`, and downloads distilbert/distilgpt2.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch._inductor import lowering
from transformers import AutoModelForCausalLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--spoil-rank", type=int, help="miscompile tanh on this rank, on purpose")
spoiled = parser.parse_args().spoil_rank

has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpus else torch.device("cpu")
dist.init_process_group("nccl" if has_gpus else "gloo")
if dist.get_rank() == spoiled:
    torch.compiler.config.cache_key_tag = "spoiled"  # so that no sound run is served this code
    lowering.lowerings[torch.ops.aten.tanh.default] = lowering.lowerings[torch.ops.aten.sin.default]

torch.manual_seed(dist.get_rank())
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
model = model.to(device).train()
step = torch.nn.parallel.DistributedDataParallel(torch.compile(model), bucket_cap_mb=512)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
for tokens in torch.randint(model.config.vocab_size, (5, 2, 32), device=device):
    optimizer.zero_grad()
    step(tokens, labels=tokens.clone()).loss.backward()
    optimizer.step()
total = sum(parameter.double().sum().item() for parameter in model.parameters())
print(f"rank {dist.get_rank()}: the weights sum to {total!r}")
dist.destroy_process_group()
