"""Reads another thread's stack."""

from __future__ import annotations

import gc
import sys
from itertools import accumulate, chain, compress, repeat, starmap, takewhile, tee
from operator import attrgetter, methodcaller
from types import CodeType
from typing import Any, Callable, List, Optional, Tuple

Stack = List[Tuple[CodeType, Optional[int]]]  # with line numbers, the innermost first

_MOST_FRAMES = 200
_ONCE = ((),)
_CODE_AND_LINE = attrgetter("f_code", "f_lineno")


def stack_of(thread: int) -> Stack:
    return stack_after(thread)[1]


def stack_after(thread: int, *calls: Callable[[], Any]) -> tuple[list[Any], Stack]:
    """The results of some built-in calls, and the stack straight after them. No frame is kept, and no local is read.

    All of it is one chain of built-in iterators, which runs without a thread switch. That matters twice. If the first
    call sleeps, the stack is that of the moment of waking, and not of some later one when the thread happens to pause.
    And the collector must be paused for the walk, which no other thread and no fork may notice: reading a frame
    allocates, and on Python 3.11 a collection just then can let the other thread pop the frame and crash the process.
    """
    was_on, restarts = tee(starmap(gc.isenabled, _ONCE))
    top = map(methodcaller("get", thread), starmap(sys._current_frames, _ONCE))
    steps: Any = chain(top, repeat("f_back", _MOST_FRAMES))
    walk = map(_CODE_AND_LINE, takewhile(bool, accumulate(steps, getattr)))
    paused = chain(was_on, starmap(gc.disable, _ONCE), walk, starmap(gc.enable, compress(_ONCE, restarts)))
    found: list[Any] = list(chain(map(methodcaller("__call__"), calls), paused))
    return found[: len(calls)], found[len(calls) + 2 : -1 if found[len(calls)] else None]
