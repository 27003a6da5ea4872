"""Time spent in Python's garbage collector, by the phase that it interrupted."""

from __future__ import annotations

import gc
from contextlib import suppress

from lightning_gpu_health.measure.phases import OWN
from lightning_gpu_health.measure.probe import Context, Probe
from lightning_gpu_health.record import keys
from lightning_gpu_health.record.window import Window


class CollectorProbe(Probe):
    name = "collector"

    def __init__(self, context: Context) -> None:
        self._clock = context.clock
        self._began: float | None = None
        self._interrupted = self._clock.region.category
        self._pauses = Window()
        gc.callbacks.append(self._on_collection)

    def fill(self, window: Window) -> None:
        pauses, self._pauses = self._pauses, Window()
        window.absorb(pauses)

    def stop(self) -> None:
        with suppress(ValueError):
            gc.callbacks.remove(self._on_collection)

    def _on_collection(self, moment: str, info: object) -> None:
        if moment == "start":  # after a collection on another thread, training has moved on by the time we hear of it
            self._began, self._interrupted = self._clock.now(), self._clock.region.category
        elif self._began is not None and self._interrupted is not OWN:
            self._pauses.add(keys.GC.of(self._interrupted.phase), self._clock.now() - self._began)
