"""What the training thread does while it fetches a batch: compute, take a finished one from a worker, or wait."""

from __future__ import annotations

import time
from collections import defaultdict
from typing import Any, Callable

from lightning_gpu_health.measure.loader import LoaderProbe
from lightning_gpu_health.record.cpu_clock import thread_time
from lightning_gpu_health.record.window import Window

_SLOW_STEP, _SLOW_FETCH = 0.003, 0.001


class FetchProbe:
    def __init__(self, loaders: LoaderProbe, counts: Window, now: Callable[[], float]) -> None:
        self.is_worthwhile = True
        self._loaders, self._counts, self._now = loaders, counts, now
        self._began: tuple[float, float, float] | None = None  # the time, and this thread's and the others' CPU time
        self._ended: tuple[float, float, float] | None = None
        self._finished: int | None = None
        self._waits: defaultdict[int, float] = defaultdict(float)
        self._fetches = 0

    def adapt(self, window: Window) -> None:
        """Looking takes some microseconds, which very short steps with no wait are spared."""
        self.is_worthwhile = window.wall > _SLOW_STEP * window.steps or window.peaks["input_wait"] > _SLOW_FETCH

    def take_waits(self) -> list[float]:
        """Each loader's mean wait since the last call. Empty for a single loader."""
        waits = [self._waits[index] / self._fetches for index in range(len(self._waits)) if self._fetches]
        self._waits.clear()
        self._fetches = 0
        return waits

    def begin(self) -> None:
        self._finished = self._loaders.delivered(True)
        self._loaders.queue.look(after_fetch=False)
        iterators = self._loaders.source.iterators()
        if len(iterators) > 1:  # for the length of this fetch
            iterators[:] = [_Timed(_untimed(one), index, self._waits, self._now) for index, one in enumerate(iterators)]
        self._began = self._clocks()
        if self._ended is not None:
            self._counts.add("between_fetches_seconds", self._began[0] - self._ended[0])
            self._counts.add("between_fetches_other_cpu", self._began[2] - self._ended[2])

    def end(self) -> None:
        if self._began is None:
            return
        self._ended = self._clocks()
        seconds, own_cpu, other_cpu = (end - start for start, end in zip(self._began, self._ended))
        self._began, self._fetches = None, self._fetches + 1
        iterators = self._loaders.source.iterators()
        iterators[:] = map(_untimed, iterators)
        self._loaders.queue.look(after_fetch=True)
        self._counts.add("fetch_seconds", seconds)
        self._counts.add("fetch_cpu", own_cpu)
        self._counts.add("fetch_other_cpu", other_cpu)
        if self._finished is not None and (self._loaders.delivered(False) or 0) <= self._finished:
            self._counts.add("ready_fetch_seconds", seconds)  # it took only what was finished when it began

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
