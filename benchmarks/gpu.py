"""Tokens a second and peak memory of a Llama of 1.1 billion parameters in bf16, beside FSDP2, on this machine's GPUs.

    python benchmarks/gpu.py
    DEVICE=cpu python benchmarks/gpu.py --tiny      tries the benchmark itself, with no GPU

It runs twice: on NCCL, with a rank on each GPU or two on a single one, and as one rank of 8 on the fake process
group, which sends nothing and so shows the overhead. Shards, AdamW and the reduce are in fp32.
"""

import argparse
import dataclasses
import statistics
import sys
import time
from pathlib import Path

from ranks import gpus, run  # first, since it has to set up the environment

# isort: split

import torch

import contenders
import report
from simulated import fake_job
from workloads import Shape, Workload

SHAPE = Shape(width=2048, layers=16, vocabulary=32000, hidden=8192, heads=32, key_heads=8)
WORKLOAD = Workload("1.1 B parameters in bf16", SHAPE, (2, 2048), 5, ("shardwise-c10d", "fsdp2"), tolerance=1e-2)
WARM_UP, FAKE_RANKS, TARGET = 3, 8, 1.05


def measure(name, workload, device, rank):
    with device:
        model = workload.build()
    job = contenders.prepare(name, model, workload, device, torch.bfloat16)
    batches = workload.batches(rank, device)
    losses = [job.step(batches) for _ in range(WARM_UP)]
    gpus.synchronize()
    if not gpus.ON_CPU:
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    losses += [job.step(batches) for _ in range(workload.steps)]  # the host runs ahead, as it does in training
    gpus.synchronize()
    seconds = (time.perf_counter() - start) / workload.steps
    memory = {} if gpus.ON_CPU else torch.cuda.memory_stats()
    return {
        "seconds": seconds,
        "allocated": memory.get("allocated_bytes.all.peak", 0),
        "reserved": memory.get("reserved_bytes.all.peak", 0),
        "retries": memory.get("num_alloc_retries", 0),
        "losses": [loss.item() for loss in losses],
        "device": "cpu" if gpus.ON_CPU else torch.cuda.get_device_name(),
    }


def on_nccl(rank, world, name, workload):
    return measure(name, workload, gpus.start(rank, world), rank)


def on_the_fake_group(rank, world, name, workload):
    device = gpus.claim(rank)
    with fake_job(FAKE_RANKS):
        return measure(name, workload, device, rank) | {"losses": []}


def compare(function, world, workload, rounds):
    def one(name):
        by_rank = run(function, name, workload, world=world, group=False, seconds=300)
        return by_rank[0] | {key: max(each[key] for each in by_rank) for key in ("allocated", "reserved", "retries")}

    runs = report.in_turns(workload.contenders, rounds, one)
    times = {name: [each["seconds"] for each in its_runs] for name, its_runs in runs.items()}
    tokens = workload.tokens[0] * workload.tokens[1]
    return {
        name: max(its_runs, key=lambda each: (each["retries"], each["allocated"]))
        | {"tokens_a_second": tokens / statistics.median(times[name])}
        | {"speed_over_fsdp2": report.ratio(times["fsdp2"], times[name])}
        for name, its_runs in runs.items()
    }


def row(name, result):
    return {
        "contender": name.removesuffix("-c10d"),
        "tokens a second, a rank": f"{result['tokens_a_second']:,.0f}",
        "speed over FSDP2": report.with_spread(result["speed_over_fsdp2"]),
        "GiB allocated": f"{result['allocated'] / 2**30:.2f}",
        "GiB reserved": f"{result['reserved'] / 2**30:.2f}",
        "allocator retries": result["retries"],
        "loss": f"{result['losses'][-1]:.3f}" if result["losses"] else "",
    }


def verdict(ours, theirs):
    targets = {
        f"{TARGET} times FSDP2's speed": ours["speed_over_fsdp2"]["median"] >= TARGET,
        "no more memory": ours["allocated"] <= theirs["allocated"],
        "no retries": ours["retries"] == 0,
    }
    return "; ".join(f"{target}: {'met' if met else 'MISSED'}" for target, met in targets.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=report.positive, default=max(2, gpus.count()))
    parser.add_argument("--rounds", type=report.positive, default=3)
    parser.add_argument("--tokens", type=report.positive, nargs=2, default=WORKLOAD.tokens, metavar=("BATCH", "LENGTH"))
    parser.add_argument("--json", type=Path)
    parser.add_argument("--tiny", action="store_true", help="shrink the model, to try the benchmark itself")
    args = parser.parse_args()
    if not gpus.count():
        parser.error(gpus.MISSING)
    workload = WORKLOAD.tiny() if args.tiny else dataclasses.replace(WORKLOAD, tokens=tuple(args.tokens))

    results, faults = {}, []
    jobs = {
        f"{args.ranks} ranks on {min(args.ranks, gpus.count())} devices": (on_nccl, args.ranks),
        f"1 rank of {FAKE_RANKS}, on the fake group": (on_the_fake_group, 1),
    }
    for title, job in jobs.items():
        found = results[title] = compare(*job, workload, args.rounds)
        heading = f"{workload.about}, {title} ({found['fsdp2']['device']})"
        report.print_table(heading, [row(name, result) for name, result in found.items()])
        if not gpus.ON_CPU:
            print(f"\n{verdict(*found.values())}")
        faults += report.differing_losses({name: one["losses"] for name, one in found.items()}, workload.tolerance)
        report.write_json(args.json, jobs=results)
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
