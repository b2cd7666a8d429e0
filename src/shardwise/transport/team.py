"""A set of ranks that train together: their process groups, their host messages and their watch."""

from __future__ import annotations

import marshal
from collections.abc import Callable, Hashable, Iterable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardwise import _torch
from shardwise.transport import links
from shardwise.transport.watch import Watch, name_ranks

V = TypeVar("V", bound=Hashable)


class Team:
    """Making one is a collective call of its ranks.

    Its process groups are its own, so that the user's collectives can never pair up with the engine's.
    """

    def __init__(self, ranks: tuple[int, ...], device: torch.device) -> None:
        world = dist.group.WORLD
        assert world is not None
        self.ranks = ranks
        self.rank = ranks.index(dist.get_rank())
        self.size = len(ranks)
        self.device = device
        default = dist.Backend.default_device_backend_map.get(device.type, "gloo")
        self.backend = _torch.backend_for(world, device) or default
        self.on_abort: list[Callable[[], None]] = []
        self._timeout = _torch.group_timeout(world)
        self._groups: dict[tuple[int, ...], dist.ProcessGroup] = {}
        self.group = self.subgroup(ranks)
        seconds = self._timeout.total_seconds()
        if self.size > 1 and self.backend != "fake":
            self._tree, alarms = links.grow(self.group.get_group_store(), self.rank, self.size, 2, seconds)
            self._speaks_for = 1 << self.rank
        else:  # the fake backend's other ranks do not exist, and agree with everything
            self._tree, alarms = links.Tree(), links.Tree()
            self._speaks_for = (1 << self.size) - 1
        self.watch = Watch(alarms, self.rank, ranks, seconds, self._abort)

    def subgroup(self, ranks: tuple[int, ...]) -> dist.ProcessGroup:
        """The team's own process group over these ranks. The first call is a collective call of theirs."""
        if ranks not in self._groups:
            # The watch raises at the timeout, and knows more than the backend does, so the backend's comes later.
            timeout = self._timeout + timedelta(seconds=30)
            group = dist.new_group(list(ranks), timeout, self.backend, use_local_synchronization=True)
            assert isinstance(group, dist.ProcessGroup)
            self._groups[ranks] = group
        return self._groups[ranks]

    def exchange(self, value: V, what: str, bits: int = 0) -> tuple[dict[V, int], int]:
        """One small message up the tree and down again.

        Returns each distinct value with the set of ranks that gave it, lowest rank first, and the OR of `bits`.
        """
        self.watch.check()
        values = {value: self._speaks_for}
        with self.watch.waiting(what):
            try:
                values, bits = self._up_and_down(values, bits)
            except BaseException as error:
                if not isinstance(error, OSError):  # half an exchange cannot be taken up again
                    self.watch.fail(f"The job cannot go on: {self.name(1 << self.rank)} was interrupted in {what}.")
                raise
        return values, bits

    def _up_and_down(self, values: dict[V, int], bits: int) -> tuple[dict[V, int], int]:
        for child in self._tree.children:
            theirs, their_bits = child.receive()
            bits |= their_bits
            for value, members in theirs.items():
                values[value] = values.get(value, 0) | members
        if parent := self._tree.parent:
            parent.send((values, bits))
            values, bits = parent.receive()
        elif len(values) > 1:
            values = dict(sorted(values.items(), key=lambda item: item[1] & -item[1]))
        for child in self._tree.children:
            child.send((values, bits))
        return values, bits

    def share(self, value: Any, what: str) -> list[Any]:
        """Every rank's value, by rank. Values are built of None, numbers, strings, bytes and plain containers."""
        return self.by_rank(self.exchange(marshal.dumps(value, 2), what)[0].items())

    def by_rank(self, answers: Iterable[tuple[bytes, int]]) -> list[Any]:
        values = [None] * self.size
        for data, members in answers:
            while members:
                values[(members & -members).bit_length() - 1] = marshal.loads(data)
                members &= members - 1
        return values

    def name(self, members: int) -> str:
        return name_ranks(members, self.ranks)

    def close(self) -> None:
        self.watch.close()
        for link in self._tree.links:
            link.close()

    def _abort(self) -> None:
        for link in self._tree.links:
            link.close()
        for abort in self.on_abort:
            abort()
        for group in list(self._groups.values()):
            _torch.abort_group(group, self.backend)
