"""What the training thread does while it fetches a batch: compute, take a finished one from a worker, or wait."""

from __future__ import annotations

import time
from collections import defaultdict
from typing import Any, Callable

from lightning_gpu_health.probes.base import Context, Probe, Step
from lightning_gpu_health.record import keys
from lightning_gpu_health.record.window import Window
from lightning_gpu_health.session.timing.phases import FETCH
from lightning_gpu_health.support.cpu_clock import thread_time

_QUICK = 0.0003  # seconds; while a step's fetches take less, there is no wait to explain


class FetchProbe(Probe):
    """Reads the CPU clocks around each fetch. While fetches are quick, one step stands for several."""

    name = "fetches"

    def __init__(self, context: Context) -> None:
        self.context = context
        self._record, self._loaders, self._now = context.record, context.loaders, context.clock.now
        self._sums: defaultdict[keys.Key, float] = defaultdict(float)
        self._began: tuple[float, float, float] | None = None  # the time, and this thread's and the others' CPU time
        self._ended: tuple[float, float, float] | None = None
        self._finished: int | None = None
        self._several: list[Any] = []  # the iterators, if there is more than one
        self._waits: defaultdict[int, float] = defaultdict(float)
        self._fetches, self._is_quick = 0, False
        self._stands_for = 1.0  # steps
        self._spent, self._filled = context.clock.spent, (0, 0.0)  # the steps and the wait as the last window closed

    def begin_epoch(self) -> None:
        self._sums[keys.EPOCHS] += 1

    def fill(self, window: Window) -> None:
        for key, value in self._sums.items():
            window.add(key, value)
        if self._waits and self._fetches:
            self._loaders.follow_the_slowest([self._waits[index] / self._fetches for index in range(len(self._waits))])
        if steps := self._record.steps - self._filled[0]:
            self._is_quick = self._spent[FETCH] - self._filled[1] < _QUICK * steps and not self._loaders.queue.deques
            self._filled = self._record.steps, self._spent[FETCH]
        if not self._is_quick:
            self.next_step, self._stands_for = 0, 1.0
        self._fetches = 0
        self._sums.clear()
        self._waits.clear()

    def begin_fetch(self, phase: str) -> None:
        if phase != "data_wait":
            return
        self._fetches += 1
        loaders = self._loaders
        self._finished = loaders.delivered(True) if loaders.pids else None
        if loaders.queue.deques:
            loaders.queue.look(after_fetch=False)
        if loaders.are_several:  # for the length of this fetch
            several = self._several = loaders.source.iterators()
            several[:] = [_Timed(_untimed(one), index, self._waits, self._now) for index, one in enumerate(several)]
        began = self._began = self._clocks()
        if self._ended is not None:
            self._sums[keys.BETWEEN_FETCHES_SECONDS] += began[0] - self._ended[0]
            self._sums[keys.BETWEEN_FETCHES_OTHER_CPU] += began[2] - self._ended[2]

    def end_fetch(self) -> None:
        began, loaders, sums = self._began, self._loaders, self._sums
        if began is None:
            return
        ended = self._ended = self._clocks()
        self._began, times = None, self._stands_for
        if self._several:
            self._several[:], self._several = map(_untimed, self._several), []
        if loaders.queue.deques:
            loaders.queue.look(after_fetch=True)
        sums[keys.FETCH_SECONDS] += times * (ended[0] - began[0])
        sums[keys.FETCH_CPU] += times * (ended[1] - began[1])
        sums[keys.FETCH_OTHER_CPU] += times * (ended[2] - began[2])
        if self._finished is not None and (loaders.delivered(False) or 0) <= self._finished:
            sums[keys.READY_FETCH_SECONDS] += times * (ended[0] - began[0])  # it took only what was finished by then

    def end_step(self, step: Step) -> None:
        if self._is_quick:
            self.rest()
        self._stands_for = max(1, self.next_step - self._record.steps)

    def _clocks(self) -> tuple[float, float, float]:
        own = thread_time()
        return self._now(), own, time.process_time() - own


class _Timed:
    def __init__(self, iterator: Any, index: int, waits: defaultdict[int, float], now: Callable[[], float]) -> None:
        self.iterator, self._index, self._waits, self._now = iterator, index, waits, now
        waits[index] += 0.0

    def __next__(self) -> Any:
        began = self._now()
        try:
            return next(self.iterator)
        finally:
            self._waits[self._index] += self._now() - began


def _untimed(iterator: Any) -> Any:
    return iterator.iterator if type(iterator) is _Timed else iterator
