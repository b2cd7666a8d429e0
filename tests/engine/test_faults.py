"""Ranks that differ or fail get an error that says who did what. None of them hangs."""

import copy
import gc
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardwise
from harness import outcomes, run
from parity import TRANSPORTS, Checks, Layer, Stack, assert_same, backprop, batch, pair, sgd, train_both, weights
from shardwise import RankError, ShardingError
from shardwise.engine import RUNTIME, coordinator_for

check = Checks(world=3)
both_transports = pytest.mark.parametrize("transport", TRANSPORTS)


def listed(model, x):
    for index in model.order:
        x = model.layers[index](x)
    return x


def warmed_up(rank, transport, **options):
    _, model = pair(lambda: Stack(route=listed), transport=transport, **options)
    model.order = [0, 1, 2]
    for _ in range(2):
        backprop(model, batch(rank))
    return model


@check
def ranks_that_diverge_without_the_flag_are_told_who_ran_what(rank, world, transport):
    for warm in (False, True):
        for order, doing in (
            ([1, 2], "rank 0: gather layers.1; ranks 1 and 2: gather layers.0"),
            ([0, 2, 1], "rank 0: gather layers.2; ranks 1 and 2: gather layers.1"),
            ([0, 1, 2, 0], "rank 0: gather layers.0; ranks 1 and 2: finish forward of Stack"),
        ):
            model = warmed_up(rank, transport) if warm else pair(lambda: Stack(route=listed), transport=transport)[1]
            model.order = [0, 1, 2] if rank else order
            with pytest.raises(RankError, match=f"{doing}.*divergent=True"):
                model(batch(rank))


@check
def ranks_that_diverge_in_backward_alone_are_stopped_before_the_step(rank, world, transport):
    def route(model, x):
        x = model.layers[0](x)
        return model.layers[1](x.detach() if rank == 1 else x)

    _, model = pair(lambda: Stack(route=route), transport=transport)
    loss = model(batch(rank)).sum()
    with pytest.raises(RankError, match="rank 1: reduce Stack .*divergent=True"):
        loss.backward()


@check
def ranks_that_change_their_order_together_are_not_diverging(rank, world, transport):
    orders = [[0, 1, 2], [0, 1, 2], [2, 1, 0], [1], [0, 0, 2, 0], [0, 1, 2]]

    def step(model, x):
        model.order = orders[model.step]
        return backprop(model, x)

    train_both(*pair(lambda: Stack(route=listed), transport=transport), rank, world, step, steps=len(orders))


@check
def different_models_or_options_are_named(rank, world, transport):
    odd = rank == 2
    frozen = Stack()
    frozen.last.bias.requires_grad_(not odd)
    for model, options, words in (
        (
            Stack(lambda: Layer(hidden=7 + odd)),
            {},
            r"rank 0 has parameter layers.0.expand.weight \(\[7, 6\].*rank 2 .*\[8",
        ),
        (Stack(depth=3 + odd), {}, "rank 2 has parameter layers.3.norm.weight"),
        (frozen, {}, r"rank 2 has parameter last.bias .*frozen"),
        (Stack(), {"divergent": odd}, "rank 0 has divergent=False; rank 2 has divergent=True"),
        (Stack(), {"strategy": "hybrid" if odd else "full"}, "rank 2 has strategy='hybrid'"),
        (Stack(), {"units": [] if odd else None}, r"layers.0.norm.weight .*in unit \(root\)"),
    ):
        with pytest.raises(RankError, match=words):
            shardwise.shard(model, transport=transport, **options)


@check
def a_rank_that_catches_an_error_and_goes_on_stops_everyone(rank, world, transport):
    def fail(*_):
        if rank == 1:
            raise MemoryError("no room")

    for divergent in (False, True):
        for register, words in (
            (lambda layer: layer.register_forward_hook(fail), "rank 1: MemoryError: no room in forward"),
            (lambda layer: layer.expand.register_full_backward_hook(fail), "rank 1: an error in backward"),
        ):
            model = warmed_up(rank, transport, divergent=divergent)
            with register(model.layers[1]), pytest.raises(RankError, match=words):
                try:
                    backprop(model, batch(rank))
                except MemoryError:
                    model(batch(rank))
        model = warmed_up(rank, transport, divergent=divergent)
        loss = model(batch(rank)).sum()
        with pytest.raises(RankError, match="ranks 0 and 2: backward; rank 1: forward.*caught an error"):
            model(batch(rank)) if rank == 1 else loss.backward()


@check
def the_others_hear_of_a_caught_error_even_if_that_rank_then_waits_in_a_collective_of_its_own(rank, world, transport):
    model = warmed_up(rank, transport)
    model.order = [0, 9] if rank == 0 else [0, 1, 2]
    with pytest.raises(IndexError if rank == 0 else RankError):
        model(batch(rank))
    dist.barrier()
    if rank == 0:
        with pytest.raises(RankError, match="rank 0: IndexError"):
            sgd(model).step()


