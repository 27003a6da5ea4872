"""CPU, storage and memory of the training process and its loader's workers."""

from __future__ import annotations

import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from lightning_gpu_health.guard import Unavailable
from lightning_gpu_health.record.window import Window

PROC = Path("/proc")


class HostProbe:
    """Made on the training thread, sampled on another. The process ids are set from outside."""

    def __init__(self, cores: float) -> None:
        self.worker_pids: tuple[int, ...] = ()
        self.other_worker_pids: tuple[int, ...] = ()  # of loaders besides the main one
        self.worker_bytes = 0.0
        self._cores = cores
        self._thread = threading.get_native_id()
        self._workers: dict[int, tuple[psutil.Process, dict[str, float]]] = {}
        try:
            self._process = psutil.Process()
            self._before = self._own_counters()
        except (psutil.Error, OSError) as error:
            raise Unavailable(f"process statistics cannot be read: {error}") from error

    def sample(self, elapsed: float) -> Window:
        """What was used in the last `elapsed` seconds."""
        window = Window()
        counters = self._own_counters()
        _add_difference(window, "", counters, self._before)
        self._before = counters
        self._sample_workers(window, elapsed)
        window.add("host_samples", 1)
        window.add("reading_samples", window.total("read_bytes") + window.total("worker_read_bytes") > 0)
        used = window.total("cpu") + window.total("worker_cpu") + window.total("other_worker_cpu")
        window.add_reading("cpu_fraction", used / elapsed / self._cores, elapsed)
        # Forked workers share most of their pages with us, so only their private ones are added.
        memory = self._process.memory_info().rss + self.worker_bytes * len(self._workers)
        window.peaks["host_memory_mb"] = memory / 1e6
        return window

    def weigh_a_worker(self) -> None:
        """This walks the worker's page tables, so it is paced apart from `sample`, which it would make rare."""
        for process, _ in list(self._workers.values())[:1]:
            with suppress(psutil.Error, OSError):
                self.worker_bytes = process.memory_full_info().uss

    def _sample_workers(self, window: Window, elapsed: float) -> None:
        known, self._workers = self._workers, {}
        cores: set[int] = set()
        main = self.worker_pids
        for pid in (*main, *self.other_worker_pids):
            with suppress(psutil.Error, OSError):  # workers come and go
                process, before = known.get(pid) or (psutil.Process(pid), {})
                counters = _counters(process, PROC / str(pid))
                if hasattr(os, "sched_getaffinity") and pid in main:
                    cores |= os.sched_getaffinity(pid)
                self._workers[pid] = process, counters
                if before and pid not in main:
                    window.add("other_worker_cpu", counters["cpu"] - before["cpu"])
                elif before:
                    _add_difference(window, "worker_", counters, before)
                    window.add("worker_seconds", elapsed)
        if cores:
            window.add_reading("worker_cores", len(cores), elapsed)

    def _own_counters(self) -> dict[str, float]:
        if sys.platform != "linux":
            return _counters(self._process, PROC)
        import resource

        # Not /proc/self/io: that jumps by a worker's whole total when the worker ends.
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return {
            "cpu": usage.ru_utime + usage.ru_stime,
            "system_cpu": usage.ru_stime,
            "read_bytes": usage.ru_inblock * 512,
            "major_faults": usage.ru_majflt,
            **_scheduling(PROC / "self" / "task" / str(self._thread)),
        }


def _counters(process: psutil.Process, folder: Path) -> dict[str, float]:
    times = process.cpu_times()
    counters = {"cpu": times.user + times.system, "system_cpu": times.system}
    if sys.platform == "linux":  # elsewhere, bytes from the page cache count as read too
        with suppress(OSError, psutil.Error, AttributeError):
            counters["major_faults"] = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[9])
            counters["read_bytes"] = process.io_counters().read_bytes
        counters.update(_scheduling(folder))
    return counters


def _scheduling(folder: Path) -> dict[str, float]:
    """Seconds that a thread has run, and has waited for a core. Some kernels do not say."""
    try:
        running, queued = (folder / "schedstat").read_bytes().split()[:2]
    except (OSError, ValueError):
        return {}
    return {"running": int(running) / 1e9, "queued": int(queued) / 1e9}


def _add_difference(window: Window, prefix: str, now: dict[str, float], before: dict[str, float]) -> None:
    for name in now.keys() & before.keys():
        window.add(prefix + name, max(0.0, now[name] - before[name]))
