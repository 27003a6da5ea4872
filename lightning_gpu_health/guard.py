"""The one place where a failure of ours is caught, so that it never ends someone's training."""

from __future__ import annotations

import os
import sys
import warnings
from contextlib import suppress
from typing import Any, Callable, TypeVar

T = TypeVar("T")

FAILURES_IN_A_ROW = 3


class Unavailable(Exception):
    """A probe has nothing to measure on this machine. That is listed in the report, and is no fault."""


class Guard:
    """Runs probes by name. One that fails warns once; one that keeps failing is switched off."""

    def __init__(self, quiet: bool = False) -> None:
        self.states: dict[str, tuple[str, str | None]] = {}
        self._quiet = quiet
        self._strict = os.environ.get("GPU_HEALTH_STRICT") == "1"
        self._streaks: dict[str, int] = {}

    def call(self, probe: str, function: Callable[..., T], *args: Any) -> T | None:
        """The function's result, or None if it failed or its probe is off."""
        streak = self._streaks.get(probe, 0)
        if streak >= FAILURES_IN_A_ROW:
            return None
        try:
            result = function(*args)
        except Unavailable as reason:
            self.unavailable(probe, str(reason))
            return None
        except Exception as error:
            if self._strict:
                raise
            self._failed(probe, describe(error))
            return None
        if streak:
            self._streaks[probe] = 0
        return result

    def start(self, probe: str, function: Callable[..., T], *args: Any) -> T | None:
        """Like `call`, and lists the probe as on unless it says otherwise."""
        self.states.setdefault(probe, ("on", None))
        return self.call(probe, function, *args)

    def unavailable(self, probe: str, reason: str) -> None:
        self.states[probe] = ("unavailable", reason)

    def retry(self, probe: str) -> None:
        """Give a probe that was switched off another try, without a second warning."""
        if probe in self._streaks:
            self._streaks[probe] = 0

    def _failed(self, probe: str, reason: str) -> None:
        first = probe not in self._streaks
        self._streaks[probe] = self._streaks.get(probe, 0) + 1
        self.states[probe] = ("failed", reason)
        if first and not self._quiet:
            message = f"gpu-health: {probe} failed, and training goes on: {reason!r}"
            try:
                warnings.warn(message, RuntimeWarning, stacklevel=3)
            except Exception:  # the user runs with warnings as errors
                with suppress(Exception):
                    print(message, file=sys.stderr)


def attempt(function: Callable[[], T]) -> tuple[T | None, Exception | None]:
    """Run the user's data code where its failure is an answer: (result, None) or (None, error)."""
    try:
        return function(), None
    except Exception as error:
        return None, error


def describe(error: BaseException) -> str:
    """An error in one short line: its first, or that of the error with which a worker's traceback ends."""
    _, quotes_traceback, text = str(error).strip().rpartition("Traceback (most recent call last):")
    lines = [line for line in text.splitlines() if line and not (quotes_traceback and line[0].isspace())]
    kind, first = type(error).__name__, lines[0][:300] if lines else ""
    return first if first.startswith(kind) else f"{kind}: {first}"