@check
def a_collective_call_on_one_rank_alone_is_named(rank, world, transport):
    def gather(model, folder):
        with shardwise.gathered(model.last):
            pass

    for divergent in (False, True):
        for call, words in (
            (gather, r"gathered\(last\)"),
            (lambda model, folder: shardwise.clip_grad_norm_(model.parameters(), 1.0), "clip"),
        ):
            model = warmed_up(rank, transport, divergent=divergent)
            with pytest.raises(RankError, match=f"rank 0: .*{words}.*; ranks 1 and 2: forward of Stack.*Every rank"):
                backprop(model, batch(rank)) if rank else call(model, None)


@check
def join_refuses_what_cannot_be_right(rank, world, transport):
    model = warmed_up(rank, transport, divergent=True)
    before = copy.deepcopy(model)
    with shardwise.join(model):
        if rank:
            backprop(model, batch(rank))
            with pytest.raises(ShardingError, match="step inside .*join.*Step after the block"):
                sgd(model).step()
    assert_same(weights(model), {name: param.full_tensor() for name, param in weights(before).items()}, 0)
    with pytest.raises(RankError, match="rank 0: join; ranks 1 and 2: .*clip"), shardwise.join(model):
        if rank:
            shardwise.clip_grad_norm_(model.parameters(), 1.0)


@check
def uneven_passes_outside_join_point_to_it(rank, world, transport):
    model = warmed_up(rank, transport, divergent=True)
    loss = model(batch(rank)).sum()
    with pytest.raises(RankError, match=r"shardwise.join\(model\)"):
        loss.backward() if rank else model(batch(rank))


@check
def autograd_grad_of_a_unit_that_a_rank_skipped_is_refused(rank, world, transport):
    model = warmed_up(rank, transport, divergent=True)
    model.order = [0, 1] if rank else [0]
    with pytest.raises(RankError, match="cannot give the gradients of layers.* plain backward"):
        torch.autograd.grad(model(batch(rank)).sum(), list(model.parameters()), allow_unused=True)
    model.order = [0]
    backprop(model, batch(rank))


@pytest.mark.parametrize("name", check.names)
@both_transports
def test(name, transport):
    check.verify(name, transport)


def train_until_rank_two_ends(rank, world, transport, where):
    model = warmed_up(rank, transport)
    kill = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    if rank == 2 and where == "exit":
        RUNTIME.coordinators.close()  # as the interpreter does when it exits
        os._exit(0)
    elif rank == 2 and where == "forward":
        if os.fork() == 0:  # a data loader's worker, which lives on
            time.sleep(60)
        model.layers[1].register_forward_hook(kill)
    elif rank == 2:
        model.layers[1].expand.register_full_backward_hook(kill)
    for _ in range(3):
        backprop(model, batch(rank))


@both_transports
@pytest.mark.parametrize(("where", "words"), [("forward", "died"), ("backward", "died"), ("exit", "has exited")])
def test_every_live_rank_names_the_rank_that_is_gone(transport, where, words):
    before = set(Path("/dev/shm").glob("*"))
    results = outcomes(train_until_rank_two_ends, transport, where, world=4, seconds=30)
    for result in results[:2] + results[3:]:
        assert isinstance(result.error, RankError), result.report
        assert f"rank 2 {words}" in str(result.error)
    assert not [path for path in set(Path("/dev/shm").glob("*")) - before if "sem." not in path.name]


def wait_for_a_slow_rank(rank, world, transport, seconds):
    model = warmed_up(rank, transport, warn_after=1)
    if rank == 1:
        model.layers[1].expand.register_full_backward_hook(lambda *_: time.sleep(seconds))
    backprop(model, batch(rank))


@both_transports
def test_a_slow_rank_is_logged_and_is_no_fault(transport):
    results = outcomes(wait_for_a_slow_rank, transport, 3, world=3)
    assert all(result.ok for result in results)
    assert "waiting for rank 1," in results[0].output and "layers." in results[0].output
    assert "waiting for" not in results[1].output


def press_ctrl_c_behind_a_stuck_rank(rank, world, transport):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model = warmed_up(rank, transport)
    if rank == 1:
        model.layers[1].expand.register_full_backward_hook(lambda *_: time.sleep(5))
    else:
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    backprop(model, batch(rank))


def test_ctrl_c_ends_a_wait_for_a_stuck_rank():
    interrupted, stuck = outcomes(press_ctrl_c_behind_a_stuck_rank, "c10d")
    assert isinstance(interrupted.error, KeyboardInterrupt), interrupted.report
    assert "rank 0 was interrupted in" in str(stuck.error)  # so it did not wait for this rank


@both_transports
def test_at_the_timeout_every_rank_raises_and_names_the_missing_one(transport):
    for result in outcomes(wait_for_a_slow_rank, transport, 8, world=3, timeout=6):
        assert isinstance(result.error, RankError), result.report
        assert "Timed out after 6 s" in str(result.error) and "waiting for rank 1," in str(result.error)


