"""The leak detector as a probe."""

from __future__ import annotations

import operator
from typing import Any, Iterable

from torch import Tensor

from lightning_gpu_health.probes.base import Context, Probe, Step
from lightning_gpu_health.probes.memory.detector import LeakDetector
from lightning_gpu_health.record import keys
from lightning_gpu_health.record.window import Window
from lightning_gpu_health.support import machine
from lightning_gpu_health.support.guard import Unavailable

_GROWTH = 4e6  # bytes


class LeakProbe(Probe):
    def __init__(self, context: Context) -> None:
        self.context, self._ended_epochs = context, 0
        self._detector = LeakDetector(self._holders, self._free_bytes, lambda: context.record.steps)
        self._first_bytes: tuple[float, float] | None = None

    @classmethod
    def name_in(cls, context: Context) -> str | None:
        return "leaks" if context.options.detect_leaks else None

    def before_backward(self, loss: Tensor) -> None:
        if self._detector.wants_loss:
            with self.context.clock.own_time():
                self._detector.see_loss(loss)

    def see_output(self, output: Tensor) -> None:
        self.before_backward(output)

    def wants_output(self) -> bool:
        return self._detector.wants_loss

    def _free_bytes(self, on_gpu: bool) -> float | None:
        ranks = self.context.record.environment.local_ranks
        return self.context.device.free_bytes() if on_gpu else machine.free_memory_per_rank(ranks)

    def _holders(self) -> Iterable[tuple[str, Any]]:
        """Where a census starts. A running function's variables count only once something is seen to grow."""
        now = self.context.record.main_bytes, self.context.device.reserved_bytes() or 0.0
        first = self._first_bytes = self._first_bytes or now
        has_grown = max(map(operator.sub, now, first)) > _GROWTH
        return self.context.loop.holders(with_variables=has_grown or self._detector.has_doubts())

    def end_step(self, step: Step) -> bool:
        has_news = self._detector.end_step(step.epoch)
        if self.context.record.steps == self.context.record.epoch_steps:  # before validation can release anything
            self._see_epoch_end()
        self._plan()
        return has_news

    def end_epoch(self) -> None:
        self._see_epoch_end()
        self._ended_epochs = self.context.record.epoch + 1
        self._plan()

    def _plan(self) -> None:
        record, self.next_step = self.context.record, self._detector.next_step
        if record.epoch_steps and record.steps < record.epoch_steps:
            self.next_step = min(self.next_step, record.epoch_steps - 1)

    def _see_epoch_end(self) -> None:
        if self._detector.wants_epoch_end:
            with self.context.clock.own_time():
                self._detector.end_epoch(self.context.record.epoch)

    def fill(self, window: Window) -> None:
        window.add(keys.RETAINED_GRAPHS, self._detector.retained())

    def update(self) -> None:
        self.context.record.growths = self._detector.growths()

    def stop(self) -> None:
        record = self.context.record
        thorough = record.status == "finished" or record.out_of_memory
        self._detector.finish(
            max(record.epoch, self._ended_epochs), thorough, holders_may_end=not record.environment.has_trainer
        )
        if not self._detector.has_seen_all:
            self.update()
            raise Unavailable("the run ended before all of its objects had been looked at twice; run it for longer")
