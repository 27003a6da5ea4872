"""The device's clock: spans between events on the training stream, read later and without waiting."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any, Callable, Optional, Protocol, Tuple

from lightning_gpu_health.measure.phases import CAST, COPY, OTHER, OWN, QUEUED_WORK, STEP, Category, Region
from lightning_gpu_health.measure.window_builder import WindowBuilder

PROBE = "cuda_events"
POOL_SIZE = 1024

_LOOP_CODE = (OTHER, OWN, CAST)  # between the fetch and the step, these queue nothing
_SHORT_GAP = 0.0003  # seconds
_STEPS_PER_READ = 16  # reading many events in one go costs far less for each
_UNKNOWN_SPAN = 2.5  # seconds allowed for a span before any has been measured

Batch = Tuple[Optional[float], int]  # samples, elements


class Stream(Protocol):
    """The little that we need of a device's queue."""

    def record(self, used: Any) -> Any:
        """Queue an event, reusing `used` unless it is None."""

    def is_done(self, event: Any) -> bool: ...

    def seconds_between(self, first: Any, second: Any) -> float: ...

    def is_capturing(self) -> bool: ...

    def wait_for(self, event: Any) -> None: ...

    def close(self) -> None:
        """Let go of all events."""


@dataclass
class _Span:
    """The time up to `event`. It is all `category`'s, or else shared among the regions in `trail`."""

    category: Category | None
    trail: list[tuple[Category, float]] = field(default_factory=list)
    event: Any = None
    ends_step: list[Batch] = field(default_factory=list)
    skipped_steps: int = 0
    skipped_samples: float | None = 0.0
    blind: bool = False

    def is_short_gap(self) -> bool:
        """Whether only a moment of the loop's own code has run since the last event."""
        if self.category is not None or self.blind or any(category not in _LOOP_CODE for category, _ in self.trail):
            return False
        return sum(seconds for _, seconds in self.trail) < _SHORT_GAP


class DeviceClock:
    """Follows the host's clock from region to region, and fills the builder once the device has got there too."""

    def __init__(self, stream: Stream, builder: WindowBuilder, guarded: Callable[..., Any]) -> None:
        self._stream = stream
        self._builder = builder
        self._guarded = guarded
        self._free: list[Any] = []
        self._pending: deque[_Span] = deque()
        self._open = _Span(None)
        self._origin = stream.record(None)
        self._following = True
        self._settled_spans, self._settled_seconds = 0, 0.0
        self._unread_steps = 0
        self.failed = False

    def follow(self, left: Region, entered: Region, elapsed: float) -> None:
        if not self._following:
            self._builder.spent[left.category] += elapsed
            return
        span = self._open
        if span.blind or (span.trail and span.trail[-1][0] is left.category):
            span.trail[-1] = (span.trail[-1][0], span.trail[-1][1] + elapsed)
        else:
            span.trail.append((left.category, elapsed))
        if left.span is entered.span:
            return
        if entered.span in (COPY, STEP) and span.is_short_gap():  # not worth an event: it joins what follows
            span.category = entered.span
        elif not self._guarded(self._close_span, entered.span):
            self._give_up()

    def queued_seconds(self) -> float:
        """About how long the device may need for what it has been given. It makes no call into CUDA."""
        usual = self._settled_seconds / self._settled_spans if self._settled_spans else _UNKNOWN_SPAN
        return len(self._pending) * usual

    def end_step(self, samples: float | None, elements: int) -> None:
        span = self._open
        if span.blind:
            span.skipped_steps += 1
            known = samples is not None and span.skipped_samples is not None
            span.skipped_samples = (samples or 0) + (span.skipped_samples or 0) if known else None
        elif self._pending:
            self._pending[-1].ends_step.append((samples, elements))
        else:
            self._builder.end_step(samples, elements)
        self._unread_steps += 1
        if self._unread_steps >= _STEPS_PER_READ:
            self.catch_up()

    def catch_up(self) -> None:
        """Settle the steps that the device has finished."""
        self._unread_steps = 0
        if self._following and not self._guarded(self._read, False):
            self._give_up()

    def finish(self, wait: bool) -> None:
        """Settle every span. After an error the device may never answer, so the host's times stand in."""
        if self._following:
            if wait:
                self._guarded(self._drain)
            self._guarded(self._read, True)
            self._settle_by_host()

    def _drain(self) -> None:
        self._close_span(None, is_last=True)
        if self._pending:
            self._stream.wait_for(self._pending[-1].event)

    def _close_span(self, next_category: Category | None, is_last: bool = False) -> bool:
        span = self._open
        if self._stream.is_capturing():
            return True
        if len(self._pending) >= POOL_SIZE - 1:
            self._read(True)
        if len(self._pending) >= POOL_SIZE - 1 and not is_last:
            span.blind = True
            return True
        span.event = self._stream.record(self._free.pop() if self._free else None)
        self._pending.append(span)
        self._open = _Span(next_category)
        return True

    def _read(self, everything: bool) -> bool:
        """Settle finished spans, in whole steps unless told otherwise, so that a window never holds half of one."""
        if self._stream.is_capturing():
            return True
        ready = 0
        for index, span in enumerate(self._pending, 1):
            if everything or span.ends_step or span.skipped_steps:
                if not self._stream.is_done(span.event):
                    break
                ready = index
        for _ in range(ready):
            event = self._pending[0].event
            seconds = self._stream.seconds_between(self._origin, event)
            if seconds >= 0:  # else training has moved to a stream that is ahead of the last
                self._origin, event = event, self._origin
            self._free.append(event)
            self._settle(self._pending.popleft(), max(0.0, seconds))
        return True

    def _settle(self, span: _Span, seconds: float) -> None:
        spent = self._builder.spent
        self._settled_spans, self._settled_seconds = self._settled_spans + 1, self._settled_seconds + seconds
        if span.blind:  # the host was a whole pool ahead, so the device had steps to work on
            spent[STEP] += seconds
            self._builder.skip_steps(span.skipped_steps, span.skipped_samples)
        elif span.category is not None:
            spent[span.category] += seconds
        else:
            # The device finished earlier work first, so it sat through only the end of what the host did here.
            for category, host_seconds in reversed(span.trail):
                share = min(seconds, host_seconds)
                spent[category] += share
                seconds -= share
            spent[QUEUED_WORK] += seconds
        for batch in span.ends_step:
            self._builder.end_step(*batch)

    def _give_up(self) -> None:
        self.failed = True
        self._settle_by_host()

    def _settle_by_host(self) -> None:
        self._following = False
        for span in (*self._pending, self._open):
            self._settle(span, sum(seconds for _, seconds in span.trail))
        self._pending.clear()
        self._open = _Span(None)
        # Left to the collector, the events could be destroyed in a forked worker, where that aborts the process.
        self._free.clear()
        self._origin = None
        self._stream.close()
