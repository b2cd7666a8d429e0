"""Ranks meet in an unused part of the store, whatever a dead attempt left there."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from shardwise import RankError
from shardwise.transport.roll_call import _Roll, roll_call

RANKS = (0, 1, 2)


def attempt(store, order):
    """Let the ranks take turns in this order, and return the sheets of those that got through."""
    rolls, sheets = {}, {}
    for rank in order:
        if rank not in rolls:
            rolls[rank] = _Roll(store, rank, RANKS)
        elif rank not in sheets and rolls[rank].is_complete():
            assert len(rolls) == len(RANKS), "a dead rank was counted"
            sheets[rank] = rolls[rank].sheet
    return sheets


def test_attempts_that_die_at_any_point_never_share_a_sheet():
    draw = random.Random(0)
    for _ in range(500):
        store = dist.HashStore()
        for _ in range(3):
            for sheet in attempt(store, draw.choices(RANKS, k=draw.randrange(16))).values():
                sheet.add("users", 1)
        sheets = attempt(store, itertools.chain(draw.choices(RANKS, k=12), RANKS * 8))
        assert [sheet.add("users", 1) for sheet in sheets.values()] == [1, 2, 3]


def test_one_roll_call_can_follow_another_at_once():
    store = dist.HashStore()
    with ThreadPoolExecutor(3) as pool:
        counts = pool.map(lambda rank: [roll_call(store, rank, RANKS, 30).add("users", 1) for _ in range(20)], RANKS)
    assert [sorted(round_) for round_ in zip(*counts, strict=True)] == [[1, 2, 3]] * 20


def test_the_timeout_names_those_who_never_came():
    with pytest.raises(RankError, match="waiting for ranks 0 and 2 to call"):
        roll_call(dist.HashStore(), 1, RANKS, 0.05)
