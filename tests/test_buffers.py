"""A gather may take over an earlier one's memory, but never while anybody can still read it."""

import functools

import torch

from harness import run
from parity import WIDTH, Layer, Stack, assert_same, backprop, batch, pair, train_both
from shardwise.engine.buffers import LARGE, Spares

CPU = torch.device("cpu")


def test_a_spare_is_handed_out_again_only_once_its_last_view_is_gone():
    take = functools.partial(Spares().take, (2, LARGE), torch.uint8, CPU)
    view = take().fill_(1)[1, :4]
    address = view.untyped_storage().data_ptr()
    other = take().fill_(2)
    assert view.tolist() == [1] * 4
    del view
    assert take().data_ptr() == address != other.data_ptr()


def keep_some_weights(rank, world):
    wide = functools.partial(Layer, hidden=LARGE // WIDTH // 4 + 2)
    plain, model = pair(functools.partial(Stack, wide, depth=7), transport="c10d")
    kept = {}
    for index in (0, 3):
        hook = lambda module, *_, index=index: kept.update({index: module.weight.detach()})
        model.layers[index].expand.register_forward_hook(hook)
    for _ in range(2):
        backprop(model, batch(rank))
        assert_same(kept, {index: plain.layers[index].expand.weight for index in (0, 3)}, tolerance=0)
    model.zero_grad()
    train_both(plain, model, rank, world, steps=1)


def test_a_weight_that_the_model_keeps_is_not_overwritten_by_the_next_gathers():
    run(keep_some_weights, world=2)
