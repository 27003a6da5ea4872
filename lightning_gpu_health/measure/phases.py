"""The training thread's clock: every moment is charged to the one place that the thread is in."""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache
from typing import Any, Callable, ContextManager


class Account:
    """A phase, and the sums of a window that its time also counts towards. Compared by identity, for speed."""

    __slots__ = ("periodic", "phase", "sums")

    def __init__(self, phase: str, tag: str | None, periodic: bool) -> None:
        self.phase = phase
        self.periodic = periodic  # it does not recur with every step
        self.sums = [name for name in (tag, f"periodic:{phase}" if periodic else None) if name]


@lru_cache(maxsize=None)
def account(phase: str, tag: str | None, periodic: bool) -> Account:
    return Account(phase, tag, periodic)


FETCH = account("data_wait", None, False)
COPY = account("h2d_copy", None, False)
CAST = account("h2d_copy", "cast", False)
STEP = account("step", None, False)
OTHER = account("other", None, False)
OWN = account("callbacks", "own", False)
QUEUED_WORK = account("callbacks", None, False)
BETWEEN_EPOCHS = account("other", None, True)
EPOCH_START = account("epoch_start", None, True)
CHECKPOINT = account("checkpoint", None, True)
VALIDATION = account("validation", None, True)
VALIDATION_WAIT = account("validation", "validation_wait", True)
VALIDATION_STEP = account("validation", "validation_step", True)
PEERS_IN_STEP = account("step", "peer_wait:step", False)
PEERS_OUTSIDE = account("other", "peer_wait:other", False)


class Place:
    """A node in the tree of nested brackets, and the context manager that enters it.

    Leaving always returns to `after`, so a bracket that was never closed is mended by the one around it.
    """

    __slots__ = ("account", "after", "clock", "excused", "inner", "span", "zone")

    def __init__(
        self, clock: PhaseClock, charge_to: Account, zone: str, after: Place | None = None, timed: bool = False
    ) -> None:
        self.clock = clock
        self.account = charge_to
        self.zone = zone
        self.after: Place = after or self
        self.inner: dict[str, ContextManager[Any]] = {}
        # The device clock records an event wherever `span` changes.
        self.span: Account | None = charge_to if timed else after.span if after else None
        # Validating and saving may take any time without being a stall.
        self.excused: bool = charge_to.phase in ("validation", "checkpoint") or bool(after and after.excused)

    def __enter__(self) -> None:
        clock = self.clock
        now = clock.now()
        here = clock.place
        elapsed = now - clock.since
        clock.spent[here.account] += elapsed
        clock.since = now
        clock.place = self
        if clock.follower is not None:
            clock.follower(here, self, elapsed)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.after.enter()

    enter = __enter__


class PhaseClock:
    def __init__(self, now: Callable[[], float]) -> None:
        self.now = now
        self.spent: defaultdict[Account, float] = defaultdict(float)
        self.root = self.place = Place(self, BETWEEN_EPOCHS, "loop")
        self.since = now()
        self.follower: Callable[[Place, Place, float], None] | None = None

    def catch_up(self) -> None:
        self.place.enter()
