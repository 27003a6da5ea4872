"""Samples the training thread, from the first moment of a job to its last, and gathers what its workers send."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections import deque
from functools import partial
from itertools import product
from operator import attrgetter
from time import monotonic
from typing import Any, Callable

from lightning_gpu_health.probes.lines.bursts import Bursts, Sample
from lightning_gpu_health.probes.lines.naming import Namer
from lightning_gpu_health.probes.lines.workers import Workers, WorkerStanding
from lightning_gpu_health.record import places
from lightning_gpu_health.record.places import Profile, Site
from lightning_gpu_health.session.timing.phases import OWN, PhaseClock
from lightning_gpu_health.support.guard import Unavailable, attempt
from lightning_gpu_health.support.user_code import UserCode
from lightning_gpu_health.support.wrapped import inner_loader

HERTZ = 200
_MOST_LOADERS = 16


class LineSampler:
    """The thread that samples, and its profile. It begins before any session, so it keeps a failure in `error`."""

    def __init__(self, user_code: UserCode, clock: PhaseClock, is_wanted: bool, has_peers: Callable[[], bool]) -> None:
        self.namer, self.profile = Namer(user_code, has_peers), Profile()
        self.is_on = is_wanted and os.environ.get("GPU_HEALTH_LINES", "").strip().lower() not in ("0", "false", "no")
        self.error: Exception | None = None
        self.main_loader: int | None = None  # its id
        self.collections: deque[tuple[str, float]] = deque(maxlen=15)  # the latest full ones: phase and seconds
        self._clock, self._step = clock, int
        self._phases: dict[int, str] = {}  # by a loader's id, where its workers say another
        self._bursts = Bursts(HERTZ)
        self._workers = Workers(user_code, self._bursts)
        self.note: Callable[[], Any] = partial(attrgetter("_clock.region.category"), weakref.proxy(self))
        self.thread, self._running = threading.get_ident(), threading.Lock()
        self._thread = threading.Thread(target=self._run, name="gpu-health lines", daemon=True)
        if self.is_on and not getattr(sys, "_is_gil_enabled", lambda: True)():
            self.is_on, self.error = False, Unavailable("another thread's stack cannot be read safely without the GIL")

    def start(self) -> None:
        """Call it once there is someone who will call `stop`, whatever happens."""
        if self.is_on:
            self._running.acquire()
            self.error = attempt(self._thread.start)[1]

    def follow(self, clock: PhaseClock, step: Callable[[], int]) -> None:
        """Start-up is over. The loop gets as many early samples as that did."""
        self._clock, self._step, self._bursts.began = clock, step, monotonic()  # type: ignore[assignment]

    def adopt(self, loader: Any, phase: str) -> None:
        """Call it before the loader starts its workers."""

        def adopt() -> None:
            if (inner := inner_loader(loader)) is not None:
                self._phases.pop(id(inner), None)
                self.namer.learn(inner.dataset, inner.collate_fn)
                self._workers.adopt(inner, phase)

        if self.is_on:
            self.error = attempt(adopt)[1] or self.error

    def correct(self, loader: Any, phase: str) -> None:
        """The workers of an adopted loader turn out to load for another phase."""
        self._phases = {**dict(list(self._phases.items())[-_MOST_LOADERS:]), id(inner_loader(loader)): phase}

    def learn_model(self, model: Any) -> None:
        if self.is_on and model is not None:
            self.namer.learn_model(model)

    def add(self, site: Site, seconds: float, squares: float | None = None) -> None:
        self.profile.add(self._step(), site, seconds, squares)

    def gather(self) -> None:
        for loader, site, seconds, squares in self._workers.read():
            site = site if site.phase == "epoch_start" else site._replace(phase=self._phases.get(loader, site.phase))
            is_main = site.phase == "validation" or self.main_loader in (None, loader)
            self.add(site._replace(part=places.WORKERS if is_main else places.OTHER_WORKERS), seconds, squares)

    def ask_workers(self) -> dict[int, WorkerStanding]:
        return self._workers.ask(self.gather)

    def stop(self) -> None:
        if self._running.locked():
            self._running.release()
        if self._thread.is_alive():
            self._thread.join(1.0)
        self.error = attempt(self.gather)[1] or self.error
        self._workers.close()

    def steps(self) -> int:
        return self._step()

    def stops(self, seconds: float) -> bool:
        return self._running.acquire(timeout=seconds)

    def take(self, sample: Sample) -> None:
        """Charge a sample. A collector's pause counts as many, or a few long ones would leave every line in doubt."""
        category, seconds = sample.noted, sample.seconds
        if category is OWN or (category.phase != "logging" and self.namer.is_ours(sample.stack)):
            return
        names, parts = self.namer.names(sample.stack, sample.offset, sample.is_late), [category.part]
        squares = seconds**2
        if category.phase == "callbacks" and any(code.co_name == "_call_impl" for code, _ in sample.stack):
            parts = [category.part + places.RUNS_MODEL]
        if sample.collections and sample.is_late:  # a collection holds the GIL
            missed = min(sample.late_by, 0.5 / HERTZ)  # what it had taken, on average, by the time the sample was due
            self.collections.append((category.phase, (missed + sample.late_by) / sample.collections))
            names, parts = [self.namer.name(sample.stack)], [category.part, places.COLLECTOR]
            squares = seconds * min(seconds, 1 / HERTZ)
        for name, part in product(names, parts):
            self.add(Site(category.phase, part, *name), seconds / len(names), squares / len(names))

    end_burst = gather

    def _run(self) -> None:
        self.error = attempt(lambda: self._bursts.run(self))[1] or self.error
