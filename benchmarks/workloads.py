"""What is timed: a model, a batch, and what one step does with them. Nothing is downloaded."""

from dataclasses import dataclass, replace

import torch
import transformers

from contenders import blocks_of

transformers.logging.set_verbosity_error()  # advice on configs, from every rank of every round

SHARDED = ("shardwise", "shardwise-c10d", "fsdp2")
EVERYONE = (*SHARDED, "fsdp1", "zero3", "ddp", "floor")


@dataclass(frozen=True)
class Shape:
    width: int
    layers: int
    vocabulary: int
    hidden: int  # of the feed-forward layers
    heads: int
    key_heads: int | None = None
    family: str = "llama"

    def build(self):
        if self.family == "gpt2":
            config = transformers.GPT2Config(
                n_embd=self.width, n_layer=self.layers, n_head=self.heads, vocab_size=self.vocabulary, use_cache=False
            )
            config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0.0  # so that losses can be compared
            return transformers.GPT2LMHeadModel(config)
        config = transformers.LlamaConfig(
            hidden_size=self.width,
            intermediate_size=self.hidden,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.key_heads,
            vocab_size=self.vocabulary,
            use_cache=False,
        )
        return transformers.LlamaForCausalLM(config)


@dataclass(frozen=True)
class Workload:
    about: str
    shape: Shape
    tokens: tuple[int, int]  # sequences and their length, for each rank and micro-batch
    steps: int = 3
    contenders: tuple[str, ...] = SHARDED
    micro_batches: int = 1
    lora: bool = False
    compiler: str | None = None  # the backend that compiles each block
    muon: bool = False
    generate: int = 0  # with a number of new tokens, a step generates and does not train
    tolerance: float = 1e-4  # of the losses, relative

    def build(self):
        torch.manual_seed(0)
        model = self.shape.build()
        if self.lora:
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
        if self.compiler:
            for block in blocks_of(model):
                block.compile(backend=self.compiler)
        return model

    def batches(self, rank, device="cpu"):
        generator = torch.Generator().manual_seed(rank)
        size = (self.micro_batches, *self.tokens)
        return torch.randint(self.shape.vocabulary, size, generator=generator).to(device).unbind()

    def tiny(self):
        """The same code at a size that says nothing about speed."""
        shape = replace(self.shape, width=32, layers=2, vocabulary=101, hidden=88, heads=2, key_heads=None)
        return replace(self, shape=shape, tokens=(2, 8), steps=2, compiler=self.compiler and "aot_eager")


LLAMA = Shape(width=768, layers=12, vocabulary=8192, hidden=2112, heads=24)
DEEP = Shape(width=128, layers=48, vocabulary=1024, hidden=352, heads=4)
GPT2 = Shape(width=768, layers=6, vocabulary=50257, hidden=3072, heads=12, family="gpt2")
SMALL = Shape(width=512, layers=6, vocabulary=4096, hidden=1408, heads=16)

WORKLOADS = {
    "llama": Workload("99 M parameters, bound by the bytes moved", LLAMA, (1, 128), 3, EVERYONE),
    "deep": Workload("435 small tensors, bound by host time", DEEP, (1, 64), 10, EVERYONE),
    "gpt2": Workload("82 M parameters, with a large, tied, odd-sized embedding", GPT2, (2, 128), 3, EVERYONE),
    "lora": Workload("rank-16 adapters on 23 M frozen parameters", SMALL, (1, 128), 5, lora=True),
    "accumulate": Workload("4 micro-batches a step, 23 M parameters", SMALL, (1, 128), 2, micro_batches=4),
    "generate": Workload("16 new tokens with a cache, 23 M parameters", SMALL, (1, 16), 2, generate=16),
    "batch": Workload("1,024 tokens a rank, bound by arithmetic", SMALL, (4, 256), 2, (*SHARDED, "floor")),
    "compile": Workload("each block compiled, 23 M parameters", SMALL, (1, 128), 5, compiler="inductor"),
    # Muon orthogonalises in bf16, and a sharded product rounds differently from a whole one.
    "muon": Workload("Muon on the blocks' matrices, 23 M parameters", SMALL, (1, 128), 2, muon=True, tolerance=1e-3),
}
