"""Small blocks share a unit. That saves messages and changes no result, however the blocks are called."""

import contextlib
import copy
import functools
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise
from parity import (
    TRANSPORTS,
    WIDTH,
    Checks,
    Layer,
    Stack,
    assert_same,
    average_gradients,
    backprop,
    batch,
    grads,
    pair,
    recorded,
    sgd,
    through_all,
    train_both,
    weights,
)
from shardwise.engine.runtime import residency
from shardwise.engine.setup import choose

checks = Checks(world=3)
BUCKETS = [f"layers.{first}-{first + 2}" for first in range(0, 12, 3)]


def check(function):
    return checks(mock.patch.object(choose, "BUCKET_SHARE", 4)(function))  # so that a dozen layers are enough


def deep(route=through_all):
    return functools.partial(Stack, route=route, depth=12)


def unit_names(model):
    return [line.rsplit(maxsplit=4)[0] for line in shardwise.describe(model).split("\n")[2:]]


def traffic(model, rank):
    """How often each bucket is gathered and reduced in a step, and the bytes of all of it."""
    with recorded() as events:
        backprop(model, batch(rank))
    events = [event for event in events if event[0] in ("gather", "reduce") and "-" in event[1]]
    return Counter(event[:2] for event in events), sum(event[2] for event in events)


@check
def a_bucket_moves_as_one(rank, world, transport):
    plain, model = pair(deep(), transport=transport)
    assert unit_names(model) == ["Stack (root)", *BUCKETS]
    train_both(plain, model, rank, world)
    counts, _ = traffic(model, rank)
    assert [counts["reduce", name] for name in BUCKETS] == [1] * 4
    assert [counts["gather", name] for name in BUCKETS] == ([2] * 3 + [1] if transport == "c10d" else [0] * 4)


@check
def units_that_the_user_names_stay_apart(rank, world, transport):
    assert len(unit_names(shardwise.shard(deep()(), units=Layer, transport=transport))) == 13


def checkpointed(model, x, reentrant):
    for layer in model.layers:
        x = checkpoint(layer, x, use_reentrant=reentrant)
    return x


@check
def checkpointing_moves_no_more_bytes(rank, world, transport):
    _, usual = traffic(shardwise.shard(deep()(), transport=transport), rank)
    for reentrant in (False, True):
        plain, model = pair(deep(functools.partial(checkpointed, reentrant=reentrant)), transport=transport)
        train_both(plain, model, rank, world)
        assert traffic(model, rank)[1] == usual


def reading_a_neighbour(model, x):
    def pair_of(index, x):
        hook = model.layers[index].norm.register_forward_hook(lambda _, __, y: y * model.layers[index + 1].norm.weight)
        with hook:
            return model.layers[index](x)

    for index in range(11):
        x = checkpoint(pair_of, index, x, use_reentrant=True)
    return x


@check
def a_recomputed_block_may_read_its_neighbours_weights(rank, world, transport):
    train_both(*pair(deep(reading_a_neighbour), transport=transport), rank, world)


def zipped(model, x):
    for one, other in zip(model.layers[:6], model.layers[6:], strict=True):
        x = other(one(x))
    return x


@check
def buckets_that_take_turns_are_not_gathered_for_each_turn(rank, world, transport):
    plain, model = pair(deep(zipped), transport=transport)
    train_both(plain, model, rank, world)
    assert all(count <= {"gather": 2, "reduce": 1}[kind] for (kind, _), count in traffic(model, rank)[0].items())


def skipping(model, x):
    for layer in model.layers[model.rank :: 4]:
        x = layer(x)
    return x


@check
def blocks_that_no_rank_runs_get_no_gradient(rank, world, transport):
    train_both(*pair(deep(skipping), transport=transport, divergent=True), rank, world)


@check
def a_block_may_change_before_the_backward_of_its_neighbour(rank, world, transport):
    plain, model = pair(deep(lambda model, x: model.layers[0](x)), transport=transport, strategy="keep")
    for one, whose in [*((plain, other) for other in range(world)), (model, rank)]:
        loss = one(batch(whose)).sum()
        with torch.no_grad():
            one.layers[1].expand.weight.zero_()
        loss.backward()
    average_gradients(plain, world)
    assert_same(grads(model), grads(plain))


@check
def one_block_is_frozen_written_and_extended_alone(rank, world, transport):
    plain, model = pair(deep(), transport=transport)
    train_both(plain, model, rank, world, steps=1)
    with shardwise.gathered(model.layers[4], write=True), torch.no_grad():
        for one in (plain, model):
            one.layers[4].expand.weight[3] = 1
    for one in (plain, model):
        torch.manual_seed(1)
        one.layers[3].requires_grad_(False)
        one.layers[5].norm = nn.Sequential(one.layers[5].norm, nn.Linear(WIDTH, WIDTH))
    shardwise.shard(model)
    assert unit_names(model) == ["Stack (root)", *BUCKETS]
    assert_same(weights(model), weights(plain))
    train_both(plain, model, rank, world)


