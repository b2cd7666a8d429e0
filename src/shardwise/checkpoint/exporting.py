"""Write whole weights, a slab at a time, in the layout that `transformers` and PEFT open."""

import contextlib
import copy
import functools
import json
import os
import re
import secrets
import shutil
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardwise.checkpoint import about, adapters, quantised, tensorfile
from shardwise.checkpoint.adapters import Weights
from shardwise.checkpoint.fitting import misfits, refuse
from shardwise.checkpoint.folder import make_folders, sync_folder
from shardwise.checkpoint.gathering import gathering
from shardwise.checkpoint.lazy import Lazy, read_slabs, reader
from shardwise.checkpoint.optional import is_peft, is_pretrained, require
from shardwise.checkpoint.parts import DESCRIPTION
from shardwise.checkpoint.ranks import Ranks
from shardwise.checkpoint.reader import Reader
from shardwise.checkpoint.saving import as_path
from shardwise.checkpoint.sources import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ENTRY_POINTS, INDEX, WEIGHTS, read_index
from shardwise.checkpoint.state import listing, plain_key, state_of, tensors_of, unwrap, without_wrappers
from shardwise.engine import Box
from shardwise.errors import CheckpointError

FILE_BYTES = 50 * 10**9  # a larger model is split over several files, as transformers does

_STAGING = r"\.export-[0-9a-f]{16}"


