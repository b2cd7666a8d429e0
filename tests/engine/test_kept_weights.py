"""Resharding never takes memory from under a weight that the model has kept."""

import functools

import torch

from harness import run
from parity import WIDTH, Layer, Stack, assert_same, backprop, batch, pair, train_both

LARGE = 512 << 10  # bytes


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


class Marked(torch.Tensor):
    pass


class EditsItsCast(Layer):
    def forward(self, x):
        for cast in (self.expand.weight.to(torch.float64), self.expand.weight.bfloat16()):
            cast.data.mul_(2)
            x = x + (x.to(cast.dtype) @ cast.T)[:, :WIDTH].float()
        with torch.autocast("cpu"):
            return super().forward(x).float()


class UsesASubclass(Layer):
    def forward(self, x):
        y = torch.nn.functional.linear(x.as_subclass(Marked), self.expand.weight)
        assert type(y) is Marked
        return self.shrink(y.as_subclass(torch.Tensor)).float()


def under_autocast(model, x):
    with torch.autocast("cpu"):
        loss = model(x).float().square().mean()
    loss.backward()
    return loss


def cast_weights(rank, world):
    train_both(*pair(lambda: Stack(EditsItsCast, depth=2), transport="c10d"), rank, world, steps=1)
    train_both(*pair(lambda: Stack(UsesASubclass), transport="c10d"), rank, world, under_autocast, steps=1)


def test_watching_for_casts_loses_neither_a_write_to_one_nor_the_class_of_an_input():
    run(cast_weights, world=2)
