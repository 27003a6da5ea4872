"""Rules about what runs out: the host's memory, shared memory and file handles, and the crash that follows."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import Any, Iterator

from lightning_gpu_health.judge import thresholds
from lightning_gpu_health.judge.costs import Evidence
from lightning_gpu_health.judge.leaks import graph_leak, tensor_growth
from lightning_gpu_health.judge.rule import probe, rule
from lightning_gpu_health.record import keys, units
from lightning_gpu_health.record.finding import Finding
from lightning_gpu_health.record.observed import Pile, Record, Store
from lightning_gpu_health.record.trend import Trend, main_memory, rise, trend

_HOLDERS = {"figures": "pyplot", "lru_cache": "'s cache$", "hooks": r"\._(for|back)ward\w*_hooks$"}
_FIXES = {
    "kept": "empty it once it has been used, or keep only the latest in a deque(maxlen=...); "
    "copy any slice that you keep, since it holds on to its whole array",
    "lru_cache": "give the cache a maxsize that fits into memory, or drop it",
    "hooks": "register the hook once, in __init__, or remove() its handle after each use",
    "cache": "stop caching here, cap the cache (functools.lru_cache), or cache to disk",
    "figures": "call plt.close(figure) once each figure is saved or logged",
    "cycles": "break the reference cycle among the objects that each step makes, or call gc.collect() now and then",
    "copy_on_write": "store it in one NumPy array, tensor or Arrow table, which workers can read without copying",
    "unknown": "see whether gc.collect() frees it, as it does reference cycles; else find what each step leaves "
    "behind, with tracemalloc, or with memray for an extension's memory",
}


@rule(probe("resources"), about_speed=False, is_fatal=True)
def host_memory_growth(evidence: Evidence) -> Iterator[Finding]:
    """It tells the evidence if workers would add to the growth, so it runs before the rules about loading."""
    for found in (_in_main(evidence), _in_workers(evidence)):
        if found is not None:
            holder, is_serious = str(found.evidence["holder"]), found.is_warning or found.evidence.get("would_run_out")
            is_cache = holder.endswith("'s cache") and evidence.environment.loader.cache
            in_loading = holder.startswith("dataset") or is_cache or found.evidence["process"] == "workers"
            evidence.loading_grows |= bool(is_serious and in_loading)
            yield found


def _in_main(evidence: Evidence) -> Finding | None:
    record, growing = evidence.record, main_memory(evidence.windows)
    if record.garbage_bytes >= thresholds.WASTED_BYTES:
        growing = growing or rise(evidence.windows, keys.MAIN_MEMORY_MB, 1e6)
        summary = f"one collection freed {units.size(record.garbage_bytes)}"
        return _growth("main", "cycles", None, growing, True, summary, "garbage piles up between the collector's runs")
    if growing is None or growing.grown < thresholds.NOTABLE_GROWTH:
        return None
    leaks = (found for leak in (graph_leak, tensor_growth) for found in leak.find(evidence) if found.is_warning)
    if any((found.evidence["bytes_per_step"] or 0) >= growing.rate / 3 for found in leaks):
        return None
    return _kept("main", record.pile, growing, record)


def _in_workers(evidence: Evidence) -> Finding | None:
    record, workers = evidence.record, evidence.record.workers.final or 0
    growing, copied = trend(evidence.windows, keys.WORKER_GROWN_MB, 1e6), record.copied
    if growing and growing.grown >= thresholds.NOTABLE_GROWTH:
        return _kept("workers", record.worker_pile, growing, record)
    copying = rise(record.timeline.windows, keys.WORKER_COPIED_MB, 1e6)
    if copied is None or copying is None or min(copying.grown, copied.size * workers) < thresholds.WASTED_BYTES:
        return None
    summary = f"{units.count(workers, 'worker')} have copied {units.size(copying.grown)} by reading its Python objects"
    return _growth("workers", "copy_on_write", copied, copying, True, summary, f"each worker copies {copied.holder}")


def _kept(process: str, pile: Pile | None, growing: Trend, record: Record) -> Finding | None:
    left, ahead = record.limits.memory_left, _steps_ahead(record, pile, restarts=process == "workers")
    steps_left = None if left is None else left / growing.rate
    # Without a holder, early growth may be an allocator's warm-up.
    is_sure = pile is not None or growing.grown >= min(thresholds.WASTED_BYTES, (left or 0) / 3)
    levels_off = not (pile and pile.store.always_adds) and growing.to_come < (left or 0) / 2
    has_crashed = bool(record.crash and record.crash.resource == "host_memory")
    is_fatal = has_crashed or (is_sure and not levels_off and steps_left is not None and steps_left <= ahead)
    warns = is_fatal and (record.status != "running" or (steps_left or 0) <= _sure_steps(record, pile, growing))
    if not is_fatal and (growing.grown < thresholds.WASTED_BYTES or not ahead):
        return None
    summary = f"{units.size(growing.grown)} so far, growing by {units.size(growing.rate)} a step"
    if levels_off:
        summary += ", and slowing"
    elif steps_left is not None and not record.crash:
        summary += f"; memory lasts about {units.rough(steps_left)} more steps"
    where = "" if process == "main" else " in the loader's workers"
    message = f"{pile.holder} keeps growing{where}" if pile else f"host memory keeps growing{where}"
    found = _growth(process, "kept" if pile else "unknown", pile, growing, warns, summary, message)
    found.evidence["would_run_out"] = is_fatal
    found.evidence["steps_until_out_of_memory"] = None if steps_left is None else int(steps_left)
    return found


def _steps_ahead(record: Record, pile: Pile | None, restarts: bool = False) -> float:
    """For how long it can go on growing: to the end of the planned run or of one whole epoch, or until it is full."""
    in_epoch = max(0, (record.epoch_steps or 0) - record.steps)
    if pile and pile.steps_to_fill is not None:
        return pile.steps_to_fill
    if pile and pile.store.bounded:
        return 0
    restarts &= not record.environment.loader.persistent_workers
    is_cache = pile and pile.in_data_set and not pile.store.always_adds
    if record.epoch_steps and (restarts or is_cache or (pile and pile.store.released)):
        return in_epoch
    if pile and pile.store.line and not pile.store.always_adds:  # it may stop of itself, so only the near future counts
        return min(thresholds.NEAR_FUTURE * record.steps, (record.planned_steps or math.inf) - record.steps)
    if record.planned_steps is None:  # it may go on for as long again, and then some
        return max(in_epoch, 10 * record.steps * (record.status == "running"))
    return max(in_epoch, record.planned_steps - record.steps)


def _sure_steps(record: Record, pile: Pile | None, growing: Trend) -> float:
    """For how long it is all but sure to go on growing. A warning during the run cannot be taken back."""
    store, epoch = pile.store if pile else Store(), record.epoch_steps or math.inf
    if growing.grown / growing.rate >= thresholds.OUTLIVED_EPOCHS * epoch:
        return math.inf
    if store.lasts_an_epoch and store.is_certain:
        return math.inf
    return max(thresholds.NEAR_FUTURE * record.steps, epoch - record.steps if store.lasts_an_epoch else 0)


def _growth(
    process: str, cause: str, pile: Pile | None, growing: Trend | None, warns: bool, summary: str, message: str
) -> Finding:
    evidence = {
        "summary": summary,
        "process": process,
        "cause": cause,
        "holder": pile and pile.holder,
        "file": pile and pile.store.file,
        "line": pile and pile.store.line,
        "bytes_per_step": growing and round(growing.rate),
    }
    fix = _FIXES[_kind(pile) if pile and cause == "kept" else cause]
    return Finding("host_memory_growth", "warning" if warns else "note", message, fix, evidence=evidence)


def _kind(pile: Pile) -> str:
    by_name = (kind for kind, sign in _HOLDERS.items() if re.search(sign, pile.holder))
    return next(by_name, "cache" if pile.in_data_set and not pile.store.always_adds else "kept")


@rule(probe("resources"), about_speed=False, is_fatal=True)
def resource_low(evidence: Evidence) -> Iterator[Finding]:
    record, limits, windows = evidence.record, evidence.record.limits, evidence.record.timeline.windows
    growths = sorted(record.growths, key=lambda growth: not growth.growing)
    kept = next((Pile(one.holder, one.shared_store, False) for one in growths if one.holder and one.shared_store), None)
    line: dict[str, Any] = {"holder": kept.holder, "file": kept.store.file, "line": kept.store.line} if kept else {}
    ahead = _steps_ahead(record, kept)
    clone = f"clone() what {kept.holder if kept else 'your code'} keeps of a batch, since a tensor from a worker holds "
    files, shared = trend(windows[1:], keys.OPEN_FILES), trend(windows[1:], keys.SHARED_MEMORY_MB, 1e6)
    if files and limits.open_files and _runs_out(files, limits.open_files, ahead, thresholds.NOTABLE_FILES, record):
        fix = "close the files that each step opens, or raise the limit with ulimit -n"
        if record.workers.final:
            fix = f"{clone}a handle; or {_CRASHES['open_files'][1]}"
        summary = (
            f"{files.now:,.0f} of {limits.open_files:,} are open, and {units.number(files.rate)} more with each step"
        )
        found = _low("open_files", "file handles", files.now, limits.open_files, summary, fix, line)
        # Without a holder, these may be a data set's shards, of which there are only so many.
        is_sure = kept or record.crash or files.now >= thresholds.OPEN_FILES_SHARE * limits.open_files
        yield found if is_sure else replace(found, severity="note", message="open files are adding up")
    size = limits.shared_memory
    if size and limits.queued_bytes > thresholds.SHARED_MEMORY_SHARE * size:
        summary = f"workers x prefetch x batch is {units.size(limits.queued_bytes)}; /dev/shm has {units.size(size)}"
        yield _low("shared_memory", "shared memory", limits.queued_bytes, size, summary, _more_shared(record), {})
    elif size and shared and files and _runs_out(shared, size, ahead, size / 20, record):  # others use /dev/shm too
        summary = (
            f"{units.size(shared.now)} of {units.size(size)} is in use, and {units.size(shared.rate)} more each step"
        )
        yield _low("shared_memory", "shared memory", shared.now, size, summary, f"{clone}shared memory", line)


def _runs_out(growing: Trend, limit: float, ahead: float, notable: float, record: Record) -> bool:
    return growing.grown >= notable and (growing.now + growing.rate * ahead >= limit or record.crash is not None)


def _more_shared(record: Record) -> str:
    wanted = max(1, round(2 * record.limits.queued_bytes / 1e9 + 0.5))
    return f"start the container with --shm-size={wanted}g or --ipc=host, or lower num_workers or prefetch_factor"


def _low(resource: str, words: str, used: float, limit: float, summary: str, fix: str, line: dict[str, Any]) -> Finding:
    evidence = {"summary": summary, "name": resource, "resource": resource, "used": used, "limit": limit, **line}
    return Finding("resource_low", "warning", f"{words} will run out", fix, evidence=evidence)


@rule(probe("crash"), about_speed=False, is_live=False)
def crash(evidence: Evidence) -> Iterator[Finding]:
    record, found = evidence.record, evidence.record.crash
    if found is None:
        return
    rules = {"gpu_memory": (graph_leak, tensor_growth), "host_memory": (host_memory_growth, graph_leak, tensor_growth)}
    causes = [
        one for each in rules.get(found.resource, (resource_low,)) for one in each.find(evidence) if one.is_warning
    ]
    cause = next((one for one in causes if one.evidence.get("resource", found.resource) == found.resource), None)
    grew = bool(
        cause and (cause.code != "resource_low" or "holder" in cause.evidence or found.resource == "open_files")
    )
    on_gpu = (trend(evidence.windows, key, 1e6) for key in (keys.GPU_MEMORY_MB, keys.TORCH_MEMORY_MB))
    grew |= found.resource == "gpu_memory" and any(on_gpu)
    holder = cause and cause.evidence.get("holder")
    is_early = record.steps <= thresholds.GROWTH_STEPS
    summary = (
        "it had been growing" if grew else "it was too large from the start" if is_early else "it had not been growing"
    )
    summary += f", in {holder}" if holder else ""
    if found.held:
        summary += "; " + ", ".join(f"{_HELD[name]} {units.size(size)}" for name, size in found.held.items())
    (what, fix), who = _CRASHES[found.resource], "a loader worker" if found.in_worker else "the run"
    message = f"{who} ran out of {what} after {units.count(record.steps, 'step')}"
    if found.was_killed:
        message = (
            f"a loader worker was killed after {units.count(record.steps, 'step')}, as happens when memory runs out"
        )
    if found.held.get("reserved_unused", 0) > sum(found.held.values()) / 4:
        fix = f"set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, since much is reserved and unused; or {fix}"
    details = {"summary": summary, "resource": found.resource, "was_growing": grew, "holder": holder, **found.held}
    yield Finding("crash", "warning", message, f"see {cause.code}" if cause else fix, evidence=details)


_HELD = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer_state": "optimizer state",
    "rest": "activations and the rest",
    "reserved_unused": "reserved but unused",
}
_CRASHES = {
    "gpu_memory": ("GPU memory", "use a smaller batch with gradient accumulation, mixed precision or checkpointing"),
    "host_memory": ("host memory", "lower num_workers, prefetch_factor or the batch size, or give the job more memory"),
    "shared_memory": (
        "shared memory",
        "start the container with a larger --shm-size or --ipc=host, or lower num_workers",
    ),
    "open_files": (
        "file handles",
        'raise ulimit -n, or call torch.multiprocessing.set_sharing_strategy("file_system")',
    ),
}
