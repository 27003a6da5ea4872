"""Time spent in full collections of Python's garbage collector, by the phase that they interrupted."""

from __future__ import annotations

import gc
from collections import defaultdict, deque
from statistics import median, mode
from typing import NamedTuple

from lightning_gpu_health.probes.base import Context, Probe, Step
from lightning_gpu_health.record import keys
from lightning_gpu_health.record.window import PHASES, Window
from lightning_gpu_health.session.timing.phases import OWN, Category

_USUAL_LOOKS = 7


class _Look(NamedTuple):
    step: int
    spent: dict[Category, float]  # the clock's totals
    stats: list[dict[str, int]]  # the collector's


class CollectorProbe(Probe):
    """The collector's counts tell which steps held a full collection, and their extra time is its cost.

    A step may be long for other reasons too, so the pauses that the line sampler has run into limit that cost.
    Where every step collects, there is no usual step, and those pauses are the only measure.
    Once the later half of a run has had no full collection, it rests, and several steps are taken as one.
    """

    name = "collector"

    def __init__(self, context: Context) -> None:
        self.context, self._pauses = context, Window()
        self._last = self._at_window = _Look(0, {}, gc.get_stats())
        self._usual: deque[tuple[_Look, _Look]] = deque(maxlen=_USUAL_LOOKS)  # around steps without a collection
        self._rests_from = 0  # a step

    def end_step(self, step: Step) -> None:
        before, now = self._last, _Look(self.context.record.steps, dict(self.context.clock.spent), gc.get_stats())
        self._last = now
        collections = now.stats[2]["collections"] - before.stats[2]["collections"]
        if before.step and collections:
            self._rests_from = 2 * now.step
            self._charge(before, now, collections)
        elif before.step:
            self._usual.append((before, now))
        if now.step >= self._rests_from:
            self.rest()

    def fill(self, window: Window) -> None:
        for key, generation in ((keys.MIDDLE_COLLECTIONS, 1), (keys.FULL_COLLECTIONS, 2)):
            count = self._last.stats[generation]["collections"] - self._at_window.stats[generation]["collections"]
            window.add(key, count or None)
        window.absorb(self._pauses)
        self._pauses, self._at_window = Window(), self._last

    def _charge(self, before: _Look, after: _Look, collections: int) -> None:
        seen, steps = list(self.context.lines.collections), after.step - before.step
        pauses = [collections * seconds for _, seconds in seen]
        took, usual = _per_step(before, after, with_periodic=bool(seen)), [_per_step(*pair) for pair in self._usual]
        if usual:
            extra = {phase: steps * (took[phase] - median(one[phase] for one in usual)) for phase in PHASES}
            phase = max(extra, key=extra.__getitem__)
            self._pauses.add(keys.GC.of(phase), min(extra[phase], max(pauses, default=extra[phase])))
        elif seen:
            phase = mode(phase for phase, _ in seen)
            self._pauses.add(keys.GC.of(phase), min(median(pauses), steps * took[phase]))


def _per_step(before: _Look, after: _Look, with_periodic: bool = False) -> defaultdict[str, float]:
    """A step's seconds by phase, without our own. What does not recur with every step has no usual length."""
    seconds: defaultdict[str, float] = defaultdict(float)
    for category, total in after.spent.items():
        if category is not OWN and (with_periodic or not category.periodic):
            seconds[category.phase] += (total - before.spent.get(category, 0.0)) / (after.step - before.step)
    return seconds
