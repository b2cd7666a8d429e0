"""Resharding never takes memory from under a weight that the model has kept."""

import functools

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
