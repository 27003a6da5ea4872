"""Notices, from another thread, that no step has ended for far longer than usual."""

from __future__ import annotations

import sys
import threading
import traceback
from dataclasses import replace

from lightning_gpu_health.measure.phases import PEERS_IN_STEP, PEERS_OUTSIDE, PhaseClock
from lightning_gpu_health.record.observed import Stall
from lightning_gpu_health.record.paths import is_users
from lightning_gpu_health.record.timeline import WARMUP_STEPS

SHORTEST_STALL = 10.0
_SHORTEST_UNUSUAL_STALL = 120.0  # in warm-up and between epochs, where nothing is usual yet
_TIMES_THE_MEAN = 20
_TIMES_THE_LONGEST = 3
_COMPILERS = ("_dynamo", "_inductor", "triton")
_COMPILER_AT_REST = ("eval_frame.py", "output_code.py", "external_utils.py")  # these wrap code that is compiled


class StallWatch:
    def __init__(self, clock: PhaseClock) -> None:
        self.stall: Stall | None = None
        self._clock = clock
        self._thread = threading.get_ident()
        self._steps = 0
        self._began = self._moved = clock.now()
        self._longest = 0.0

    def look(self, steps: int, queued: float = 0.0) -> bool:
        """Whether a stall has just been found. The host may be waiting for `queued` seconds of the device's work."""
        now, place = self._clock.now(), self._clock.place
        stuck = now - self._moved
        if self.stall and not self.stall.over:
            self.stall = replace(self.stall, seconds=stuck, over=steps != self._steps)
        if steps != self._steps or place.excused:
            if self._steps < WARMUP_STEPS:
                self._began = now
            elif not place.excused:
                self._longest = max(self._longest, stuck)
            self._steps, self._moved = steps, now
            return False
        unusual = steps <= WARMUP_STEPS or place.account.periodic
        usual = (self._moved - self._began) / max(1, steps - WARMUP_STEPS)
        shortest = _SHORTEST_UNUSUAL_STALL if unusual else SHORTEST_STALL
        if place.account in (PEERS_IN_STEP, PEERS_OUTSIDE):  # let the rank that is really stuck speak first
            shortest *= 4
        elif place.account.phase in ("callbacks", "logging"):  # such as drawing samples now and then
            shortest *= 3
        if (self.stall and not self.stall.over) or stuck - 2 * queued < max(
            shortest, _TIMES_THE_MEAN * usual, _TIMES_THE_LONGEST * self._longest
        ):
            return False
        frames = traceback.extract_stack(sys._current_frames()[self._thread])
        if any(_compiles(frame.filename) for frame in frames):
            self._moved = now
            return False
        line = next((frame for frame in reversed(frames[-12:]) if is_users(frame.filename)), frames[-1])
        stack = [f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in frames[-20:]]
        self.stall = Stall(steps, place.account.phase, stuck, stack, line.filename, line.lineno)
        return True


def _compiles(filename: str) -> bool:
    parts = filename.replace("\\", "/").split("/")
    return any(name in parts for name in _COMPILERS) and parts[-1] not in _COMPILER_AT_REST