def export(
    path: str | os.PathLike[str], model: nn.Module, *, dtype: torch.dtype | None = None, merge: bool = False
) -> None:
    """Write a model's whole weights as safetensors, for use without shardwise. Call it on every rank.

        shardwise.export("tuned", model, dtype=torch.bfloat16)
        transformers.AutoModelForCausalLM.from_pretrained("tuned")

    A `transformers` model gets its config and the keys that `save_pretrained` would write. A PEFT model gives its
    adapter. Any other gives its state dict, in `model.safetensors`.

    Args:
        path: A folder, which only rank 0 writes. An earlier export in it is replaced, and other files stay.
        model: Sharded or not. It is not changed.
        dtype: For the floating-point tensors. By default they keep their own.
        merge: Write a PEFT model's base weights with the adapter merged into them. A quantised base is dequantised.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"export takes a path and then a module, not a {type(model).__name__}.")
    model = unwrap(model)
    ranks = Ranks(tensors_of(model))
    with ranks.together("export a model"), without_wrappers(model):
        with ranks.step():
            state = {plain_key(key): value for key, value in state_of(model).items()}
            plan = _plan(model, gathering(state, ranks.coordinator), dtype, merge)
        _write(as_path(path), plan, ranks)
        with ranks.step():
            used = plan.used & state.keys() if ranks.size > 1 else ()
            plain = [key for key in used if not isinstance(state[key], DTensor)]
            sums = {key: tensorfile.checksum_of(state[key].detach()) for key in plain}
        first = ranks.first(sums)
        told = ranks.share([key for key in first if sums.get(key) != first[key]])
    _warn_of_differing(sorted({key for keys in told for key in keys}))


def export_checkpoint(path: Path, source: Reader, name: str, dtype: torch.dtype | None, merge: bool) -> None:
    """Export the model `name` of a verified checkpoint, in this process."""
    prefix = f"models/{name}/"
    lazy = functools.cache(lambda tensor, kind, shape: Lazy.of(shape, kind, functools.partial(source.read, tensor)))
    found = {key: source.stored(prefix + key) for key in source.keys(prefix)}
    weights: Weights = {key: lazy(it[0], it[1].dtype, it[1].grid.shape) for key, it in found.items() if it}
    model = about.rebuild(source.value(f"about/{name}"))
    if model is not None:
        weights = quantised.dequantised(weights, model)
        state = {key: value for key, value in state_of(model).items() if torch.is_tensor(value)}
        problems = misfits(state, {key: tuple(tensor.shape) for key, tensor in weights.items()})
        refuse(source.path, problems, "The model is not what its config describes. Call shardwise.export on it.")
    plan = _plan(model, weights, dtype, merge)
    _write(as_path(path), plan, Ranks(()))
    _warn_of_differing(sorted(plan.used & {entry.removeprefix(prefix) for entry in source.manifest.differing}))


def _warn_of_differing(keys: list[str]) -> None:
    if keys:
        warnings.warn(
            f"These buffers or unsharded parameters differ between the ranks, and the export holds rank 0's: "
            f"{listing(keys, ', ', 5)}. If every rank's should count, average them first.",
            stacklevel=3,
        )


@dataclass
class _Plan:
    weights: Weights
    dtypes: dict[str, torch.dtype]
    is_adapter: bool
    write_configs: Callable[[Path], None]
    needed: list[str]  # the model's keys whose values must reach the files, under whatever name
    used: set[str]  # those that have been read so far

    def blanks(self) -> Weights:
        """What the files will hold, in their order."""
        blanks = {key: torch.empty(t.shape, dtype=self.dtypes[key], device="meta") for key, t in self.weights.items()}
        return tensorfile.in_file_order(blanks)


def _plan(model: Any, weights: Weights, dtype: torch.dtype | None, merge: bool) -> _Plan:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise CheckpointError(f"dtype={dtype!r} is no floating-point dtype. Pass one, such as torch.bfloat16.")
    if merge and not is_peft(model):
        raise CheckpointError(
            "The model is no PeftModel of a known base, so there is nothing to merge. Leave that out."
        )
    is_adapter = is_peft(model) and not merge
    weights = quantised.for_export(weights, model, merge)
    weights, used = _watched(weights)
    needed = _needed(model, weights, merge)
    exact: list[str] = []
    write_configs: Callable[[Path], None] = lambda folder: None
    if is_adapter:
        weights = adapters.adapter_weights(model, weights)
        write_configs = functools.partial(adapters.write_adapter_config, model)
    elif merge:
        weights, model = adapters.merged_weights(model, weights), model.get_base_model()
    elif is_pretrained(model) and getattr(model, "peft_config", None):
        raise CheckpointError(
            "PEFT has put adapters into this model. Export the PeftModel that get_peft_model returned."
        )
    if is_pretrained(model):
        weights, write_configs, exact = _as_pretrained(model, weights, dtype)
    dtypes = {key: tensor.dtype for key, tensor in weights.items()}
    packed = quantised.four_bit_keys(weights)
    for key in dtypes:
        castable = dtypes[key].is_floating_point and dtypes[key] != tensorfile.DTYPES["F4"] and key not in packed
        if dtype and castable and not any(re.search(pattern, key) for pattern in exact):
            dtypes[key] = dtype
    if odd := [f"{key} ({kind})" for key, kind in dtypes.items() if kind not in tensorfile.DTYPES.values()]:
        raise CheckpointError(f"Safetensors has no dtype for {listing(odd, ', ', 5)}. Cast it, or use shardwise.save.")
    return _Plan(weights, dtypes, is_adapter, write_configs, needed, used)


def _watched(weights: Weights) -> tuple[Weights, set[str]]:
    """The same weights, and a set that gets their keys when they are read.

    Other libraries choose, rename and merge what is written. This shows what they have lost, whatever they do.
    """
    used: set[str] = set()
    tied: dict[int, list[str]] = {}
    for key, tensor in weights.items():
        tied.setdefault(id(tensor), []).append(key)

    def watch(keys: list[str]) -> Lazy:
        tensor, read = weights[keys[0]], reader(weights[keys[0]])

        def noting(box: Box, out: torch.Tensor) -> None:
            used.update(keys)
            read(box, out)

        return Lazy.of(tensor.shape, tensor.dtype, noting)

    watched = {identity: watch(keys) for identity, keys in tied.items()}
    return {key: watched[id(tensor)] for key, tensor in weights.items()}, used


def _needed(model: Any, weights: Weights, merge: bool) -> list[str]:
    keys = list(weights)
    if is_peft(model) and not merge:
        keys = adapters.trained_adapter_keys(model)
    elif merge:
        base = set(map(id, tensors_of(model.get_base_model())))
        keys = [key for key, value in state_of(model).items() if id(value) in base and key in weights]
    left_out = getattr(model, "_keys_to_ignore_on_save", None) or ()  # a PeftModel gives its base's
    return [
        key for key in keys if weights[key].numel() and key.removeprefix("base_model.model." * merge) not in left_out
    ]


def _as_pretrained(
    model: Any, weights: Weights, dtype: torch.dtype | None
) -> tuple[Weights, Callable[[Path], None], list[str]]:
    """The weights as the model's files have them, the writer of its configs, and the patterns that stay in fp32."""
    config = copy.deepcopy(model.config)
    config.architectures = [about.class_name(model)]
    unpacked = weights.keys() - quantised.four_bit_keys(weights)
    floating = (weights[key].dtype for key in state_of(model) if key in unpacked and weights[key].is_floating_point())
    if quantised.is_four_bit_config(config) and not any(DESCRIPTION in key for key in weights):
        del config.quantization_config
    config.dtype = dtype or next(floating, None) or next(iter(weights.values())).dtype
    parts = [config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))]
    ties = {target: source for target, source in model.all_tied_weights_keys.items() if target in weights}
    if all(weights[target] is weights.get(source) for target, source in ties.items()):
        weights = {key: tensor for key, tensor in weights.items() if key not in ties}
    else:  # an adapter on the head or the embedding has made them differ
        for part in parts:
            part.tie_word_embeddings = False
    for part in parts:
        part.dtype = config.dtype
    weights = {key: tensor for key, tensor in weights.items() if key not in (model._keys_to_ignore_on_save or ())}
    exact = list(model._get_dtype_plan(config.dtype))
    weights = require("transformers.core_model_loading").revert_weight_conversion(model, weights)

    def write_configs(folder: Path) -> None:
        if getattr(model, "_auto_class", None):  # the model's code came with its files
            require("transformers.dynamic_module_utils").custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        if model.can_generate():
            # Its `save_pretrained` refuses settings that are merely unused, which many published models have.
            generation = copy.copy(model.generation_config)
            generation.compile_config = None  # which cannot be read back
            generation.validate()
            generation.to_json_file(folder / "generation_config.json")

    return weights, write_configs, exact


