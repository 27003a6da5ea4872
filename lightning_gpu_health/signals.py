"""Python runs a signal's handler wherever the main thread happens to be, so its error may surface inside our code."""

from __future__ import annotations

import inspect
import signal
import threading
import traceback
from contextlib import contextmanager, nullcontext, suppress
from types import FrameType
from typing import Iterator


def is_from_a_handler(error: BaseException) -> bool:
    """Such as torch's report of a dead worker, or the user's timeout. Those are not ours to catch.

    A handler is known by its arguments: a number, and the very frame that it has interrupted.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for interrupted, called in zip(frames, frames[1:]):
        names, rest, _, values = inspect.getargvalues(called)
        more = values.get(rest or "")
        arguments = [*map(values.get, names), *(more if type(more) is tuple else ())]
        if any(type(number) is int and frame is interrupted for number, frame in zip(arguments, arguments[1:])):
            return True
    return False


@contextmanager
def worker_deaths_postponed(has_failed: bool) -> Iterator[None]:
    """Lets a report be finished before torch raises a worker's death. A run that has failed keeps its first error."""
    can_postpone = hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGCHLD) if can_postpone else None
    if not callable(handler):
        yield
        return
    heard: list[FrameType | None] = []

    def listen(number: int, frame: FrameType | None) -> None:
        heard.append(frame)

    signal.signal(signal.SIGCHLD, listen)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGCHLD) is listen:
            signal.signal(signal.SIGCHLD, handler)
    with suppress(RuntimeError) if has_failed else nullcontext():
        if heard:
            handler(signal.SIGCHLD, heard[0])
