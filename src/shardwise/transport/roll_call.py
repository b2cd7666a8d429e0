"""Waiting for all ranks to arrive, before they have connections of their own and so a watch."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence

import torch.distributed as dist

from shardwise import _torch
from shardwise.errors import RankError
from shardwise.transport.watch import log, name_ranks

FEW = 64  # with more ranks than this, asking after each one every second would burden the store
_calls: Counter[str] = Counter()


def roll_call(ranks: Sequence[int], warn_after: float, timeout: float) -> None:
    world = dist.group.WORLD
    assert world is not None
    store, name = world.get_group_store(), f"shardwise/roll/{hash(tuple(ranks))}"
    _calls[name] += 1
    name += f"/{_calls[name]}"
    store.set(f"{name}/{dist.get_rank()}", "here")
    store.add(name, 1)
    start, next_look = time.monotonic(), 1.0
    while store.add(name, 0) < len(ranks):
        waited = time.monotonic() - start
        time.sleep(min(0.002 + waited / 10, 1))
        if waited < min(warn_after, timeout) and (waited < next_look or len(ranks) > FEW):
            continue
        next_look = waited + 1
        missing = [index for index, rank in enumerate(ranks) if not store.check([f"{name}/{rank}"])]
        if dead := [ranks[index] for index in missing if _torch.has_hung_up(world, ranks[index])]:
            raise RankError(f"The job cannot go on: rank {dead[0]} died or exited before it sharded the model.")
        if missing and waited >= min(warn_after, timeout):
            facts = f"waiting for {name_ranks(sum(1 << index for index in missing), ranks)} to call shardwise.shard."
            if waited >= timeout:
                raise RankError(f"Timed out after {timeout:.0f} s, the process group's timeout, {facts}")
            log.warning("rank %d has been %.0f s %s", dist.get_rank(), waited, facts)
            warn_after *= 2
