"""What this job may use of its machine, which under a scheduler or in a container is not all of it."""

from __future__ import annotations

import ctypes
import math
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
SHARED_MEMORY = "/dev/shm"

_WORKER_BYTES = 64e6  # allowed for a worker until one has been measured


def all_cores() -> int:
    return os.cpu_count() or 1


def bound_cores() -> int:
    """How many the calling thread may run on."""
    return len(_affinity(0))


def usable_cores() -> float:
    """The least of the affinity mask and every cgroup quota above this process."""
    return min(float(bound_cores()), _quota())


def cores_per_rank(local_ranks: int, world_size: int) -> float:
    """This rank's share. A launcher may already have bound it to that, and then its mask is not divided again."""
    if local_ranks == 1:
        return usable_cores()
    per_task, tasks = os.environ.get("SLURM_CPUS_PER_TASK", ""), os.environ.get("SLURM_NTASKS")
    if per_task.isdigit() and tasks == str(world_size) and bound_cores() <= int(per_task):
        sharers = 1.0
    else:
        sharers = max(1.0, local_ranks / (1 + len(_masks_of_other_ranks())))
    return min(usable_cores() / sharers, _quota() / local_ranks)


def command(process: psutil.Process) -> list[str]:
    """A process's arguments, without the folders of those that are paths."""
    return [os.path.basename(word) for word in process.cmdline()[1:]]


def _masks_of_other_ranks() -> set[frozenset[int]]:
    """The affinity masks with no core in common with ours, of close relatives that run the same command."""

    masks, own, relatives = set(), psutil.Process(), []
    with suppress(psutil.Error):
        parent = own.parent()
        relatives = [*own.children(), *([parent, *parent.children()] if parent else [])]
    for relative in relatives:
        with suppress(psutil.Error, OSError):
            if command(relative) == command(own):
                masks.add(_affinity(relative.pid))
    return {mask for mask in masks if mask.isdisjoint(_affinity(0))}


def _affinity(pid: int) -> frozenset[int]:
    return frozenset(os.sched_getaffinity(pid) if hasattr(os, "sched_getaffinity") else range(all_cores()))


def _quota() -> float:
    limits = []
    for group in _cgroups("cpu"):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0] > 0:
            limits.append(quota[0] / quota[1])
    return min(limits, default=math.inf)


def free_memory() -> float | None:
    """Bytes that this job can still take. A cgroup's page cache gives way, so it counts as free."""
    limits = []
    with suppress(OSError):
        limits.append(float(psutil.virtual_memory().available))
    for group in _cgroups("memory"):
        found = _numbers(group / "memory.max", group / "memory.current") or _numbers(
            group / "memory.limit_in_bytes", group / "memory.usage_in_bytes"
        )
        if found:
            statistics = dict(line.split() for line in _text(group / "memory.stat").splitlines())
            total = "total_" if "total_inactive_file" in statistics else ""  # version 1: with the groups below
            cache = sum(int(statistics.get(total + name, 0)) for name in ("inactive_file", "active_file"))
            limits.append(max(0.0, found[0] - found[1] + cache))
    return min(limits, default=None)


def free_memory_per_rank(local_ranks: int) -> float | None:
    """This rank's share. The ranks run the same code, so what one takes, all do."""
    free = free_memory()
    return free and free / local_ranks


def memory_left(process: psutil.Process, local_ranks: int) -> float | None:
    """The bytes that a rank can still take: also within `ulimit -v`, and Slurm's grant where that sets no cgroup."""
    left, memory, granted = (
        [free_memory_per_rank(local_ranks)],
        process.memory_info(),
        os.environ.get("SLURM_MEM_PER_NODE", ""),
    )
    if hasattr(process, "rlimit") and (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        left.append(max(0.0, address_space - memory.vms))
    if granted.isdigit() and int(granted):
        left.append(max(0.0, int(granted) * 2**20 / local_ranks - memory.rss))
    return min((one for one in left if one is not None), default=None)


def open_files_limit() -> int | None:
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return limit if limit > 0 else None


class _Mallinfo(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("used", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def memory_in_use() -> tuple[float, float]:
    """The resident bytes, and those that malloc has given out, which fall on a free even where the former do not."""
    resident, allocated = 0.0, 0.0
    with suppress(psutil.Error, OSError):
        resident = psutil.Process().memory_info().rss
    if sys.platform == "linux" and (mallinfo := getattr(ctypes.PyDLL(None), "mallinfo2", None)):
        mallinfo.restype = _Mallinfo
        counts = mallinfo()
        allocated = counts.mapped + counts.used
    return resident, allocated


def worker_limit(workers: int, batch_bytes: float, prefetch: int, worker_bytes: float, local_ranks: int) -> int | None:
    """How many workers stay within this rank's share of half the free memory and shared memory."""
    memory = free_memory()
    if memory is None:
        return None
    queued = prefetch * batch_bytes
    more = memory / 2 / local_ranks / (max(worker_bytes, _WORKER_BYTES) + queued)
    if queued and os.path.isdir(SHARED_MEMORY):
        more = min(more, (shutil.disk_usage(SHARED_MEMORY).free / 2 / local_ranks - batch_bytes) / queued)
    return workers + max(0, int(more))


def _cgroups(controller: str) -> list[Path]:
    """This process's cgroup folder and those above it, for version 2 and version 1."""
    groups = []
    for line in _text(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            groups += [CGROUPS / (controller if controllers else "") / part for part in (own, *own.parents)]
    return groups


def _numbers(*files: Path) -> list[float]:
    """All the numbers in these files, or none if one is missing or says "max"."""
    words = [_text(file).split() for file in files]
    if not all(words) or words[0][0] == "max":
        return []
    return [float(word) for line in words for word in line]


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
