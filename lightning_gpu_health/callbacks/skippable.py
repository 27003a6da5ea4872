"""Hooks that Lightning passes over in the steps where we have no use for them.

Lightning spends more on calling an empty hook than we do on timing a phase, and skips a hook that is None. Only its own
loop is ever given None: a script or a callback that calls our hooks itself gets the method.
"""

from __future__ import annotations

from sys import _getframe
from typing import Any, Callable, TypeVar, cast

from lightning_gpu_health.callbacks.shadows import is_compiling

Hook = TypeVar("Hook", bound=Callable[..., None])


def skippable(hook: Hook) -> Hook:
    """For a hook that is needed only where the public hooks stand in for the brackets, or if a backward is wanted."""
    return cast(Hook, _Skippable(hook))


class _Skippable:
    """It is read five times a step, and each call that it makes shows in the benchmark."""

    __slots__ = ("_hook", "_sees_backward")

    def __init__(self, hook: Callable[..., None]) -> None:
        self._hook, self._sees_backward = hook, hook.__name__ == "on_before_backward"

    def __get__(self, callback: Any, owner: type | None = None) -> Any:
        run = None if callback is None or is_compiling() else callback._run
        if (
            run is None
            or run.public_hooks
            or (self._sees_backward and run.wants_backward)
            or _getframe(1).f_code is not run.hook_caller
        ):
            return self._hook.__get__(callback, owner)
        return None
