"""Looks for this process's GPU work outside the training step: in a loader, or on another stream.

Events on the training stream show that it had no step to work on. That proves the GPU idle only if there is no such
work. Where there is none and the driver still reads high, the rest is another process's.
"""

from __future__ import annotations

import cProfile
import gc
import math
import re
import sys
from contextlib import suppress
from typing import Any

import torch

from lightning_gpu_health.measure.probe import Context, Probe, Step
from lightning_gpu_health.record import figures, keys
from lightning_gpu_health.record.window import Window

_FIRST_FETCHES, _MORE_FETCHES = 4, 8
_FIRST_SEARCH = 0.5  # seconds of readings; each later search waits four times as long
_CUDA_CALL = re.compile(
    r"_cuda_(sleep|setStream|synchronize)|'cuda' of"
    r"|[/\\](torch.cuda.(streams|graphs)\.py|cupyx?[/\\]|nvidia.dali[/\\]|numba.cuda[/\\])"
)


class OtherWorkProbe(Probe):
    """Fills `gpu_phases` and `other_streams` of the environment."""

    @classmethod
    def name_in(cls, context: Context) -> str | None:
        return "other GPU work" if context.device.cuda_device is not None else None

    def __init__(self, context: Context) -> None:
        self._device, self._record = context.device.cuda_device, context.record
        self._environment = context.record.environment
        self._fetches_to_watch = {"data_wait": _FIRST_FETCHES, "validation": _FIRST_FETCHES}
        self._watched: tuple[str, int] | None = None  # the fetch's phase, and the count of allocations before it
        self._profile: cProfile.Profile | None = None
        self._readings = Window()
        self._search_at = _FIRST_SEARCH
        self._streams: list[Any] = []
        self.next_step = math.inf  # until streams have been found

    def begin_fetch(self, phase: str) -> None:
        """Watch a few fetches for allocations and calls into CUDA. Either would fail in a forked worker."""
        if not self._fetches_to_watch.get(phase) or phase in self._environment.gpu_phases or self._watched:
            return
        self._fetches_to_watch[phase] -= 1
        self._watched = phase, self._allocations()
        if sys.getprofile() is None:
            with suppress(ValueError):  # from Python 3.12, this is how another profiler shows
                profile = cProfile.Profile()
                profile.enable()
                self._profile = profile

    def end_fetch(self) -> None:
        if self._watched is None:
            return
        (phase, allocations), self._watched = self._watched, None
        called = self._stop_watching()
        if any(map(_CUDA_CALL.search, called)) or self._allocations() > allocations:
            self._environment.add_gpu_phase(phase)

    def stop(self) -> None:
        self._stop_watching()

    def _stop_watching(self) -> list[str]:
        """The built-in functions that were called, and the files of the others."""
        profile, self._profile = self._profile, None
        if profile is None:
            return []
        profile.disable()
        return [getattr(entry.code, "co_filename", str(entry.code)) for entry in profile.getstats()]

    def fill(self, window: Window) -> None:
        """Search further if the driver reads more than the events allow."""
        readings, environment = self._readings, self._environment
        readings.absorb(window)
        if environment.other_streams or self._record.status != "running":
            return
        if min(readings.weight(keys.DRIVER_BUSY), readings.wall) < self._search_at:
            return
        if figures.unexplained_busy(readings, environment, readings.mean(keys.DRIVER_BUSY)):
            self._search_at *= 4
            self._fetches_to_watch = dict.fromkeys(self._fetches_to_watch, _MORE_FETCHES)
            self._streams = [found for found in gc.get_referrers(torch.cuda.Stream) if type(found) is torch.cuda.Stream]
            self.next_step = 0
        self._readings = Window()

    def end_step(self, step: Step) -> None:
        """A stream counts once it has been seen at work."""
        if not self._streams or torch.cuda.is_current_stream_capturing():
            return
        current = torch.cuda.current_stream(self._device)
        if any(other != current and other.device == current.device and not other.query() for other in self._streams):
            self._environment.other_streams, self._streams = True, []

    def _allocations(self) -> int:
        return int(torch.cuda.memory_stats(self._device).get("allocation.all.allocated", 0))
