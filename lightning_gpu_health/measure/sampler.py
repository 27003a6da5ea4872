"""Polls the host and the GPU's driver on a thread of its own."""

from __future__ import annotations

import threading
from collections import deque
from typing import Callable

from lightning_gpu_health.guard import Guard
from lightning_gpu_health.measure.background import Pace, Ticker
from lightning_gpu_health.measure.gpu.source import Driver
from lightning_gpu_health.measure.host import HostProbe
from lightning_gpu_health.record.window import Window, merge

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5
_PATIENCE = 5.0
_MOST_HELD = 512  # samples


class Sampler:
    """`chores` runs on every tick too."""

    def __init__(self, host: HostProbe | None, driver: Driver, guard: Guard, chores: Callable[[], object]) -> None:
        self._host, self._driver, self._guard, self._chores = host, driver, guard, chores
        self._host_pace = Pace(0.05, 2.0, share=0.002)
        self._weighing_pace = Pace(0.2, 3.0, share=0.002)
        self._driver_pace = Pace(driver.period, driver.period, share=0.01)
        self._lock = threading.Lock()
        self._gathered = Window()
        self._held: deque[Window] = deque()  # the driver's samples, until the device's clock has got to them
        self._covered = 0.0  # seconds for which they have been given out
        self._latest = {"host": Window(), "driver": Window()}
        self.latest = Window()
        self._ticker = Ticker("gpu-health sampler", self._pause, self._tick, self._last)

    def start(self) -> None:
        self._ticker.start()

    def stop(self) -> None:
        self._ticker.stop(_PATIENCE)

    def take(self, until: float) -> Window:
        """What was sampled since the last call; of the driver, only in the first `until` seconds of the run."""
        with self._lock:
            while self._held and self._covered + self._held[0].weight("driver_busy") / 2 <= until:
                self._release()
            gathered, self._gathered = self._gathered, Window()
        return gathered

    def _release(self) -> None:
        self._covered += self._held[0].weight("driver_busy")
        self._gathered.absorb(self._held.popleft())

    def _pause(self) -> float:
        paces = [self._host_pace, self._driver_pace] if self._driver.name else [self._host_pace]
        return max(_SHORTEST_PAUSE, min(_LONGEST_PAUSE, *(pace.left() for pace in paces)))

    def _tick(self) -> None:
        if self._driver.name and self._driver_pace.due():
            self._driver_pace.run(self._poll_driver)
        if self._host_pace.due():
            self._host_pace.run(self._poll_host)
        if self._weighing_pace.due():
            self._weighing_pace.run(self._weigh)
        self._chores()

    def _last(self) -> None:
        if self._driver.name:
            self._driver_pace.run(self._poll_driver)
        self._host_pace.run(self._poll_host)

    def _poll_host(self, elapsed: float) -> None:
        if self._host is not None:
            self._keep("host", self._guard.call("host", self._host.sample, elapsed))

    def _weigh(self, elapsed: float) -> None:
        if self._host is not None:
            self._guard.call("worker memory", self._host.weigh_a_worker)

    def _poll_driver(self, elapsed: float) -> None:
        self._keep("driver", self._guard.call(str(self._driver.name), self._driver.sample, elapsed))

    def _keep(self, source: str, sample: Window | None) -> None:
        self._latest[source] = sample or Window()
        self.latest = merge(self._latest.values())
        if sample is None:
            return
        with self._lock:
            if source == "driver":
                self._held.append(sample)
            else:
                self._gathered.absorb(sample)
            if len(self._held) > _MOST_HELD:
                self._release()
