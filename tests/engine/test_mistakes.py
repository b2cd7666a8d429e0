"""What cannot give the unsharded result is refused, with the cause and the fix, and harms nothing."""

import copy
import pickle

import pytest
import torch
from torch import nn

import shardwise
from parity import TRANSPORTS, Checks, Layer, Stack, assert_same, backprop, batch, grads, pair, sgd, train_both, weights
from shardwise import ShardingError

check = Checks(world=2)


@check
def an_optimizer_made_before_sharding(rank, world, transport):
    model = Stack()
    optimizer = sgd(model)
    backprop(shardwise.shard(model, transport=transport), batch(rank))
    with pytest.raises(ShardingError, match="optimizer was made before .* first.weight.* after shardwise.shard"):
        optimizer.step()


@check
def a_parameter_kept_from_before_sharding(rank, world, transport):
    model = Stack(route=lambda model, x: x + kept)
    kept = model.first.bias
    with pytest.raises(ShardingError, match="first.bias as it was before sharding"):
        backprop(shardwise.shard(model, transport=transport), batch(rank))


@check
def sharding_twice(rank, world, transport):
    plain, model = pair(transport=transport)
    for again in (model, model.layers[0], nn.Sequential(model)):
        with pytest.raises(ShardingError, match="already sharded"):
            shardwise.shard(again)
    train_both(plain, model, rank, world, steps=1)


@check
def a_parameter_added_or_replaced_after_sharding(rank, world, transport):
    for name in ("gain", "bias"):
        _, model = pair(transport=transport)
        model(batch(rank))
        setattr(model.last, name, nn.Parameter(torch.ones(5)))
        with pytest.raises(ShardingError, match=f"last.{name} was added"):
            model(batch(rank))
        with pytest.raises(ShardingError, match="already sharded with other options"):
            shardwise.shard(model, strategy="keep")


class Writes(Layer):
    write = None

    def forward(self, x):
        if Writes.write:
            with torch.no_grad():
                Writes.write(self.expand)
        return super().forward(x)


@check
def a_weight_changed_in_forward_differently_on_each_rank(rank, world, transport):
    plain, model = pair(lambda: Stack(Writes), transport=transport)
    for Writes.write in (
        lambda linear: linear.weight.mul_(2 + rank),
        lambda linear: linear.weight.data[rank].zero_(),
        lambda linear: setattr(linear.weight, "data", linear.weight * rank),
        lambda linear: setattr(linear, "weight", nn.Parameter(linear.weight * 2)),
    ):
        with pytest.raises(ShardingError, match=r"layers.0.expand.weight was changed .*write=True"):
            model(batch(rank))
    Writes.write = None
    assert_same(weights(model), weights(plain), 0)
    train_both(plain, model, rank, world)


@check
def a_weight_changed_between_forward_and_backward(rank, world, transport):
    for strategy in ("full", "keep"):
        _, model = pair(transport=transport, strategy=strategy)
        backprop(model, batch(rank))
        for change in (
            torch.optim.AdamW(model.parameters(), fused=True).step,
            model.layers[1].shrink.weight.detach().zero_,
        ):
            loss = model(batch(rank)).sum()
            change()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


@check
def an_activation_changed_before_backward(rank, world, transport):
    _, model = pair(lambda: Stack(route=lambda model, x: model.layers[0](x).exp().add_(1)), transport=transport)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        backprop(model, batch(rank))


@check
def a_write_or_a_step_inside_gathered(rank, world, transport):
    plain, model = pair(transport=transport)
    with pytest.raises(ShardingError, match="last.bias was changed"), shardwise.gathered(model), torch.no_grad():
        model.last.bias.add_(1)
    optimizer = sgd(model)
    with shardwise.gathered(model):
        with pytest.raises(ShardingError, match="optimizer step while the weights are gathered"):
            optimizer.step()
        with pytest.raises(ShardingError, match="cannot be copied while"):
            copy.deepcopy(model)
    train_both(plain, model, rank, world, steps=1)


@check
def differentiating_a_sharded_gradient(rank, world, transport):
    _, model = pair(transport=transport)
    (grad,) = torch.autograd.grad(model(batch(rank)).square().sum(), model.first.weight, create_graph=True)
    with pytest.raises(ShardingError, match="first.weight .* cannot be differentiated again"):
        grad.square().sum().backward()


@check
def a_step_with_gradients_that_no_sync_kept_back(rank, world, transport):
    plain, model = pair(transport=transport)
    with shardwise.no_sync(model):
        backprop(model, batch(7))
    with pytest.raises(ShardingError, match="no_sync"):
        sgd(model).step()
    model.zero_grad()  # which must also clear what was kept back
    train_both(plain, model, rank, world, steps=1)


@check
def a_weight_replaced_between_forward_and_backward(rank, world, transport):
    plain, model = pair(transport=transport)

    def doubled(model):
        changed = {name: param * 2 for name, param in model.named_parameters()}
        return torch.func.functional_call(model, changed, batch(0)).sum()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        doubled(model).backward()
    model.zero_grad()
    with shardwise.gathered(model):
        loss = doubled(model)
    loss.backward()
    doubled(plain).backward()
    assert_same(grads(model), grads(plain))


@check
def a_weight_frozen_or_unfrozen_in_its_own_forward(rank, world, transport):
    for before in (True, False):
        _, model = pair(transport=transport)
        expand = model.layers[1].expand.requires_grad_(before)
        expand.register_forward_pre_hook(lambda layer, _: layer.requires_grad_(layer.wanted) and None)
        expand.wanted = before
        backprop(model, batch(rank))
        expand.wanted = not before
        with pytest.raises(ShardingError, match="layers.1.expand.weight was frozen or unfrozen .* between passes"):
            model(batch(rank))


@check
def pickling_a_sharded_model(rank, world, transport):
    with pytest.raises(ShardingError, match="shardwise.save"):
        pickle.dumps(pair(transport=transport)[1])


@check
def a_model_that_cannot_be_sharded_is_left_as_it_was(rank, world, transport):
    aliased = Stack()
    aliased.layers[1].norm.bias.data = aliased.first.bias.data
    for model, words in (
        (nn.Sequential(nn.Linear(2, 2), nn.Embedding(4, 2, max_norm=1.0)), "1 has max_norm"),
        (nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(3)), "1.weight is lazy"),
        (aliased, "first.bias and layers.1.norm.bias are two parameters on the same memory"),
    ):
        with pytest.raises(ShardingError, match=words):
            shardwise.shard(model, transport=transport)
        assert type(next(model.parameters())) is nn.Parameter


@check
def bad_options(rank, world, transport):
    for options, words in (
        ({"strategy": "zero3"}, "Choose from 'full'"),
        ({"precision": torch.bfloat16}, "shardwise.Precision"),
        ({"units": [nn.Linear(1, 1)]}, "not there"),
        ({"units": nn.Conv2d}, "no Conv2d"),
        ({"units": ["layers.0"]}, "neither a module nor a class"),
        ({"methods": ["smaple"]}, "smaple"),
        ({"ignore": [nn.Linear(1, 1)]}, "not part of the model"),
        ({"forward_prefetch": -1}, "0 or more"),
        ({"warn_after": 0}, "above 0"),
        ({"mesh": (2,)}, "DeviceMesh"),
    ):
        with pytest.raises((ValueError, TypeError, ShardingError), match=words):
            shardwise.shard(Stack(), **options)
    with pytest.raises(ShardingError, match="divergent=True"), shardwise.join(pair()[1]):
        pass


@pytest.mark.parametrize("name", check.names)
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_is_refused(name, transport):
    check.verify(name, transport)