def last_step_of_a_slow_rank(rank, world, transport, killed):
    """Rank 1 comes to its optimizer's step when the others are gone."""
    plain, model = pair(transport=transport)
    torch.stack([plain(batch(one)).square().mean() for one in range(world)]).mean().backward()
    sgd(plain).step()
    backprop(model, batch(rank))
    dist.barrier()
    if rank != 1:
        if killed:
            os.kill(os.getpid(), signal.SIGKILL)
        RUNTIME.coordinators.close()  # as the interpreter does when it exits
        os._exit(0)
    assert coordinator_for(model.parameters()).rank_group.watchdog._decided.wait(20)
    sgd(model).step()
    rows = {name: param.chunk(world)[rank] for name, param in weights(plain).items()}
    assert_same({name: value.to_local() for name, value in model.state_dict().items()}, rows)
    with pytest.raises(RankError, match="has exited, and this rank still needs it"):
        model(batch(rank))


@both_transports
def test_an_optimizer_step_needs_no_rank_that_has_finished(transport):
    slow = outcomes(last_step_of_a_slow_rank, transport, False, world=3, seconds=40)[1]
    assert slow.ok, slow.report


def test_an_optimizer_step_is_refused_after_a_death():
    """An aborted collective may have left anything in the gradients."""
    slow = outcomes(last_step_of_a_slow_rank, "c10d", True, world=3, seconds=40)[1]
    assert isinstance(slow.error, RankError) and "died" in str(slow.error), slow.report


def step_after_missing_a_rank(rank, world, transport, where):
    """Rank 0's loop skips whatever fails, and so would step on a part of its gradients."""
    model = warmed_up(rank, transport)
    before = {name: param.to_local().clone() for name, param in model.named_parameters()}

    def leave(*_):
        RUNTIME.coordinators.close()
        os._exit(0)

    if rank == 1 and where == "between passes":
        leave()
    elif rank == 1:
        model.layers[0].expand.register_full_backward_hook(leave)
    optimizer = sgd(model)
    for call in (lambda: backprop(model, batch(rank)), optimizer.step, optimizer.step):
        with pytest.raises(RankError, match="rank 1 has exited"):
            call()
    assert_same({name: param.to_local() for name, param in model.named_parameters()}, before)


@both_transports
@pytest.mark.parametrize("where", ["between passes", "in backward"])
def test_no_step_follows_a_pass_that_missed_a_rank(transport, where):
    left = outcomes(step_after_missing_a_rank, transport, where, world=2, seconds=40)[0]
    assert left.ok, left.report


def forked_rank(rank, store):
    torch.set_num_threads(1)  # a fork voids the thread pool, and autograd threads that race to rebuild it abort
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=2)
    model = warmed_up(rank, "auto")
    if rank == 0:
        assert coordinator_for(model.parameters()).rank_group.watchdog._decided.wait(20)
    sgd(model).step()


def fork_ranks(rank, world, store):
    torch.multiprocessing.start_processes(forked_rank, (store,), nprocs=2, start_method="fork")


def test_a_forked_rank_that_finishes_is_not_taken_for_dead(tmp_path):
    (launcher,) = outcomes(fork_ranks, tmp_path / "store", world=1, group=False)
    assert launcher.ok, launcher.report


def come_late_or_never(rank, world, dies):
    dist.barrier()
    if rank == 1:
        time.sleep(2)
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)
    shardwise.shard(Stack(), warn_after=0.5)


@pytest.mark.parametrize("dies", [False, True])
def test_a_rank_that_is_missing_from_the_first_shard_call_is_named(dies):
    for result in outcomes(come_late_or_never, dies, world=3, seconds=30)[::2]:
        assert "waiting for rank 1" in result.output
        assert "rank 1 died" in str(result.error) if dies else result.ok


def maps():
    return Path("/proc/self/maps").read_text().count("memfd:shardwise")


def shard_and_delete(rank, world):
    for _ in range(3):
        model = warmed_up(rank, "auto")
        during = maps()
        del model
        gc.collect()
        dist.barrier()
    return during, maps()


def test_a_deleted_model_gives_its_shared_memory_back():
    for during, after in run(shard_and_delete):
        assert during - after == 2 * 4  # two maps a unit
        assert after <= 4  # the mailboxes


def train_without_shared_memory(rank, world, obstacle):
    if rank == 1 and obstacle == "another host":
        os.environ["GROUP_RANK"] = "1"
    elif rank == 0 and obstacle == "another system":
        del os.memfd_create
    elif rank == 0:
        real = os.posix_fallocate

        def limited(descriptor, start, length):
            if length > 64:
                raise OSError(28, "No space left on device")
            real(descriptor, start, length)

        os.posix_fallocate = limited
    plain, model = pair()
    train_both(plain, model, rank, world)
    return maps()


@pytest.mark.parametrize("obstacle", ["another host", "another system", "no room"])
def test_training_goes_on_over_c10d_where_memory_cannot_be_shared(obstacle):
    assert run(train_without_shared_memory, obstacle) == [0, 0]
