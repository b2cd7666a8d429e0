"""A Llama in plain torch, so that the GPU benchmark runs where nothing else is installed."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


class Shape(NamedTuple):
    width: int
    layers: int
    vocabulary: int
    hidden: int  # of the feed-forward layers
    heads: int
    key_heads: int


class Output(NamedTuple):
    loss: torch.Tensor


def linear(inputs, outputs):
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=0.02)
    return layer


def rotate(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class Block(nn.Module):
    def __init__(self, shape):
        super().__init__()
        width, self.head_width = shape.width, shape.width // shape.heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, eps=1e-6), nn.RMSNorm(width, eps=1e-6)
        self.query, self.out = linear(width, width), linear(width, width)
        self.key, self.value = (linear(width, shape.key_heads * self.head_width) for _ in range(2))
        self.gate, self.up = linear(width, shape.hidden), linear(width, shape.hidden)
        self.down = linear(shape.hidden, width)

    def forward(self, x, cos, sin):  # (rows, length, width)
        normed = self.attention_norm(x)
        layers = self.query, self.key, self.value
        q, k, v = (layer(normed).unflatten(2, (-1, self.head_width)).transpose(1, 2) for layer in layers)
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    """It is called as a causal language model of transformers is."""

    def __init__(self, shape):
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.layers = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, eps=1e-6)
        self.head = linear(shape.width, shape.vocabulary)
        self.register_buffer("speeds", 10000.0 ** -torch.linspace(0, 1, shape.width // shape.heads // 2))

    def get_input_embeddings(self):
        return self.embedding

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, labels):
        x = self.embedding(input_ids)
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * self.speeds
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, cos, sin)
        logits = self.head(self.norm(x[:, :-1])).float()
        return Output(F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten()))
