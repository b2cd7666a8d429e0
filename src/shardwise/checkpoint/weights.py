"""Stream safetensors weights into any model."""

import functools
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import nn

from shardwise.checkpoint import manifest
from shardwise.checkpoint.fitting import fill, misfits, refuse
from shardwise.checkpoint.lazy import Lazy, dense, reader
from shardwise.checkpoint.optional import is_pretrained, require
from shardwise.checkpoint.ranks import Ranks
from shardwise.checkpoint.state import plain_key, state_of, tensors_of, unwrap
from shardwise.checkpoint.tensorfile import TensorFile, damaged, reading
from shardwise.engine.materialize import allocate, initialise
from shardwise.errors import CheckpointError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"


def load_weights(
    source: str | os.PathLike[str], model: nn.Module, *, rename: Callable[[str], str | None] | None = None
) -> None:
    """Fill a model from safetensors, each rank reading only its rows. Call it on every rank.

        with torch.device("meta"):
            model = Transformer()
        shardwise.load_weights("weights/", shardwise.shard(model, init=False))

    Args:
        source: A file, a folder with one such file or with an index, or a name on the Hugging Face hub.
        model: Sharded or not, on the meta device or not. Its dtypes stay. Of tied weights, one has to be stored.
        rename: Gives the model's key for each stored key, or None to leave that tensor out.
    """
    model = unwrap(model)
    ranks = Ranks(tensors_of(model))
    with ranks.together("load weights"):
        with ranks.step():
            weights: dict[str, torch.Tensor] = {}
            problems = []
            for stored_key, tensor in open_weights(source).items():
                key = stored_key if rename is None else rename(stored_key)
                if key is not None and weights.setdefault(key, tensor) is not tensor:
                    problems.append(f"{key}: `rename` gives this key to {stored_key} and to another tensor")
            state = {plain_key(key): value for key, value in state_of(model).items() if torch.is_tensor(value)}
            first: dict[int, str] = {}
            for key in (key for key in state if key in weights):
                twin = first.setdefault(id(state[key]), key)
                if twin != key and not torch.equal(weights[twin], weights[key]):
                    problems.append(f"{key}: is tied to {twin} in the model, but is stored with other values")
            needed = {key: value for key, value in state.items() if key in weights or id(value) not in first}
            problems += misfits(needed, {key: tuple(tensor.shape) for key, tensor in weights.items()})
            fix = "Use shardwise.from_pretrained." if is_pretrained(model) else "`rename` can change or drop keys."
            refuse(source, problems, fix)
        stream_into(model, {key: weights[key] for key in first.values()}, ranks)


def stream_into(model: nn.Module, weights: Mapping[str, torch.Tensor], ranks: Ranks) -> None:
    """Fill the tensors that `weights` names. Any others that are on the meta device are initialised."""
    blank = allocate(model)
    with ranks.step():
        own, done, computed = set(map(id, tensors_of(model))), set(), {}
        for key, value in state_of(model).items():
            if plain_key(key) in weights and id(value) in own:
                done.add(id(fill(value, reader(weights[plain_key(key)]))))
            elif plain_key(key) in weights:  # a module's extra state, or what a hook has made
                computed[key] = dense(weights[plain_key(key)])
        if computed:
            model.load_state_dict(computed, strict=False)
    initialise(model, [tensor for tensor in blank if id(tensor) not in done])


def open_weights(source: str | os.PathLike[str], subfolder: str = "", **hub: Any) -> dict[str, torch.Tensor]:
    """Lazy tensors for all that `source` stores. `hub` is for huggingface_hub: revision, token and so on."""
    if (Path(source).expanduser() / subfolder).is_dir():
        path = _entry_point(Path(source).expanduser() / subfolder)
    elif Path(source).expanduser().is_file():
        path = Path(source).expanduser()
    else:
        check_is_name(source)
        model, hub = str(source), hub | {"subfolder": subfolder}
        if (found := find_on_hub(model, WEIGHTS, **hub) or find_on_hub(model, INDEX, needed=True, **hub)) is None:
            raise no_weights(source)
        path = found
        for name in sorted(set(read_index(path).values())) if path.name == INDEX else ():
            find_on_hub(model, name, needed=True, **hub)
    if path.suffix != ".json":
        return _tensors(path)
    index, weights = read_index(path), {}
    files = {name: _tensors(path.parent / name) for name in dict.fromkeys(index.values())}
    for key, name in index.items():
        if key not in files[name]:
            raise damaged(path, f"it places {key} in {name}, which does not hold it")
        weights[key] = files[name][key]
    return weights


def check_is_name(source: str | os.PathLike[str]) -> None:
    """What is not on disk must at least look like a name on the hub."""
    is_name = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source)
    if not is_name or str(source).endswith((".safetensors", ".json")):
        raise CheckpointError(f"{source} does not exist. Pass a folder, a safetensors file or a Hugging Face name.")


def find_on_hub(name: str, file: str, *, needed: bool = False, **hub: Any) -> Path | None:
    """The file in the cache, downloaded if need be. None if the model has no such file.

    Offline, a file that is not in the cache may or may not exist. That is an error if it is `needed`.
    """
    client = require("huggingface_hub")
    try:
        return Path(client.hf_hub_download(name, file, **hub))
    except client.errors.EntryNotFoundError as error:
        if needed and isinstance(error, client.errors.LocalEntryNotFoundError):
            raise CheckpointError(
                f"{name}: there is no folder of that name, its safetensors are not in the cache, and the hub was not "
                "reached. Check the path, or download the model once while online."
            ) from error
        return None
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{name} is not on this machine, and the hub did not give it: {error}") from error


def read_index(path: Path) -> dict[str, str]:
    with reading(path) as file, manifest.understanding(path):
        index = dict(json.load(file)["weight_map"].items())
        for name in map(PurePosixPath, set(index.values())):
            if name.is_absolute() or ".." in name.parts:
                raise ValueError(f"{name} is outside its folder")
    return index


def _entry_point(folder: Path) -> Path:
    for pattern in (WEIGHTS, INDEX, "[!.]*.safetensors.index.json", "[!.]*.safetensors"):
        found = sorted(folder.glob(pattern))
        if len(found) > 1:
            raise CheckpointError(f"{folder} has {found[0].name}, {found[1].name} and no {INDEX}. Name one file.")
        if found:
            return found[0]
    if (folder / manifest.NAME).exists():
        raise CheckpointError(f"{folder} is a checkpoint. Use shardwise.load, or `shardwise checkpoint export` first.")
    raise no_weights(folder)


def no_weights(source: object, lacking: str = f"{WEIGHTS} and no {INDEX}") -> CheckpointError:
    return CheckpointError(
        f"{source} has no {lacking}. Pickled weights (.bin, .pt) are not read: convert them to "
        "safetensors, as save_pretrained does."
    )


def _tensors(path: Path) -> dict[str, torch.Tensor]:
    with reading(path) as start:
        front = start.read(24)
    if front.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if front.startswith(b"PK\x03\x04"):
        raise no_weights(path)
    file = TensorFile(path)
    return {name: Lazy.of(it.shape, it.dtype, functools.partial(file.read, name)) for name, it in file.records.items()}
