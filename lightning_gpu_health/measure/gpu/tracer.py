"""Follows one step line by line, and notes at each line whether the device still has work.

Only the training thread may ask CUDA that, since a query from another thread would spoil a graph capture. So this is a
trace function, as a debugger's is, and no sampler. It asks, and records events; it never waits.
"""

from __future__ import annotations

import os
import re
import sys
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from time import perf_counter
from types import FrameType
from typing import Any, Sequence

import torch

from lightning_gpu_health.guard import attempt
from lightning_gpu_health.measure.lines.naming import Name
from lightning_gpu_health.measure.lines.sampler import LineSampler
from lightning_gpu_health.measure.lines.user_code import USER
from lightning_gpu_health.measure.phases import Category, PhaseClock
from lightning_gpu_health.quiet import Muffled
from lightning_gpu_health.record.places import Site

LOOP_HITS = 40  # a line that has run this often in a step is marked no more
_MOST_LOOP_EVENTS = 20_000  # in a step; then a looping function's lines are not followed at all
_MOST_EVENTS, _MOST_MARKS, _ANCHORS = 600, 4000, 3
_SILENT_WAITS = ("synchronize", "empty_cache")  # torch does not warn of these
_REORDER_FILTERS = ("simplefilter", "filterwarnings", "resetwarnings")
_COMPILING = ("compile_wrapper", "catch_errors")
_OURS = "lightning_gpu_health"
_NOBODYS: Name = (None, None, None, None)

_active: list[Tracer] = []


@dataclass
class Mark:
    """A moment, and what runs from then to the next one."""

    time: float
    category: Category
    name: Name
    is_idle: bool
    event: Any = None
    in_torch: bool = False
    in_loop: bool = False  # it stands for all the lines of a loop that are marked no more
    waits: bool = False  # it ends with a wait for the device


