import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from harness import outcomes, run


def total(rank, world, start):
    value = start + rank
    dist.all_reduce(value)
    return {"sum": value.bfloat16(), "threads": torch.get_num_threads(), "setting": os.environ["SETTING"]}


def test_ranks_get_the_arguments_and_environment_and_return_tensors(monkeypatch):
    monkeypatch.setenv("SETTING", "on")
    for result in run(total, torch.ones(100_000), world=3):
        assert torch.equal(result.pop("sum"), torch.full((100_000,), 6, dtype=torch.bfloat16))
        assert result == {"threads": 1, "setting": "on"}


def four_fates(rank, world, folder):
    (folder / str(os.getpid())).touch()
    dist.barrier()
    if rank == 1:
        raise KeyError("lost")
    if rank == 2:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 3:
        time.sleep(600)
    return "fine"


def test_each_fate_of_a_rank_is_told_apart_and_no_process_is_left(tmp_path):
    returned, raised, killed, stuck = outcomes(four_fates, tmp_path, world=4, seconds=4)
    assert returned.ok and returned.value == "fine"
    assert isinstance(raised.error, KeyError) and "four_fates" in raised.report
    assert killed.died and not killed.hung
    assert stuck.hung and "four_fates" in stuck.output
    for file in tmp_path.iterdir():
        with pytest.raises(ProcessLookupError):
            os.kill(int(file.name), 0)


def start_own_group(rank, world):
    assert not dist.is_initialized()
    dist.init_process_group("gloo")
    assert dist.get_rank() == 0, "only rank 0 passes"


def test_a_failing_rank_fails_the_run_with_its_traceback():
    with pytest.raises(AssertionError, match=r"(?s)1 of 2 ranks.*rank 1.*only rank 0 passes"):
        run(start_own_group, group=False)


def wait_for_a_rank_that_finished(rank, world):
    if rank == 0:
        dist.all_reduce(torch.ones(1))


def test_a_finished_rank_stays_connected_until_the_group_times_out():
    waiting, finished = outcomes(wait_for_a_rank_that_finished, timeout=2)
    assert finished.ok
    assert "Timed out" in str(waiting.error)
