"""The private and version-dependent names of torch that `shardwise._torch` relies on."""

import torch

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
