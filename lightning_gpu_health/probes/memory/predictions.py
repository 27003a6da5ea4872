"""Weighs the predictions that the loop keeps in order to return them."""

from __future__ import annotations

from lightning_gpu_health.probes.base import Context, Probe, Step
from lightning_gpu_health.probes.batch import measure_batch
from lightning_gpu_health.record.observed import Growth, Store


class PredictionsProbe(Probe):
    _bytes = 0

    @classmethod
    def name_in(cls, context: Context) -> str | None:
        return "predictions" if context.record.stage == "predict" and context.options.detect_leaks else None

    def end_step(self, step: Step) -> None:
        self._bytes += measure_batch(step.outputs).byte_count

    def update(self) -> None:
        record, kept_by = self.context.record, self.context.loop.outputs_kept_by()
        if kept_by is not None and self._bytes:
            rate, store = self._bytes / record.steps, Store(kept_by[0] or None, kept_by[1] or None)
            record.kept_predictions = Growth("Trainer.predict", "pile", 0, record.steps, 0, rate, store=store)
