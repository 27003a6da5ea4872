"""Tells a plain loop's steps and epochs from its fetches: a step runs from one batch to the request for the next."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Callable, Iterator

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_gpu_health.loop.outputs import OutputHook, first_attached
from lightning_gpu_health.loop.passes import Pass
from lightning_gpu_health.loop.state import PlainLoop, plain_length
from lightning_gpu_health.probes.base import Probe, Step, ValidationStep
from lightning_gpu_health.record import keys
from lightning_gpu_health.record.observed import Record
from lightning_gpu_health.session.session import Session
from lightning_gpu_health.session.timing import phases
from lightning_gpu_health.session.timing.phases import Category, Region
from lightning_gpu_health.support.compiling import is_compiling
from lightning_gpu_health.support.patches import Patches
from lightning_gpu_health.support.schedule import Schedule
from lightning_gpu_health.support.wrapped import wrappers

_AT_ONCE = 0.001  # seconds
_LOG_EVERY = 50  # steps, as in Lightning
_CATEGORIES = {
    "data_wait": phases.FETCH,
    "h2d_copy": phases.COPY,
    "step": phases.STEP,
    "logging": phases.category("logging", keys.LOGGER.of("of the loop.logging"), False),
    "callbacks": phases.category("callbacks", keys.HOOK.of("callbacks"), False),
    "checkpoint": phases.CHECKPOINT,
    "validation": phases.VALIDATION_STEP,
    "epoch_start": phases.EPOCH_START,
    "other": phases.OTHER,
}


class Steps:
    def __init__(self, session: Session, model: torch.nn.Module | None, is_logged: bool) -> None:
        self.loop = PlainLoop(model, lambda file: session.context.lines.namer.user_code.has(file))
        self._session, self._log_every, self._patches = session, _LOG_EVERY * is_logged, Patches()
        self._step: Step | None = None  # the one under way
        self._fed_by: list[Pass] = []  # the passes that have given it a batch
        self._had_grad, self._fed_at = False, 0.0  # whether any step began with gradients on
        self._looks = Schedule(1)  # at a batch that is copied, in steps
        self._phases: list[str] = []
        self._validation: tuple[Pass, Region] | None = None
        self._validations = 0  # passes since the last step
        self._outputs = OutputHook(None, session)

    def describe(self, record: Record) -> None:
        record.environment.log_every_n_steps = _LOG_EVERY
        if self._ddp() is not None:
            record.environment.strategy = "DDP"

    def _ddp(self) -> DistributedDataParallel | None:
        return next((one for one in wrappers(self.loop.model) if isinstance(one, DistributedDataParallel)), None)

    def install(self) -> None:
        """There is no hook before backward, so the model's output stands in for the loss."""
        self._outputs = OutputHook(self.loop.model, self._session)
        if (model := self._ddp()) is not None:
            self._patches.put(model, "forward", self._forward)
            self._patches.put(model, "_sync_buffers", self._sync_buffers)

    def start(self, one: Pass, make_iterator: Callable[[Any], Any]) -> Any:
        """The pass's iterator."""
        validates = self._is_validating(one)
        self._session.context.lines.adopt(one.loader, "validation" if validates else "data_wait")
        with self._region(phases.VALIDATION_WAIT if validates else phases.EPOCH_START):
            return make_iterator(one.loader)

    def fetch(self, one: Pass, move: Callable[[Any], Any] | None) -> Any:
        if one.is_over:
            raise StopIteration
        if self._is_validating(one):
            return self._validate(one, move)
        self._leave_validation()
        is_tuned, fed_by = self._session.context.record.tuning, self._fed_by
        if one in fed_by or (fed_by and fed_by[0].is_over):
            self._safely(self._end_step)
            if self.loop.passes and self.loop.passes[0] not in fed_by and not is_tuned:  # it was put aside
                self._safely(self._end_epoch)
        is_new = not self.loop.passes
        if is_new or (one.fetched and one not in self.loop.passes and not is_tuned):
            self._safely(self._join, one)
        mark = self._session.context.recorder.mark(phases.FETCH)
        try:
            batch = self._next(one, phases.EPOCH_START if is_new else phases.FETCH, phases.COPY, move)
        except StopIteration:  # no batch came: the time went to stopping workers, which a new epoch starts again
            self._safely(self._session.context.recorder.recharge, mark, {phases.FETCH: phases.EPOCH_START})
            self.loop.note_length(one)
            self.leave(one)
            raise
        self._feed(one, batch)
        return batch

    def _feed(self, one: Pass, batch: Any) -> None:
        self._fed_by.append(one)
        if self._step is None:
            self._step, self._had_grad = Step(batch, self.loop.epochs), self._had_grad or torch.is_grad_enabled()
            self._safely(self._outputs.begin_step)
            self._region(phases.STEP, "step", self._session.context.clock.root).enter()

    def leave(self, one: Pass) -> None:
        """The pass has run out, or was dropped."""
        if self._session.is_running and not one.is_over:
            one.is_over = True
            if self._validation and self._validation[0] is one:
                self._leave_validation()
            is_unused = self._is_unused(one)
            if one in self._fed_by[:1] and not is_unused:
                self._safely(self._end_step)
            if one in self.loop.passes[:1]:
                self._safely(self._end_epoch)
            self.loop.drop(one)

    def _is_unused(self, one: Pass) -> bool:
        """After next(iter(...)) the batch has yet to be used, so its step goes on."""
        return one.fetched == 1 and self._session.context.clock.now() - self._fed_at < _AT_ONCE

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        region = self._region(_CATEGORIES[name], "step" if name == "step" else "closed")
        step = self._step
        self._phases.append(name)
        region.enter()
        try:
            yield
        finally:
            self._phases.pop()
            if self._step is step:  # else a step began or ended inside, and has moved the clock
                region.after.enter()

    def close(self) -> int | None:
        """Gives the step at which to log the last point."""
        self.put_back()
        self._end_step()
        return max(0, self.loop.steps - 1) if self._log_every else None

    def put_back(self) -> None:
        self._patches.remove()
        self._outputs.remove()

    def _is_validating(self, one: Pass) -> bool:
        """In that phase; or without gradients, in a run whose steps have them."""
        return "validation" in self._phases or (self._had_grad and not torch.is_grad_enabled())

    def _validate(self, one: Pass, move: Callable[[Any], Any] | None) -> Any:
        """Outside the phase, its batches open a region of their own, which lasts until the pass ends."""
        if one.fetched:
            self._safely(self._count_validation_batch, one, one.fetched - 1)
        try:
            batch = self._next(one, phases.VALIDATION_WAIT, phases.VALIDATION, move)
        except StopIteration:
            self.leave(one)
            raise
        if "validation" not in self._phases and self._validation is None:
            self._validation = one, self._region(phases.VALIDATION_STEP)
            self._validation[1].enter()
        return batch

    def _count_validation_batch(self, one: Pass, index: int) -> None:
        """A loader is named by its place among those since the last step, since it may be made anew each time."""
        if not index:
            one.name, self._validations = str(self._validations), self._validations + 1
        self._session.end_validation_step(ValidationStep(one.loader, one.name, index, plain_length(one.loader)))

    def _leave_validation(self) -> None:
        if self._validation is not None:
            (_, region), self._validation = self._validation, None
            if self._session.context.clock.region is region:
                region.after.enter()

    def _next(self, one: Pass, waiting: Category, copying: Category, move: Callable[[Any], Any] | None) -> Any:
        session, region = self._session, self._region(waiting)
        session.begin_fetch(region)
        try:
            batch = next(self.loop.iterator_of(one))
        finally:
            session.end_fetch(region)
        self._fed_at = session.context.clock.since
        one.fetched += 1
        if move is None:
            return batch
        if copying is phases.COPY and self._looks.is_due(self.loop.steps):
            session.context.record.environment.times_copy = True
            session.tell(Probe.see_transfer, batch, batch)
            session.tell(Probe.see_transfer, batch)
        with self._region(copying):
            return move(batch)

    def _join(self, one: Pass) -> None:
        self.loop.join(one)
        self._session.tell(Probe.see_loaders)
        if len(self.loop.passes) == 1:
            self._session.context.record.epoch_steps = self.loop.length_of(one)
            self._session.compare_lengths()
            self._session.tell(Probe.begin_epoch)

    def _end_step(self) -> None:
        step, self._step, self._fed_by = self._step, None, []
        if step is not None:
            self.loop.steps, self._validations = self.loop.steps + 1, 0
            self._outputs.remove()
            logs = self._log_every and not self.loop.steps % self._log_every
            with self._region(phases.OWN, after=self._session.context.clock.root, timed=False):
                self._session.end_step(step, self.loop.steps - 1 if logs else None)

    def _end_epoch(self) -> None:
        self.loop.epochs += 1
        self._session.tell(Probe.end_epoch)
        self.loop.clear()

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if not is_compiling() and (first := first_attached(output)) is not None:
            self._session.before_backward(first)
        return output

    def _sync_buffers(self, sync_buffers: Callable[[], None]) -> None:
        if is_compiling() or self._session.context.clock.region.zone != "step":
            return sync_buffers()
        with self._region(phases.PEERS_IN_STEP):
            return sync_buffers()

    def _region(
        self, category: Category, zone: str = "closed", after: Region | None = None, timed: bool = True
    ) -> Region:
        clock = self._session.context.clock
        return Region(clock, category, zone, after or clock.region, timed)

    def _safely(self, method: Callable[..., object], *args: Any) -> None:
        self._session.guard.call("timing", method, *args)
