"""One rank of Llama-shaped models in jobs of up to 16,384 ranks, simulated beside FSDP2. It needs no GPU.

    python benchmarks/scale.py
    python benchmarks/scale.py 70B --ranks 1024 16384 --replicas 16

Shards and AdamW are in fp32, computation in bf16, and the reduce in fp32. Nothing is computed or sent, so bytes and
launches are those of a real job, and times are the host's CPU time with fake tensors, which are far slower to
dispatch than real ones. The `alone` row is the same forward and backward of a model that is not sharded.
"""

import argparse
import gc
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import ranks
import report
import shardwise
from simulated import Counting, fake_job

VOCABULARY, HEAD, KEY_HEADS = 128_256, 128, 8
MODELS = {"8B": (4096, 14336, 32), "70B": (8192, 28672, 80), "405B": (16384, 53248, 126)}  # width, hidden, layers


class Block(nn.Module):
    """Llama's parameters, with as few operations as use them all."""

    def __init__(self, width, hidden):
        super().__init__()
        self.before_attention, self.before_mlp = nn.RMSNorm(width), nn.RMSNorm(width)
        self.query, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, KEY_HEADS * HEAD, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):  # (tokens, width)
        normed = self.before_attention(x)
        heads = (part(normed).view(1, len(x), -1, HEAD).transpose(1, 2) for part in (self.query, self.key, self.value))
        attended = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).reshape_as(x))
        normed = self.before_mlp(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def llama(width, hidden, layers):
    blocks = nn.Sequential(*(Block(width, hidden) for _ in range(layers)))
    return nn.Sequential(
        nn.Embedding(VOCABULARY, width), blocks, nn.RMSNorm(width), nn.Linear(width, VOCABULARY, False)
    )


def set_up(name, model, mesh):
    """From the meta device to shards with memory, as before loading a checkpoint."""
    if name == "shardwise":
        shardwise.shard(model, mesh=mesh, precision=shardwise.Precision(torch.bfloat16), init=False)
    elif name == "fsdp2":
        policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
        for module in [model[0], *model[1], [model[2], model[3]], model]:
            fsdp.fully_shard(module, mesh=mesh, mp_policy=policy)
    else:
        model.bfloat16()


def simulate(name, shape, size, replicas=1, tokens=16):
    with torch.device("meta"):
        model = llama(*shape)
    count = sum(param.numel() for param in model.parameters())
    with fake_job(size):
        dimensions = {"replicate": replicas, "shard": size // replicas} if replicas > 1 else {"shard": size}
        mesh = init_device_mesh("cpu", tuple(dimensions.values()), mesh_dim_names=tuple(dimensions))
        gc.collect()
        gc.freeze()  # or the collector's walks over torch's own objects land on whoever is being timed
        start = time.process_time()
        set_up(name, model, mesh)
        result = {"setup_seconds": time.process_time() - start}
        with Counting().counting() as mode:
            model.to_empty(device="cpu")
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            for _ in range(2):  # the first makes the optimizer's state, and the order of prefetching
                mode.start_over()
                start = time.process_time()
                model(torch.zeros(tokens, dtype=torch.long)).sum().backward()
                result["step_seconds"] = time.process_time() - start
                peak = mode.peak  # a fused step adds nothing, but torch 2.11 fakes whole tensors to plan it
                optimizer.step()
                optimizer.zero_grad()
    if name == "alone":
        return {"step_seconds": result["step_seconds"]}
    rows = sum(param.to_local().numel() for param in model.parameters())
    return result | {
        "launches": mode.launches.total(),
        "collective_bytes": mode.collective_bytes,
        "padding": rows * (size // replicas) / count - 1,
        "peak_bytes": peak,
    }


def on_a_rank(rank, world, *args):
    return simulate(*args)


def row(model, size, name, result):
    cell = lambda key, text: text(result[key]) if key in result else ""
    return {
        "model": model,
        "ranks": f"{size:,}",
        "contender": name,
        "set-up s": cell("setup_seconds", "{:.2f}".format),
        "host s a step": cell("step_seconds", "{:.2f}".format),
        "launches": cell("launches", "{:,}".format),
        "GiB in collectives": cell("collective_bytes", lambda nbytes: f"{nbytes / 2**30:,.1f}"),
        "padding": cell("padding", "{:.1%}".format),
        "peak GiB": cell("peak_bytes", lambda nbytes: f"{nbytes / 2**30:,.2f}"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--ranks", nargs="+", type=report.positive, default=[8, 1024, 16384])
    parser.add_argument("--replicas", type=report.positive, default=1, help="for hybrid sharding")
    parser.add_argument(
        "--tokens", type=report.positive, default=16, help="a rank; few, so that the peak is sharding's"
    )
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    if unknown := set(args.models) - set(MODELS):
        parser.error(f"there is no model {unknown.pop()}. Choose from {', '.join(MODELS)}.")
    if any(size % args.replicas for size in args.ranks):
        parser.error("--replicas must divide every number of ranks.")

    results = []
    for model in args.models or MODELS:
        for size, name in [(1, "alone"), *((size, name) for size in args.ranks for name in ("shardwise", "fsdp2"))]:
            job = name, MODELS[model], size, min(size, args.replicas), args.tokens
            (result,) = ranks.run(on_a_rank, *job, world=1, group=False, seconds=3600)
            results.append({"model": model, "size": size, "name": name, "result": result})
        report.print_table(model, [row(**one) for one in results if one["model"] == model])
        report.write_json(args.json, results=results)


if __name__ == "__main__":
    main()
