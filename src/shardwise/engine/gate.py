"""The gate, which every collective of the engine passes.

A pass is one round, or one for each token of a `generate`. The ranks confer, by one small host message, when a
round opens, when it ends, and whenever one of them needs something that is not on the agenda. In a steady step the
plan puts everything there, so a round costs two messages.
"""

from __future__ import annotations

import contextlib
import marshal
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardwise import _torch, device
from shardwise.engine import gradients, spans
from shardwise.engine.grid import Grid
from shardwise.engine.plans import GATHER, REDUCE, REDUCE_FOR_CALLER, VISIT, Op, Plans, Trace
from shardwise.engine.rounds import Round
from shardwise.engine.status import (
    BACKWARD,
    CALL,
    FORWARD,
    JOIN,
    Activity,
    Status,
    Statuses,
    activity_error,
    divergence_error,
    failure_error,
)
from shardwise.engine.transfers import Reduce
from shardwise.engine.unit import Section, Unit
from shardwise.errors import RankError, ShardingError
from shardwise.transport.team import Team

_DIVERGENT, _MOVED, _FLAG_BITS = 1, 2, 2
TRACES_SHARED = 4  # at most this many ranks' paths go into a plan, however many ranks there are
SETTLE_AFTER = 2.0  # seconds after an error, by when a process that it ends is gone
FAILED_CALL_PATIENCE = 20.0  # seconds for which a rank that has failed waits for the others


