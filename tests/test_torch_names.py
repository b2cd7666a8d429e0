"""The private and version-dependent names of torch that `shardwise._torch` relies on."""

import torch

from harness import run
from shardwise import _torch


def test_a_hollow_view_has_the_geometry_that_it_is_given():
    class Hollow(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    view = _torch.hollow_view(Hollow, torch.empty(3, 4, device="meta").t()[1:], torch.device("cpu"))
    assert (view.shape, view.stride(), view.storage_offset(), view.device.type) == ((3, 3), (1, 4), 1, "cpu")


def test_written_by_finds_the_tensors_that_an_operator_changes():
    a, b, aten = torch.ones(1), torch.ones(1), torch.ops.aten
    assert _torch.written_by(aten.add.Tensor, (a, b), {}) == _torch.written_by(aten.t.default, (a,), {}) == []
    assert [id(t) for t in _torch.written_by(aten.add_.Tensor, (a, b), {})] == [id(a)]
    assert [id(t) for t in _torch.written_by(aten.add.out, (a, a), {"out": b})] == [id(b)]


def test_a_tensor_that_becomes_another_keeps_its_attributes_and_hooks():
    param, seen = torch.nn.Parameter(torch.empty(2, device="meta")), []
    param.mark = 1
    param.register_hook(lambda grad: grad * 2)
    param.register_post_accumulate_grad_hook(seen.append)
    _torch.become(param, torch.nn.Parameter(torch.ones(2)))
    param.sum().backward()
    assert (param.tolist(), param.grad.tolist(), param.mark, len(seen)) == ([1, 1], [2, 2], 1, 1)


def test_fused_norms_and_products_take_each_tensor_by_itself():
    tensors = [torch.full((4,), 6e4, dtype=torch.float16), torch.ones(9, dtype=torch.float16)]
    assert torch.stack(_torch.norm_of_each(tensors, 2, torch.float32)).tolist() == [12e4, 3]
    _torch.multiply_each_(tensors, torch.tensor(0.5))
    assert [tensor[0].item() for tensor in tensors] == [3e4, 0.5]


def test_unscaling_finds_overflows_with_torchs_kernel_and_without_it(monkeypatch):
    def missing(*args):
        raise NotImplementedError

    for _ in range(2):
        fine, spoilt = torch.tensor([4.0]), torch.tensor([float("nan")])
        assert _torch.unscale_and_check_([fine], torch.tensor(0.5)) == 0
        assert _torch.unscale_and_check_([fine, spoilt], torch.tensor(0.5)) == 1
        assert fine == 1
        monkeypatch.setattr(torch, "_amp_foreach_non_finite_check_and_unscale_", missing)


def test_torchs_scaler_acts_on_the_overflow_that_a_subclass_reports():
    class Pessimist(_torch.OpenGradScaler):
        def _unscale_and_agree(self, optimizer, inverse, scaled_here):
            return torch.ones(())

    param, scaler = torch.nn.Parameter(torch.zeros(())), Pessimist("cpu", init_scale=4.0)
    scaler.scale(param).backward()
    scaler.step(torch.optim.SGD([param], lr=1.0))
    scaler.update()
    assert (param.item(), scaler.get_scale()) == (0, 2)


def test_state_dicts_carry_versions_and_show_who_asks_for_them():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    model, seen = torch.nn.BatchNorm1d(1), []
    model.register_state_dict_pre_hook(lambda *_: seen.append(_torch.inside_checkpoint_helpers()))
    assert _torch.state_dict_metadata(model.state_dict())[""]["version"] >= 2
    get_model_state_dict(model)
    assert seen == [False, True]
    assert checkpoint_wrapper(model).get_submodule(_torch.CHECKPOINT_WRAPPED) is model


def sharded_tensors_and_merged_meshes(rank, world):
    from torch.distributed._shard import sharded_tensor, sharding_spec
    from torch.distributed.device_mesh import init_device_mesh

    ones = sharded_tensor.ones(sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 4, 1)
    assert {at: chunk.tolist() for at, chunk in _torch.sharded_tensor_chunks(ones).items()} == {
        (2 * rank, 0): [[1], [1]]
    }
    assert _torch.sharded_tensor_chunks(torch.ones(1)) is None
    mesh = init_device_mesh("cpu", (1, 2, 1), mesh_dim_names=("a", "b", "c"))
    assert _torch.merged_mesh(mesh, [("a",), ("b", "c")]).mesh.tolist() == [[0, 1]]


def test_sharded_tensors_give_their_chunks_and_mesh_axes_merge():
    run(sharded_tensors_and_merged_meshes)


def test_a_hollow_tensor_takes_any_layout_and_can_be_given_another():
    class Hollow(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    tensor = _torch.hollow_strided(Hollow, (2, 3), (1, 2), 4, torch.int8)
    assert (tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.is_cpu) == ((1, 2), 4, torch.int8, True)
    _torch.restride_hollow(tensor, (3, 2), (2, 1), 4)
    assert (tensor.shape, tensor.stride()) == ((3, 2), (2, 1))


def test_casts_items_and_grouped_products_dispatch_to_the_named_operators():
    seen = []

    class Listen(_torch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    one, groups = torch.ones(1), torch.empty(2, 16, 16, dtype=torch.bfloat16, device="meta")
    with Listen():
        one.double().item()
        torch.nn.functional.grouped_mm(groups, groups)
    assert seen == [_torch.cast_operator, _torch.item_operator, _torch.grouped_product]