def _write(path: Path, plan: _Plan, ranks: Ranks) -> None:
    blanks = plan.blanks()
    layout = repr([(key, blank.shape, plan.weights[key].dtype) for key, blank in blanks.items()])
    if len(set(ranks.share(tensorfile.checksum(layout.encode())))) > 1:
        raise CheckpointError("The ranks would export different tensors. Pass the same model and options on all.")
    staging = path / f".export-{secrets.token_hex(8)}"
    try:
        with ranks.step():
            if ranks.rank == 0:
                _prepare(path, plan.is_adapter)
                staging.mkdir()
                plan.write_configs(staging)
        stream = (slab for key in blanks for slab in read_slabs(plan.weights[key]))
        failure = None
        try:
            if ranks.rank == 0:
                _write_files(staging, blanks, stream, plan.is_adapter)
        except (CheckpointError, OSError) as error:
            failure = error
        for _ in stream if ranks.size > 1 else ():  # the other ranks' part, and rank 0's after a failure to write
            pass
        with ranks.step():
            if failure:
                raise failure
            if lost := [key for key in plan.needed if key not in plan.used]:
                raise CheckpointError(
                    f"transformers or PEFT left these out of the export, so nothing was written: "
                    f"{listing(lost, ', ', 5)}. Take off any wrapper of your own that changes their names, or keep "
                    "the model with shardwise.save."
                )
            if ranks.rank == 0:
                _commit(staging, path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _prepare(path: Path, is_adapter: bool) -> None:
    if path.is_file():
        raise CheckpointError(f"{path} is a file, and an export is a folder. Choose another path.")
    for name in ENTRY_POINTS if is_adapter else (ADAPTER_CONFIG,):
        if (path / name).exists():
            raise CheckpointError(
                f"{path} holds {name}. With an adapter and whole weights in one folder, transformers would put the one "
                "on top of the other. Export to another folder."
            )
    make_folders(path)
    for name in os.listdir(path):
        if re.fullmatch(_STAGING, name):  # of an export that was killed
            shutil.rmtree(path / name, ignore_errors=True)


def _write_files(folder: Path, blanks: Weights, stream: Iterator[torch.Tensor], is_adapter: bool) -> None:
    groups: list[Weights] = [{}]
    size = 0
    for key, blank in blanks.items():
        if groups[-1] and size + blank.nbytes > FILE_BYTES and not is_adapter:
            groups.append({})
            size = 0
        groups[-1][key] = blank
        size += blank.nbytes
    names = [f"model-{index + 1:05d}-of-{len(groups):05d}.safetensors" for index in range(len(groups))]
    if len(groups) == 1:
        names = [ADAPTER_WEIGHTS if is_adapter else WEIGHTS]
    else:
        places = {key: name for name, group in zip(names, groups, strict=True) for key in group}
        index = {"metadata": {"total_size": sum(blank.nbytes for blank in blanks.values())}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index, indent=2))
    for name, group in zip(names, groups, strict=True):
        try:
            with open(folder / name, "xb") as file:
                file.write(tensorfile.header_of(group, {"format": "pt"}, checkpoint=False))
                for key, blank in group.items():
                    end = file.tell() + blank.nbytes
                    while file.tell() < end:
                        _check_range(key, slab := next(stream), blank.dtype)
                        file.writelines(tensorfile.contents(slab, blank.dtype))
        except OSError as error:
            raise CheckpointError(
                f"{folder.parent / name} could not be written: {error.strerror}. The folder is unchanged."
            ) from error


def _check_range(key: str, slab: torch.Tensor, dtype: torch.dtype) -> None:
    if slab.dtype != dtype and slab.dtype.itemsize > 1:
        limit, (low, high) = torch.finfo(dtype).max, map(float, slab.aminmax())
        suspect = not -limit <= low <= high <= limit
        if suspect and (slab.isfinite() & ~slab.to(dtype).double().isfinite()).any():
            raise CheckpointError(f"{key} has values that are too large for {dtype}. Export in bfloat16 or float32.")


def _commit(staging: Path, path: Path) -> None:
    """Move the files in, such that old and new weights can never be read together."""
    names = sorted(os.listdir(staging), key=lambda name: (name in (WEIGHTS, INDEX, ADAPTER_WEIGHTS), name))
    for file in (staging / name for name in names if (staging / name).is_file()):
        with open(file, "r+b") as written:
            os.fsync(written.fileno())
    stale = [WEIGHTS] if INDEX in names else []
    if (path / INDEX).exists():
        with contextlib.suppress(CheckpointError):
            stale += [
                n for n in set(read_index(path / INDEX).values()) if re.fullmatch(r"model-\d+-of-\d+\.safetensors", n)
            ]
        (path / INDEX).unlink()
        sync_folder(path)
    for name in names:
        (staging / name).replace(path / name)
    sync_folder(path)
    for name in set(stale) - set(names):
        (path / name).unlink(missing_ok=True)
