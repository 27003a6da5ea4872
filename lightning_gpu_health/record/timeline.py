"""A whole run in a bounded number of windows."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Dict, List

from lightning_gpu_health.record.window import Window, merge

WARMUP_STEPS = 10
BUCKETS_PER_DOUBLING = 16
_NARROWEST = 4
_WINDOWS = 24


def step_time_bucket(seconds: float) -> int:
    return round(BUCKETS_PER_DOUBLING * math.log2(seconds if seconds > 1e-6 else 1e-6))


@dataclass
class Timeline:
    """Windows widen as the run grows, and early ones stay narrow: a run that was fast only at first still shows it.

    Windows are replaced, never changed, so a copy of the list is a snapshot.
    """

    windows: List[Window] = field(default_factory=list)
    step_times: Dict[str, int] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        return self.windows[-1].end_step if self.windows else 0

    @property
    def steady(self) -> list[Window]:
        """The windows after warm-up."""
        return [window for window in self.windows if window.first_step >= WARMUP_STEPS and window.steps]

    def room(self) -> int:
        """How many more steps belong in the window that is being filled."""
        last = self.windows[-1] if self.windows else Window()
        left = self._width(last.first_step) - last.steps
        return left if left > 0 else self._width(last.end_step)

    def add(self, window: Window) -> None:
        windows = self.windows
        if windows and (not window.steps or windows[-1].steps < self._width(windows[-1].first_step)):
            windows[-1] = merge((windows[-1], window))
            return
        windows.append(window)
        if len(windows) > _WINDOWS and len(windows) % 8 == 0:
            self._thin()

    def step_time(self, quantile: float) -> float | None:
        """A quantile of the step's own time after warm-up, in seconds, to within 3%."""
        rank = quantile * sum(self.step_times.values())
        buckets = range(step_time_bucket(0), step_time_bucket(1e6))
        for bucket in buckets if self.step_times else ():
            rank -= self.step_times.get(str(bucket), 0)
            if rank <= 0:
                return float(2 ** (bucket / BUCKETS_PER_DOUBLING))
        return None

    def longest_steps(self, count: int) -> list[float]:
        """The seconds of the longest steps after warm-up, the longest first."""
        steps = sum(self.step_times.values())
        return [self.step_time((steps - index - 0.5) / steps) or 0.0 for index in range(min(count, steps))]

    def _width(self, first_step: int) -> int:
        if first_step < WARMUP_STEPS:
            return min(_NARROWEST, WARMUP_STEPS - first_step)
        return max(_NARROWEST, min(first_step // 3, self.steps // _WINDOWS))

    def _thin(self) -> None:
        thinned = self.windows[:1]
        for window in self.windows[1:]:
            if thinned[-1].steps + window.steps <= self._width(thinned[-1].first_step):
                thinned[-1] = merge((thinned[-1], window))
            else:
                thinned.append(window)
        self.windows = thinned
