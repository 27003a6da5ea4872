"""The private memory of one loader worker. Reading it walks the worker's page tables, so it has a slow pace."""

from __future__ import annotations

from contextlib import suppress

import psutil

from lightning_gpu_health.measure.background import Pace
from lightning_gpu_health.measure.probe import Context, Probe


class WorkerMemoryProbe(Probe):
    name = "worker memory"

    def __init__(self, context: Context) -> None:
        self._loaders, self.pace = context.loaders, Pace(0.2, 3.0, share=0.002)

    def sample(self, elapsed: float) -> None:
        for pid in (*self._loaders.pids, *self._loaders.other_pids)[:1]:
            with suppress(psutil.Error, OSError):  # workers come and go
                self._loaders.worker_bytes = psutil.Process(pid).memory_full_info().uss
