"""What the training thread does while it fetches a batch: compute, take a finished one from a worker, or wait."""

from __future__ import annotations

import time
from collections import defaultdict
from typing import Any, Callable

from lightning_gpu_health.measure.probe import Context, Probe
from lightning_gpu_health.record import keys
from lightning_gpu_health.record.cpu_clock import thread_time
from lightning_gpu_health.record.window import Window


class FetchProbe(Probe):
    name = "fetches"

    def __init__(self, context: Context) -> None:
        self._loaders, self._now, self._counts = context.loaders, context.clock.now, Window()
        self._began: tuple[float, float, float] | None = None  # the time, and this thread's and the others' CPU time
        self._ended: tuple[float, float, float] | None = None
        self._finished: int | None = None
        self._waits: defaultdict[int, float] = defaultdict(float)
        self._fetches = 0

    def begin_epoch(self) -> None:
        self._counts.add(keys.EPOCHS, 1)

    def fill(self, window: Window) -> None:
        window.absorb(self._counts)
        if self._waits and self._fetches:
            self._loaders.follow_the_slowest([self._waits[index] / self._fetches for index in range(len(self._waits))])
        self._counts, self._fetches = Window(), 0
        self._waits.clear()

    def begin_fetch(self, phase: str) -> None:
        if phase != "data_wait":
            return
        self._finished = self._loaders.delivered(True)
        self._loaders.queue.look(after_fetch=False)
        iterators = self._loaders.source.iterators()
        if len(iterators) > 1:  # for the length of this fetch
            iterators[:] = [_Timed(_untimed(one), index, self._waits, self._now) for index, one in enumerate(iterators)]
        self._began = self._clocks()
        if self._ended is not None:
            self._counts.add(keys.BETWEEN_FETCHES_SECONDS, self._began[0] - self._ended[0])
            self._counts.add(keys.BETWEEN_FETCHES_OTHER_CPU, self._began[2] - self._ended[2])

    def end_fetch(self) -> None:
        if self._began is None:
            return
        self._ended = self._clocks()
        seconds, own_cpu, other_cpu = (end - start for start, end in zip(self._began, self._ended))
        self._began, self._fetches = None, self._fetches + 1
        iterators = self._loaders.source.iterators()
        iterators[:] = map(_untimed, iterators)
        self._loaders.queue.look(after_fetch=True)
        self._counts.add(keys.FETCH_SECONDS, seconds)
        self._counts.add(keys.FETCH_CPU, own_cpu)
        self._counts.add(keys.FETCH_OTHER_CPU, other_cpu)
        if self._finished is not None and (self._loaders.delivered(False) or 0) <= self._finished:
            self._counts.add(keys.READY_FETCH_SECONDS, seconds)  # it took only what was finished when it began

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
