"""The ranks that save or load together, and how one rank's failure becomes everyone's."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from shardwise.checkpoint.tensorfile import DamageError
from shardwise.engine import RUNTIME, coordinator_for
from shardwise.errors import CheckpointError, RankError, ShardingError


class Ranks:
    """Those that share `tensors`. With no DTensor among them, this process alone."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        RUNTIME.restore_shards()  # `unshard` may have left unsharded weights in the modules
        self.coordinator = coordinator_for(list(tensors))
        self.rank = self.coordinator.rank if self.coordinator else 0
        self.size = self.coordinator.size if self.coordinator else 1
        self.members = tuple(self.coordinator.ranks) if self.coordinator else ()
        self._world = dist.group.WORLD

    @property
    def disbanded(self) -> bool:
        """Their process group has been destroyed, so they can no longer talk."""
        return self.coordinator is not None and self._world is not dist.group.WORLD

    def together(self, words: str) -> contextlib.AbstractContextManager[Any]:
        return self.coordinator.together(words) if self.coordinator else contextlib.nullcontext()

    def share(self, value: Any) -> list[Any]:
        return list(self.coordinator.share(value)) if self.coordinator else [value]

    def first(self, value: Any) -> Any:
        """Rank 0's `value`."""
        return self.share(value if self.rank == 0 else None)[0]

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Local work. No rank goes on before all have done it, and if one fails, all raise what it has to say."""
        failure: Exception | None = None
        try:
            yield
        except RankError:
            raise
        except Exception as error:
            failure = error
        told = self.share(None if failure is None else (isinstance(failure, DamageError), _words(failure)))
        failed = [(rank, *report) for rank, report in enumerate(told) if report is not None]
        if not failed:
            return
        # All ranks raise the same type, so that they all catch it or none does.
        rank, is_damage, words = failed[0]
        kind = DamageError if is_damage else CheckpointError
        if rank == self.rank and type(failure) is kind:
            raise failure
        raise kind(words if len(failed) == self.size else f"{words} (Found by rank {rank}.)") from failure


def _words(error: Exception) -> str:
    return str(error) if isinstance(error, ShardingError | OSError) else f"{type(error).__name__}: {error}"
