"""Step time and peak memory of shardwise beside its peers, on CPU ranks of one thread each. Needs Linux.

    python benchmarks/speed.py                                    every workload and contender
    python benchmarks/speed.py llama deep --only shardwise fsdp2 floor --rounds 5 --json runs/speed.json

Every contender gets fresh processes with the same environment, once a round. `floor` is a rank's arithmetic with no
communication, so its loss and memory mean nothing. `zero3` runs where DeepSpeed is installed. The exit status is 1
if the losses of any other two differ.
"""

import argparse
import gc
import os
import statistics
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

import contenders
import ranks
import report
from workloads import EVERYONE, WORKLOADS

WARM_UP = 2  # steps: the first makes the optimizer's state, the second is the first to prefetch


def kibibytes(path, field):
    with open(path) as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(field))


def mebibytes_in_use(pids):
    """The ranks' private memory, and shared memory counted once."""
    private = sum(kibibytes(f"/proc/{pid}/status", "RssAnon:") for pid in pids)
    return (private + kibibytes("/proc/meminfo", "Shmem:")) / 1024


def peak_during(work, pids):
    samples, over = [mebibytes_in_use(pids)], threading.Event()

    def sample():
        while not over.wait(0.005):
            samples.append(mebibytes_in_use(pids))

    threading.Thread(target=sample, daemon=True).start()
    work()
    over.set()
    return max(samples)


def graphs_compiled():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def measure(rank, world, workload, name):
    pids = [None] * world
    dist.all_gather_object(pids, os.getpid())
    idle = mebibytes_in_use(pids)
    dist.barrier()
    job = contenders.prepare(name, workload.build(), workload)
    batches = workload.batches(rank)
    gc.collect()
    losses = [job.step(batches).item() for _ in range(WARM_UP)]
    graphs, steps, updates = graphs_compiled(), [], []
    for _ in range(workload.steps):
        dist.barrier()
        start = time.perf_counter()
        losses.append(job.step(batches).item())
        dist.barrier()
        steps.append(time.perf_counter() - start)
        updates.append(job.optimizer_seconds)
    peak = peak_during(lambda: job.step(batches), pids)  # in a step of its own, since sampling takes time
    dist.barrier()
    return {
        "seconds": statistics.median(steps),
        "optimizer_seconds": statistics.median(updates),
        "peak_mib": peak - idle,
        "losses": losses,
        "graphs": graphs,
        "recompiles": graphs_compiled() - graphs,
    }


def compare(workload, names, rounds, world):
    runs = report.in_turns(names, rounds, lambda name: ranks.run(measure, workload, name, world=world, seconds=900)[0])
    times = {name: [run["seconds"] for run in its_runs] for name, its_runs in runs.items()}
    results = {}
    for name, its_runs in runs.items():
        medians = ("seconds", "optimizer_seconds", "peak_mib")
        results[name] = its_runs[0] | {key: statistics.median(run[key] for run in its_runs) for key in medians}
        results[name]["seconds_by_round"] = times[name]
        if "fsdp2" in times:
            results[name]["speed_over_fsdp2"] = report.ratio(times["fsdp2"], times[name])
        if "floor" in times:
            results[name]["time_over_floor"] = report.ratio(times[name], times["floor"])
    return results


def row(name, result):
    return {
        "contender": name,
        "ms a step": f"{1000 * result['seconds']:,.0f}",
        "in the optimizer": f"{1000 * result['optimizer_seconds']:,.0f}" if result["optimizer_seconds"] else "",
        "speed over FSDP2": report.with_spread(result.get("speed_over_fsdp2")),
        "time over the floor": report.with_spread(result.get("time_over_floor")),
        "peak MiB": "" if name == "floor" else f"{result['peak_mib']:,.0f}",
        "loss": "" if name == "floor" else f"{result['losses'][-1]:.4f}",
        "graphs": result["graphs"] or "",
        "recompiles": result["recompiles"] if result["graphs"] else "",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--only", nargs="+", choices=EVERYONE, default=EVERYONE, help="the contenders")
    parser.add_argument("--rounds", type=report.positive, default=3)
    parser.add_argument("--ranks", type=report.positive, default=2)
    parser.add_argument("--json", type=Path, help="write the results here too; chart.py draws them")
    parser.add_argument("--tiny", action="store_true", help="shrink the models, to try the benchmark itself")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}. Choose from {', '.join(WORKLOADS)}.")
    if not contenders.is_installed("zero3") and "zero3" in args.only:
        print("zero3 is left out: `pip install deepspeed ninja` adds it.")

    workloads, faults = {}, []
    for key in args.workloads or WORKLOADS:
        workload = WORKLOADS[key].tiny() if args.tiny else WORKLOADS[key]
        names = [name for name in workload.contenders if name in args.only and contenders.is_installed(name)]
        if not names:
            continue
        results = compare(workload, names, args.rounds, args.ranks)
        report.print_table(f"{key}: {workload.about}", [row(name, result) for name, result in results.items()])
        if losses := {name: result["losses"] for name, result in results.items() if name != "floor"}:
            faults += [f"{key}: {fault}" for fault in report.differing_losses(losses, workload.tolerance)]
        workloads[key] = {"about": workload.about, "contenders": results}
        report.write_json(args.json, ranks=args.ranks, rounds=args.rounds, workloads=workloads)
    print("\nRatios are medians over the rounds, with the lowest and the highest.")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
