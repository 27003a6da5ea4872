"""The one place where a failure of ours is caught, so that it never ends someone's training."""

from __future__ import annotations

import os
import sys
import warnings
from collections import Counter
from contextlib import contextmanager, suppress
from inspect import isfunction
from typing import Any, Callable, Iterator, Literal, TypeVar

from lightning_gpu_health.support.signals import is_a_workers_death, is_from_a_handler

T = TypeVar("T")

FAILURES_IN_A_ROW = 3


class Unavailable(Exception):
    """A probe has nothing to measure on this machine. That is listed in the report, and is no fault."""


class Guard:
    """Runs the functions of named parts. A part that fails warns once; one that keeps failing is switched off."""

    def __init__(self, quiet: bool = False) -> None:
        self.states: dict[str, tuple[Literal["on", "unavailable", "failed"], str | None]] = {}
        self._quiet = quiet
        self._strict = os.environ.get("GPU_HEALTH_STRICT") == "1"
        self._off: set[str] = set()
        self._failures: Counter[str] = Counter()
        self._streaks: dict[str, Counter[str]] = {}  # of each part's functions that are failing now
        self._held: list[Exception] | None = None  # while the run is ending

    def call(self, part: str, function: Callable[..., T], *args: Any, even_if_off: bool = False) -> T | None:
        """The function's result, or None if it failed or its part is off."""
        if part in self._off and not even_if_off:
            return None
        try:
            result = function(*args)
        except Exception as error:
            self.caught(part, function, error)
            return None
        if part in self._streaks:
            self._worked(part, function)
        return result

    def caught(self, part: str, function: object, error: Exception) -> None:
        """What `call` does with an error. The device's clock, which runs too often for that, hands its own in."""
        if isinstance(error, Unavailable):
            self.unavailable(part, str(error))
            return
        is_users = is_from_a_handler(error)
        if is_users and self._held is not None:
            self._held.append(error)
        elif is_users or self._strict:
            raise error
        else:
            self._failed(part, function, error)

    def start(self, part: str, function: Callable[..., T], *args: Any) -> T | None:
        """Like `call`, and lists the part as on unless it says otherwise."""
        self.states.setdefault(part, ("on", None))
        return self.call(part, function, *args)

    def finish(self, part: str, function: Callable[..., T], *args: Any) -> T | None:
        """Like `call`, also for a part that is off: it may have something to put back, or a last chance to take.

        If the error of a signal's handler cuts it short while the run is ending, it is called again.
        """
        for _ in range(FAILURES_IN_A_ROW):
            held = len(self._held or ())
            result = self.call(part, function, *args, even_if_off=True)
            if result is not None or len(self._held or ()) == held:
                break
        return result

    @contextmanager
    def ending(self, has_failed: bool) -> Iterator[None]:
        """Holds back the error of a signal's handler until the report is made and everything has been put back.

        A run that `has_failed` keeps its first error over a worker's death.
        """
        held = self._held = []
        try:
            yield
        finally:
            self._held = None
        for error in held:
            if not (has_failed and is_a_workers_death(error)):
                raise error

    def unavailable(self, part: str, reason: str) -> None:
        if part not in self._off:  # else the first reason stands
            self.states[part] = ("unavailable", reason)
        self._off.add(part)

    def _worked(self, part: str, function: object) -> None:
        streaks = self._streaks[part]
        if streaks.pop(_name(function), 0) and not streaks and self._failures[part] < FAILURES_IN_A_ROW:
            self.states[part] = ("on", f"it worked again after: {self.states[part][1]}")

    def _failed(self, part: str, function: object, error: Exception) -> None:
        self._failures[part] += 1
        self._streaks.setdefault(part, Counter())[_name(function)] += 1
        if self._streaks[part][_name(function)] >= FAILURES_IN_A_ROW:
            self._off.add(part)
        self.states[part] = ("failed", describe(error))
        if self._failures[part] == 1 and not self._quiet:
            warn_of(part, error)


def warn_of(part: str, error: Exception) -> None:
    message = f"gpu-health: {part} failed, and training goes on: {describe(error)!r}"
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=1)  # Python prints that line, so it must be ours
    except Exception:  # the user runs with warnings as errors
        with suppress(Exception):
            print(message, file=sys.stderr)


def _name(function: object) -> str:
    return str(getattr(function, "__qualname__", ""))


class Listeners:
    """The probes or the sinks of a run. Each is called, under the guard, for the hooks of `base` that it overrides."""

    def __init__(self, guard: Guard, base: type) -> None:
        self._guard = guard
        self.of: dict[Any, list[tuple[str, Any]]] = {hook: [] for hook in vars(base).values() if isfunction(hook)}

    def start(self, name: str, make: Callable[..., T], *args: Any) -> T | None:
        listener = self._guard.start(name, make, *args)
        for hook, listeners in self.of.items() if listener is not None else ():
            if getattr(type(listener), hook.__name__) is not hook:
                listeners.append((name, listener))
        return listener

    def tell(self, hook: Callable[..., object], *args: Any) -> bool:
        """Whether any of them answered with something true."""
        answer = False
        for name, listener in self.of[hook]:
            answer = self._guard.call(name, getattr(listener, hook.__name__), *args) or answer
        return answer

    def finish(self, hook: Callable[..., object], *args: Any) -> None:
        for name, listener in self.of[hook]:
            self._guard.finish(name, getattr(listener, hook.__name__), *args)


def attempt(function: Callable[[], T], starts_workers: bool = False) -> tuple[T | None, Exception | None]:
    """Run the user's data code where its failure is an answer: (result, None) or (None, error).

    The error of a signal's handler passes, unless it may be about the workers that this starts.
    """
    try:
        return function(), None
    except Exception as error:
        if not starts_workers and is_from_a_handler(error):
            raise
        return None, error


def describe(error: BaseException) -> str:
    """An error in one short line: its first, or that of the error with which a worker's traceback ends."""
    _, quotes_traceback, text = str(error).strip().rpartition("Traceback (most recent call last):")
    lines = [line for line in text.splitlines() if line and not (quotes_traceback and line[0].isspace())]
    kind, first = type(error).__name__, lines[0][:300] if lines else ""
    return first if first.startswith(kind) else f"{kind}: {first}"
