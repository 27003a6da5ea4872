"""The steps of a loop that was found. A pass over a loader is training if a backward pass follows its batches."""

from __future__ import annotations

import weakref
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Callable

import torch

from lightning_gpu_health.judge.thresholds import REPLAYED_BATCHES
from lightning_gpu_health.loop.passes import Pass
from lightning_gpu_health.loop.steps import Steps
from lightning_gpu_health.record.observed import Record
from lightning_gpu_health.session.session import Session
from lightning_gpu_health.session.timing import phases
from lightning_gpu_health.session.timing.phases import Category, Region
from lightning_gpu_health.session.timing.recorder import Mark
from lightning_gpu_health.support import objects
from lightning_gpu_health.support.wrapped import inner_loader

_GUESSED = (phases.EPOCH_START, phases.FETCH, phases.STEP, phases.VALIDATION_WAIT, phases.VALIDATION_STEP)
_PATIENCE = 64  # batches that may go into one backward pass


@dataclass
class _Trial:
    """New passes, until it is known what they are. Their time is charged by a guess, and anew if that was wrong."""

    trains: bool  # the guess
    may_train: bool  # gradients are on, and the model is in training mode
    waiting: Category  # if they train
    before: Region
    mark: Mark | None = None
    passes: list[Pass] = field(default_factory=list)  # that have given a batch
    batch: Any = None
    batches: int = 0  # of the first pass


class FoundSteps(Steps):
    def __init__(self, session: Session, model: torch.nn.Module | None, is_logged: bool) -> None:
        super().__init__(session, model, is_logged)
        self._trial: _Trial | None = None
        self._training: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # loaders, by their ids
        self._has_trained = False  # in the step that is under way

    def describe(self, record: Record) -> None:
        super().describe(record)
        record.environment.splits_step = True

    def take_over(self, one: Pass, is_dropped: bool) -> None:
        """The pass whose batch has led to the first backward pass."""
        one.is_over = is_dropped
        self._train_on([one], None, one.fetched if 0 < one.fetched < REPLAYED_BATCHES else 1)

    def start(self, one: Pass, make_iterator: Callable[[Any], Any]) -> Any:
        if self._trial and any(other.is_over for other in self._trial.passes):
            self._safely(self._decide, False)
        trial = self._trial_for(one)
        self._session.context.lines.adopt(one.loader, "data_wait" if trial.trains else "validation")
        with self._region(trial.waiting if trial.trains else phases.VALIDATION_WAIT):
            trial.mark = trial.mark or self._session.context.recorder.mark(*_GUESSED)
            return make_iterator(one.loader)

    def fetch(self, one: Pass, move: Callable[[Any], Any] | None) -> Any:
        trial = self._trial
        if trial and one.trains is not None:
            self._safely(self._decide, trial.may_train and one.trains)  # as when loaders are zipped
        elif trial and one in trial.passes and (not trial.trains or trial.batches >= _PATIENCE):
            self._safely(self._decide, False)
        if one.trains is not None or one.is_over:
            return super().fetch(one, move)
        trial = self._trial_for(one)
        trial.mark = trial.mark or self._session.context.recorder.mark(*_GUESSED)
        try:
            trial.batch = self._next(one, trial.waiting if trial.trains else phases.VALIDATION_WAIT, phases.COPY, None)
        except StopIteration:
            self._fed_at = 0.0
            self.leave(one)
            raise
        trial.passes += [one] if one not in trial.passes else []
        trial.batches += one is trial.passes[0]
        self._region(phases.STEP if trial.trains else phases.VALIDATION_STEP, "step", trial.before).enter()
        return trial.batch

    def leave(self, one: Pass) -> None:
        if self._trial and one.trains is None and not self._is_unused(one) and self._session.is_running:
            self._safely(self._decide, False)
            self._safely(self._count_validation_batch, one, max(0, one.fetched - 1))
        super().leave(one)

    def see_training(self) -> None:
        if self._trial is not None and self._trial.passes:
            self._safely(self._decide, True)
        elif self._validation is not None and self._step is None:
            one = self._validation[0]
            self._leave_validation()
            self._safely(self._train_on, [one], None)
        self._has_trained = True

    def backward(self, tensors: Any) -> AbstractContextManager[None]:
        if self._session.context.clock.region.zone == "backward":  # as under activation checkpointing
            return nullcontext()
        loss = tensors[0] if type(tensors) in (list, tuple) and tensors else tensors
        if isinstance(loss, torch.Tensor):
            self._session.before_backward(loss)
        return self._region(phases.BACKWARD, "backward")

    def enter_optimizer(self) -> None:
        self._region(phases.OPTIMIZER, "optimizer").enter()

    def leave_optimizer(self) -> None:
        if (region := self._session.context.clock.region).zone == "optimizer":
            region.after.enter()

    def saving(self) -> Region:
        return self._region(phases.CHECKPOINT)

    def close(self, is_late: bool = False) -> int | None:
        """With `is_late`, the process has gone on to other things since the loop was last seen."""
        if is_late:
            self._session.context.recorder.drop_the_rest()
        if self._trial is not None:
            self._decide(False)
        return super().close()

    def _is_validating(self, one: Pass) -> bool:
        return not one.trains

    def _trial_for(self, one: Pass) -> _Trial:
        if self._trial is None:
            model = self.loop.model
            known = [objects.stored(inner_loader(loader), "dataset") for loader in self._training.values()]
            is_like = not known or any(data is objects.stored(inner_loader(one.loader), "dataset") for data in known)
            may_train = torch.is_grad_enabled() and (model is None or model.training)
            waiting = phases.FETCH if self.loop.passes or self._step else phases.EPOCH_START
            self._leave_validation()
            self._trial = _Trial(is_like and may_train, may_train, waiting, self._session.context.clock.region)
        return self._trial

    def _decide(self, trains: bool) -> None:
        trial, self._trial, context = self._trial, None, self._session.context
        if trial is None or not trial.passes or trial.mark is None:
            return
        if trains != trial.trains:
            pairs = (phases.VALIDATION_WAIT, trial.waiting), (phases.VALIDATION_STEP, phases.STEP)
            context.recorder.recharge(trial.mark, {pair[not trains]: pair[trains] for pair in pairs})
            self._region(phases.STEP if trains else phases.VALIDATION_STEP, "step", trial.before).enter()
        for one in trial.passes:
            context.lines.correct(one.loader, "data_wait" if trains else "validation")
            self._training.pop(id(one.loader), None)
        if trains:
            self._train_on(trial.passes, trial.batch, trial.batches)
            return
        self._validation = trial.passes[0], context.clock.region
        for one in trial.passes:
            one.trains = False
            for index in range(one.fetched - trial.batches, one.fetched - 1):
                self._count_validation_batch(one, index)
        if trial.passes[0].is_over:
            self._leave_validation()

    def _train_on(self, passes: list[Pass], batch: Any, batches: int = 1) -> None:
        """Make these passes the step's, after `batches` of each have gone by without that being known."""
        if self._has_trained:
            self._end_step()
        for one in passes:
            one.trains = True
            self._training.update({} if one.loader is None else {id(one.loader): one.loader})
            if not one.is_over:
                self._join(one)
        for index in range(batches):
            if index:
                self._end_step()
            for one in passes:
                self._feed(one, batch)
        if self._step is not None:
            self._region(phases.STEP, "step", self._session.context.clock.root).enter()
        self._has_trained = True

    def _end_step(self) -> None:
        self._has_trained = False
        super()._end_step()
