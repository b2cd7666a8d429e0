"""Real architectures, with automatic units."""

import copy

import pytest
import torch
import transformers as hf

import shardwise
from parity import TRANSPORTS, Checks, pair, recorded, train_both
from shardwise.engine.setup.choose import choose_units

check = Checks(world=2, seconds=240)
VOCABULARY = 53
SMALL = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SMALL | {"vocab_size": VOCABULARY}
DECODER = TEXT | {"num_key_value_heads": 1}


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER))


def mixtral():
    return hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=5, num_experts_per_tok=1))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 19, "num_layers": 2, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes))


def tokens(rank, step):
    ids = torch.randint(3, VOCABULARY, (2, 5), generator=torch.Generator().manual_seed(10 * step + rank))
    return {"input_ids": ids, "labels": ids}


def images(rank, step):
    pixels = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(10 * step + rank))
    return {"pixel_values": pixels, "labels": torch.tensor([rank % 2, 1])}


def step(model, inputs):
    loss = model(**inputs).loss
    loss.backward()
    return loss


def matches(rank, world, transport, build, data=tokens, steps=2, **options):
    plain, model = pair(build, transport=transport, **options)
    train_both(plain, model, rank, world, step, data=data, steps=steps, tolerance=5e-5)
    return plain.eval(), model.eval()


def generates_alike(plain, model, rank, length=4):
    options = {"min_new_tokens": length, "max_new_tokens": length, "do_sample": False}
    prompt = tokens(rank, 9)["input_ids"]
    assert torch.equal(model.generate(prompt, **options), plain.generate(prompt, **options))


@check
def gpt2_trains_and_generates(rank, world, transport):
    config = hf.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=2)
    generates_alike(*matches(rank, world, transport, lambda: hf.GPT2LMHeadModel(config)), rank)


@check
def llama_trains_with_its_own_checkpointing(rank, world, transport):
    def build():
        model = llama()
        model.gradient_checkpointing_enable()
        return model

    matches(rank, world, transport, build)


@check
def recomputation_does_not_fill_the_cache_of_keys_and_values_twice(rank, world, transport):
    def padded(rank, step):
        return tokens(rank, step) | {"attention_mask": torch.tensor([[1, 1, 1, 0, 0], [1] * 5])}

    for build in (llama, t5):
        matches(rank, world, transport, build, padded, recompute=True)


@check
def t5_trains_and_generates(rank, world, transport):
    generates_alike(*matches(rank, world, transport, t5), rank)


@check
def bert_trains(rank, world, transport):
    matches(rank, world, transport, lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)))


@check
def vit_trains(rank, world, transport):
    config = hf.ViTConfig(**SMALL, image_size=8, patch_size=4)
    matches(rank, world, transport, lambda: hf.ViTForImageClassification(config), images)


@check
def a_mixture_of_experts_trains(rank, world, transport):
    matches(rank, world, transport, mixtral)


@check
def layer_drop_trains_with_the_flag(rank, world, transport):
    config = hf.OPTConfig(**TEXT | {"num_hidden_layers": 4}, ffn_dim=19, word_embed_proj_dim=16, layerdrop=0.4)
    matches(rank, world, transport, lambda: hf.OPTForCausalLM(config), steps=5, divergent=True)


@check
def ranks_generate_different_lengths_with_the_flag_and_are_told_of_it_without(rank, world, transport):
    plain, model = pair(llama, transport=transport, divergent=True)
    for length in (2 + 3 * rank, 4 - 3 * rank):
        generates_alike(plain, copy.deepcopy(model) if length == 4 - 3 * rank else model, rank, length)
    with pytest.raises(shardwise.RankError, match="rank 0: finish generate .*rank 1: go on with .*divergent=True"):
        generates_alike(*pair(llama, transport=transport), rank, 2 + rank)


@check
def a_short_generation_after_a_long_one_gathers_only_what_it_needs(rank, world, transport):
    plain, model = pair(llama, transport="c10d")
    generates_alike(plain, model, rank, 12)
    with recorded() as events:
        generates_alike(plain, model, rank, 3)
    assert [name for kind, name, _ in events if kind == "gather"].count("model.layers.1") == 3


@pytest.mark.parametrize("name", check.names)
@pytest.mark.parametrize("transport", TRANSPORTS)
def test(name, transport):
    check.verify(name, transport)


def chosen(build):
    with torch.device("meta"):
        model = build()
    units = choose_units(model)
    return [name for name, module in model.named_modules() if module in units]


def test_blocks_embedding_and_head_are_units_and_experts_stay_in_their_block():
    config = hf.MixtralConfig(num_hidden_layers=2)
    names = ["model.embed_tokens", "model.layers.0", "model.layers.1", "lm_head"]
    assert chosen(lambda: hf.MixtralForCausalLM(config)) == names


def test_an_encoder_and_a_decoder_of_one_class_are_split_into_their_blocks():
    assert chosen(t5) == ["encoder.block.0", "encoder.block.1", "decoder.block.0", "decoder.block.1"]
