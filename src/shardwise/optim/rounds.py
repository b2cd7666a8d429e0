"""The traffic of `ByOwner`: bring whole tensors to their owners, a bounded round at a time, and send them back."""

from __future__ import annotations

import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from shardwise.engine import Parcel, Router, full_bytes, local
from shardwise.optim.gradients import settled

Update = Callable[[Tensor, Tensor, Tensor], None]  # (parameter, whole weight, whole gradient); changes the weight


def choose_owners(sizes: Sequence[int], loads: list[int]) -> list[int]:
    """Give each tensor, largest first, to the rank that has least so far. `loads` is brought up to date."""
    heap = [(load, rank) for rank, load in enumerate(loads)]
    heapq.heapify(heap)
    owners = [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        owners[index] = rank = heap[0][1]
        loads[rank] += sizes[index]
        heapq.heapreplace(heap, (loads[rank], rank))
    return owners


class Rounds:
    """One optimizer step over the parameters in `owners`, which all have gradients."""

    def __init__(self, router: Router, owners: Mapping[Tensor, int]) -> None:
        self.router, self.owners, self.me = router, owners, router.coordinator.rank

    def run(self, update: Update) -> None:
        """Call `update` for each parameter on its owner. The next round arrives, and the last one leaves, meanwhile."""
        rounds = list(self._plan())
        arriving = deque(self._collect(params) for params in rounds[:1])
        leaving: Callable[[], None] = lambda: None
        failure = None
        for index, params in enumerate(rounds):
            arrive, weights, grads = arriving.popleft()
            arrive()
            arriving.extend(self._collect(following) for following in rounds[index + 1 : index + 2])
            for param in weights:
                try:
                    if failure is None:
                        update(param, weights[param], grads.pop(param))
                except Exception as error:  # raised at the end, since the other ranks wait in the rounds to come
                    failure = error
            for wave in range(max(-(-self._copies(p) // self._copies_a_wave(p)) for p in params)):
                leaving()
                leaving = self._deliver(params, weights, wave)
        leaving()
        if failure is not None:
            raise failure

    def _plan(self) -> Iterator[list[Tensor]]:
        """Rounds in which every owner has about as much to do: a message's worth, or the round's largest tensor's."""
        queues: defaultdict[int, deque[Tensor]] = defaultdict(deque)
        for param in sorted(self.owners, key=self._cost, reverse=True):
            queues[self.owners[param]].append(param)
        while waiting := [queue for queue in queues.values() if queue]:
            limit = max(Router.MESSAGE_BYTES // 2, *(self._cost(queue[0]) for queue in waiting))  # half is gradients
            params = []
            for queue in waiting:
                room = limit
                while queue and self._cost(queue[0]) <= room:
                    room -= self._cost(queue[0])
                    params.append(queue.popleft())
            yield params

    def _copies(self, param: Tensor) -> int:
        return len(self.router.holders(param).copies)

    def _copies_a_wave(self, param: Tensor) -> int:
        """A result goes back to many copies in several waves, so that no message grows with the number of ranks."""
        return min(self._copies(param), max(1, Router.MESSAGE_BYTES // 2 // max(1, full_bytes(param))))

    def _cost(self, param: Tensor) -> int:
        return full_bytes(param) * self._copies_a_wave(param)

    def _collect(self, params: list[Tensor]) -> tuple[Callable[[], None], dict[Tensor, Tensor], dict[Tensor, Tensor]]:
        sends: list[Parcel] = []
        receives: list[Parcel] = []
        weights: dict[Tensor, Tensor] = {}
        grads: dict[Tensor, Tensor] = {}
        for param in params:
            owner, holders = self.owners[param], self.router.holders(param)
            copy = holders.copy_of[owner]  # the nearest: under hybrid sharding, the one on the owner's host
            for wholes, piece in ((weights, local(param)), (grads, local(settled(param)))):
                if holders.copy_of[self.me] == copy:
                    sends.append((owner, piece))
                if owner == self.me:
                    wholes[param] = torch.empty(param.shape, dtype=piece.dtype, device=piece.device)
                    receives += holders.parcels(copy, param, wholes[param])
        return self.router.exchange(sends, receives), weights, grads

    def _deliver(self, params: list[Tensor], weights: dict[Tensor, Tensor], wave: int) -> Callable[[], None]:
        sends: list[Parcel] = []
        receives: list[Parcel] = []
        for param in params:
            owner, holders = self.owners[param], self.router.holders(param)
            count, width = self._copies(param), self._copies_a_wave(param)
            # Counting from the owner's own copy spreads each wave over all the receivers.
            first = holders.copy_of[owner]
            copies = [(first + step) % count for step in range(count)[wave * width : (wave + 1) * width]]
            if owner == self.me:
                sends += [parcel for copy in copies for parcel in holders.parcels(copy, param, weights[param])]
            if holders.copy_of[self.me] in copies:
                receives.append((owner, local(param)))
        return self.router.exchange(sends, receives)
