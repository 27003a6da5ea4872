"""Traces a step now and then, and works out from its marks where the device was idle and where the host waited."""

from __future__ import annotations

import sys
from collections import defaultdict
from statistics import median, mode
from typing import Any

import torch

from lightning_gpu_health.guard import Unavailable
from lightning_gpu_health.measure import phases
from lightning_gpu_health.measure.compiler import has_compiled
from lightning_gpu_health.measure.gpu.trace_schedule import TraceSchedule
from lightning_gpu_health.measure.gpu.tracer import LOOP_HITS, Mark, Tracer, site_of
from lightning_gpu_health.measure.probe import Context, Probe
from lightning_gpu_health.record import keys
from lightning_gpu_health.record.observed import StepTrace
from lightning_gpu_health.record.places import Profile, Site
from lightning_gpu_health.record.timeline import WARMUP_STEPS
from lightning_gpu_health.record.window import Window

_KEPT = 24  # traces of each kind
_CAUGHT_UP = 0.00015  # seconds; a device that is this close behind the host has nothing queued
_BRIEF_WAIT = 0.0005  # is the round trip to an idle device
_WORKING = (phases.STEP, phases.BACKWARD, phases.OPTIMIZER, phases.VALIDATION_STEP)
_PARTS = {phases.BACKWARD: "backward", phases.OPTIMIZER: "the optimizer"}


class StepTraceProbe(Probe):
    """A trace runs from the end of one fetch to the start of the next."""

    @classmethod
    def name_in(cls, context: Context) -> str | None:
        return "step traces" if context.device.cuda_device is not None and context.lines.is_on else None

    def __init__(self, context: Context) -> None:
        ranks = torch.distributed
        if ranks.is_available() and ranks.is_initialized() and "gloo" in str(ranks.get_backend()):
            raise Unavailable("Gloo's own threads wait for the device, and torch would print a warning for each")
        self.context = context
        self._schedules = {"step": TraceSchedule(WARMUP_STEPS + 2), "validation": TraceSchedule(3)}
        self._kind, self._validated = "step", 0
        self._began: float | None = None  # of the batch under way
        self._seconds: dict[str, float | None] = dict.fromkeys(self._schedules)  # of each kind's last batch
        self._tracer: Tracer | None = None  # until its events have been read
        self._traced = "step", 0  # its kind and its period
        self._events: list[Any] = []

    def begin_fetch(self, phase: str) -> None:
        kind = "validation" if phase == "validation" else "step"
        if self._began is not None and kind == self._kind:
            self._seconds[kind] = self.context.clock.since - self._began
        if self._tracer is not None:
            self._tracer.stop()
            self._read(self._tracer)
        self._kind = kind

    def end_fetch(self) -> None:
        kind, context = self._kind, self.context
        schedule, self._began = self._schedules[kind], context.clock.now()
        schedule.begin_batch(self._seconds[kind])
        self._seconds[kind] = None
        self._validated += kind == "validation"
        if self._tracer is not None or not schedule.takes_batch():
            return
        if has_compiled():
            raise Unavailable("a trace function must not run inside code from torch.compile")
        if sys.gettrace() is None and not torch.cuda.get_sync_debug_mode():  # else the user is debugging
            self._traced = kind, schedule.period if schedule.is_periodic else 0
            self._tracer = Tracer(context.clock, context.lines, self._events, context.loop.frames())
            self._tracer.start()

    def fill(self, window: Window) -> None:
        window.add(keys.VALIDATION_BATCHES, self._validated or None)
        self._validated = 0

    def end_epoch(self) -> None:
        self._began = None
        if self._tracer is not None:
            self._tracer.stop(is_whole=False)

    def stop(self) -> None:
        self.end_epoch()
        self._tracer = None
        self._events.clear()

    def _read(self, tracer: Tracer) -> None:
        if tracer.error is not None:
            self._tracer = None
            raise tracer.error
        events = [mark.event for mark in tracer.marks if mark.event is not None]
        if tracer.is_whole and (torch.cuda.is_current_stream_capturing() or not events[-1].query()):
            return
        self._tracer, record = None, self.context.record
        trace = _analyse(tracer, *self._traced, record.profile) if tracer.is_whole else None
        if trace and (trace.busy or trace.idle):
            alike = [one for one in record.traces if (one.kind, one.period > 0) == (trace.kind, trace.period > 0)]
            oldest = alike[0] if len(alike) >= _KEPT else None
            record.traces = [*(one for one in record.traces if one is not oldest), trace]


