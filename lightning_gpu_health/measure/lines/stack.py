"""Reads another thread's stack."""

from __future__ import annotations

import gc
import sys
from itertools import accumulate, chain, compress, repeat, starmap, takewhile, tee
from operator import attrgetter, methodcaller
from types import CodeType
from typing import Any, List, Optional, Tuple

Stack = List[Tuple[CodeType, Optional[int]]]  # with line numbers, the innermost first

_MOST_FRAMES = 200
_ONCE = ((),)
_CODE_AND_LINE = attrgetter("f_code", "f_lineno")


def stack_of(thread: int) -> Stack:
    """No frame outlives the call, and no local is read.

    Reading a frame allocates. On Python 3.11 a collection at that moment can let the other thread pop the frame, and
    the interpreter crashes. So the collector is paused. The pause, the walk and the restart are one chain of built-in
    iterators, which runs without a thread switch: no other thread, and no fork, ever finds the collector off.
    """
    was_on, restarts = tee(starmap(gc.isenabled, _ONCE))
    top = map(methodcaller("get", thread), starmap(sys._current_frames, _ONCE))
    steps: Any = chain(top, repeat("f_back", _MOST_FRAMES))
    walk = map(_CODE_AND_LINE, takewhile(bool, accumulate(steps, getattr)))
    found: list[Any] = list(
        chain(was_on, starmap(gc.disable, _ONCE), walk, starmap(gc.enable, compress(_ONCE, restarts)))
    )
    return found[2 : -1 if found[0] else None]
