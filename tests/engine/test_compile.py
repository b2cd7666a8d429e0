"""torch.compile on a sharded model."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

from parity import TRANSPORTS, WIDTH, Checks, Stack, pair, through_all, train_both

check = Checks(world=2, seconds=240)


def with_compiled_layers(rank, world, transport, **training):
    torch.compiler.reset()
    plain, model = pair(transport=transport)
    for one in (plain, model):
        for layer in one.layers:
            layer.expand.requires_grad_(False)
    counter = CompileCounterWithBackend("aot_eager")
    for layer in model.layers:
        layer.compile(backend=counter)
    train_both(plain, model, rank, world, **training)
    return counter.frame_count


@check
def equal_blocks_share_one_graph_that_is_never_recompiled(rank, world, transport):
    assert with_compiled_layers(rank, world, transport) == 1


@check
def so_they_do_under_autocast_with_frozen_weights(rank, world, transport):
    def step(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(x).float().square().mean()
        loss.backward()
        return loss

    assert with_compiled_layers(rank, world, transport, step=step, steps=1) == 1


@check
def a_model_compiled_whole_can_read_and_list_the_weights_of_other_units(rank, world, transport):
    def route(model, x):
        x = F.linear(x, model.layers[1].expand.weight[:WIDTH])
        return through_all(model, x) + sum(param.sum() for param in model.layers[2].parameters())

    torch.compiler.reset()
    plain, model = pair(lambda: Stack(route=route), transport=transport)
    compiled = {plain: plain, model: torch.compile(model, backend="aot_eager")}

    def step(one, x):
        loss = compiled[one](x).square().mean() / 100
        loss.backward()
        return loss

    train_both(plain, model, rank, world, step)


@pytest.mark.parametrize("name", check.names)
@pytest.mark.parametrize("transport", TRANSPORTS)
def test(name, transport):
    check.verify(name, transport)
