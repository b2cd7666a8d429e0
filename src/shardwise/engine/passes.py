"""What this process is doing: the running pass, and the units that are whole in it."""

from __future__ import annotations

import contextlib
import threading
import traceback
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.engine import replicas
from shardwise.engine.calls import Call
from shardwise.engine.gate import Gate, summary
from shardwise.engine.layout import mask_of
from shardwise.engine.nodes import Flow, track
from shardwise.engine.registry import all_gates, gate_of_mesh
from shardwise.engine.status import BACKWARD, FORWARD, Activity
from shardwise.engine.transfers import Reduce
from shardwise.engine.unit import Section, Slot, Unit
from shardwise.engine.weights import Listed
from shardwise.errors import ShardingError

BUNDLES_KEPT = 3  # idle ones that stay whole for the sake of their other modules


def changed_since_forward(name: str) -> ShardingError:
    return ShardingError(
        f"{name} is needed for a gradient, but has been modified by an inplace operation since the forward that "
        "used it. Run backward before the optimizer step, or run the forward again after it. If "
        "functional_call has replaced it, give that call whole weights, inside `with shardwise.gathered(model):`."
    )


class Loan(NamedTuple):
    """Whole weights that were asked for outside any block, and go back by themselves before they can be stale."""

    give_back: Callable[[], None]
    outlasts_inference: bool


