import platform
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import shardwise
from harness import run
from shardwise import libc
from shardwise.engine import heap

MIB = 1 << 20
pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is trimmed")


def version(text):
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


needs_totals = pytest.mark.skipif(version(platform.libc_ver()[1]) < (2, 33), reason="mallinfo2 came with glibc 2.33")


def given_back(rank, world):
    """MiB, by two looks at a heap with 180 MiB of holes: at a new peak, and then below an earlier one."""
    heap.LOOK_EVERY, keeper, results = 0, heap.Heap(), []
    for needed in (0, 300 * MIB):
        live = torch.ones(needed, dtype=torch.uint8)
        keeper.keep_tight()
        del live
        small = [torch.ones(MIB // 16, dtype=torch.uint8) for _ in range(3200)]  # too small for mappings of their own
        small = small[9::10]
        before = libc.private_bytes()
        keeper.keep_tight()
        results.append((before - libc.private_bytes()) // MIB)
    return results


def test_holes_go_back_to_the_system_only_when_they_would_raise_the_peak():
    ((at_a_peak, below_it),) = run(given_back, world=1, group=False)
    assert at_a_peak > 150 and below_it < 1


def spared(rank, world, where="main thread"):
    """A heap with 240 MiB of large holes is 120 MiB over the most that it has needed."""
    if where == "old glibc":
        libc.usage = libc.Usage
    heap.LOOK_EVERY, keeper = 0, heap.Heap()
    keeper.keep_tight()
    start = libc.private_bytes()
    live = torch.ones(200 * MIB, dtype=torch.uint8)
    keeper.keep_tight()
    del live
    tensors = [torch.full((8 * MIB,), index, dtype=torch.uint8) for index in range(40)]
    tensors = tensors[3::4]
    if where == "other thread":
        with ThreadPoolExecutor(1) as pool:
            pool.submit(keeper.keep_tight).result()
    else:
        keeper.keep_tight()
    trimmed = libc.private_bytes()
    more = [torch.ones(4 * MIB, dtype=torch.uint8) for _ in range(20)]
    grown = libc.private_bytes() - trimmed
    intact = all(tensor.eq(3 + 4 * index).all() for index, tensor in enumerate(tensors))
    del more
    return (trimmed - start) // MIB, grown // MIB, intact


@needs_totals
def test_a_trim_stops_near_the_peak_and_spares_the_holes_that_are_filled_next():
    ((resident, grown, intact),) = run(spared, world=1, group=False)
    assert 225 < resident < 250  # half the slack over the peak, where a whole trim would leave 80
    assert grown < 20 and intact


@pytest.mark.parametrize("where", ["old glibc", "other thread"])
def test_where_no_hole_can_be_found_a_trim_gives_them_all_back(where):
    ((resident, _, intact),) = run(spared, where, world=1, group=False)
    assert 75 < resident < 100 and intact


def claimed(rank, world):
    """MiB claimed of a heap with 180 MiB of small holes and 48 of large ones, beyond what it had at the start."""
    libc.raise_trim_threshold()
    with libc.holes(heap.BLOCK, libc.usage()) as before:
        pass
    small = [torch.ones(MIB // 16, dtype=torch.uint8) for _ in range(3200)]
    large = [torch.ones(8 * MIB, dtype=torch.uint8) for _ in range(8)]
    small, large = small[9::10], large[3::4]
    with libc.holes(heap.BLOCK, libc.usage()) as holes:
        return (len(holes) - len(before)) * heap.BLOCK // MIB


@needs_totals
def test_looking_for_large_holes_does_not_grow_the_heap():
    assert 30 < run(claimed, world=1, group=False)[0] <= 48


def trims_at_rest(rank, world):
    libc.raise_trim_threshold()
    trim, trims = libc.trim, []
    tensors = [torch.empty(8 * MIB, dtype=torch.uint8) for _ in range(40)]  # never touched, so never resident
    tensors = tensors[3::4]
    libc.trim = lambda: trims.append(trim())
    libc.Pages.resident_bytes = lambda pages: pages.nbytes
    heap.LOOK_EVERY, keeper = 0, heap.Heap()
    for _ in range(5):
        keeper.keep_tight()
    return len(trims)


def test_a_kernel_that_calls_every_page_resident_does_not_cause_endless_trimming():
    assert run(trims_at_rest, world=1, group=False) == [1]


def slack_in_training(rank, world):
    """The slack's share after each step, with 64 MiB of weights and 128 KiB of activations a token."""
    heap.LOOK_EVERY, heap.LEAST_SLACK, shares = 0, 0, []
    layers = [nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(16)]
    model = shardwise.shard(nn.Sequential(*layers), transport="c10d")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for tokens in (64, 64, 2048):
        model(torch.randn(tokens, 1024)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        shares.append(round(heap.heap._slack / heap.heap._needed, 2))
    return shares


@needs_totals
def test_the_slack_is_wide_only_once_activations_are_much_of_a_step():
    assert run(slack_in_training) == [[heap.SLACK, heap.SLACK, heap.WIDE_SLACK]] * 2


def after_large_activations(rank, world):
    """MiB given back of 540 MiB of holes, which the wide slack allows. Then of 900, and of 540 in the next step."""
    heap.LOOK_EVERY, keeper, results = 0, heap.Heap(), []
    state = torch.ones(400 * MIB, dtype=torch.uint8)
    activations = torch.ones(400 * MIB, dtype=torch.uint8)
    keeper.keep_tight()
    del activations
    keeper.end_step()
    for count in (9600, 16000, 9600):
        small = [torch.ones(MIB // 16, dtype=torch.uint8) for _ in range(count)]
        small = small[9::10]
        before = libc.private_bytes()
        keeper.keep_tight()
        results.append((before - libc.private_bytes()) // MIB)
        keeper.end_step()
        del small
    del state
    return results


@needs_totals
def test_the_wide_slack_is_a_limit_too_and_narrows_after_a_step_that_trims_with_small_activations():
    ((within_it, beyond_it, afterwards),) = run(after_large_activations, world=1, group=False)
    assert within_it < 1 and beyond_it > 700 and afterwards > 400


def mapped_ahead(rank, world):
    heap.LOOK_EVERY, keeper, results = 0, heap.Heap(), []
    for resident in (100 * MIB, 101 * MIB, 101 * MIB):
        libc.private_bytes = lambda resident=resident: resident
        keeper.keep_tight()
        buffer = torch.empty(40 * MIB, dtype=torch.uint8)  # large enough for a mapping of its own
        keeper.fault_in(buffer)
        results.append(libc.Pages.within(buffer.data_ptr(), buffer.nbytes).resident_bytes() > 30 * MIB)
    return results


@pytest.mark.skipif(version(platform.release()) < (5, 14), reason="MADV_POPULATE_WRITE came with Linux 5.14")
def test_a_buffer_is_mapped_ahead_only_while_the_process_grows_or_shrinks():
    assert run(mapped_ahead, world=1, group=False) == [[True, True, False]]


def test_a_heap_that_the_user_has_tuned_is_left_alone(monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", str(1 << 40))
    assert max(run(given_back, world=1, group=False)[0]) < 1
