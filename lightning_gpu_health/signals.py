"""Python runs a signal's handler wherever the main thread happens to be, so its error may surface inside our code."""

from __future__ import annotations

import signal
import threading
import traceback
from contextlib import contextmanager, nullcontext, suppress
from types import FrameType
from typing import Iterator


def is_from_a_handler(error: BaseException) -> bool:
    """Such as torch's report of a dead worker, or the user's timeout. Those are not ours to catch."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = (one for it in filter(callable, handlers) for one in (it, getattr(it, "func", None), type(it).__call__))
    codes = {getattr(function, "__code__", None) for function in functions}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


@contextmanager
def worker_deaths_postponed(has_failed: bool) -> Iterator[None]:
    """Lets a report be finished before torch raises a worker's death. A run that has failed keeps its first error."""
    can_postpone = hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGCHLD) if can_postpone else None
    if not callable(handler):
        yield
        return
    heard: list[FrameType | None] = []
    signal.signal(signal.SIGCHLD, lambda number, frame: heard.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, handler)
    with suppress(RuntimeError) if has_failed else nullcontext():
        if heard:
            handler(signal.SIGCHLD, heard[0])