class Passes:
    """There is one, since a backward can run through every model in the process."""

    def __init__(self) -> None:
        self.depth = 0  # calls into a model that have not returned
        self.forwards = 0  # those of them that are forwards
        self.lists_whole = 0  # those under which `parameters()` always means whole weights
        self.blocks = 0  # open `gathered` blocks
        self.held: dict[Section, Call] = {}  # least recently used first
        self.apart: set[int] = set()  # the uids of bundles whose modules are gathered one by one in this pass
        self.loans: dict[object, Loan] = {}
        self._thread = 0
        self._activity: Activity | None = None
        self._suspended: Activity | None = None  # a method's, while a backward runs inside it
        self._gates: dict[Gate, None] = {}  # those at which the pass has begun
        self._backward: weakref.ref[Callable[[], None]] | None = None
        self._failing = threading.RLock()
        self._lap: set[object] = set()  # the modules that the outermost method has called in this round
        self._since_backward: set[int] = set()
        self._priority: int | None = None
        self._listed: dict[Slot, Tensor] = {}

    # ---- beginning and ending

    def enter(self, activity: Activity, module: object = None) -> bool:
        """A call into a model begins: the forward of `module`, or another method. Returns whether it begins a pass."""
        if _torch.in_backward():
            self._notice_backward()
        elif self._backward:
            self._backward_failed(self._backward)
        elif self.depth and threading.get_ident() != self._thread:
            raise ShardingError("Two threads are running sharded models at once. Their collectives would interleave.")
        outermost = self._activity is None
        if outermost:
            if self.loans and activity.kind == FORWARD:
                self.recall(
                    [k for k, loan in self.loans.items() if torch.is_grad_enabled() or not loan.outlasts_inference]
                )
            self._begin(activity)
            self._since_backward.add(activity.variant)
        if module is not None and not self.forwards and not self._backward:
            if module in self._lap:
                self._next_lap()
            self._lap.add(module)
        self.depth += 1
        self.forwards += module is not None
        return outermost

    def leave(self, outermost: bool, forward: bool, error: BaseException | None) -> None:
        self.depth -= 1
        self.forwards -= forward
        if self._backward and not _torch.in_backward():
            self._backward_failed(self._backward)
        if not outermost:
            return
        try:
            if error is None:
                self._end(keep=torch.is_grad_enabled())
            else:
                self._abandon(error)
        finally:
            self._activity = None

    @contextlib.contextmanager
    def running(self, activity: Activity) -> Iterator[None]:
        outermost, failure = self.enter(activity), None
        try:
            yield
        except BaseException as error:
            failure = error
            raise
        finally:
            self.leave(outermost, False, failure)

    def gate(self, gate: Gate, divergent: bool = False) -> Gate:
        """Take the running pass to this gate, whether or not it will need anything there."""
        if gate not in self._gates:
            assert self._activity is not None
            if gate.device.type != "cpu":  # the device's autograd thread may drop a failed backward too late
                _torch.on_backward_error(self._backward_raises)
            gate.begin(self._activity, divergent)
            self._gates[gate] = None
        return gate

    def pause(self) -> None:
        """Finish all communication and drop what is whole, so that shards may be read or written."""
        if self._backward and not _torch.in_backward():
            self._backward_failed(self._backward)
        self.let_go()
        self._end(keep=False)
        for call in self.held.values():
            call.keep_only_pinned()
        for gate in all_gates():
            gate.recover()

    def let_go(self) -> None:
        """No unit stays whole for a later pass. All ranks must do this alike."""
        for call in self.held.values():
            call.stays = False

    def settle(self) -> None:
        """Put the shards back in their modules, and finish the work that a failed pass has left in flight."""
        if self._backward and not _torch.in_backward():
            self._backward_failed(self._backward)
        self.recall()
        for gate in all_gates():
            if gate.abandoned or gate.team.spoiled:
                gate.recover()

    def recall(self, borrowers: Iterable[object] | None = None) -> None:
        """End these loans, or all. One that a running module may be using lasts until the next chance."""
        for borrower in [] if self.depth else list(self.loans if borrowers is None else borrowers):
            if loan := self.loans.pop(borrower, None):
                loan.give_back()

    def abandon_at(self, gate: Gate, activity: Activity, error: BaseException) -> None:
        """Let the other ranks hear of an error that came between passes, unless they already will."""
        if self._backward:
            self._backward_failed(self._backward)
        if not gate.abandoned:
            gate.begin_again(activity)
        gate.abandon(summary(error))

    def reach_backward(self, gate: Gate, divergent: bool) -> None:
        self._notice_backward()
        self.gate(gate, divergent)

    def _begin(self, activity: Activity) -> None:
        self._activity = activity
        if activity.kind != BACKWARD:  # which runs on a thread of autograd's, if the device is an accelerator
            self._thread = threading.get_ident()
        self._priority = None
        self.apart.clear()
        self._drop_idle(lambda call: activity.kind == BACKWARD and call.shard_versions == call.unit.versions())

    def _next_lap(self) -> None:
        """A method loops, as `generate` does. Each turn is a round, so one plan fits any number of them."""
        assert self._activity is not None
        if self._activity.variant >= 0:
            self._activity = self._activity._replace(variant=~self._activity.variant)
        self._lap.clear()
        self._at_gates(lambda gate: gate.end(more=True))
        for gate in self._gates:
            gate.begin_again(self._activity)

    def _end(self, keep: bool, flush: bool = False) -> None:
        """With `keep`, the last units stay whole for the backward, which starts with them."""
        try:
            for call in self.held.values():
                call.check_unwritten()
                if not call.pins:
                    call.untrack()
            self._drop_idle(lambda call: keep)
            if flush:
                self._at_gates(Gate.flush)
            self._at_gates(self._end_at)
        except BaseException as error:
            self._abandon(error)
            raise
        self._listed.clear()
        self._lap.clear()

    def _end_at(self, gate: Gate) -> None:
        del self._gates[gate]
        try:
            gate.end()
        except BaseException:
            if gate.in_round:
                self._gates[gate] = None
            raise

    def _at_gates(self, action: Callable[[Gate], object]) -> None:
        with _torch.outside_user_modes(), torch.no_grad():
            for gate in [gate for gate in all_gates() if gate in self._gates]:
                action(gate)

    def _abandon(self, error: BaseException | None) -> None:
        gates, self._gates = self._gates, {}
        self.held = {section: call for section, call in self.held.items() if call.pins}
        self._listed.clear()
        self._lap.clear()
        if isinstance(error, torch.OutOfMemoryError):  # its frames hold the activations, and the gates need room
            traceback.clear_frames(error.__traceback__)
        for gate in gates:
            gate.abandon(summary(error) if error else "an error")

    # ---- backward, which we see only from inside

    def _notice_backward(self) -> None:
        if self._backward or self.forwards:  # one that a forward runs is part of that forward's pass
            return
        if self._activity:
            self._end(keep=True)
        self._suspended = self._activity
        self._begin(Activity(BACKWARD, "backward", hash(frozenset(self._since_backward))))
        self._since_backward.clear()

        @_torch.never_compiled
        def finish() -> None:
            self._backward = None
            try:
                gates = [gate for gate in all_gates() if gate in self._gates]
                self._end(keep=False, flush=not _torch.backward_has_targets())
                for gate in gates:
                    replicas.reconcile(gate.units)
            finally:
                self._activity = self._suspended
                self.recall()

        self._backward = weakref.ref(finish, self._backward_failed)
        _torch.after_backward(finish)

    def _backward_failed(self, backward: object) -> None:
        with self._failing:
            if backward is not None and backward is self._backward:
                self._backward, self._activity = None, self._suspended
                self._abandon(None)

    def _backward_raises(self) -> None:
        self._backward_failed(self._backward)

    def _reduce(self, flow: Flow, grads: dict[int, Tensor]) -> tuple[Reduce, int] | None:
        unit = flow.unit
        self._notice_backward()
        gate = self.gate(gate_of_unit(unit))
        if unit.settings.keep_weights:  # otherwise each weight is checked when it is asked for
            used = mask_of(grads)
            for slot, then, now in zip(unit.slots, flow.versions, unit.versions(), strict=False):
                if then != now and used & (1 << slot.index if slot.param.requires_grad else slot.section.mask):
                    raise changed_since_forward(slot.name)
        in_parts = unit.whole.members > 1 and flow.mask != unit.trainable()
        self._drop_idle(lambda call: call.unit is not unit or (in_parts and call.awaited))
        for_caller = _torch.backward_has_targets()
        if unit.settings.sync or for_caller:
            return gate.reduce(unit, flow.mask, grads, for_caller)
        gate.keep_back(unit, grads)
        return None

    # ---- whole weights

    def call(self, section: Section) -> Call:
        """The section, whole. It stays so until another is gathered, or for as long as it is pinned."""
        call, settings = self._call(section), section.unit.settings
        call.stays = settings.stay_whole and (
            _torch.in_backward() or (settings.keep_weights and torch.is_grad_enabled())
        )
        return call

    def pinned(self, section: Section) -> Call | None:
        """The call from which a running module or a `gathered` block has these weights."""
        calls = (self.held.get(section), self.held.get(section.unit.whole))
        return next((call for call in calls if call and section in call.pins), None)

    def _with_neighbours(self, section: Section) -> Section:
        whole = section.unit.whole
        if section is whole or section in self.held:
            return section
        if whole in self.held:
            return whole if self.held[whole].has & section.mask else section
        return section if whole.unit.uid in self.apart or whole.without_values() else whole

    def _call(self, section: Section) -> Call:
        backward = _torch.in_backward()
        if backward:
            self._notice_backward()
        section, unit = self._with_neighbours(section), section.unit
        call = self.held.pop(section, None)
        if call is not None:
            self.held[section] = call
            unit.grid.gather_lane.lend(call.values, call.stream)
            if call.pins:
                return call
        gate = self.gate(gate_of_unit(unit))
        if call is not None and call.shard_versions and gate.in_round:
            return call
        with _torch.outside_user_modes(), torch.no_grad():
            if call is not None and call.shard_versions:
                gate.visit(unit)
                return call
            del call
            self._make_room(section, backward)
            self.held[section] = Call(section, gate.gather(section))
        return self.held[section]

    def tracked(self, call: Call, used: int) -> dict[int, Tensor]:
        """The call's weights, joined to their shards in the graph. Those `used` may have been frozen or thawed."""
        unit = call.unit
        if used & ~call.covered or (not call.pins and call.mask & used != unit.trainable(used)):
            # Reentrant checkpointing runs a backward for each module of a bundle, which is to reduce its own part.
            among = used if call.section.members > 1 and _torch.in_backward() else call.has
            with _torch.outside_user_modes():
                self._priority = call.track(among & ~call.covered if call.pins else among, self._reduce, self._priority)
        return call.weights

    def read(self, slot: Slot) -> Tensor:
        if self._activity is None and not _torch.in_backward() and not self.pinned(slot.section):
            raise ShardingError(
                f"{slot.name} was listed during a forward and used after it, when it is sharded again. List the "
                "parameters anew, or use it inside `with shardwise.gathered(module):`."
            )
        return self.tracked(self.call(slot.section), 1 << slot.index)[slot.index]

    def listed(self, slot: Slot) -> Tensor:
        """What `parameters()` yields during a pass. It is one object for a tied parameter, as the original is."""
        if call := self.pinned(slot.section):
            return self.tracked(call, 1 << slot.index)[slot.index]
        if slot not in self._listed:
            with _torch.outside_user_modes():
                listed = Listed.of(slot, self.read)
                # A custom autograd function takes it as it is, so it needs its own way back to the shard.
                flow = Flow(slot.unit, 1 << slot.index, slot.unit.versions(), self._reduce)
                self._listed[slot] = track(flow, lambda: [listed], None)[0][0] if slot.param.requires_grad else listed
        return self._listed[slot]

    def computing(self) -> bool:
        """Whether reading a weight here means the whole tensor."""
        return (self.depth > 0 and threading.get_ident() == self._thread and not _torch.in_backward()) or (
            _torch.computing_gradients()
        )

    def _make_room(self, section: Section, backward: bool) -> None:
        idle = [call for call in self.held.values() if not call.pins and call.section is not section]
        last = idle[-1:] if backward else []  # there, a unit and one nested in it take turns
        # Other units may run between the modules that share one, as when a model zips two lists of layers.
        bundles = [call for call in idle if call.awaited or (backward and call.section.members > 1)]
        last += bundles[-BUNDLES_KEPT:]
        self.apart.update(call.unit.uid for call in bundles[:-BUNDLES_KEPT])  # their order is too scattered to gain
        self._drop_idle(lambda call: call.unit.settings.keep_weights or call in last)

    def _drop_idle(self, keep: Callable[[Call], bool]) -> None:
        for section, call in list(self.held.items()):
            if not (call.pins or keep(call) or (call.stays and call.shard_versions == call.unit.versions())):
                del self.held[section]
                call.check_unwritten()


def gate_of_unit(unit: Unit) -> Gate:
    return gate_of_mesh(unit.grid.mesh)


def forward_activity(label: str, *facts: Any) -> Activity:
    return Activity(FORWARD, label, zlib.crc32(repr((label, torch.is_grad_enabled(), facts)).encode()))


passes = Passes()
Gate.pause = passes.pause
