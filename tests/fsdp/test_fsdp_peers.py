"""The same scripts under torch's FSDP1 and FSDP2 and under ours, and checkpoints that pass between them."""

import importlib
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.fsdp
from torch import nn
from torch.distributed.checkpoint.optimizer import load_sharded_optimizer_state_dict
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

from fsdp_support import (
    OURS,
    TORCH,
    Net,
    assert_same_gradients,
    assert_same_weights,
    composed,
    loss_of,
    train,
    wholes,
    with_mean_gradients,
    wrapped,
)
from harness import run
from placed import whole
from shardwise.fsdp import DataParallelMeshDims, FullStateDictConfig, ShardingStrategy, StateDictType


def first_script(package, options, dtype, rank, strategy):
    model = wrapped(
        Net(),
        package,
        sharding_strategy=options.ShardingStrategy[strategy],
        mixed_precision=options.MixedPrecision(param_dtype=dtype, buffer_dtype=dtype),
        use_orig_params=strategy == "SHARD_GRAD_OP",
    )
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for step in range(3):
        with model.no_sync():
            loss_of(model, 10 + step, rank).backward()
        loss = loss_of(model, step, rank)
        loss.backward()
        seen += [loss.detach(), model.clip_grad_norm_(0.5)]
        optimizer.step()
        optimizer.zero_grad()
    saved = type(model).optim_state_dict(model, optimizer)
    return seen, dict(model.state_dict()), saved["state"], len(type(model).fsdp_modules(model))


def second_script(package, options, dtype, rank, reshard):
    model = composed(Net(), package, reshard_after_forward=reshard, mp_policy=options.MixedPrecisionPolicy(dtype))
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for step in range(3):
        for sync, part in ((False, 10 + step), (True, step)):
            model.set_requires_gradient_sync(sync)
            loss = loss_of(model, part, rank)
            loss.backward()
        seen += [loss.detach(), whole(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5))]
        optimizer.step()
        optimizer.zero_grad()
    shards = {name: param.to_local().detach() for name, param in model.named_parameters()}
    return seen, wholes(model.state_dict()), shards


def same_results(rank, world, script, choices):
    warnings.simplefilter("ignore")
    for dtype, choice in itertools.product((None, torch.bfloat16), choices):
        want = script(TORCH, torch.distributed.fsdp, dtype, rank, choice)
        for options in (OURS, TORCH):  # torch's own option objects do as well as ours
            assert_close(script(OURS, importlib.import_module(options), dtype, rank, choice), want)


def test_an_fsdp1_script_gives_torchs_losses_norms_and_state_dicts_in_fp32_and_bf16():
    run(same_results, first_script, ["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"])


def test_an_fsdp2_script_gives_torchs_losses_norms_and_shards_in_fp32_and_bf16():
    run(same_results, second_script, [None, False])


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-4)


def passes_between(rank, world, shard, folder):
    warnings.simplefilter("ignore")
    plain = Net(outputs=2)  # torch's FSDP1 cannot load even its own checkpoints where a rank has no rows
    train(plain, adam(plain), range(world), range(3))
    for index, (writer, reader) in enumerate([(TORCH, OURS), (OURS, TORCH)]):
        model = shard(Net(outputs=2), writer)
        optimizer = adam(model)
        train(model, optimizer, [rank])
        saved = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
        assert writer == TORCH or isinstance(saved["model"]["blocks.0.up.weight"], DTensor)
        dcp.save(saved, checkpoint_id=folder / str(index))
        full = StateDictOptions(full_state_dict=True)
        in_memory = get_state_dict(model, optimizer, options=full)

        for from_disk in (True, False):
            model = shard(Net(seed=1, outputs=2), reader)
            optimizer = adam(model)
            weights, state = get_state_dict(model, optimizer) if from_disk else in_memory
            if from_disk:
                dcp.load({"model": weights, "optim": state}, checkpoint_id=folder / str(index))
            options = None if from_disk else full
            set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state, options=options)
            train(model, optimizer, [rank], [2])
            assert_close(get_model_state_dict(model, options=full), plain.state_dict())


@pytest.mark.parametrize("shard", [wrapped, composed])
def test_full_and_distributed_checkpoints_with_optimizer_state_pass_both_ways(shard, tmp_path):
    run(passes_between, shard, tmp_path)


def older_recipes(rank, world, folder):
    warnings.simplefilter("ignore")
    plain = Net()
    train(plain, adam(plain), range(world), range(3))
    kinds = torch.distributed.fsdp.StateDictType
    for writer, reader in [(TORCH, OURS), (OURS, TORCH)]:
        source = wrapped(Net(), writer)
        trained = adam(source)
        train(source, trained, [rank])
        model = wrapped(Net(seed=1), reader)
        optimizer = adam(model)
        model.load_state_dict(source.state_dict())
        state = type(source).optim_state_dict(source, trained)
        optimizer.load_state_dict(type(model).optim_state_dict_to_load(model, optimizer, state))
        assert_same_weights(train(model, optimizer, [rank], [2]), plain)

    with type(source).state_dict_type(source, kinds.SHARDED_STATE_DICT):
        saved = {"model": source.state_dict(), "optim": type(source).optim_state_dict(source, trained)}
        dcp.save(saved, checkpoint_id=folder)
    model = wrapped(Net(seed=1))
    optimizer = adam(model)
    with type(model).state_dict_type(model, kinds.SHARDED_STATE_DICT):
        weights = model.state_dict()
        dcp.load({"model": weights}, checkpoint_id=folder)
        model.load_state_dict(weights)
        state = load_sharded_optimizer_state_dict(weights, "optim", dcp.FileSystemReader(folder))["optim"]
        type(model).optim_state_dict_to_load(model, optimizer, state, load_directly=True)
    assert_same_weights(train(model, optimizer, [rank], [2]), plain)


