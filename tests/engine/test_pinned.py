"""Offload's pinned memory, from an allocator that rounds up to a power of two as torch's does."""

import gc
import io
import weakref

import torch
from torch import nn

import recording_device
import shardwise
from harness import run
from shardwise import device
from test_streams import accumulate, assert_ordered


def pinning():
    """Let this rank pin memory. Returns the sizes of the live blocks."""
    blocks, empty = weakref.WeakKeyDictionary(), torch.empty

    def rounded(*args, pin_memory=False, **kwargs):
        tensor = empty(*args, **kwargs)
        if pin_memory:
            blocks[tensor.untyped_storage()] = 1 << (tensor.nbytes - 1).bit_length()
        return tensor

    torch.empty, device._can_pin = rounded, lambda kind: kind != "cpu"
    return blocks


def awkward():
    """Each matrix is a little over a power of two."""
    return nn.Sequential(
        *(nn.Linear(256, 258, bias=False) if i % 2 else nn.Linear(258, 256, bias=False) for i in range(96))
    )


def offload(rank, world):
    toy, blocks = recording_device.install(), pinning()
    model = shardwise.shard(awkward(), device=toy, offload=True)
    pinned = []
    for _ in range(3):
        model.zero_grad()
        model(torch.ones(1, 258).to(toy)).sum().backward()
        pinned.append(sum(blocks.values()))
    shard = next(model.parameters()).to_local()
    torch.save(shard, file := io.BytesIO())
    assert file.tell() < 1.1 * shard.nbytes
    del model, shard
    gc.collect()
    assert not blocks
    assert_ordered(rank, world, accumulate, offload=True)  # buffers that are reused give the right values
    return pinned


def test_offload_pins_little_more_than_it_holds_and_the_plan_counts_it():
    needed = sum(param.nbytes for param in awkward().parameters())  # half the weights and half their gradients
    sgd = lambda params: torch.optim.SGD(params, lr=0.1)
    plan = shardwise.plan(awkward(), torch.ones(1, 258), ranks=2, optimizer=sgd, device="gpu")
    for pinned in run(offload):
        assert needed < pinned[0] == pinned[2] < 1.3 * needed
        assert abs(plan.option(offload=True).host / pinned[0] - 1) < 0.05
