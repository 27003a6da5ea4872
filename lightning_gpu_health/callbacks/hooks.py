"""The hooks that our callbacks share. Of those in one Trainer, one leads: it measures for them all."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor

from lightning_gpu_health.callbacks import internals
from lightning_gpu_health.callbacks.handback import Handback
from lightning_gpu_health.callbacks.options import Options
from lightning_gpu_health.callbacks.run import Run
from lightning_gpu_health.callbacks.shadows import is_compiling
from lightning_gpu_health.callbacks.skippable import skippable
from lightning_gpu_health.guard import attempt
from lightning_gpu_health.measure import phases
from lightning_gpu_health.record.report import Report
from lightning_gpu_health.render import terminal


class Hooks(internals.Callback):
    _rank_as_leader = 0

    def __init__(self, options: Options) -> None:
        self._options = options
        self._run: Run | None = None
        self._leader: Hooks | None = None
        self._report: Report | None = None
        self._tuner_state: dict[str, Any] = {}
        self._handback = Handback()

    @property
    def report(self) -> Report | None:
        """The report of the last fit(), or of this one so far. None before the first."""
        if self._leader is not None:
            return self._leader.report
        if self._run is not None:
            return self._run.so_far()
        self._report = self._handback.take() or self._report
        return self._report

    @cached_property
    def state_key(self) -> str:  # Lightning asks for it before every hook
        return type(self).__qualname__

    def __getstate__(self) -> dict[str, Any]:
        # The trainer is pickled during fit() too, for spawned workers. A copy measures nothing, and holds no report.
        return {**vars(self), "_run": None, "_leader": None, "_report": None}

    def state_dict(self) -> dict[str, Any]:
        """Empty unless workers are tuned, so that other checkpoints say nothing of this package."""
        run = self._run
        return run.tuner.state() if run is not None and run.tuner is not None else self._tuner_state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._run is not None:
            self._run.tuner_state = state_dict

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        self._end_stale_run()
        ours = [callback for callback in trainer.callbacks if isinstance(callback, Hooks)]
        leader = max(ours, key=lambda callback: callback._rank_as_leader, default=self)
        self._leader, self._report, self._tuner_state = None if leader is self else leader, None, {}
        if leader is not self:
            return
        if os.environ.get("GPU_HEALTH_DISABLE", "").strip().lower() in ("1", "true", "yes"):
            if trainer.global_rank == 0:
                attempt(lambda: terminal.show("gpu-health: switched off by GPU_HEALTH_DISABLE, any gate too."))
            return
        options = self._options
        for part in (callback._options for callback in ours if not callback._options.whole):
            options = replace(
                options,
                detect_leaks=options.detect_leaks or part.detect_leaks,
                tune_workers=options.tune_workers or part.tune_workers,
                max_workers=part.max_workers or options.max_workers,
            )

        def on_end(report: Report | None) -> None:
            self._report = report
            if run.tuner is not None:
                self._tuner_state = run.guard.call("checkpoint state", run.tuner.state) or {}
            if report is not None and trainer.global_rank == 0:
                run.guard.call("handing back the report", self._hand_back, trainer, ours, report)

        run = self._run = Run(trainer, options, Hooks, on_end)

    @staticmethod
    def _hand_back(trainer: Any, ours: list[Hooks], report: Report) -> None:
        for callback in ours if internals.was_spawned(trainer) else ():
            callback._handback.give(report)

    def _end_stale_run(self) -> None:
        """Another callback's on_exception may have raised before ours was called."""
        run, self._run = self._run, None
        if run is not None:
            run.end("failed")

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None:
            self._run.guard.call("start", self._run.arm)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None:
            self._run.guard.call("start", self._run.train_start)

    @skippable
    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._run is not None and self._run.public_hooks:
            self._enter(phases.STEP)

    @skippable
    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        if not is_compiling() and self._run is not None:
            self._run.before_backward(loss)

    on_after_backward = skippable(internals.Callback.on_after_backward)
    on_before_optimizer_step = skippable(internals.Callback.on_before_optimizer_step)
    on_before_zero_grad = skippable(internals.Callback.on_before_zero_grad)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._run is not None:
            self._run.guard.call("timing", self._run.end_step, batch, batch_idx)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._enter(phases.VALIDATION_STEP)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._enter(phases.OTHER)

    def _enter(self, account: phases.Account) -> None:
        run = self._run
        if run is not None and run.public_hooks:
            run.guard.call("timing", run.enter, account)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None:
            self._run.end_epoch()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._run is not None and stage == "fit":
            self._run.end("finished")  # already done, unless only the public hooks could be used
            # Let go only once fit() is over: a later teardown hook may still raise.
            self._run.after_teardown(self._forget_run)

    def _forget_run(self) -> None:
        self._run = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.end("failed" if isinstance(exception, Exception) else "interrupted", exception)
