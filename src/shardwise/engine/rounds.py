"""One round at the gate: this rank follows the agreed order of collectives, whatever it needs itself."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import NoReturn

from torch import Tensor

from shardwise.engine.buffers import Spares
from shardwise.engine.gradients import Ledger
from shardwise.engine.layout import mask_of
from shardwise.engine.plans import GATHER, REDUCE, REDUCE_FOR_CALLER, VISIT, Op
from shardwise.engine.transfers import Gather, Reduce
from shardwise.engine.unit import Unit
from shardwise.errors import RankError, ShardingError


class Round:
    """A rank takes part in every operation of the agenda, in order.

    For one that it does not need, it supplies its shard or reduces zeros. So collectives can never be mismatched,
    and ranks that differ get right results until the gate finds out.
    """

    def __init__(self, units: Iterable[Unit], refuse: Callable[[RankError], NoReturn]) -> None:
        self.units = {unit.uid: unit for unit in units}  # keeps them alive, since another rank may need them
        self.agenda: deque[Op] = deque()
        self.trace: list[Op] = []  # what this rank has needed
        self.digest = 0
        self.key: Hashable = None  # of its plan; set by the first need of any rank
        self.ledger = Ledger()
        self._refuse = refuse
        self._spares = Spares()
        self._ready: dict[Op, Gather] = {}  # launched, and not asked for yet
        self._passed: set[Op] = set()  # those of them that this rank seems to have skipped

    def note(self, op: Op) -> None:
        self.trace.append(op)
        self.digest = hash((self.digest, op))

    def offers(self, op: Op) -> bool:
        return op in self._ready or op in self.agenda

    def gather(self, op: Op, ahead: int) -> list[Tensor]:
        if op not in self._ready:
            self._serve_until(op)
            self._serve_next()
        earlier = list(self._ready)
        self._passed.update(earlier[: earlier.index(op)])
        self._passed.discard(op)
        gather = self._ready[op]  # it stays there until it is over, so that an error cannot free its memory
        self.prefetch(ahead + 1)
        wholes = gather.result()
        del self._ready[op]
        return wholes

    def visit(self, op: Op, ahead: int) -> None:
        self._serve_until(op)
        self.agenda.popleft()
        self.prefetch(ahead)

    def reduce(self, op: Op, grads: dict[int, Tensor], ahead: int) -> tuple[Reduce, int]:
        """Returns the reduce, and the parameters whose shards the caller is to take from it."""
        self._serve_until(op)
        launched = self._launch_reduce(op, grads)
        self.agenda.popleft()
        self.prefetch(ahead)
        return launched

    def prefetch(self, ahead: int) -> None:
        agenda = self.agenda
        while agenda and agenda[0][0] == GATHER and agenda[0] not in self._ready:
            if len(self._ready) - len(self._passed) >= ahead:
                return
            self._serve_next()

    def drain(self) -> None:
        """Serve the rest of the agenda and finish every reduce, so that no rank still depends on this one."""
        while self.agenda:
            self._skip_next()
        self.ledger.land()

    def close(self) -> None:
        for op in list(self._ready):
            self._drop(op)

    def _serve_until(self, op: Op) -> None:
        while self.agenda[0] != op:
            # A gather just before a reduce has been hoisted there, and is about to be needed.
            if op[0] >= REDUCE and self.agenda[1][0] >= REDUCE and len(self._ready) == len(self._passed):
                self._serve_next()
            else:
                self._skip_next()

    def _skip_next(self) -> None:
        op = self.agenda[0]
        self._serve_next()
        if op[0] == GATHER:
            self._passed.add(op)

    def _serve_next(self) -> None:
        op = self.agenda[0]
        if op[0] == GATHER:
            for stale in [other for other in self._ready if other in self._passed][:-1] + [op] * (op in self._ready):
                self._drop(stale)
            self._ready[op] = self._launch_gather(op)
        elif op[0] != VISIT:
            self._launch_reduce(op, None)
        self.agenda.popleft()  # only now: if the launch failed, the other ranks still expect it
        if op[0] == GATHER and not any(later[0] == GATHER for later in self.agenda):
            self._spares.clear()

    def _drop(self, op: Op) -> None:
        if op in self._ready:
            self._ready[op].result()
            del self._ready[op]
            self._passed.discard(op)

    def _launch_gather(self, op: Op) -> Gather:
        unit, (index, stored) = self._unit(op), divmod(op[2], 2)
        if slot := unit.sections[index].without_values():
            raise ShardingError(
                f"{slot.name} is on the meta device and has no values. Give it some before the first forward: "
                "pass init= to shardwise.shard, or call to_empty() on the model and initialise or load it."
            )
        if not unit.placed:
            unit.place()
        return Gather(unit.sections[index], bool(stored), self._spares)

    def _launch_reduce(self, op: Op, grads: dict[int, Tensor] | None) -> tuple[Reduce, int]:
        unit, mask = self._unit(op), op[2]
        if op[0] != REDUCE_FOR_CALLER:
            return self.ledger.reduce(unit, mask, grads or {}), mask_of(grads or ())
        self.ledger.land()
        asked, used = unit.grid.team.exchange(grads is not None, f"reduce {unit.name}", mask_of(grads or ()))
        if len(asked) > 1:
            message = (
                f"autograd.grad, or backward(inputs=...), cannot give the gradients of {unit.name} on "
                f"{unit.grid.team.name(asked[False])}, which ran other units or in another order. With ranks that "
                "diverge, use a plain backward() and read .grad."
            )
            self._refuse(RankError(message))
        return self.ledger.reduce_for_caller(unit, mask, grads or {}), used

    def _unit(self, op: Op) -> Unit:
        if op[1] not in self.units:
            raise RankError(
                "Another rank runs a model that this rank does not have. Every rank must make the same copies of a "
                "sharded model, convert them alike, and keep them for as long as any rank uses them."
            )
        return self.units[op[1]]
