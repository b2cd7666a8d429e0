"""Load a checkpoint, on any number of ranks."""

import functools
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise.checkpoint import saving
from shardwise.checkpoint.fitting import fill, misfits, refuse
from shardwise.checkpoint.optimizers import OptimizerLoad
from shardwise.checkpoint.ranks import Ranks
from shardwise.checkpoint.reader import Reader
from shardwise.checkpoint.state import (
    Models,
    Optimizers,
    Subjects,
    listing,
    load_computed,
    plain_key,
    state_of,
    tensors_of,
)
from shardwise.engine import allocate, held, initialise
from shardwise.errors import CheckpointError


def load(path: str | os.PathLike[str], model: Models, optimizer: Optimizers = None) -> Any:
    """Load a checkpoint in place, and return its `extra`. Call it on every rank.

        extra = shardwise.load("run/latest", model, optimizer)

    The number of ranks and the strategy may differ from the save's, and the model need not be sharded at all. Every
    byte is verified, and every key and shape compared, before anything is changed.

    Args:
        path: The folder that was given to `save`.
        model: A module, or a dict or list of them, named as in the save. Some may be left out.
        optimizer: Likewise. A new optimizer needs no step first.

    Returns:
        On as many ranks as saved, the `extra` that this rank saved. On any other number, rank 0's.
    """
    subjects = Subjects(model, optimizer)
    ranks = Ranks(subjects.tensors())
    with ranks.together("load a checkpoint"):
        saving.settle(ranks)
        return restore(open_verified(saving.as_path(path), ranks), subjects, ranks)


def open_verified(path: Path, ranks: Ranks) -> Reader:
    with ranks.step():
        reader = Reader(path)
    if len(set(ranks.share(reader.manifest.shards))) > 1:
        raise CheckpointError(
            f"The ranks see different checkpoints at {path}. Give every rank the same path, on a file system that all "
            "ranks share."
        )
    with ranks.step():
        reader.verify(ranks.rank, ranks.size)
    return reader


def restore(reader: Reader, subjects: Subjects, ranks: Ranks) -> Any:
    same_ranks = reader.ranks == ranks.size
    with ranks.step():
        if same_ranks:
            reader.see_as(ranks.rank)
        problems = [*_absent(reader, "about", subjects.models), *_absent(reader, "optimizers", subjects.optimizers)]
        refuse(reader.path, problems, "Pass them under the names that they were saved with.")
        states = subjects.states()
        models = [_ModelLoad(reader, name, model, states[name]) for name, model in subjects.models.items()]
        optimizers = [
            OptimizerLoad(reader, name, subjects.optimizers[name], groups, same_ranks)
            for name, groups in subjects.groups(states).items()
        ]
        problems = [line for job in models for line in job.problems] + [line for o in optimizers for line in o.problems]
        refuse(reader.path, problems, "Build the models and optimizers as they were when it was saved.")
        for job in models:
            job.open_files()
        extra = reader.value("extra")
    if not same_ranks:
        _warn_of_lost_values(reader, states)
    blanks = [allocate(job.model) for job in models]
    with ranks.step():
        unstored = [job.run(blank) for job, blank in zip(models, blanks, strict=True)]
        for optimizer in optimizers:
            optimizer.run()
    for job, tensors in zip(models, unstored, strict=True):
        initialise(job.model, tensors)
    return extra


def _absent(reader: Reader, kind: str, given: dict[str, Any]) -> list[str]:
    names = reader.names(kind)
    noun = "optimizer" if kind == "optimizers" else "model"
    return [f"it has no {noun} named {name!r}, only {names}" for name in given if name not in names]


def _warn_of_lost_values(reader: Reader, states: dict[str, dict[str, Any]]) -> None:
    loaded = {f"models/{name}/{plain_key(key)}" for name in states for key in states[name]}
    if lost := [entry for entry in reader.manifest.differing if entry in loaded]:
        warnings.warn(
            f"These buffers or unsharded parameters differed between the {reader.ranks} ranks that saved them. "
            f"Every rank now gets rank 0's: {listing(lost, ', ', 5)}",
            stacklevel=4,
        )


class _ModelLoad:
    def __init__(self, reader: Reader, name: str, model: nn.Module, state: dict[str, Any]) -> None:
        self.reader, self.model, self.prefix = reader, model, f"models/{name}/"
        self.state = {plain_key(key): value for key, value in state.items()}
        own = set(map(id, tensors_of(model)))
        shapes: dict[str, tuple[int, ...] | None] = {}
        self.sources: dict[str, str] = {}  # the stored tensor for each of the model's own
        self.others: dict[str, Any] = {}  # what modules and hooks work out themselves, such as extra state
        self.problems: list[str] = []
        first: dict[int, str] = {}
        for key in reader.keys(self.prefix):
            shapes[key], stored = None, reader.stored(self.prefix + key)
            if key not in self.state:
                continue
            if id(self.state[key]) not in own:
                self.others[key] = reader.value(self.prefix + key)
            elif stored is None:
                self.problems.append(f"{name}/{key}: is a tensor in the model, but was not stored as one")
            else:
                self.sources[key], shapes[key] = stored[0], stored[1].grid.shape
                twin = first.setdefault(id(self.state[key]), key)
                if self.sources[twin] != self.sources[key]:
                    self.problems.append(f"{name}/{key}: is tied to {twin} in the model, but was stored apart from it")
                if stored[1].dtype.is_complex and not self.state[key].is_complex():
                    self.problems.append(f"{name}/{key}: stored as complex numbers, but is real in the model")
        self.problems += misfits(self.state, shapes, f"{name}/")

    def open_files(self) -> None:
        """Other ranks have verified some of the files that this one needs. Make sure that it can see them too."""
        for key, name in self.sources.items():
            for box in held(self.state[key]):
                for _, rank in self.reader.catalog.tensors[name].grid.touching(box):
                    self.reader.file(rank)

    def run(self, blank: list[torch.Tensor]) -> list[torch.Tensor]:
        """Load, and return those of `blank` that are not stored: buffers that do not persist."""
        done = set()
        for key, value in state_of(self.model).items():
            if plain_key(key) not in self.others and id(value) not in done:
                done.add(id(fill(value, functools.partial(self.reader.read, self.sources[plain_key(key)]))))
        load_computed(self.model, self.others)
        return [tensor for tensor in blank if id(tensor) not in done]