def _analyse(tracer: Tracer, kind: str, period: int, profile: Profile) -> StepTrace:
    marks, reached = tracer.marks, _device_times(tracer.marks)
    idle: defaultdict[Site, float] = defaultdict(float)
    waits: defaultdict[Site, float] = defaultdict(float)
    in_loops: defaultdict[Site, float] = defaultdict(float)
    exposed: defaultdict[Site | None, float] = defaultdict(float)
    reader, last_wait = _reader_in_a_loop(tracer), None
    for mark, following, began, ended in zip(marks, marks[1:], reached, reached[1:]):
        seconds = following.time - mark.time
        if began is None or ended is None or ended - following.time > _CAUGHT_UP:
            continue
        copies = "non_blocking" in profile.text(*mark.name[:2])  # from pageable memory it waits, with no warning
        if reader and mark.in_loop and mark.waits:  # the device idles, and these round trips are why
            last_wait = reader
            waits[reader] += seconds
            exposed[reader] += seconds
            in_loops[_idle_site(mark, tracer)] += seconds * (mark.is_idle and mark.category in _WORKING)
        elif (mark.waits or (copies and not mark.is_idle)) and (seconds > _BRIEF_WAIT or not mark.is_idle):
            last_wait = _waiting_site(mark, tracer, profile)
            waits[last_wait] += seconds
        elif mark.category in _WORKING:
            site = _idle_site(mark, tracer, has_launched=mark.is_idle and not following.is_idle)
            (in_loops if mark.in_loop else idle)[site] += max(0.0, following.time - began)
            exposed[last_wait] += max(0.0, following.time - began)
    exposed[last_wait] += exposed.pop(None, 0.0) if last_wait else 0.0  # the wait that ended the batch before
    _share_out(in_loops, idle, tracer)
    known = [(mark, moment) for mark, moment in zip(marks, reached) if moment is not None]
    span = sum(end - start for (mark, start), (_, end) in zip(known, known[1:]) if mark.category in _WORKING)
    loops = frozenset(f"{file}:{line}" for (file, line), hits in tracer.hits.items() if hits > LOOP_HITS)
    busy, after_waits = max(0.0, span - sum(idle.values())), {site: time for site, time in exposed.items() if site}
    return StepTrace(kind, period, busy, dict(idle), dict(waits), after_waits, loops)


def _reader_in_a_loop(tracer: Tracer) -> Site | None:
    """The line that reads from the device in each round of a long loop, if its first rounds had little to wait for."""
    first = [
        (site_of(mark), following.time - mark.time)
        for mark, following in zip(tracer.marks, tracer.marks[1:])
        if mark.waits and not mark.in_loop and _is_repeated(mark, tracer)
    ]
    is_brief = first and median(seconds for _, seconds in first) <= _BRIEF_WAIT
    return mode(site for site, _ in first) if is_brief else None


def _is_repeated(mark: Mark, tracer: Tracer) -> bool:
    return tracer.hits[mark.name[0] or "", mark.name[1] or 0] > LOOP_HITS


def _device_times(marks: list[Mark]) -> list[float | None]:
    """When the device got to each mark, by the host's clock. If it was never idle, we know only that it lagged."""
    timed = [mark for mark in marks if mark.event is not None]
    since_first = {id(mark): timed[0].event.elapsed_time(mark.event) / 1000 for mark in timed}
    lags = [since_first[id(mark)] - mark.time for mark in timed]
    # The largest, since the host may have been held up between an event and its reading of the time.
    offset = max((lag for mark, lag in zip(timed, lags) if mark.is_idle), default=min(lags) - 1.0)
    return [
        mark.time if mark.is_idle else max(mark.time, since_first[id(mark)] - offset) if mark.event else None
        for mark in marks
    ]


def _idle_site(mark: Mark, tracer: Tracer, has_launched: bool = False) -> Site:
    launches = has_launched or mark.in_torch or mark.waits or mark.name[:2] in tracer.on_device
    if mark.name[0]:
        return site_of(mark, "launches" if launches else "host_work")
    part = _PARTS.get(mark.category)
    return site_of(mark, "launches" if launches or part else "host_work")._replace(call=part or "Lightning")


def _waiting_site(mark: Mark, tracer: Tracer, profile: Profile) -> Site:
    """Lightning's loop, or its progress bar, waits for what a line of the user's has asked to be shown."""
    site, is_bar = site_of(mark), "ProgressBar" in mark.category.part
    if site.file is None and (is_bar or mark.category is phases.OTHER):
        shown = (one for one in tracer.marks if "prog_bar" in profile.text(*one.name[:2]).replace("prog_bar=False", ""))
        if (asking := next(shown, None)) or is_bar:
            return site_of(asking or mark)._replace(call="the progress bar")
    return site if site.file else site._replace(call=mark.category.part.partition(":")[2] or "Lightning")


def _share_out(in_loops: dict[Site, float], idle: defaultdict[Site, float], tracer: Tracer) -> None:
    """The rest of a loop goes to its lines, by what each usually took in the first rounds."""
    rounds: defaultdict[Site, list[float]] = defaultdict(list)
    for mark, following in zip(tracer.marks, tracer.marks[1:]):
        if not mark.in_loop and _is_repeated(mark, tracer):
            rounds[_idle_site(mark, tracer)].append(following.time - mark.time)
    usual = {site: median(times) * len(times) for site, times in rounds.items() if len(times) > 1}
    for site, seconds in in_loops.items():
        lines = {one: time for one, time in usual.items() if one.file == site.file and time > 0} or {site: 1.0}
        for one, time in lines.items():
            idle[one] += seconds * time / sum(lines.values())
