"""The manual's way to start several hosts, with two launchers on this machine standing for them."""

import contextlib
import os
import re
import socket
import subprocess
import sys

import pytest
import torch

import shardwise
from harness import LOOPBACK, run
from manual import DOCS

SCRIPT = """
import os, pathlib, signal, torch, shardwise
import torch.distributed as dist

model = shardwise.shard(torch.nn.Linear(3, 5), device="cpu")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
checkpoints = shardwise.Checkpoints("run")
start, _ = checkpoints.load(model, optimizer)
for step in range(start + 1, 5):
    if (start, step, dist.get_rank()) == (0, 3, 1):
        os.kill(os.getpid(), signal.SIGKILL)
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    checkpoints.save(step, model, optimizer)
pathlib.Path(f"rank-{dist.get_rank()}").write_text(f"from step {start}: {shardwise.describe(model)}")
"""


def test_two_hosts_share_no_memory_and_go_on_after_a_rank_is_killed(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        endpoint = f"127.0.0.1:{probe.getsockname()[1]}"
    (command,) = re.findall(r"^torchrun (.*)", (DOCS / "hosts.md").read_text(), re.M)
    words = command.replace("per-node 8", "per-node 1").replace("HOST:29400", endpoint).split()
    (tmp_path / "train.py").write_text(SCRIPT)
    argv = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1", *words]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(subprocess.Popen(argv, cwd=tmp_path, env=environment)) for _ in range(2)]
        for host in hosts:
            stack.callback(host.terminate)
        assert [host.wait(120) for host in hosts] == [0, 0]
    for rank in range(2):
        assert re.match("from step 2: .*over 2 of 2 ranks.* by c10d", (tmp_path / f"rank-{rank}").read_text())


def under_srun(rank, world):
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    os.environ["SLURM_STEP_NUM_TASKS"] = "8"
    with pytest.raises(shardwise.ShardingError, match="each would train alone.*torchrun"):
        shardwise.shard(torch.nn.Linear(3, 5))
    os.environ["WORLD_SIZE"] = "1"
    return shardwise.describe(shardwise.shard(torch.nn.Linear(3, 5)))


def test_tasks_of_srun_train_alone_only_if_they_are_meant_to():
    assert "over 1 of 1 rank" in run(under_srun, world=1, group=False)[0]
