"""What a job can run out of on the host: memory, shared memory and file handles."""

from __future__ import annotations

import math
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from typing import Any

import psutil

from lightning_gpu_health.probes.base import Context, Probe, Step
from lightning_gpu_health.record import keys
from lightning_gpu_health.record.window import Window
from lightning_gpu_health.support import machine
from lightning_gpu_health.support.guard import Unavailable
from lightning_gpu_health.support.schedule import Schedule

_NEWS = 0.15  # of what was left: so much gone since the last review asks for another


class ResourceProbe(Probe):
    """Reads them as windows close, and not by the clock: a fast run can fill a small limit within a second."""

    name = "resources"

    def __init__(self, context: Context) -> None:
        try:
            self.context, self._process = context, psutil.Process()
        except (psutil.Error, OSError) as error:
            raise Unavailable(f"process statistics cannot be read: {error}") from error
        self._readings = Schedule(4, 200, 1 / 48)  # in steps
        self._worker: tuple[psutil.Process, float] | None = None
        self._used: dict[str, float] = {}
        self._alarms: dict[str, float] = {}

    def fill(self, window: Window) -> None:
        record = self.context.record
        is_validating = self.context.clock.region.is_aside  # what it holds for a while would bend the trend
        if record.status != "running" or is_validating or not self._readings.is_due(record.steps):
            return
        with suppress(psutil.Error, OSError):  # there may be no handle left to read with
            memory = self._process.memory_info()
            record.main_bytes = own_bytes(memory)
            self._used = {"memory": record.main_bytes}
            window.add(keys.MAIN_MEMORY_MB, record.main_bytes / 1e6)
            window.add(keys.MAIN_ALLOCATED_MB, getattr(memory, "data", memory.rss) / 1e6)
            self._read_worker(window)
            if os.name == "posix":
                self._used["files"] = self._process.num_fds()
                window.add(keys.OPEN_FILES, self._used["files"])
            if self.context.loaders.pids and os.path.isdir(machine.SHARED_MEMORY):
                self._used["shared"] = shutil.disk_usage(machine.SHARED_MEMORY).used
                window.add(keys.SHARED_MEMORY_MB, self._used["shared"] / 1e6)
        if self._used.keys() - self._alarms.keys():
            self.update()
        if any(used >= self._alarms.get(name, math.inf) for name, used in self._used.items()):
            self.next_step = 0

    def _read_worker(self, window: Window) -> None:
        """What one has allocated since we first saw it stands for them all."""
        pids = self.context.loaders.pids
        with suppress(psutil.Error, OSError):  # workers come and go
            if pids:
                worker = self._worker[0] if self._worker and self._worker[0].pid == pids[0] else psutil.Process(pids[0])
                resident = own_bytes(worker.memory_info())
                self._worker = self._worker if self._worker and self._worker[0] is worker else (worker, resident)
                window.add(keys.WORKER_GROWN_MB, len(pids) * (resident - self._worker[1]) / 1e6)
                self._used["memory"] += len(pids) * (resident - self._worker[1])

    def end_step(self, step: Step) -> bool:
        """After an alarm; and after the first batch, which tells whether the workers' will fit into shared memory."""
        self.next_step = math.inf
        return self.context.record.steps > 1 or bool(self._queued_bytes())

    def update(self) -> None:
        record = self.context.record
        with suppress(psutil.Error, OSError):
            limits = replace(record.limits, open_files=machine.open_files_limit(), queued_bytes=self._queued_bytes())
            if record.status == "running" or limits.memory_left is None:
                limits = replace(limits, memory_left=machine.memory_left(self._process, record.environment.local_ranks))
            if os.path.isdir(machine.SHARED_MEMORY):
                limits = replace(limits, shared_memory=shutil.disk_usage(machine.SHARED_MEMORY).total)
            record.limits = limits
            most = {"files": limits.open_files, "shared": limits.shared_memory}
            for name, used in self._used.items():
                left = limits.memory_left if name == "memory" else (most[name] or math.inf) - used
                self._alarms[name] = used + _NEWS * max(8, math.inf if left is None else left)

    def _queued_bytes(self) -> float:
        record = self.context.record
        prefetch = record.environment.loader.prefetch_factor or 2
        batches = record.environment.local_ranks * (record.workers.final or 0) * prefetch
        return batches * self.context.loaders.batch.byte_count


def own_bytes(memory: Any) -> float:
    """Without mapped files, shared memory and the page cache."""
    return float(memory.rss - getattr(memory, "shared", 0))