def gathered_if(sharded, module, **options):
    return shardwise.gathered(module, **options) if sharded else contextlib.nullcontext()


@check
def gathering_a_block_leaves_its_neighbours_alone(rank, world, transport):
    plain, model = pair(deep(), transport=transport)
    outputs = []
    for one in (plain, model):
        first, second, third = one.layers[:3]
        with gathered_if(one is model, first), gathered_if(one is model, second, write=True), torch.no_grad():
            second.expand.weight.copy_(first.expand.weight)
            third.expand.weight.mul_(2)
            outputs.append({"y": one(batch(rank))})
    assert_same(outputs[1], outputs[0])
    assert_same(weights(model), weights(plain))

    def thaw_inside(one, x):
        one.layers[1].requires_grad_(False)
        with gathered_if(one is model, one.layers[0]):
            one.layers[1].requires_grad_(True)
            loss = one(x).square().mean()
        loss.backward()
        return loss

    train_both(plain, model, rank, world, thaw_inside, steps=1)


@check
def a_block_may_be_written_while_its_neighbour_runs(rank, world, transport):
    plain, model = pair(deep(), transport=transport)

    def write(one, *_):
        with gathered_if(one is model, one.layers[1], write=True), torch.no_grad():
            one.layers[1].shrink.weight.fill_(0.1 * one.step)

    for one in (plain, model):
        one.layers[0].norm.register_forward_hook(functools.partial(write, one))
    train_both(plain, model, rank, world, steps=2)


@check
def only_a_gathered_block_refuses_a_step(rank, world, transport):
    _, model = pair(deep(), transport=transport)
    backprop(model, batch(rank))
    with shardwise.gathered(model.layers[0]):
        sgd(model.layers[1]).step()
    optimizer = sgd(model.layers[0])
    with shardwise.gathered(model.layers[0]), pytest.raises(shardwise.ShardingError, match="optimizer step while"):
        optimizer.step()


@check
def a_teacher_may_change_before_the_backward_of_its_neighbour(rank, world, transport):
    def distil(model, x):
        with torch.no_grad():
            target = model.layers[0](x)
        return model.layers[1](x) - target

    def step(one, x):
        loss = one(x).square().mean()
        with gathered_if(one is model, one.layers[2], write=True), torch.no_grad():
            one.layers[2].expand.weight[0] = 1
            one.layers[0].expand.weight.mul_(1)
        loss.backward()
        return loss

    plain, model = pair(deep(distil), transport=transport, strategy="keep")
    for one in (plain, model):
        one.layers[0].requires_grad_(False)
    train_both(plain, model, rank, world, step, steps=1)


@check
def blocks_leave_the_meta_device_one_by_one(rank, world, transport):
    torch.manual_seed(0)
    plain = deep()()
    model = shardwise.shard(copy.deepcopy(plain).to("meta"), init=False, transport=transport)
    model.to_empty(device="cpu").layers.to("meta")
    for source, target in zip(*([m.first, m.last, *m.layers] for m in (plain, model)), strict=True):
        with shardwise.gathered(target.to_empty(device="cpu") if source in plain.layers else target, write=True):
            target.load_state_dict(source.state_dict())
        assert_same({"y": target(batch(rank))}, {"y": source(batch(rank)).detach()})
    train_both(plain, model, rank, world, steps=1)


def bytes_moved(plain, model, rank, world, step):
    train_both(plain, model, rank, world, step, steps=1)
    with recorded() as events:
        step(model, batch(rank))
    return sum(event[2] for event in events if event[0] in ("gather", "reduce"))


@check
def blocks_called_from_outside_move_no_more_bytes(rank, world, transport):
    def step(model, x):
        inside = nn.Sequential(*(layer.norm for layer in model.layers))
        return backprop(lambda x: inside(through_all(model, x)), x)

    bucketed, apart = (pair(deep(), transport=transport, units=units) for units in (None, Layer))
    assert bytes_moved(*bucketed, rank, world, step) <= 1.1 * bytes_moved(*apart, rank, world, step)


@check
def a_scattered_order_at_most_doubles_the_bytes(rank, world, transport):
    def scattered(model, x):
        for index in sorted(range(12), key=lambda index: index % 3):
            x = model.layers[index](x)
        return x

    bucketed, apart = (pair(deep(scattered), transport=transport, units=units) for units in (None, Layer))
    with mock.patch.object(residency, "BUCKETS_KEPT", 1):
        assert bytes_moved(*bucketed, rank, world, backprop) <= 2 * bytes_moved(*apart, rank, world, backprop)


@check
def a_copy_is_bucketed_alike(rank, world, transport):
    plain, model = pair(deep(zipped), transport=transport)
    twin = copy.deepcopy(model)
    train_both(plain, twin, rank, world, steps=1)
    assert traffic(twin, rank) == traffic(model, rank)


@pytest.mark.parametrize("name", checks.names)
@pytest.mark.parametrize("transport", TRANSPORTS)
def test(name, transport):
    checks.verify(name, transport)