class Tracer:
    """`frames` are running already, and are followed too. A trace that met something unusual is not `is_whole`."""

    def __init__(self, clock: PhaseClock, lines: LineSampler, events: list[Any], frames: Sequence[FrameType]) -> None:
        self.marks: list[Mark] = []
        self.hits: Counter[tuple[str, int]] = Counter()
        self.on_device: set[tuple[str, int]] = set()  # the looping lines that name a tensor on the device
        self.is_whole, self.error = True, None
        self._clock, self._lines, self._events = clock, lines, events
        self._stream, self._region = torch.cuda.current_stream(), clock.region
        self._outer: list[tuple[Name, bool]] = []
        self._recorded = self._anchors = self._loop_events = 0
        self._frames, self._hearing = list(frames), ExitStack()
        self._muffled = Muffled("called a synchronizing CUDA operation|Synchronization debug mode", self._heard)

    def start(self) -> None:
        _active.append(self)
        self._hearing.enter_context(self._muffled)
        self._hearing.callback(torch.cuda.set_sync_debug_mode, 0)
        torch.cuda.set_sync_debug_mode(1)
        self._mark(_NOBODYS, is_boundary=True)
        for frame in self._frames if self.is_whole else ():
            frame.f_trace = self._on_line
        sys.settrace(self._on_call if self.is_whole else None)

    def stop(self, is_whole: bool = True) -> None:
        if self in _active:
            _active.remove(self)
            if sys.gettrace() == self._on_call:  # else a debugger has taken over
                sys.settrace(None)
            for frame in self._frames:
                if frame.f_trace == self._on_line:
                    frame.f_trace, frame.f_trace_lines = None, True
            self._frames, self.is_whole = [], self.is_whole and is_whole
            self._hearing.close()
            if self.is_whole:
                self._mark(_NOBODYS, is_boundary=True)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        package = self._lines.namer.user_code.package(code.co_filename)
        is_users = package == USER
        is_special = code.co_name in (*_SILENT_WAITS, *_REORDER_FILTERS, *_COMPILING)
        from_user = frame.f_back is not None and frame.f_back.f_trace == self._on_line and package != _OURS
        if is_users or is_special or from_user or self._clock.region is not self._region:
            return self._safely(self._see_call, frame, is_users, from_user)
        return None

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        if event == "line":
            self._safely(self._see_line, frame)
        return self._on_return(frame, event, argument)

    def _on_return(self, frame: FrameType, event: str, argument: object) -> Any:
        if event == "return" and self._outer:
            self._safely(self._mark, *self._outer.pop())
        return frame.f_trace

    def _after_reordering(self, frame: FrameType, event: str, argument: object) -> Any:
        if event == "return" and torch.cuda.get_sync_debug_mode():
            self._safely(self._muffled.go_first)
        return frame.f_trace

    def _safely(self, method: Any, *args: object) -> Any:
        """An error in a trace function would be raised in the user's code."""
        try:
            result, error = attempt(lambda: method(*args)) if self in _active else (None, None)
        except BaseException:  # a signal's: Python now drops the trace function, and the user's code may go on
            self.stop(is_whole=False)
            raise
        if error is not None:
            self.error = error  # type: ignore[assignment]
            attempt(lambda: self.stop(is_whole=False))
        return result

    def _see_call(self, frame: FrameType, is_users: bool, from_user: bool) -> Any:
        code, last, region = frame.f_code, self.marks[-1], self._clock.region
        if code.co_name in _COMPILING or region.excused != self._region.excused:
            return self.stop(is_whole=False)
        if code.co_name in _REORDER_FILTERS and frame.f_globals.get("__name__") in ("warnings", "_py_warnings"):
            frame.f_trace_lines = False
            return self._after_reordering
        if not self._muffled.is_first:
            self._hearing.close()  # or torch's warning could be shown, or raised
        if region is not self._region:
            self._region = region
            self._mark(last.name, last.in_torch, is_boundary=True)
        in_torch = self._lines.namer.user_code.package(code.co_filename) == "torch"
        waits = in_torch and code.co_name in _SILENT_WAITS
        if not (is_users or waits or from_user):
            return None
        caller = frame.f_back or frame
        site = (code.co_filename, -code.co_firstlineno) if is_users else (caller.f_code.co_filename, -caller.f_lineno)
        self.hits[site] += 1
        if self.hits[site] > LOOP_HITS:
            return None
        self._outer.append((last.name, last.in_torch))
        if is_users:
            return self._on_line
        name = self._lines.namer.name([(code, None), (caller.f_code, caller.f_lineno)]) if from_user else last.name
        self._mark(name, in_torch)
        self.marks[-1].waits, frame.f_trace_lines = waits, False
        return self._on_return

    def _see_line(self, frame: FrameType) -> None:
        code = frame.f_code
        line = code.co_filename, frame.f_lineno
        hits = self.hits[line] = self.hits[line] + 1
        if hits == LOOP_HITS and _names_device_tensor(frame, self._lines.profile.text(*line)):
            self.on_device.add(line)
        if hits > LOOP_HITS:
            self._loop_events += 1
            frame.f_trace_lines = self._loop_events < _MOST_LOOP_EVENTS
        if hits <= LOOP_HITS or not self.marks[-1].in_loop:
            self._mark((*line, getattr(code, "co_qualname", code.co_name), None))
            self.marks[-1].in_loop = hits > LOOP_HITS

    def _mark(self, name: Name, in_torch: bool = False, is_boundary: bool = False) -> None:
        stream = self._stream
        if torch._C._cuda_getCurrentRawStream(stream.device_index) != stream.cuda_stream or (
            stream.cuda_stream and torch.cuda.is_current_stream_capturing()
        ):
            self.stop(is_whole=False)
        elif len(self.marks) < _MOST_MARKS or is_boundary:
            mark = Mark(0.0, self._clock.region.category, name, stream.query(), in_torch=in_torch)
            self._anchors += mark.is_idle  # the event of an idle device ties its clock to the host's
            if self._anchors <= _ANCHORS if mark.is_idle else is_boundary or self._recorded < _MOST_EVENTS:
                if self._recorded == len(self._events):
                    self._events.append(torch.cuda.Event(enable_timing=True))
                mark.event, self._recorded = self._events[self._recorded], self._recorded + 1
                mark.event.record(stream)
            mark.time = perf_counter()
            self.marks.append(mark)

    def _heard(self) -> None:
        """torch warns as the wait ends, so the device is idle now. This may be autograd's thread."""
        if self.marks and len(self.marks) < _MOST_MARKS:
            last = self.marks[-1]
            last.waits = True
            self.marks.append(Mark(perf_counter(), last.category, last.name, True, None, last.in_torch, last.in_loop))


def site_of(mark: Mark, part: str = "") -> Site:
    return Site(mark.category.phase, part, *mark.name)


def _names_device_tensor(frame: FrameType, text: str) -> bool:
    variables = frame.f_locals
    own = getattr(variables.get("self"), "__dict__", {})
    spaces = (variables, own, own.get("_buffers", {}), own.get("_parameters", {}))
    values = [space.get(name) for name in re.findall(r"\w+", text) for space in spaces]
    values += [value[0] for value in values if type(value) in (list, tuple) and value]
    return any(isinstance(value, torch.Tensor) and value.is_cuda for value in values)


def _leave_in_child() -> None:
    """CUDA must not be asked in a fork."""
    if _active:
        _active.clear()
        sys.settrace(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_in_child)
