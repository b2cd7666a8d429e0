import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import shardwise
import toy_device
from harness import run
from shardwise.optim import ByOwner, ShardedGradScaler


def pick(device):
    return toy_device.install() if device == "toy" else torch.device(device)


def gradients_on_two_devices(rank, world):
    toy = toy_device.install()
    kinds = [(toy, torch.float32), ("cpu", torch.float32), (toy, torch.float16), ("cpu", torch.complex64)]
    params = [nn.Parameter(torch.zeros(3, dtype=dtype).to(device)) for device, dtype in kinds]
    optimizer = torch.optim.SGD(params, lr=1.0)
    scaler = ShardedGradScaler("toy", init_scale=64.0, growth_interval=2)
    scales = []
    for overflow in (0, 1, 2, 3, None, None):
        if rank < 2:  # the last rank has no loss and no gradient
            assert scaler.scale(torch.ones(()).to(toy)).item() == scaler.get_scale()
            for index, param in enumerate(params):
                value = math.inf if (rank, index) == (1, overflow) else scaler.get_scale()
                param.grad = torch.full((3,), value, dtype=param.dtype).to(param.device)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales, [param.cpu().tolist() for param in params]


def test_an_overflow_on_either_device_of_one_rank_stops_all_ranks_also_one_without_gradients():
    for rank, (scales, weights) in enumerate(run(gradients_on_two_devices, world=3)):
        assert scales == [32, 16, 8, 4, 4, 8]
        assert weights == [[-2 if rank < 2 else 0] * 3] * 4


OPTIMIZERS = [
    lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.9),
    lambda params: ByOwner(torch.optim.Adafactor, params, lr=0.01),
    lambda params: torch.optim.AdamW(params, lr=0.01, eps=1e-4, fused=True),
]


def batch(step, rank):
    return torch.randn(4, 5, generator=torch.Generator().manual_seed(10 * step + rank))


def trains(rank, world, device):
    device = pick(device)
    for offload in (False, True):
        for make in OPTIMIZERS:
            torch.manual_seed(0)
            plain = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1))  # the head's rows are on rank 0 alone
            model = shardwise.shard(copy.deepcopy(plain), units=nn.Linear, device=device, offload=offload)
            want, got = make(plain.parameters()), make(model.parameters())
            scaler = ShardedGradScaler(init_scale=1024.0, growth_interval=2)
            scales = []
            for step in range(4):
                scaler.scale(model(batch(step, rank).to(device)).square().mean()).backward()
                assert model[0].weight.grad.to_local().device.type == ("cpu" if offload else device.type)
                if step == 1 and rank == 0:
                    model[2].weight.grad.to_local()[0, 0] = math.inf
                if step != 1:
                    (sum(plain(batch(step, other)).square().mean() for other in range(world)) / world).backward()
                    if step == 2:
                        scaler.unscale_(got)
                        norm = shardwise.clip_grad_norm_(model.parameters(), 0.05)
                        assert_close(norm.cpu(), nn.utils.clip_grad_norm_(plain.parameters(), 0.05))
                    want.step()
                scaler.step(got)
                scaler.update()
                scales.append(scaler.get_scale())
                want.zero_grad()
                got.zero_grad()
            assert scales == [1024, 512, 512, 1024]
            for param, reference in zip(model.parameters(), plain.parameters(), strict=True):
                rows = -(-len(reference) // world)
                assert_close(param.to_local().cpu(), reference[rank * rows : (rank + 1) * rows])


@pytest.mark.parametrize("device", ["cpu", "toy"])
def test_scaled_training_matches_unsharded_with_and_without_offload(device):
    run(trains, device)


def groups_agree_apart(rank, world):
    alone = [dist.new_group([other]) for other in range(world)][rank]
    param = nn.Parameter(torch.zeros(2))
    scaler = ShardedGradScaler("cpu", init_scale=4.0, process_group=alone)
    scaler.scale(param.sum() * (math.nan if rank else 1)).backward()
    scaler.step(torch.optim.SGD([param], lr=1.0))
    scaler.update()
    return scaler.get_scale(), param.tolist()


def test_only_the_given_process_group_has_to_agree():
    assert run(groups_agree_apart) == [(4, [-1, -1]), (2, [0, 0])]


def test_state_is_interchangeable_with_torchs_scaler_and_losses_keep_their_dtype():
    ours, theirs = ShardedGradScaler(init_scale=8.0, backoff_factor=0.25), torch.amp.GradScaler("cpu")
    first, (second,) = ours.scale([torch.ones((), dtype=torch.float16), (torch.ones(2),)])
    assert first.dtype == torch.float16 and first == 8 and second.tolist() == [8, 8]
    ours.update(torch.tensor(32.0))
    theirs.load_state_dict(copy.deepcopy(ours).state_dict())
    assert (theirs.get_scale(), theirs.get_backoff_factor()) == (32, 0.25)


def test_misuse_is_refused_and_a_disabled_scaler_only_steps():
    param = nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.SGD([param], lr=1.0)
    param.sum().backward()
    ShardedGradScaler(enabled=False).step(optimizer)
    assert param.tolist() == [-1, -1]
    with pytest.raises(RuntimeError, match="No rank has scaled a loss"):
        ShardedGradScaler().step(optimizer)
    scaler = ShardedGradScaler()
    scaler.scale(param.sum()).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.unscale_(optimizer)
