"""An ordinary training loop, sharded by one line.

python examples/quickstart.py
torchrun --nproc-per-node 2 examples/quickstart.py
"""

import torch
import torch.distributed as dist
from torch import nn

import shardwise

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 1))

model = shardwise.shard(model)  # before the optimizer is made
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

rank, world = dist.get_rank(), dist.get_world_size()
device = next(model.parameters()).device

for step in range(101):
    x = torch.randn(48, 16)[rank::world].to(device)  # each rank takes its part of the batch
    y = x[:, :1] * x[:, 1:2]
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

    if step % 20 == 0:
        total = loss.detach()
        dist.all_reduce(total)
        if rank == 0:
            print(f"step {step}: loss {total / world:.4f}")

dist.destroy_process_group()
