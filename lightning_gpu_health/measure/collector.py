"""Time spent in Python's garbage collector, by the phase that it interrupted."""

from __future__ import annotations

import gc
import threading
from contextlib import suppress

from lightning_gpu_health.guard import attempt
from lightning_gpu_health.measure.lines.stack import stack_of
from lightning_gpu_health.measure.phases import OWN
from lightning_gpu_health.measure.probe import Context, Probe
from lightning_gpu_health.record import keys, places
from lightning_gpu_health.record.window import Window

_SAMPLE = 0.002  # seconds of pauses, after which the line that set the collector off is noted


class CollectorProbe(Probe):
    name = "collector"

    def __init__(self, context: Context) -> None:
        self._clock, self._lines, self._thread, self._unsampled = (
            context.clock,
            context.lines,
            threading.get_ident(),
            0.0,
        )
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

    def _on_collection(self, moment: str, info: dict[str, int]) -> None:
        self._lines.has_collected |= info["generation"] == 2
        if moment == "start":  # after a collection on another thread, training has moved on by the time we hear of it
            self._began, self._interrupted = self._clock.now(), self._clock.region.category
        elif self._began is not None and self._interrupted is not OWN:
            seconds = self._clock.now() - self._began
            self._pauses.add(keys.GC.of(self._interrupted.phase), seconds)
            self._unsampled += seconds if threading.get_ident() == self._thread else 0.0
            if self._unsampled >= _SAMPLE and self._lines.is_on:
                attempt(self._sample)

    def _sample(self) -> None:
        """A pause counts as many small samples: unlike the sampler's, these come from every collection."""
        seconds, self._unsampled = self._unsampled, 0.0
        name = self._lines.namer.name(stack_of(self._thread))
        self._lines.add(places.Site(self._interrupted.phase, places.COLLECTOR, *name), seconds, seconds * _SAMPLE)