def test_fsdp1s_own_state_dict_methods_pass_both_ways_and_its_sharded_recipe_works(tmp_path):
    run(older_recipes, tmp_path)


def from_rank_zero(rank, world):
    plain = Net()
    train(plain, adam(plain), range(world), range(3))
    for shard in (wrapped, composed):
        model = shard(Net())
        optimizer = adam(model)
        train(model, optimizer, [rank])
        weights, state = get_state_dict(model, optimizer, options=StateDictOptions(True, cpu_offload=True))
        assert bool(weights) == (rank == 0)
        with torch.device("meta" if shard is composed else "cpu"):
            model = Net(seed=1)
        if shard is composed:
            composed(model).to_empty(device="cpu")
        else:
            model = wrapped(model)
        optimizer = adam(model)
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, weights, options=options)
        set_optimizer_state_dict(model, optimizer, state, options=options)
        assert_same_weights(train(model, optimizer, [rank], [2]), plain)


def test_torchs_helpers_gather_to_rank_zero_and_broadcast_from_it():
    run(from_rank_zero, world=3)


def hybrids(rank, world):
    plain = Net()
    train(plain, adam(plain), range(world))
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    groups = [dist.new_subgroups_by_enumeration(ranks)[0] for ranks in ([[0, 1], [2, 3]], [[0, 2], [1, 3]])]
    models = [
        (2, wrapped(Net(), sharding_strategy=ShardingStrategy.HYBRID_SHARD, device_mesh=mesh)),
        (2, wrapped(Net(), sharding_strategy=ShardingStrategy._HYBRID_SHARD_ZERO2, process_group=tuple(groups))),
        (4, wrapped(Net(), sharding_strategy=ShardingStrategy.HYBRID_SHARD)),
        (2, composed(Net(), mesh=mesh, reshard_after_forward=2)),
        (2, composed(Net(), mesh=mesh, dp_mesh_dims=DataParallelMeshDims(shard="shard", replicate="replicate"))),
        (4, composed(Net(), mesh=mesh, dp_mesh_dims=DataParallelMeshDims(shard=("replicate", "shard")))),
    ]
    for shards, model in models:
        assert len(model.blocks[0].up.weight.to_local()) == len(torch.arange(7).chunk(shards)[rank % shards])
        assert_same_weights(train(model, adam(model), [rank]), plain)

    plain, model = Net(), wrapped(Net(), process_group=groups[0])
    assert (model.rank, model.world_size) == (rank % 2, 2)
    train(plain, adam(plain), dist.get_process_group_ranks(groups[0]))
    assert_same_weights(train(model, adam(model), [rank]), plain)


def test_meshes_and_process_groups_in_all_of_torchs_forms_match_unsharded_training():
    run(hybrids, world=4)


def spanning_script(package, mesh, shard):
    """Everything is a DTensor on the whole mesh, with the batch split over the data-parallel axes."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Tanh(), nn.Linear(8, 4, bias=False))
    placed = lambda tensor, dp, tp: distribute_tensor(
        tensor, mesh, [dp if n in shard else tp for n in mesh.mesh_dim_names]
    )
    for layer, dim in ((model[0], 0), (model[2], 1)):
        layer.weight = nn.Parameter(placed(layer.weight.detach(), Replicate(), Shard(dim)))
    for module in (model[0], model):
        fsdp = importlib.import_module(package)
        fsdp.fully_shard(module, mesh=mesh, dp_mesh_dims=fsdp.DataParallelMeshDims(shard))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(placed(torch.randn(8, 4), Shard(0), Replicate())).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return wholes(model.state_dict())


def unsharded_script(replicas):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Tanh(), nn.Linear(8, 4, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        (model(torch.randn(8, 4)).sum() / replicas).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def tensor_parallel(rank, world):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for shard in (("dp",), ("dp", "tp")):
        ours = spanning_script(OURS, mesh, shard)
        assert_close(ours, unsharded_script(2 ** len(shard)))
        if hasattr(torch.distributed.fsdp, "DataParallelMeshDims"):  # torch 2.11 has none
            assert_close(ours, spanning_script(TORCH, mesh, shard))

    plain, model = Net(), Net(seed=1)
    for block in (*plain.blocks, *model.blocks):  # torch's tensor parallelism needs a width that divides
        block.up, block.down = nn.Linear(6, 8), nn.Linear(8, 6)
    for block in model.blocks:
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    model = wrapped(model, device_mesh=mesh["dp"])
    model.load_state_dict(plain.state_dict())
    loss_of(model, 0, rank // 2).backward()
    with model.summon_full_params(model, with_grads=True):
        assert_same_gradients(model, with_mean_gradients(plain, 2))
        for param in model.parameters():
            param.grad *= 2
    assert_same_gradients(model, plain, scale=2)
    with model.state_dict_type(model, StateDictType.FULL_STATE_DICT, FullStateDictConfig(rank0_only=True)):
        assert_close(dict(model.state_dict()), {} if rank else dict(plain.state_dict()))


def test_with_tensor_parallelism_dp_mesh_dims_gives_torchs_result_and_the_wrapper_gathers():
    run(tensor_parallel, world=4)
