import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.testing import assert_close

import shardwise
from harness import run
from placed import give_gradients, layouts, place, twins, whole


def clips_as_unsharded(rank, world):
    for name, layout in layouts(world).items():
        plain, placed = twins(layout)
        for order in (2, 1, 3.5, 0.5, 0, -1, "inf", -math.inf):
            give_gradients(plain, placed, layout, seed=0, skip=[3])
            want = nn.utils.clip_grad_norm_(plain, 1e-3, order)
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as collective:
                got = shardwise.clip_grad_norm_(iter(placed), 1e-3, order)
            assert collective.call_count == 1
            assert type(got) is torch.Tensor
            assert_close(got, want, rtol=1e-5, atol=0, msg=f"{name}, order {order}: {got} for {want}")
            assert placed[3].grad is None
            for index in (0, 1, 2, 4):
                assert_close(whole(placed[index].grad), plain[index].grad, rtol=1e-5, atol=0)


@pytest.mark.parametrize("world", [3, 4])
def test_every_norm_type_and_placement_clips_as_unsharded_with_one_collective(world):
    run(clips_as_unsharded, world=world)


def awkward_gradients(rank, world):
    layout = layouts(world)["full"]
    for dtype in (torch.float64, torch.complex64, torch.bfloat16):
        plain, placed = twins(layout, dtype)
        give_gradients(plain, placed, layout, seed=0)
        want = torch.cat([p.grad.flatten().to(torch.complex128) for p in plain]).norm()
        got = shardwise.clip_grad_norm_(placed, math.inf)
        assert_close(got, want.to(torch.float64 if dtype == torch.float64 else torch.float32))

    plain, placed = twins(layout, torch.float16)
    placed[0].grad = place(torch.full((7, 5), 6e4, dtype=torch.float16), layout[0])
    assert_close(shardwise.clip_grad_norm_(placed, 1e4), torch.tensor(6e4 * 35**0.5))

    plain, placed = twins(layout)
    for order in (2, "inf", -1):
        assert shardwise.clip_grad_norm_(placed, 1.0, order) == 0
    give_gradients(plain, placed, layout, seed=0)
    if rank == 1:
        placed[0].grad.to_local()[0, 0] = math.nan
    for order in (2, "inf"):
        with pytest.raises(RuntimeError, match="non-finite"):
            shardwise.clip_grad_norm_(placed, 1e-3, order, error_if_nonfinite=True)
    assert_close(whole(placed[2].grad), plain[2].grad)

    mesh = init_device_mesh("cpu", (world,))
    param = nn.Parameter(place(torch.zeros(4), (mesh, [Replicate()])))
    param.grad = DTensor.from_local(torch.full((4,), rank + 1.0), mesh, [Partial()])
    assert_close(shardwise.clip_grad_norm_(param, 3.0), torch.tensor(6.0))
    assert_close(whole(param.grad), torch.full((4,), 1.5))


def test_half_complex_missing_partial_and_nan_gradients_give_the_true_norm_on_every_rank():
    run(awkward_gradients)


def test_an_unsharded_model_is_clipped_with_no_process_group_sparse_gradients_included():
    table = nn.Embedding(5, 2, sparse=True)
    table(torch.tensor([1, 1, 3])).sum().backward()
    dense = table.weight.grad.to_dense()
    assert_close(shardwise.clip_grad_norm_(table.parameters(), 1.0), dense.norm())
    assert_close(table.weight.grad.to_dense(), dense / dense.norm())


def test_bad_arguments_are_refused():
    model = nn.Sequential(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="model.parameters"):
        shardwise.clip_grad_norm_(model, 1.0)
    with pytest.raises(ValueError, match="max_norm"):
        shardwise.clip_grad_norm_(model.parameters(), -1.0)
