"""What the benchmarks share: taking turns, ratios with their spread, tables and JSON."""

import json
import os
import platform
import shlex
import statistics
import sys
from pathlib import Path

import torch


def in_turns(names, rounds, measure):
    """Each contender's results, one a round. The order reverses each round, so that a drift favours nobody."""
    results = {name: [] for name in names}
    for round_ in range(rounds):
        for name in names[:: -1 if round_ % 2 else 1]:
            results[name].append(measure(name))
    return results


def ratio(above, below):
    """Of two contenders' times. Rounds are paired, since neighbours in time saw the same machine."""
    ratios = [one / other for one, other in zip(above, below, strict=True)]
    return {"median": statistics.median(ratios), "low": min(ratios), "high": max(ratios)}


def with_spread(ratio):
    return f"{ratio['median']:.2f} ({ratio['low']:.2f} to {ratio['high']:.2f})" if ratio else ""


def differing_losses(losses, tolerance):
    """A sentence for each contender whose losses, step by step, are not the first one's."""
    (first, expected), *others = losses.items()
    return [
        f"{name} has the losses {found}, and {first} has {expected}"
        for name, found in others
        if not all(abs(a - b) <= tolerance * abs(b) for a, b in zip(found, expected, strict=True))
    ]


def print_table(title, rows):
    """Markdown, to be pasted into the docs. Columns that are empty throughout are left out."""
    columns = [column for column in rows[0] if any(row[column] != "" for row in rows)]
    widths = [max(len(column), *(len(str(row[column])) for row in rows)) for column in columns]
    line = lambda cells: "| " + " | ".join(map(str.rjust, map(str, cells), widths)) + " |"
    rule = "|" + "|".join("-" * (width + 1) + (":" if index else "-") for index, width in enumerate(widths)) + "|"
    lines = [line(columns), rule, *(line(row[column] for column in columns) for row in rows)]
    print(f"\n{title}\n", *lines, sep="\n", flush=True)


def setting():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    processor = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    allocator = ("MALLOC_", "LD_PRELOAD", "GLIBC_TUNABLES", "THP_MEM_ALLOC", "PYTORCH_ALLOC", "PYTORCH_CUDA_ALLOC")
    return {
        "command": shlex.join(["python", *sys.argv]),
        "hardware": f"{os.cpu_count()} cores of {processor}",
        "torch": torch.__version__,
        "allocator": {name: value for name, value in os.environ.items() if name.startswith(allocator)},
    }


def write_json(path, **results):
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(setting() | results, indent=1) + "\n")


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)
