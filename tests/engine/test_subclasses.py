"""Weights that are tensor subclasses, from the real libraries."""

import bitsandbytes as bnb
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import shardwise
from harness import run
from parity import Stack, pair, train_both
from shardwise.fsdp import FullyShardedDataParallel, fully_shard


def refuse(rank, world):
    model = Stack()
    quantize_(model.last, Int8WeightOnlyConfig())
    for shard in (shardwise.shard, fully_shard, FullyShardedDataParallel):
        with pytest.raises(shardwise.ShardingError, match=f"last.weight is a {type(model.last.weight).__name__}"):
            shard(model)
    assert not dist.is_initialized()
    shardwise.shard(model, ignore=[model.last])


def test_a_subclass_that_cannot_be_gathered_is_refused_before_any_collective():
    run(refuse, group=False)


class FourBit(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 64), nn.Linear(64, 6)
        self.frozen = bnb.nn.Linear4bit(64, 64, bias=False, compute_dtype=torch.float32, quant_type="nf4").to("cpu")

    def forward(self, x):
        return self.down(self.frozen(self.up(x)))


def train_four_bit(rank, world):
    for transport in ("auto", "c10d"):
        train_both(*pair(lambda: Stack(FourBit), transport=transport), rank, world)


def test_the_four_bit_weights_of_bitsandbytes_train_as_unsharded():
    run(train_four_bit, world=3)