class Gate:
    """There is one for each set of ranks, however many models they train."""

    pause: Callable[[], None] = staticmethod(lambda: None)  # ends the running pass's rounds; `passes` sets it

    def __init__(self, team: Team) -> None:
        self.team = team
        self.rank, self.size, self.ranks, self.device = team.rank, team.size, team.ranks, team.device
        self.group = team.group
        self.units: weakref.WeakSet[Unit] = weakref.WeakSet()
        self.units_made = 0
        self.grids: dict[Hashable, Grid] = {}
        self.joined = False
        self._refused = False
        self._plans = Plans()
        self._activity = Activity(CALL, "")
        self._round: Round | None = None
        self._flags = self._census = 0
        self._moved: list[int] = []
        self._versions: dict[Unit, list[int]] = {}
        self._call: str | None = None
        self._abandoned: tuple[str, threading.Timer] | None = None
        self._deferred: RankError | None = None
        self._settling = threading.Lock()

    def enroll(self, unit: Unit) -> None:
        self.units.add(unit)

    # ---- passes

    def begin(self, activity: Activity, divergent: bool = False) -> None:
        """Nothing is sent until the first need, or the end."""
        self.recover()
        self.team.watch.check()
        self._activity, self._refused = activity, False
        if activity.kind != CALL:
            for unit in self.units:
                unit.show_changes()
        self._flags = _DIVERGENT if divergent or self.joined else 0

    def begin_again(self, activity: Activity) -> None:
        """After `end(more=True)`."""
        self._activity = activity

    @property
    def in_round(self) -> bool:
        return self._round is not None

    def gather(self, section: Section, stored: bool = False) -> list[Tensor]:
        round_, op = self._need(GATHER, section.unit, 2 * section.index + stored)
        return round_.gather(op, self._ahead(section.unit, after_reduce=False))

    def visit(self, unit: Unit) -> None:
        """Say that a unit left whole by an earlier round is used, which opens this round if it is the first."""
        if self._round is None:
            round_, op = self._need(VISIT, unit, 0)
            round_.visit(op, self._ahead(unit, after_reduce=False))

    def reduce(self, unit: Unit, mask: int, grads: dict[int, Tensor], for_caller: bool) -> tuple[Reduce, int]:
        round_, op = self._need(REDUCE_FOR_CALLER if for_caller else REDUCE, unit, mask)
        return round_.reduce(op, grads, self._ahead(unit, after_reduce=True))

    def keep_back(self, unit: Unit, grads: dict[int, Tensor]) -> None:
        self._open()
        gradients.keep_back(unit, grads)

    def flush(self) -> None:
        """Reduce what `no_sync` kept back of units that this backward did not reach."""
        for unit in sorted(self._open().units.values(), key=lambda unit: unit.uid):
            if unit.settings.sync and (mask := gradients.kept_back(unit)):
                self.reduce(unit, mask | unit.trainable(), {}, for_caller=False)

    def end(self, more: bool = False, failure: str | None = None, payload: bytes | None = None) -> Statuses:
        """Serve the other ranks until all have finished the round, and, unless `more`, all their later rounds."""
        more = more or self.joined
        while True:
            self._open()
            statuses, used = self._confer(None, more, failure, payload)
            if any(status.need for status in statuses):
                continue
            self._close(statuses, used)
            if more or failure or not any(status.more for status in statuses):
                return statuses

    def _need(self, kind: int, unit: Unit, detail: int) -> tuple[Round, Op]:
        round_ = self._open()
        op = (kind, unit.uid, detail)
        round_.units[unit.uid] = unit  # it may have been made during the round
        self._flags |= _DIVERGENT * unit.settings.divergent
        while not round_.offers(op):
            self._confer(op)
        round_.note(op)
        return round_, op

    def _ahead(self, unit: Unit, after_reduce: bool) -> int:
        settings = unit.settings
        if not _torch.in_backward():
            return settings.forward_prefetch
        return settings.backward_prefetch == "pre" or (settings.backward_prefetch == "post" and after_reduce)

    def _open(self) -> Round:
        if self._round is None:
            units = list(self.units)
            if self._activity.kind != CALL:
                self._moved = [unit.uid for unit in units if unit.refresh()]
                for unit in units:
                    gradients.honour_zero_grad(unit)
            self._versions = {unit: unit.versions() for unit in units} if self._activity.kind == FORWARD else {}
            self._round = Round(units, self._refuse)
            self._census = self._take_census(units)
        return self._round

    def _take_census(self, units: list[Unit]) -> int:
        """A plan holds for one set of live units and trainable parameters, and cannot name a unit that is gone."""
        if self._activity.kind == CALL:
            return 0
        facts = ((u.uid, u.trainable(), u.settings.sync, u.settings.backward_prefetch == "pre") for u in units)
        return hash((self._activity.variant, frozenset(facts)))

    def _confer(
        self, need: Op | None, more: bool = False, failure: str | None = None, payload: bytes | None = None
    ) -> tuple[Statuses, int]:
        round_ = self._open()
        round_.drain()
        kind, label, _ = self._activity
        own = (kind, label, self._census, round_.digest, need, more, failure, payload)
        what = f"{self._describe(need)} in {label}" if need else label if kind == CALL else f"the end of {label}"
        flags = self._flags | _MOVED * bool(self._moved)
        with spans.span("wait for ranks"):
            answers, bits = self.team.exchange(own, what, flags | round_.ledger.used << _FLAG_BITS)
        statuses = {Status(*answer): members for answer, members in answers.items()}
        self._flags |= bits & _DIVERGENT
        if bits & _MOVED:
            for uid in {uid for uids in self.team.share(self._moved, what) for uid in uids} & round_.units.keys():
                round_.units[uid].placed = False
            self._moved = []
        if len(statuses) > 1 and (error := self._disagreement(statuses, Status(*own))):
            self._refuse(error)
        if needs := list(dict.fromkeys(status.need for status in statuses if status.need)):
            planned: Iterable[Op] = ()
            if round_.key is None:
                round_.key = (needs[0], frozenset(status[:3] for status in statuses))
                planned = self._plans.order(round_.key)
            round_.agenda.extend(planned)
            round_.agenda.extendleft(reversed([op for op in needs if op not in round_.agenda]))
        return statuses, bits >> _FLAG_BITS

    def _refuse(self, error: RankError) -> NoReturn:
        """Every rank raises this at the same point, so the pass is over and there is nothing to settle."""
        self._reset()
        self._refused = True
        raise error

    def _disagreement(self, statuses: Statuses, own: Status) -> RankError | None:
        """Every rank comes to the same answer, from the same facts."""
        if any(status.failure for status in statuses):
            # The others may be about to fail too, and a loop may then go on. So serve them until that is known.
            undecided = any(status.need for status in statuses) or all(status.failure for status in statuses)
            return None if undecided else failure_error(self.team, statuses)
        divergent = bool(self._flags & _DIVERGENT)
        kinds = {status.kind for status in statuses}
        if CALL in kinds:
            alike = len({status[:2] for status in statuses}) == 1
            return None if alike else activity_error(self.team, statuses, divergent)
        if len(kinds) > 1 and not (self.joined or own.kind == JOIN):
            return activity_error(self.team, statuses, divergent)
        if divergent or len({(status.digest, status.need, status.more) for status in statuses}) == 1:
            return None
        ending = f"{'go on with' if own.more else 'finish'} {own.label}"
        path = (self._trace() + ((own.need,) if own.need else ()), ending)
        return divergence_error(self.team, self.team.exchange(path, own.label)[0], self._describe)

    def _close(self, statuses: Statuses, used: int) -> None:
        round_, versions = self._open(), self._versions
        succeeded = not any(status.failure for status in statuses)
        if succeeded and round_.key is not None:
            self._plans.learn(round_.key, self._traces(statuses), self._goes_early)
        self._reset()
        if not succeeded:
            return
        round_.ledger.settle(used)
        for unit in round_.units.values():
            gradients.remember_grads(unit)
        for unit, before in versions.items():
            if unit.versions()[: len(before)] != before:
                raise ShardingError(
                    f"A parameter of {unit.name} was changed during {self._activity.label}, while other ranks may "
                    "have been reading it. Change parameters before or after the call."
                )

    def _reset(self) -> None:
        round_, self._round, self._versions = self._round, None, {}
        if round_ is not None:
            round_.close()
            # The host's optimizer must not write to offloaded shards that are still being copied.
            for lane in {unit.grid.gather_lane for unit in round_.units.values() if unit.settings.offload}:
                lane.block(lane.mark())

    def _trace(self) -> Trace:
        return tuple(self._open().trace)

    def _traces(self, statuses: Statuses) -> list[Trace]:
        speakers: dict[int, int] = {}
        for status, members in statuses.items():
            speakers.setdefault(status.digest, members & -members)
        if len(speakers) == 1:
            return [self._trace()]
        speaks = 1 << self.rank in list(speakers.values())[:TRACES_SHARED]
        return [
            trace for trace in self.team.exchange(self._trace() if speaks else (), self._activity.label)[0] if trace
        ]

    def _goes_early(self, op: Op) -> bool:
        return self._open().units[op[1]].settings.backward_prefetch == "pre"

    def _describe(self, op: Op) -> str:
        unit = self._open().units.get(op[1])
        name = unit.sections[op[2] // 2 if op[0] == GATHER else 0].name if unit else "a unit that this rank lacks"
        return f"{'reduce' if op[0] >= REDUCE else 'gather'} {name}"

    # ---- errors that the user's loop may catch

    def abandon(self, failure: str) -> None:
        """An error has ended this rank's pass. The others hear of it at its next call, or after a moment.

        Telling them at once could block, and so hide the traceback of an error that nobody catches. A device cannot
        put it off: the loop's next collective would be queued before those of the pass here, and behind them on the
        other ranks. So there a thread finishes the pass now, and this call waits for it for a limited time.
        """
        if self._refused or self.abandoned:
            return
        if self._activity.kind == BACKWARD:
            for slot in (slot for unit in self.units for slot in unit.slots):
                slot.unsynced = None
        timer = threading.Timer(SETTLE_AFTER, self._settle)
        timer.daemon = True
        self._abandoned = (failure, timer)
        timer.start()
        if self.device.type != "cpu":
            now = threading.Thread(target=self._settle, args=[torch.OutOfMemoryError], daemon=True)
            now.start()
            now.join(FAILED_CALL_PATIENCE)

    @property
    def abandoned(self) -> bool:
        return bool(self._abandoned or self._deferred)

    def recover(self) -> None:
        """Finish an abandoned pass. Raises if the ranks are out of step, or the job has failed."""
        if self.abandoned:
            self._settle()
            error, self._deferred = self._deferred, None
            if error:
                raise error
        self.team.watch.check_results()

    def _settle(self, *retry_after: type[Exception]) -> None:
        with self._settling:
            if self._abandoned is None:
                return
            failure, timer = self._abandoned
            try:
                self._fail(failure, *retry_after)
            except RankError as error:
                self._deferred = error
            except retry_after:  # the loop may yet free some memory
                return
            timer.cancel()
            self._abandoned = None

    def _fail(self, failure: str, *retry_after: type[Exception]) -> None:
        try:
            device.claim(self.device)  # a timer's thread starts on device 0, and would make a context there
            with _torch.outside_user_modes(), torch.no_grad():
                self.end(failure=failure)
        except Exception as error:
            if isinstance(error, (RankError, *retry_after)):
                raise
            self.team.watch.fail(f"The job cannot go on: {self._own_name()} failed ({failure}), and again: {error}")
            raise RankError(f"This rank could not recover from {failure}: {error}") from error

    def _own_name(self) -> str:
        return self.team.name(1 << self.rank)

    # ---- other collective calls

    @contextlib.contextmanager
    def together(self, what: str) -> Iterator[None]:
        """For a collective call that is no pass, such as a save. Inside, use `group` and `share`.

        It waits for work in flight, and raises `RankError` unless every rank enters it with the same words. An
        error inside it on some ranks raises `RankError` on the others.
        """
        if self._call is not None:
            yield
            return
        Gate.pause()
        self._meet(what)
        self._call = what
        try:
            with self.team.watch.working():
                yield
        except RankError:
            raise
        except Exception as error:
            self._report(what, summary(error))
            raise
        finally:
            self._call = None
        self._meet(f"the end of {what}")

    def share(self, value: Any) -> list[Any]:
        """Every rank's value, by rank. Values are built of None, numbers, strings, bytes and plain containers."""
        statuses = self._meet(self._call or "sharing a value", marshal.dumps(value, 2))
        return self.team.by_rank((status.payload or b"", members) for status, members in statuses.items())

    def _meet(self, what: str, payload: bytes | None = None) -> Statuses:
        self.begin(Activity(CALL, what))
        return self.end(payload=payload)

    def _report(self, what: str, failure: str) -> None:
        # The others may be blocked in a collective on `group`, where only an abort reaches them.
        reason = f"The job cannot go on: {self._own_name()} failed in {what} ({failure})."
        timer = threading.Timer(FAILED_CALL_PATIENCE, self.team.watch.fail, [reason])
        timer.daemon = True
        timer.start()
        with contextlib.suppress(RankError):
            self.begin(Activity(CALL, what))
            self._fail(failure)
        timer.cancel()


def summary(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:300]}" if text else type(error).__name__
