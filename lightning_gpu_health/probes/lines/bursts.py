"""When to take a sample, and how many seconds it stands for."""

from __future__ import annotations

import gc
import os
import random
import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from time import monotonic, sleep
from typing import Any, Callable, Iterator, NamedTuple, Protocol

from lightning_gpu_health.probes.lines.other_threads import OtherThreads
from lightning_gpu_health.probes.lines.scheduling import wake_on_time
from lightning_gpu_health.probes.lines.stack import Stack, stack_after
from lightning_gpu_health.support import machine
from lightning_gpu_health.support.cpu_clock import thread_time
from lightning_gpu_health.support.guard import attempt

BURST = 0.1  # seconds
_EAGER = 1.5  # seconds from the start for which one burst follows another; their share then falls
_EAGER_STEPS, _MOST_FOR_STEPS = 15, 0.25  # the same in steps, since one burst sees only a part of a long step
_LEAST_SHARE = 0.01
_BESIDE_THREADS = 0.25  # of the usual samples, while other threads need the GIL too
_SHORTEST_SAMPLE = 0.0005
_LATE = 0.00025  # seconds; the GIL was held, or we were not given a core
# Switch intervals. At the exact one, our wait for the GIL can spin, and on a shared core that keeps its holder from
# running. So after a burst that has cost us much CPU time, we take the gentle one, and return over ten bursts.
# With only one core, we never leave it.
_EXACT, _GENTLE, _RETURN = 5e-6, 25e-6, 0.85
_SPINS = 0.25  # of a burst's length

_borrowed: list[tuple[float, float]] = []  # the usual switch interval and ours, while we have changed it


class Sample(NamedTuple):
    """One look at a thread."""

    stack: Stack
    offset: int  # of the innermost frame's instruction
    noted: Any
    seconds: float  # that it stands for
    late_by: float  # seconds
    collections: int  # the full ones that have ended since the last sample of this burst

    @property
    def is_late(self) -> bool:
        return self.late_by > _LATE


class Sampled(Protocol):
    thread: int
    note: Callable[[], Any]  # a built-in, called at the very moment of each sample

    def steps(self) -> int: ...  # that have ended, if that is known
    def stops(self, seconds: float) -> bool: ...  # sleeps, and says whether to end
    def take(self, sample: Sample) -> None: ...
    def end_burst(self) -> None: ...


class Bursts:
    """Often at first, so that a short run is seen, and seldom later. `share` thins them for one of many workers."""

    def __init__(self, hertz: float, began: float | None = None, share: float = 1.0) -> None:
        self.began = monotonic() if began is None else began
        self._period, self._share = 1 / hertz, share
        self._jitter = random.Random()  # never the user's generator

    def run(self, sampled: Sampled) -> None:
        attempt(wake_on_time)
        interval = shortest = _EXACT if machine.bound_cores() > 1 else _GENTLE
        others, is_contended = OtherThreads(sampled.thread), False
        while True:
            last = monotonic()
            duty = self._share * share_of_time(last - self.began, sampled.steps())
            duty *= _BESIDE_THREADS if is_contended else 1.0
            gap = BURST * (1 / duty - 1) * self._jitter.uniform(0, 2)
            last += gap
            end = last + BURST
            if sampled.stops(gap):
                return
            pause: Callable[[], object] = int
            due, collected = last, gc.get_stats()[-1]["collections"]
            is_contended, cpu = bool(attempt(others.are_at_work)[0]), thread_time()
            with nullcontext() if is_contended else _switch_interval(interval):
                while last < end:
                    stack, (offset, now, noted, stats) = stack_after(
                        sampled.thread, pause, monotonic, sampled.note, gc.get_stats
                    )
                    if now - due > self._period:  # a collection that has let us in at a finalizer needs a moment to end
                        sleep(2 * _SHORTEST_SAMPLE)
                        stats = gc.get_stats()
                    # A call that holds the GIL yields one late sample, so each stands for the time since the last.
                    if now - last > _SHORTEST_SAMPLE:
                        seconds = (min(now, end) - last) / duty + max(0.0, now - end)
                        sampled.take(
                            Sample(stack, offset, noted, seconds, now - due, stats[-1]["collections"] - collected)
                        )
                        last, collected = now, stats[-1]["collections"]
                    if sampled.stops(0):
                        return
                    seconds = self._period * self._jitter.uniform(0.5, 1.5)
                    pause, due = partial(sleep, seconds), monotonic() + seconds
            interval = _GENTLE if thread_time() - cpu > _SPINS * BURST else max(shortest, _RETURN * interval)
            sampled.end_burst()


def share_of_time(seconds: float, steps: int) -> float:
    """How much of the time is sampled, this far into a run."""
    for_steps = min(_MOST_FOR_STEPS, _EAGER_STEPS / steps) if steps else 0.0
    return max(_LEAST_SHARE, for_steps, _EAGER / max(seconds, _EAGER))


@contextmanager
def _switch_interval(seconds: float) -> Iterator[None]:
    """At Python's usual 5 ms, we would get the GIL mostly when a call lets go of it, and miss plain Python code."""
    if _borrowed:  # another run in this process has it
        yield
        return
    _borrowed.append((sys.getswitchinterval(), seconds))
    sys.setswitchinterval(seconds)
    try:
        yield
    finally:
        _give_back()


def _give_back() -> None:
    for usual, ours in _borrowed:
        if abs(sys.getswitchinterval() - ours) < 1.5e-6:  # else the user has set their own
            sys.setswitchinterval(usual + 1e-9)  # it is cut to whole microseconds
    _borrowed.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_give_back)
