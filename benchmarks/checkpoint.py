"""Time and memory of initialising, exporting, loading and saving a Llama, beside torch's distributed checkpoint.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 4 benchmarks/checkpoint.py FOLDER

It needs Linux, the `hf` extra, and room in FOLDER for two copies of the state, which it deletes afterwards. Memory is
the peak resident size during a call, less the size before it and any shards that the call creates, on the worst rank.
"""

import argparse
import ctypes
import gc
import os
import re
import shutil
import statistics
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers

import shardwise

MIB = 2**20
results = defaultdict(list)


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def shard_bytes(model):
    return sum(param.to_local().nbytes for param in model.parameters())


def measure(name, call, *args, **kwargs):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the call could hide in memory that an earlier one has freed
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    dist.barrier()
    start = time.perf_counter()
    result = call(*args, **kwargs)
    dist.barrier()
    added = resident("VmHWM") - before - (shard_bytes(result) if isinstance(result, torch.nn.Module) else 0)
    worst = torch.tensor([time.perf_counter() - start, added / MIB])
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    results[name].append(worst.tolist())
    return result


def on_first_rank(call, *args):
    if dist.get_rank() == 0:
        call(*args)
    dist.barrier()


def evict(folder):
    for file in filter(Path.is_file, folder.rglob("*")):
        with open(file, "rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def torch_state(model, optimizer):
    return {"model": model.state_dict()} | ({"optimizer": optimizer.state_dict()} if optimizer else {})


def torch_save(path, model, optimizer):
    dcp.save(torch_state(model, optimizer), storage_writer=dcp.FileSystemWriter(path, sync_files=True))


def torch_load(path, model, optimizer):
    dcp.load(torch_state(model, optimizer), checkpoint_id=path)  # in place


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=22, help="22 make 1.1 billion parameters")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--adam", action="store_true", help="save and load Adam's state too")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    transformers.logging.disable_progress_bar()
    root = args.folder / "shardwise-benchmark"
    on_first_rank(lambda: root.mkdir(parents=True))
    try:
        compare(args, root)
    finally:
        if dist.get_rank() == 0:
            shutil.rmtree(root)
    dist.destroy_process_group()


def compare(args, root):
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=args.layers, **sizes))
    measure("initialise", shardwise.shard, model, device="cpu")
    measure("export", shardwise.export, root / "export", model)
    del model
    model = measure("from_pretrained", shardwise.from_pretrained, root / "export", device="cpu")
    on_first_rank(shutil.rmtree, root / "export")

    optimizer = torch.optim.AdamW(model.parameters()) if args.adam else None
    for param in model.parameters() if optimizer else ():
        param.grad = torch.ones_like(param)
        optimizer.step()
        param.grad = None
    contenders = [("", shardwise.save, shardwise.load), ("torch: ", torch_save, torch_load)]
    for _ in range(args.rounds):
        for prefix, save, load in contenders:
            path = root / "checkpoint"
            measure(f"{prefix}save", save, path, model, optimizer)
            measure(f"{prefix}load, cached", load, path, model, optimizer)
            on_first_rank(evict, path)
            measure(f"{prefix}load, from disk", load, path, model, optimizer)
            on_first_rank(shutil.rmtree, path)
        contenders.reverse()
    on_first_rank(report, model)


def report(model):
    unit = max(float(line.split()[-1].replace(",", "")) for line in shardwise.describe(model).splitlines()[2:])
    print(f"{model.num_parameters():,} parameters on {dist.get_world_size()} ranks")
    print(f"shards of rank 0: {shard_bytes(model) / MIB:,.0f} MiB; largest unit: {unit:,.0f} MiB")
    print(f"{'':24}{'median s':>10}{'range':>14}{'/ torch':>9}{'added MiB':>11}")
    medians = {name: statistics.median(seconds for seconds, _ in runs) for name, runs in results.items()}
    for name, runs in results.items():
        seconds, memory = zip(*runs, strict=True)
        ratio = f"{medians[name] / medians[f'torch: {name}']:.2f}" if f"torch: {name}" in medians else ""
        spread = f"{min(seconds):.2f}-{max(seconds):.2f}"
        print(f"{name:24}{medians[name]:10.2f}{spread:>14}{ratio:>9}{max(memory):11,.0f}")


if __name__ == "__main__":
    main()
