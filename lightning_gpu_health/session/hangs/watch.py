"""The thread that notices when a rank stands still, compares it with the others, and raises the alarm."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import platform
import queue
import selectors
import threading
import time
import traceback
from dataclasses import replace
from time import monotonic
from typing import Any, Callable

import torch

from lightning_gpu_health.export.alarm import Alarm
from lightning_gpu_health.judge.rules.hangs import diagnose, is_aftermath, uneven_loaders
from lightning_gpu_health.probes.base import Context
from lightning_gpu_health.probes.hangs import collectives
from lightning_gpu_health.probes.hangs.activity import Activity
from lightning_gpu_health.probes.hangs.whereabouts import Whereabouts, is_compiling
from lightning_gpu_health.probes.lines.sampler import LineSampler
from lightning_gpu_health.probes.lines.stack import Stack
from lightning_gpu_health.record.standing import Standing, Standstill, UnevenLoaders
from lightning_gpu_health.record.timeline import WARMUP_STEPS
from lightning_gpu_health.session.exchange import Exchange, default_store
from lightning_gpu_health.session.hangs.board import SILENCE, Board, own_client
from lightning_gpu_health.session.timing.phases import PEERS_IN_STEP, PEERS_OUTSIDE, PhaseClock
from lightning_gpu_health.support.background import Ticker
from lightning_gpu_health.support.guard import Guard, attempt
from lightning_gpu_health.support.schedule import Schedule

PROBE = "stall"
SECOND = 1.0  # the unit of all the times below
_STILL = 8.0  # before a rank says where it stands
_PAUSED = 2.0  # before it looks whether it is at work, blocked, or waiting in a collective
_IN_A_STEP, _ELSEWHERE, _LONG = 10.0, 40.0, 60.0  # without progress, for a warning; and with it, for a note
_TIMES_THE_MEAN, _TIMES_THE_LONGEST = 20, 3
_RECENT = 5.0  # a standstill that was seen this shortly before an error has ended in it
_FOR_NEW_POSTS = 5.0  # after a standstill has ended here, an error may be on its way and other ranks' posts are stale
_AFTER_AN_ERROR = 2.0  # real seconds for the other ranks to answer
_ROUNDS = Schedule(1.0, 5.0, 0.02)
_STEP_PHASES = ("step", "data_wait", "h2d_copy")

_WAITING_FILES = (threading.__file__, queue.__file__, selectors.__file__, os.path.dirname(multiprocessing.__file__))

_calls = itertools.count()


def _now() -> float:
    return monotonic() / SECOND


class HangWatch:
    """It reads the clock twice a second, so it costs a step nothing. `ranks` gives this rank and their number."""

    def __init__(
        self, clock: PhaseClock, lines: LineSampler, ranks: Callable[[], tuple[int, int]], alarm: Alarm
    ) -> None:
        self.guard, self.alarm, self.whereabouts = Guard(quiet=ranks()[0] != 0), alarm, Whereabouts(lines)
        self.standstill: Standstill | None = None  # the latest that was worth a finding
        self.uneven: UnevenLoaders | None = None
        self._clock, self._ranks = clock, ranks
        self._context: Context | None = None  # while the loop runs
        self._is_past_training = False
        self._activity: Activity | None = None
        self._board: Board | None = None  # while there is something to post
        self._client: Any = None  # of the store
        self._store_is_gone = False  # then it is left alone, since torch prints a stack for each call that fails
        self._call = next(_calls) if ranks()[1] > 1 else 0
        self._position: object = None
        self._moved = self._progressed = self._began = _now()
        self._longest = self._asked_until = self._seen_at = self._round_at = self._judges_from = 0.0
        self._stacks: list[Stack] = []
        self._seen: Standstill | None = None  # at the last round
        self._last_words: Standing | None = None
        self._lock = threading.Lock()
        self._ticker = Ticker("gpu-health hangs", lambda: SECOND / 2, self._tick, self._say_last_words)

    def start(self) -> None:
        """Call it once there is someone who will call `close`, whatever happens."""
        if self.alarm.is_wanted:
            self._activity, _ = attempt(Activity)  # without it, every rank counts as being at work
            self._ticker.start()

    def follow(self, context: Context) -> None:
        """Start-up is over."""
        self._clock, self._context = context.clock, context

    def ask(self) -> None:
        """Another rank stands still, and wants to know where this one is."""
        self._asked_until = _now() + _RECENT

    def see_lengths(self, batches: list[int]) -> None:
        """The length of each rank's training loader."""
        context = self._context
        loop = context.loop if context else None
        is_harmless = loop.allows_for_uneven(min(batches)) if loop and len(set(batches)) > 1 else True
        if context and loop and not is_harmless:
            self.uneven = UnevenLoaders(batches, is_harmless is False, *loop.loader_line() or (None, None))
            self.guard.call(PROBE, self.alarm.raise_for, uneven_loaders(self.uneven, context.record.environment))

    def end_training(self, error: BaseException | None) -> None:
        """On the training thread: settle how any standstill has ended. Teardown is watched from here on."""
        if error is not None and self.alarm.is_wanted:
            self.guard.finish(PROBE, self._see_error, error)
        else:
            self._move_on()
        self._is_past_training = True

    def close(self) -> None:
        rank, size = self._ranks()
        if size > 1 and self._last_words is None:
            self._last_words = self._standing(rank, "ended")
        self._ticker.stop(0.5)
        self.guard.finish(PROBE, self._end_standstill)
        self.guard.finish(PROBE, self.alarm.finish_saving)
        self._context = self._board = self._client = None

    def _tick(self) -> None:
        self.guard.call(PROBE, self._look)

    def _look(self) -> None:
        now, steps = _now(), self._steps()
        if (position := self._position_now()) != self._position:
            if now - self._moved >= _STILL:
                self._round_at, self._judges_from = now, now + _FOR_NEW_POSTS
            self._longest = max(self._longest, now - self._moved) if steps > WARMUP_STEPS else 0.0
            self._position, self._moved, self._progressed, self._stacks = position, now, now, []
            self._began = now if steps <= WARMUP_STEPS else self._began
        if self._client is None and self._ranks()[1] > 1 and torch.distributed.is_initialized():
            self._client, _ = attempt(lambda: own_client(default_store()))  # later, connecting might block for good
        is_still = now - self._moved >= _STILL
        if self._last_words is not None:
            self._say_last_words()
            return
        if now - self._moved >= _PAUSED:
            self._look_for_progress(now)
        if not is_still and now >= self._asked_until:
            self._end_standstill()
            if self._board is not None:
                board, self._board = self._board, None
                attempt(lambda: board.post(None))
        elif now >= self._round_at:
            self._round(now, is_still)
            self._round_at = _now() + _ROUNDS.gap(now - self._moved)

    def _steps(self) -> int:
        context = self._context
        return context.record.steps if context else 0

    def _position_now(self) -> object:
        return id(self._clock.region), self._clock.since, self._steps(), self._is_past_training

    def _look_for_progress(self, now: float) -> None:
        stacks, activity = self.whereabouts.stacks(), self._activity
        if activity and not self._stacks:
            activity.forget()
        has_moved = activity is None or attempt(activity.has_moved)[0] is not False
        if has_moved or is_compiling(stacks) or (self._stacks and _outline(stacks) != _outline(self._stacks)):
            if now - self._progressed >= _STILL:
                self._judges_from = now + _FOR_NEW_POSTS
            self._progressed = now
        self._stacks = stacks

    def _round(self, now: float, is_still: bool) -> None:
        """Post this rank's standing, and if it is our turn, judge those of all."""
        (rank, size), region = self._ranks(), self._clock.region
        patience = self._patience(region.category.phase in _STEP_PHASES and not region.category.periodic)
        own = replace(
            self._standing(rank, "blocked" if now - self._progressed >= _STILL / 2 else "working"),
            is_overdue=now - self._progressed >= patience,
            is_long=now - self._moved >= max(_LONG, patience),
        )
        stacks, in_peers = self._stacks or self.whereabouts.stacks(), region.category in (PEERS_IN_STEP, PEERS_OUTSIDE)
        own = self.whereabouts.describe(
            replace(own, is_compiling=is_compiling(stacks)),
            stacks,
            in_peers,
            is_shared=size > 1 and own.seconds >= _PAUSED,
        )
        if is_still and self._position_now() != self._position:
            return  # it has moved on meanwhile, so the seconds belong to another place
        if any(code is Exchange.wait.__code__ for code, _ in stacks[0]):
            own = replace(own, state="ended")  # it is we who wait, for the other ranks' last figures
        seen = self._compare(own, size, is_still)
        if seen is not None and seen.seconds < _STILL:
            self._end_standstill()
        elif seen is not None and now >= self._judges_from:
            self._seen, self._seen_at = seen, now
            self._judge(seen)

    def _patience(self, in_a_step: bool) -> float:
        """For how long a rank may show no progress here. The host may be waiting for the device's queued work."""
        context, steps = self._context, self._steps() - WARMUP_STEPS
        queued = context.recorder.device_clock.queued_seconds() if context and context.recorder.device_clock else 0.0
        usual = _TIMES_THE_MEAN * (self._moved - self._began) / steps if steps > 0 else _ELSEWHERE
        least = min(_ELSEWHERE, max(_IN_A_STEP, usual)) if in_a_step and not self._is_past_training else _ELSEWHERE
        return max(least, _TIMES_THE_LONGEST * min(self._longest, _LONG)) + 2 * queued / SECOND

    def _standing(self, rank: int, state: Any) -> Standing:
        context, phase = self._context, self._clock.region.category.phase
        epoch, has_run_out = context.loop.position() if context else (0, False)
        return Standing(
            rank=rank,
            state=state,
            phase="teardown" if self._is_past_training else phase,
            seconds=_now() - self._moved,
            host=platform.node(),
            step=self._steps(),
            logger_step=context.record.axis.step_at(context.record.steps) if context else 0,
            epoch=epoch,
            has_run_out=has_run_out or self._is_past_training,
        )

    def _compare(self, own: Standing, size: int, asks: bool, patience: float = SILENCE) -> Standstill | None:
        """All ranks' standings, or None if it is another's turn to judge them."""
        if size == 1 or not torch.distributed.is_initialized():
            return Standstill([own], world_size=size) if own.rank == 0 else None

        def by_the_board(board: Board) -> Standstill | None:
            board.post(own)
            if asks:
                board.ask()
            return Standstill(*board.read(_now()), size) if board.speaks(_now(), patience) else None

        seen = self._on_the_board(by_the_board)
        if not self._store_is_gone:
            return seen
        # Usually rank 0 has gone with the store.
        return Standstill([own], [0] * own.rank, size) if own.rank <= 1 else None

    def _on_the_board(self, use: Callable[[Board], Standstill | None]) -> Standstill | None:
        """Use the board, unless the store has failed before."""

        def opened() -> Board:
            self._board = self._board or Board(self._client or default_store(), *self._ranks(), self._call)
            return self._board

        if self._store_is_gone or not torch.distributed.is_initialized():
            return None
        seen, error = attempt(lambda: use(opened()))
        if error is not None:
            self._store_is_gone, self._board = True, None
        return seen

    def _judge(self, seen: Standstill) -> None:
        found = diagnose(seen)
        if found is None:
            self._end_standstill()
            return
        if (lasting := self._lasting()) and is_aftermath(seen, lasting):
            return
        with self._lock:
            if self._last_words is None and (self.standstill is None or self.standstill.outcome in ("lasts", "over")):
                self.standstill = seen
                self.alarm.raise_for(found, seen.seconds)

    def _lasting(self) -> Standstill | None:
        still = self.standstill
        return still if still is not None and still.outcome == "lasts" else None

    def _move_on(self) -> None:
        """Take any standstill for over, and keep the alarm quiet while the final report is made."""
        with self._lock:
            if lasting := self._lasting():
                self.standstill = replace(lasting, outcome="over")
            self.alarm.pause()

    def _end_standstill(self) -> None:
        with self._lock:
            if lasting := self._lasting():
                self.standstill = replace(lasting, outcome="over")
                self.alarm.call_off()

    def _see_error(self, error: BaseException) -> None:
        """Say where the run ended if it stood still before, or if the error is that other ranks did not answer."""
        rank, size = self._ranks()
        stack: Stack = [(frame.f_code, line) for frame, line in reversed(list(traceback.walk_tb(error.__traceback__)))]
        is_peers = size > 1 and collectives.is_from_a_collective(error)
        seen = self._recent_standstill(rank)
        if size > 1:
            own = self.whereabouts.describe(self._standing(rank, "failed"), [stack], is_peers, is_shared=is_peers)
            self._last_words = replace(own, phase="step") if own.routine else own
        if is_peers and self._last_words and not (seen and diagnose(seen)):
            seen = self._after_an_error(self._last_words, size) or seen
        self._move_on()
        if seen is not None:
            seen = replace(seen, outcome="error" if isinstance(error, Exception) else "interrupted")
            if found := diagnose(seen):
                self.standstill = seen
                if rank:  # rank 0 says it in its summary
                    self.alarm.raise_for(found, seen.seconds, at_the_end=True)

    def _recent_standstill(self, rank: int) -> Standstill | None:
        """The one that was seen last, unless that is long ago or this rank has finished a step since."""
        seen, step = self._seen, self._steps()
        if self._context and self._context.record.environment.is_plain_loop:
            step -= 1  # a plain loop counts the step that the error has unwound
        if seen is None or _now() - self._seen_at >= _RECENT + _ROUNDS.gap(self._seen_at - self._moved):
            return None
        return None if any(one.rank == rank and one.step < step for one in seen.standings) else seen

    def _after_an_error(self, own: Standing, size: int) -> Standstill | None:
        """Ask the other ranks, on a thread, since the store may hang."""
        answers: list[Standstill | None] = [None]

        def ask() -> None:
            deadline = monotonic() + _AFTER_AN_ERROR
            self._on_the_board(lambda board: board.outdate(_now(), _STILL))
            while monotonic() < deadline and not (answers[-1] and not answers[-1].silent):
                answers.append(self._compare(self._renewed(own), size, True, _AFTER_AN_ERROR / 2 / SECOND))
                time.sleep(0.05)

        thread = threading.Thread(target=attempt, args=(ask,), name="gpu-health hangs", daemon=True)
        thread.start()
        thread.join(_AFTER_AN_ERROR + 0.2)
        return answers[-1]

    def _renewed(self, standing: Standing) -> Standing:
        return replace(standing, seconds=_now() - self._moved)

    def _say_last_words(self) -> None:
        """Post that this rank has ended or failed, so that it is not taken for dead."""
        words = self._last_words
        if words is not None:
            self._on_the_board(lambda board: board.post(self._renewed(words)))


def _outline(stacks: list[Stack]) -> list[Stack]:
    """The stacks without their innermost frames in Python's own library, where a wait goes round in a loop."""
    return [
        list(itertools.dropwhile(lambda frame: frame[0].co_filename.startswith(_WAITING_FILES), stack))
        for stack in stacks
    ]
