"""Load a pretrained model, add LoRA, train, save, resume on any number of ranks, and export. Needs the extra `hf`.

torchrun --nproc-per-node 2 examples/lora.py HuggingFaceTB/SmolLM2-135M-Instruct runs/lora 20
torchrun --nproc-per-node 1 examples/lora.py HuggingFaceTB/SmolLM2-135M-Instruct runs/lora 40
"""

import sys
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import transformers

import shardwise

name, out, steps = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])

model = shardwise.from_pretrained(name, dtype=torch.float32)  # each rank reads only its rows
model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
model = shardwise.shard(model).train()  # shards the adapters that were just added
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

done = shardwise.load(out / "checkpoint", model, optimizer)["step"] if (out / "checkpoint").exists() else 0

tokenizer = transformers.AutoTokenizer.from_pretrained(name)
rank = dist.get_rank()
tokens = tokenizer(f"Rank {rank} holds its own rows of every weight.", return_tensors="pt").input_ids.to(model.device)

for step in range(done + 1, steps + 1):
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"step {step}: loss {loss.item():.4f}")
    if step % 10 == 0 or step == steps:
        shardwise.save(out / "checkpoint", model, optimizer, extra={"step": step})

shardwise.export(out / "model", model, merge=True)  # opens in plain transformers
dist.destroy_process_group()
