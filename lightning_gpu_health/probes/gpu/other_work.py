"""Looks for this process's GPU work outside the training step: in a loader, or on another stream.

Events on the training stream show that it had no step to work on. That proves the GPU idle only if there is no such
work. Where there is none and the driver still reads high, the rest is another process's.
"""

from __future__ import annotations

import gc
import re
from typing import Any

import torch

from lightning_gpu_health.probes.base import Context, Probe, Step
from lightning_gpu_health.probes.gpu import cuda
from lightning_gpu_health.record import figures, keys
from lightning_gpu_health.record.window import Window
from lightning_gpu_health.session.timing import phases

_FIRST_FETCHES, _MORE_FETCHES = 4, 8
_FIRST_SEARCH = 0.5  # seconds of readings; each later search waits four times as long
_CLEARLY_LONGER, _LEAST_WORK = 1.5, 0.05  # a factor, and seconds
_CUDA_CALL = re.compile(r"torch\.(Stream|Event|stream|synchronize|_sleep|CUDAGraph)|cupyx?\.|nvidia\.")


class OtherWorkProbe(Probe):
    """Fills `gpu_phases` and `other_streams` of the environment."""

    @classmethod
    def name_in(cls, context: Context) -> str | None:
        return "other GPU work" if context.device.cuda_device is not None else None

    def __init__(self, context: Context) -> None:
        self.context, self._record = context, context.record
        self._device: Any = context.device.cuda_device
        self._environment = context.record.environment
        self._fetches_to_watch = {"data_wait": _FIRST_FETCHES, "validation": _FIRST_FETCHES}
        self._watched: tuple[str, int, bool] | None = None  # a fetch's phase, and the state before it
        self._waited = dict.fromkeys(self._fetches_to_watch, 0.0)  # by the device's clock
        self._readings = Window()
        self._search_at = _FIRST_SEARCH
        self._streams: list[Any] = []

    def begin_fetch(self, phase: str) -> None:
        """Watch a few fetches for allocations and for kernels. Either would fail in a forked worker."""
        if self._fetches_to_watch.get(phase) and phase not in self._environment.gpu_phases and not self._watched:
            self._fetches_to_watch[phase] -= 1
            self._watched = phase, cuda.allocations(self._device), self._is_idle()

    def end_fetch(self) -> None:
        if self._watched is None:
            return
        (phase, allocations, was_idle), self._watched = self._watched, None
        if cuda.allocations(self._device) > allocations or (was_idle and not self._is_idle()):
            self._environment.add_gpu_phase(phase)

    def update(self) -> None:
        """A loader that waits for the device, or works on it through another library, shows in the stack samples."""
        for site in self._record.profile.between():
            phase = "validation" if site.part == keys.VALIDATION_WAIT else site.phase if not site.part else None
            if phase in self._fetches_to_watch and _CUDA_CALL.match(site.call or ""):
                self._environment.add_gpu_phase(phase)

    def _compare_clocks(self, window: Window) -> None:
        """The device can spend longer in the fetches than the host did only if they gave it work."""
        for phase, seconds, category in (
            ("data_wait", window.phase("data_wait"), phases.FETCH),
            ("validation", window.total(keys.VALIDATION_WAIT), phases.VALIDATION_WAIT),
        ):
            self._waited[phase] += seconds
            if self._waited[phase] > _CLEARLY_LONGER * self.context.clock.spent.get(category, 0.0) + _LEAST_WORK:
                self._environment.add_gpu_phase(phase)

    def _is_idle(self) -> bool:
        return not cuda.is_capturing(self._device.index or 0) and bool(torch.cuda.current_stream(self._device).query())

    def fill(self, window: Window) -> None:
        """Search further if the driver reads more than the events allow."""
        readings, environment = self._readings, self._environment
        readings.absorb(window)
        self._compare_clocks(window)
        if environment.other_streams or self._record.status != "running":
            return
        if min(readings.weight(keys.DRIVER_BUSY), readings.wall) < self._search_at:
            return
        if figures.unexplained_busy(readings, environment, readings.mean(keys.DRIVER_BUSY)):
            self._search_at *= 4
            self._fetches_to_watch = dict.fromkeys(self._fetches_to_watch, _MORE_FETCHES)
            self._streams = [found for found in gc.get_referrers(torch.cuda.Stream) if type(found) is torch.cuda.Stream]
        self._readings = Window()

    def end_step(self, step: Step) -> None:
        """A stream counts once it has been seen at work."""
        if not self._streams or cuda.is_capturing(self._device.index or 0):
            return
        current = torch.cuda.current_stream(self._device)
        if any(other != current and other.device == current.device and not other.query() for other in self._streams):
            self._environment.other_streams, self._streams = True, []
