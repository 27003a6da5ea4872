"""Measures the wait, moves to the number of workers that should end it, and keeps the move only if it paid."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Callable, Protocol, Sequence
from zlib import crc32

import torch

from lightning_gpu_health.judge import thresholds
from lightning_gpu_health.judge.workers import Loading, diagnose, recommend
from lightning_gpu_health.loaders.handover import Order
from lightning_gpu_health.loaders.slot import Slot
from lightning_gpu_health.record import units
from lightning_gpu_health.record.observed import Record
from lightning_gpu_health.record.report import Change
from lightning_gpu_health.record.window import Window

STATE_FORMAT = 1
SHORTEST_TIMEOUT = 15.0  # seconds before a new worker counts as hung
_SPAWN_TIMEOUT = 90.0
_TAP = "tuner"
_FIRST_STEPS = 5
_WINDOW_STEPS = 12
_WINDOW_SECONDS = 0.5
_WAIT_RETURNS = 1.3  # steps this much slower than when a move did not pay are a new situation
_WAIT_LEFT = 0.9
_MOST_CHANGES = 100


class Loop(Protocol):
    """What the tuner needs of the training loop."""

    def loaders(self) -> Sequence[Any]: ...

    def iterators(self) -> list[Any]:
        """The live list, in which an entry can be replaced."""

    def batches_left(self) -> int | None: ...

    def global_step(self) -> int: ...


class Meter(Protocol):
    """What the tuner needs of the monitor."""

    def open_tap(self, name: str) -> None: ...

    def take(self, tap: str) -> Window: ...

    def limit_workers(self) -> None: ...


@dataclass(frozen=True)
class _Move:
    """A change that has yet to be judged."""

    slots: list[Slot]
    before: Loading
    after: int


class Tuner:
    def __init__(
        self,
        loop: Loop,
        record: Record,
        max_workers: int | None,
        now: Callable[[], float],
        meter: Meter,
        say: Callable[[str], object],
    ) -> None:
        self._loop, self._record, self._now, self._meter, self._say = loop, record, now, meter, say
        meter.open_tap(_TAP)
        self._max_workers = max_workers or thresholds.MOST_WORKERS
        self.due = 0  # the next step after which `end_step` has anything to do
        self._slots: list[Slot] = []
        self._window: Window | None = None  # None while new workers settle
        self._next_look = _FIRST_STEPS + 2 * (record.workers.initial or 0)
        self._move: _Move | None = None
        self._settled_period: float | None = None
        self._undone = 0
        self._batch_seconds = 1.0
        self._resumed: list[int | None] = []

    def state(self) -> dict[str, Any]:
        """For a checkpoint: plain values, so that it loads without this package."""
        counts = [self._move.before.workers if self._move and s in self._move.slots else s.workers for s in self._slots]
        return {
            "format": STATE_FORMAT,
            "hardware": self._hardware(),
            "workers": self._resumed or counts,
            "batch_seconds": self._batch_seconds,
            "settled_period": self._settled_period,
        }

    def resume(self, state: dict[str, Any]) -> None:
        if state.get("format") == STATE_FORMAT and state["hardware"] == self._hardware():
            self._resumed = list(state["workers"])
            self._batch_seconds, self._settled_period = state["batch_seconds"], state["settled_period"]

    def attach(self) -> None:
        """Lightning makes new iterators each epoch, and for a cycled loader in mid-epoch too."""
        iterators = self._loop.iterators()
        self._slots += [Slot(self._loop.batches_left, self._now) for _ in iterators[len(self._slots) :]]
        for index, (loader, slot) in enumerate(zip(self._loop.loaders(), self._slots)):
            if index < len(iterators) and iterators[index] is not slot.feed:
                iterators[index] = slot.attach(loader, iterators[index])
                if slot.workers is not None and slot.vet(self._patience()):
                    slot.command(self._order(slot, slot.workers))

    def end_epoch(self) -> None:
        for slot in self._slots:
            slot.end_epoch()

    def close(self) -> None:
        for slot in self._slots:
            slot.close()

    def end_step(self, step: int) -> None:
        if len(self._slots) > 1:  # only beside another loader can one be cycled
            self.attach()
        for slot in self._slots:
            slot.note_failure()
            if slot.objection and slot.workers is not None:
                self._give_up(slot, step)
        if self._resumed:
            self._take_up(step)
        if step >= self._next_look:
            self._look(step)
        is_idle = len(self._slots) == 1 and self._slots[0].workers is None
        self.due = self._next_look if is_idle else step + 1

    def _look(self, step: int) -> None:
        if self._window is None:
            self._meter.take(_TAP)
            for slot in self._slots:
                slot.take_wait()
            self._window = Window()
        else:
            self._window.absorb(self._meter.take(_TAP))
        # Batches come in bursts of one per worker, so a window holds whole bursts.
        burst = max(1, self._record.workers.final or 0)
        steps = burst * max(3, math.ceil(_WINDOW_STEPS / burst))
        if self._window.wall > 0:  # with very short steps, look less often
            steps = max(steps, burst * min(1000, int(_WINDOW_SECONDS * self._window.steps / self._window.wall / burst)))
        self._next_look = step + steps
        if self._window.steps >= _WINDOW_STEPS // 2 and self._window.wall >= _WINDOW_SECONDS:
            window, self._window = self._window, Window()
            self._decide(step, window)

    def _decide(self, step: int, window: Window) -> None:
        loading = diagnose(window, self._record.environment)
        waits = [slot.take_wait() for slot in self._slots]
        if self._move is not None:
            self._judge(step, self._move, loading)
            return
        without_hiccup = replace(loading, wait=loading.wait - window.peaks.get("input_wait", 0.0) / window.steps)
        unchanged = self._settled_period and loading.period < _WAIT_RETURNS * self._settled_period
        if not without_hiccup.waits or unchanged or len(self._record.workers.changes) >= _MOST_CHANGES:
            return
        # Of combined loaders, those that cause the wait. One that cannot be tuned is not timed: it has the rest.
        fetching = max(window.total("fetch_seconds"), sum(waits))
        slots = [slot for slot, wait in zip(self._slots, waits) if slot.feed and wait >= fetching / 2 / len(waits)]
        theirs = loading
        if slots and len(waits) > 1:
            wait = loading.wait * max(waits) / (fetching or 1.0)
            workers = max(slot.in_use for slot in slots)
            load = loading.load * max(waits) / (fetching or 1.0)
            theirs = replace(
                loading, workers=workers, wait=wait, load=load, period=loading.period - loading.wait + wait
            )
        self._meter.limit_workers()
        needed = recommend(theirs, self._record.environment, try_storage=True)
        if min(needed, self._max_workers) > theirs.workers:
            self._batch_seconds = theirs.batch_seconds
            self._raise(step, slots, replace(theirs, period=loading.period, wait=loading.wait), needed)
        elif needed > theirs.workers:
            self._record.tuner_note = f"max_workers is {self._max_workers}"

    def _raise(self, step: int, slots: list[Slot], loading: Loading, needed: int) -> None:
        record, safe = self._record, [slot for slot in slots if slot.vet(self._patience())]
        if not safe:
            objection = next((slot.objection for slot in slots or self._slots if slot.objection), None)
            if objection and objection != record.tuner_note:
                record.tuner_note = objection
                stays = f"it stays at {loading.workers}, because {objection}"
                self._say(f"num_workers={needed} should end the wait, but {stays}")
            return
        reason = f"training waited {units.duration(loading.wait)} of every {units.duration(loading.period)}"
        if any(slot.trial and slot.trial.draws_random_numbers for slot in safe):
            reason += "; random augmentations draw other numbers from here on"
            reason += "" if loading.workers else ", and so do later shuffles and dropout"
        self._move = _Move(safe, loading, min(needed, self._max_workers))
        record.tuner_is_done, record.tuner_note = False, None
        self._change(step, safe, loading.workers, self._move.after, reason)

    def _judge(self, step: int, move: _Move, loading: Loading) -> None:
        """By whole throughput: busy workers can slow the step itself, and must be started again each epoch."""
        self._move = None
        before = move.before
        restart = sum(slot.feed.start_seconds for slot in move.slots if slot.feed) / (
            self._record.epoch_steps or math.inf
        )
        period, raised = loading.period + restart, move.after > before.workers
        compared = f"a step took {units.duration(period)}, against {units.duration(before.period)}"
        # A faster step with the same wait is the machine's noise, not the workers' doing.
        faster = period <= before.period / thresholds.TUNING_GAIN and loading.wait < _WAIT_LEFT * before.wait
        if not (faster if raised else period <= before.period * thresholds.TUNING_GAIN):
            self._change(step, move.slots, move.after, before.workers, f"the change did not pay: {compared}")
            if not raised:  # so they did not contend, and still more may pay
                self._settled_period = None
                return
            self._undone += 1
            self._next_look += _WINDOW_STEPS * 2**self._undone
        elif raised:
            # If the gain fell well short, the workers contend, and fewer would deliver as much.
            knee = max(before.workers + 1, math.ceil(thresholds.WORKER_HEADROOM * before.batch_seconds / period))
            if knee > 0.7 * move.after:
                return
            self._move = _Move(move.slots, replace(loading, workers=move.after, period=period), knee)
            self._change(step, move.slots, move.after, knee, "the workers contend, so fewer should do as well")
        self._settled_period = max(period, before.period) if raised and self._move is None else period
        self._record.tuner_is_done, self._record.tuner_note = True, "more workers were tried, and did not pay"

    def _take_up(self, step: int) -> None:
        counts, self._resumed = self._resumed, []
        for slot, workers in zip(self._slots, counts):
            given = slot.given
            if workers and min(workers, self._max_workers) > given and slot.vet(self._patience()):
                self._change(step, [slot], given, min(workers, self._max_workers), "as found before the checkpoint")

    def _give_up(self, slot: Slot, step: int) -> None:
        before, slot.workers, self._move = slot.workers or 0, None, None
        self._record.tuner_note = slot.objection
        self._change(step, [slot], before, slot.given, str(slot.objection))

    def _change(self, step: int, slots: list[Slot], before: int, after: int, reason: str) -> None:
        for slot in slots:
            slot.command(self._order(slot, after))
        self._record.workers.changes.append(Change(step, before, after, reason))
        self._say(f"step {step:,}: num_workers {before} -> {after}: {reason}")
        self._window = None
        self._next_look = step + 2 * (self._record.workers.initial or 0) + after + 3

    def _order(self, slot: Slot, workers: int) -> Order:
        # Never the same twice, or augmentations would repeat; and the same in a rerun that switches at this step.
        origin = (
            torch.initial_seed(),
            self._record.rank,
            self._slots.index(slot),
            self._loop.global_step(),
            self._record.steps,
        )
        spawns = slot.feed is not None and slot.feed.loader.num_workers > 0 and _spawns(slot.feed.loader)
        return Order(workers, crc32(repr(origin).encode()), self._patience() + (_SPAWN_TIMEOUT if spawns else 0))

    def _patience(self) -> float:
        return max(SHORTEST_TIMEOUT, 10 * self._batch_seconds)

    def _hardware(self) -> list[object]:
        environment = self._record.environment
        return [environment.device, environment.cores, environment.world_size]


def _spawns(loader: Any) -> bool:
    context = loader.multiprocessing_context or torch.multiprocessing
    return bool(context.get_start_method() != "fork")
