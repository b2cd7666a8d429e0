"""Peak live bytes a parameter, over all ranks, beside FSDP2 and beside what `plan` predicts.

    python benchmarks/memory.py [--only qlora] [--contenders shardwise]

It trains a narrow Llama on 2 CPU ranks and reads the allocator's record, so other work on the machine does not matter.
"peak" is all that is live at once in a steady step with 24 blocks. "a further parameter" is what the last 16 blocks
add to that peak, which leaves out the units in flight. A batch of 4 tokens leaves out the activations. For QLoRA, the
16 bytes of each of the adapters' own parameters are taken off both. It needs transformers, PEFT, torchao and
bitsandbytes.
"""

import argparse
import contextlib
import functools
import gc
import re
import tempfile
from typing import NamedTuple

import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchao.optim import AdamW8bit
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import shardwise
from ranks import run

from live_bytes import LiveBytes, live_bytes  # isort: skip  (`ranks` has put it on the path)

RANKS, DEPTHS, LORA_RANK = 2, (24, 8), 2
TOKENS = torch.arange(4)[None]


class Recipe(NamedTuple):
    title: str
    target: float
    dtype: torch.dtype = torch.float32
    optimizer: object = torch.optim.AdamW
    in_backward: bool = False
    qlora: bool = False  # which recomputes: beside half a byte a weight, even these activations would count


EIGHT_BIT = functools.partial(AdamW8bit, bf16_stochastic_round=True)
RECIPES = {
    "adamw": Recipe("fp32 AdamW", 16.5),
    "backward": Recipe("the same, stepping in backward", 12.5, in_backward=True),
    "8bit": Recipe("bf16, 8-bit Adam, stepping in backward", 4.5, torch.bfloat16, EIGHT_BIT, in_backward=True),
    "qlora": Recipe("QLoRA's base", 0.65, qlora=True),
}


def llama(depth, dtype=torch.float32):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2, "vocab_size": 64}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_hidden_layers=depth, use_cache=False)
    ).to(dtype)


def loss_of(model):
    return model(input_ids=TOKENS, labels=TOKENS).loss


def build(contender, recipe, depth, folder):
    options = {"units": LlamaDecoderLayer, "transport": "c10d", "recompute": recipe.qlora}
    if not recipe.qlora:
        model = llama(depth, recipe.dtype)
    else:
        storage = torch.uint8 if contender == "shardwise" else recipe.dtype  # FSDP2 wants one dtype in a unit
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_quant_storage=storage
        )
        load = functools.partial(transformers.LlamaForCausalLM.from_pretrained, device_map={"": "cpu"})
        load = functools.partial(shardwise.from_pretrained, **options) if contender == "shardwise" else load
        base = load(f"{folder}/{depth}", quantization_config=config, dtype=recipe.dtype)
        model = peft.get_peft_model(base, peft.LoraConfig(r=LORA_RANK, target_modules="all-linear")).train()
    if contender == "shardwise":
        return shardwise.shard(model, **options)
    if recipe.qlora:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in [*(one for one in model.modules() if isinstance(one, LlamaDecoderLayer)), model]:
        fully_shard(module, mesh=mesh)
    return model


def optimizer_for(contender, recipe, params):
    """What to step after backward, if anything."""
    if not recipe.in_backward:
        return recipe.optimizer(params)
    if contender == "shardwise":
        shardwise.optim.step_in_backward(recipe.optimizer(params))
        return None
    for param in params:
        own = recipe.optimizer([param])
        param.register_post_accumulate_grad_hook(lambda _, own=own: own.step() or own.zero_grad())
    return None


@contextlib.contextmanager
def allocations_alone():
    """A record of the operators too would take far longer to read than the steps take."""
    torch.autograd._enable_record_function(False)
    yield
    torch.autograd._enable_record_function(True)


def bytes_at_rest():
    gc.collect()
    tensors = [one for one in gc.get_objects() if issubclass(type(one), torch.Tensor)]
    with torch._C.DisableTorchFunction():
        plain = [one for one in tensors if not hasattr(one, "__tensor_flatten__") and one.is_cpu]
        return sum({one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in plain}.values())


def measure(rank, world, contender, name, folder):
    return [measure_one(rank, contender, name, depth, folder) for depth in DEPTHS]


def measure_one(rank, contender, name, depth, folder):
    """The peak over all ranks, whose shares are equal, and the number of trainable parameters."""
    torch.compiler.set_stance("force_eager")
    transformers.logging.disable_progress_bar()
    recipe, before = RECIPES[name], bytes_at_rest()
    model = build(contender, recipe, depth, folder)
    at_rest, params = bytes_at_rest() - before, [param for param in model.parameters() if param.requires_grad]
    with live_bytes() if rank == 0 else contextlib.nullcontext(LiveBytes()) as live:
        optimizer = optimizer_for(contender, recipe, params)
        for phase in ("first", "steady"):
            with live.phase(phase), allocations_alone():
                loss_of(model).backward()
                if optimizer:
                    optimizer.step()
                    optimizer.zero_grad()
    dist.barrier()
    return RANKS * (at_rest + live.peaks.get("steady", 0)), sum(param.numel() for param in params)


def planned(recipe, model):
    options = {"lora": LORA_RANK, "quantize": "4bit"} if recipe.qlora else {"step_in_backward": recipe.in_backward}
    machines = {"ranks": RANKS, "device": "cpu", "transport": "c10d", "units": LlamaDecoderLayer}
    plan = shardwise.plan(model, loss_of, optimizer=recipe.optimizer, **machines, **options)
    return RANKS * plan.option(recompute=recipe.qlora).peak, sum(unit.trainable for unit in plan.units)


def row(contender, name, folder):
    recipe, peaks, counts = RECIPES[name], [], []
    measured = contender != "plan" and run(measure, contender, name, folder, world=RANKS, seconds=900)[0]
    for index, depth in enumerate(DEPTHS):
        with torch.device("meta"):
            model = llama(depth, recipe.dtype)
        peak, trainable = measured[index] if measured else planned(recipe, model)
        peaks.append(peak - 16 * trainable * recipe.qlora)
        counts.append(model.num_parameters())
    return peaks[0] / counts[0], (peaks[1] - peaks[0]) / (counts[1] - counts[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=list(RECIPES))
    contenders = ["shardwise", "plan", "fsdp2"]
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=contenders)
    args = parser.parse_args()
    print("| recipe | contender | peak | a further parameter | target |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for depth in DEPTHS if "qlora" in args.only else ():
            llama(depth).save_pretrained(f"{folder}/{depth}")
        for name in args.only:
            for contender in args.contenders:
                recipe = RECIPES[name]
                try:
                    peak, further = row(contender, name, folder)
                except AssertionError as error:  # a rank has failed, which the table reports for a peer
                    if contender != "fsdp2":
                        raise
                    cause = re.findall(r"^\w*Error.*", str(error), re.MULTILINE)[-1:]
                    print(f"| {recipe.title} | {contender} | fails: {''.join(cause)} | | |", flush=True)
                    continue
                print(f"| {recipe.title} | {contender} | {peak:.2f} | {further:.2f} | {recipe.target} |", flush=True)


if __name__ == "__main__":
    main()
