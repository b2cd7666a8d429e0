"""A trace, replayed under the engine's rules for what is whole and what is in flight, in a steady step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from shardwise.engine.passes import BUNDLES_KEPT
from shardwise.planning.costs import GatherCost, ReduceCost
from shardwise.planning.outline import Unit
from shardwise.planning.trace import Block, Event, Kind, Trace

Order = list[tuple[Unit, bool]]  # the gathers of a step, each with whether it is in backward


class Replay:
    """`gathered` and `activations` are each at their largest. `peak` is the most of them and the gradients."""

    def __init__(
        self,
        gathers: Mapping[Unit, GatherCost],
        reduces: Mapping[Unit, ReduceCost],
        *,
        keep: bool,
        offload: bool,
        accumulate: bool,
        order: Sequence[tuple[Unit, bool]] = (),
    ) -> None:
        self._gathers, self._reduces, self._keep, self._expected = gathers, reduces, keep, order
        self.order: Order = []
        self.reduced: list[Unit] = []
        self.peak = self.gathered = self.activations = 0
        self._backward = False
        self._held: dict[Unit, bool] = {}  # least recently used first: whether it is running
        self._to_come: dict[Unit, int] = {}  # of the modules that share a held unit
        self._ahead: Unit | None = None
        self._in_flight: Unit | None = None
        self._has_gradient = set(reduces) if accumulate or offload else set()  # offloaded ones never add to the device
        self._gradients = sum(cost.gradient for cost in reduces.values()) if accumulate and not offload else 0
        self._activations = self._whole_gradients = 0
        self._saved: Counter[Unit] = Counter()  # weights that the graph would keep
        self._copies: Counter[Unit] = Counter()
        self._kept = 0  # the sum of both, under `keep`
        self._engine = 0  # what `_recount` found

    def run(self, trace: Trace) -> Replay:
        for event, subject in trace:
            if event is Event.ALLOCATE:
                self._change(subject, subject.nbytes)
                self._look()
            elif event is Event.FREE:
                self._change(subject, -subject.nbytes)
            elif event is Event.ENTER:
                self._need(subject)
                self._held[subject] = True
                self._to_come[subject] -= 1
            elif event is Event.LEAVE:
                self._held[subject] = False
            elif event is Event.READ:
                if not (self._held.get(subject) or (self._keep and self._backward)):
                    self._need(subject)
            elif event is Event.REDUCE:
                self._reduce(subject)
            elif event is Event.FORWARD:
                self._drop_idle()
            else:
                self._backward = True
        return self

    def _change(self, block: Block, nbytes: int) -> None:
        if block.kind is Kind.ACTIVATION:
            self._activations += nbytes
        elif block.kind is Kind.GRADIENT:
            self._whole_gradients += nbytes
        elif block.unit is not None:
            if block.kind is Kind.COPY:
                self._copies[block.unit] += nbytes
                self._kept += nbytes * self._keep
            elif self._keep and self._gathers[block.unit].whole:  # otherwise it is a view of the shards
                self._saved[block.unit] += nbytes
                self._kept += nbytes
            self._recount()

    def _need(self, unit: Unit) -> None:
        if unit in self._held:
            self._held[unit] = self._held.pop(unit)
            self._prefetch()
            return
        if not self._keep:
            idle = [other for other, running in self._held.items() if not running]
            bundles = [other for other in idle if other.members > 1 and (self._backward or self._to_come[other] > 0)]
            self._drop_idle(but=idle[-1:] * self._backward + bundles[-BUNDLES_KEPT:])
        self.order.append((unit, self._backward))
        self._held[unit], self._to_come[unit], self._ahead = False, unit.members, None
        self._prefetch()
        self._look(self._gathers[unit].in_flight)

    def _prefetch(self) -> None:
        following = self._expected[len(self.order) : len(self.order) + 1]
        self._ahead = following[0][0] if following and following[0][1] == self._backward else None
        self._recount()

    def _reduce(self, unit: Unit) -> None:
        if not self._held.get(unit):
            self._held.pop(unit, None)
        landed, self._in_flight = self._in_flight, unit
        if landed is not None and landed not in self._has_gradient:
            self._has_gradient.add(landed)
            self._gradients += self._reduces[landed].gradient
        self.reduced.append(unit)
        self._prefetch()
        self._look(self._reduces[unit].passing)

    def _drop_idle(self, but: Sequence[Unit] = ()) -> None:
        self._held = {unit: running for unit, running in self._held.items() if running or unit in but}

    def _recount(self) -> None:
        total = self._kept
        for unit in self._held:
            total += max(self._gathers[unit].whole - self._saved[unit], 0) + self._copies[unit] * (not self._keep)
        if self._ahead is not None:
            total += self._gathers[self._ahead].whole + self._gathers[self._ahead].in_flight
        if self._in_flight is not None:
            total += self._reduces[self._in_flight].in_flight
        self._engine = total

    def _look(self, passing: int = 0) -> None:
        gathered = self._engine + self._whole_gradients + passing
        self.gathered = max(self.gathered, gathered)
        self.activations = max(self.activations, self._activations)
        self.peak = max(self.peak, self._gradients + gathered + self._activations)
