import weakref

import pytest
import torch
from torch import nn

import shardwise
from checkpoint_support import assert_same, whole
from harness import run
from shardwise.engine.setup import paging


class Scaled(nn.Module):
    """Initialises itself in the awkward ways that real models do."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(13, 6, padding_idx=12)
        self.layers = nn.ModuleList(nn.Linear(6, 5) for _ in range(3))
        self.attention = nn.MultiheadAttention(6, 2)
        self.norm = nn.BatchNorm1d(5)
        self.token = nn.Parameter(torch.empty(1, 6))
        self.gain = nn.Parameter(torch.empty(()))
        self.register_buffer("angles", torch.empty(4), persistent=False)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self):
        for layer in self.layers:
            layer.weight.data.mul_(0.5)
            layer.weight.t()[2].normal_()
        nn.init.orthogonal_(self.layers[0].weight)
        nn.init.trunc_normal_(self.layers[1].weight, std=0.1, a=-0.1, b=0.1)
        self.token.data = self.embed.weight[:3].mean(0, keepdim=True)
        self.gain = nn.Parameter(torch.rand(()))
        self.angles = torch.arange(4.0)

    def forward(self, tokens):
        return sum(layer(self.embed(tokens) + self.token) for layer in self.layers) * self.gain


def narrow_biases(module):
    if isinstance(module, nn.Linear):
        nn.init.normal_(module.bias, std=0.01)


def on_meta(build):
    with torch.device("meta"):
        return build()


def materialised(rank, world):
    paging.RESIDENT_BYTES = 0  # every tensor goes back into its shards at once, as large ones do
    for options in ({}, {"init": narrow_biases, "transport": "c10d"}, {"strategy": "replicate"}):
        torch.manual_seed(0)
        plain = Scaled().apply(options.get("init", id))
        model = on_meta(Scaled)
        torch.manual_seed(rank)
        model = shardwise.shard(model, **options)
        assert_same(whole(model), whole(plain))
        assert_same(model.angles, plain.angles)
        tokens = torch.tensor([1, 12, 5])
        torch.testing.assert_close(model(tokens), plain(tokens))
    assert rank == 0 or torch.equal(torch.get_rng_state(), torch.manual_seed(rank).get_state())

    trained = nn.Linear(3, 3)
    before = whole(trained)
    mixed = shardwise.shard(nn.Sequential(trained, nn.Linear(3, 2, device="meta")), init=narrow_biases)
    after = whole(mixed[0])
    if rank == 0:
        assert_same(after, before)

    def incomplete():
        model = nn.Sequential(nn.Linear(2, 2))
        model.token, model.partly = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))
        model.register_buffer("positions", torch.arange(3))
        model[0].mask = torch.ones(2)
        return model

    def first_element(module):
        if hasattr(module, "partly"):
            module.partly[0] = 1

    with pytest.raises(shardwise.ShardingError, match="without a value: token, partly, positions, 0.mask. Set them"):
        shardwise.shard(on_meta(incomplete), init=first_element)
    with pytest.raises(shardwise.ShardingError, match="nothing is on the meta device"):
        shardwise.shard(nn.Linear(2, 2), init=narrow_biases)


@pytest.mark.parametrize("world", [1, 3])
def test_a_meta_model_gets_the_weights_of_a_plain_one_on_any_number_of_ranks(world):
    run(materialised, world=world)


def wholes_alive(rank, world):
    paging.RESIDENT_BYTES, alive, most, fetch = 0, weakref.WeakSet(), [], paging._fetch

    def counting(*args):
        tensor = fetch(*args)
        alive.add(tensor.untyped_storage())
        most.append(len(alive))
        return tensor

    paging._fetch = counting
    shardwise.shard(on_meta(lambda: nn.Transformer(8, 2, 2, 2, 16, batch_first=True)))
    return max(most), len(most)


def test_one_tensor_is_whole_at_a_time_though_the_root_initialises_them_all():
    for most, fetched in run(wholes_alive):
        assert most == 1
        assert fetched > 64
