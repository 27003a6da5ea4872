"""Whether a signal is climbing, from step to step."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

from lightning_gpu_health.record import keys
from lightning_gpu_health.record.window import Window

_FEWEST_POINTS = 4
_STEADY = 0.4  # of the mean rate, in each third
_SLOWING = 0.7  # the last third's rate, of the first's


class Trend(NamedTuple):
    rate: float  # a step
    grown: float
    now: float
    to_come: float = math.inf  # how much more it will grow, if it goes on slowing as it has


def _points(windows: Sequence[Window], key: keys.Key, scale: float) -> list[tuple[int, float]]:
    return [(window.end_step, scale * window.peaks[key]) for window in windows if key in window.peaks]


def _slope(first: tuple[int, float], last: tuple[int, float]) -> float:
    return (last[1] - first[1]) / max(1, last[0] - first[0])


def trend(windows: Sequence[Window], key: keys.Key, scale: float = 1.0) -> Trend | None:
    """None unless it has climbed in each third of the later two thirds of its way, and is climbing still."""
    points = _points(windows, key, scale)
    if len(points) < _FEWEST_POINTS:
        return None
    start = points[0][0] + (points[-1][0] - points[0][0]) / 3
    late = points[min(sum(step < start for step, _ in points), len(points) - _FEWEST_POINTS) :]
    marks = [late[round(third * (len(late) - 1) / 3)] for third in range(4)]
    rate = _slope(late[0], late[-1])
    first, middle, last = (_slope(*pair) for pair in zip(marks, marks[1:]))
    if rate <= 0 or min(first, middle, last) < _STEADY * rate:
        return None
    found = Trend(rate, points[-1][1] - min(value for _, value in points), points[-1][1])
    if not (first > middle > last and last < _SLOWING * first):
        return found
    bend = first - 2 * middle + last
    if bend > 0 and last - (middle - last) ** 2 / bend > last / 2:  # the rate heads for a constant, and not for 0
        return found
    ratio = math.sqrt(last / first)
    return found._replace(to_come=(marks[3][1] - marks[2][1]) * ratio / (1 - ratio))


def rise(windows: Sequence[Window], key: keys.Key, scale: float = 1.0) -> Trend | None:
    """Its first climb to near its highest, whatever came after."""
    points = _points(windows, key, scale)
    highest = max((value for _, value in points), default=0.0)
    top = next((point for point in points if point[1] >= 0.95 * highest), None)
    if top is None or top[0] <= points[0][0]:
        return None
    return Trend(_slope(points[0], top), highest - points[0][1], points[-1][1])


def main_memory(windows: Sequence[Window]) -> Trend | None:
    """In bytes. Filling a buffer that is already allocated does not count: it ends by itself."""
    resident, allocated = (trend(windows, key, 1e6) for key in (keys.MAIN_MEMORY_MB, keys.MAIN_ALLOCATED_MB))
    reserved = _points(windows, keys.MAIN_ALLOCATED_MB, 1e6)
    if resident is None or not (allocated or reserved[-1][1] - reserved[0][1] >= resident.grown / 2):
        return None
    return resident
