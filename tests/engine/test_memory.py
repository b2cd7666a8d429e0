"""A rank holds its shards and a bounded number of whole units, however deep the model is."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise
from harness import run
from live_bytes import live_bytes

SIDE, DEPTH = 384, 16
UNIT = 2 * SIDE * SIDE * 4  # bytes; activations are tiny beside it


class Deep(nn.Module):
    def __init__(self, case):
        super().__init__()
        block = lambda: nn.Sequential(nn.Linear(SIDE, SIDE, bias=False), nn.Tanh(), nn.Linear(SIDE, SIDE, bias=False))
        self.blocks = nn.ModuleList(block() for _ in range(DEPTH))
        self.case = case

    def forward(self, x, rank):
        if "one checkpoint" in self.case:
            return checkpoint(nn.Sequential(*self.blocks), x, use_reentrant=False)
        for block in reversed(self.blocks) if "divergent" in self.case and rank else self.blocks:
            x = checkpoint(block, x, use_reentrant="reentrant" in self.case) if "checkpoint" in self.case else block(x)
        return x


CASES = [
    "plain",
    "checkpoint",
    "reentrant checkpoint",
    "one checkpoint",
    "autocast",
    "frozen",
    "frozen autocast",
    "frozen autocast checkpoint",
    "divergent",
]


def measure(rank, world):
    found = {}
    for case in CASES:
        model = shardwise.shard(Deep(case), transport="c10d", divergent="divergent" in case)
        model.requires_grad_("frozen" not in case)
        for step in range(3):
            model.zero_grad()
            with live_bytes() if step == 2 else contextlib.nullcontext() as live:
                with torch.autocast("cpu", enabled="autocast" in case), torch.profiler.record_function("phase:forward"):
                    loss = model(torch.ones(2, SIDE, requires_grad=True), rank).float().sum()
                with torch.profiler.record_function("phase:backward"):
                    loss.backward()
                del loss
        gradients = sum(p.grad.to_local().nbytes for p in model.parameters() if p.grad is not None)
        assert gradients == (0 if "frozen" in case else DEPTH * UNIT // world)
        found[case] = [
            n / UNIT for n in (live.peaks["forward"], live.peaks["backward"] - gradients, live.end - gradients)
        ]
    return found


@pytest.fixture(scope="module")
def units_held():
    return run(measure, world=2, seconds=120)


@pytest.mark.parametrize("case", CASES)
def test_a_rank_holds_few_whole_units_beside_its_shards(units_held, case):
    for found in units_held:
        forward, backward, afterwards = found[case]
        spare = 2 * ("divergent" in case)  # for units that it gathers only because another rank needs them
        assert 1 <= forward <= 2.75 + spare  # the running one, the next, and autocast's copies
        assert backward <= 4.25 + spare  # those, and the whole gradients of this unit and of the last
        assert afterwards <= 0.05
