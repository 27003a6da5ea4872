"""The hooks that our callbacks share. Of those in one Trainer, one leads: it measures for them all."""

from __future__ import annotations

import copy
import os
from multiprocessing.context import get_spawning_popen
from typing import Any

from torch import Tensor

from lightning_gpu_health.callbacks import internals, namespaces
from lightning_gpu_health.callbacks.handback import SpawnedReport
from lightning_gpu_health.callbacks.options import Options, joined
from lightning_gpu_health.callbacks.run import Run
from lightning_gpu_health.guard import attempt
from lightning_gpu_health.measure import phases
from lightning_gpu_health.measure.probe import Probe
from lightning_gpu_health.record.report import Report
from lightning_gpu_health.render import terminal

_NOT_STORED = ("_run", "_leader", "_report", "_reports_of_copies", "_originals", "_spawned", "_handback", "state_key")


class Hooks(namespaces.Callback):
    _rank_as_leader = 0

    def __init__(self, options: Options) -> None:
        self._options = options
        self._run: Run | None = None
        self._leader: Hooks | None = None
        self._report: Report | None = None
        self._reports_of_copies: list[Report] = []  # the latest only
        self._originals: list[list[Report]] = []  # that list of each callback that this is a deep copy of
        self._tuner_state: dict[str, Any] = {}
        self._spawned = SpawnedReport()

    @property
    def report(self) -> Report | None:
        """The report of the last fit(), or of this one so far; else of a deep copy's. None before the first."""
        if self._leader is not None:
            return self._leader.report
        if self._run is not None:
            return self._run.session.so_far() if self._run.session.is_running else self._run.report
        self._report = self._spawned.take() or self._report
        return self._report or next(iter(self._reports_of_copies), None)

    def __getstate__(self) -> dict[str, Any]:
        """A copy measures nothing and holds no report. Pickles end up in saved models, so they name no internals."""
        state = {name: value for name, value in vars(self).items() if name not in _NOT_STORED}
        return {
            **state,
            "_options": vars(self._options),
            **({"_spawned": self._spawned} if get_spawning_popen() else {}),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = state["_options"]
        Hooks.__init__(self, options if isinstance(options, Options) else Options(**options))
        vars(self).update({n: v for n, v in state.items() if n == "_spawned" or n not in (*_NOT_STORED, "_options")})

    def __deepcopy__(self, memo: dict[int, Any]) -> Hooks:
        """Some libraries train a copy of the callbacks that they are given. Its report must reach the user."""
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin._originals = [*self._originals, self._reports_of_copies]
        return twin

    def state_dict(self) -> dict[str, Any]:
        """Empty unless workers are tuned, so that other checkpoints say nothing of this package."""
        return self._run.session.state() if self._run is not None else self._tuner_state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._run is not None:
            self._run.resumed.update(state_dict)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        Hooks.on_exception(self, trainer, pl_module, None)  # another callback's may have raised before ours was called
        ours = [callback for callback in trainer.callbacks if isinstance(callback, Hooks)] or [self]
        ours.sort(key=lambda callback: (-callback._rank_as_leader, callback._options.gate is None))
        self._leader, self._report, self._tuner_state = None if ours[0] is self else ours[0], None, {}
        if ours[0] is not self:
            return
        if os.environ.get("GPU_HEALTH_DISABLE", "").strip().lower() in ("1", "true", "yes"):
            if trainer.global_rank == 0:
                attempt(lambda: terminal.show("gpu-health: switched off by GPU_HEALTH_DISABLE, any gate too."))
            return

        def on_end(run: Run) -> None:
            self._report, self._tuner_state = run.report, run.session.state()
            if run.report is None:
                return
            for callback in ours:
                for reports in callback._originals:
                    reports[:] = [run.report]
                if trainer.global_rank == 0 and internals.was_spawned(trainer):
                    callback._spawned.give(run.report)

        # The one that gpu-health run adds has no say beside the script's own.
        wishes = [one._options for one in ours if one is self or one._rank_as_leader != 1]
        self._run = Run(trainer, joined(wishes), [options.gate for options in wishes if options.gate], on_end)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None:
            self._run.safely(self._run.arm)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None:
            self._run.safely(self._run.see_loaders)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._enter(phases.STEP)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        if not internals.is_compiling() and self._run is not None:
            self._run.tell(Probe.before_backward, loss)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._run is not None:
            self._run.safely(self._run.end_step, batch, batch_idx)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._enter(phases.VALIDATION_STEP)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._enter(phases.OTHER)

    def _enter(self, category: phases.Category) -> None:
        if self._run is not None and self._run.brackets is None:
            self._run.safely(self._run.enter, category)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None:
            self._run.tell(Probe.end_epoch)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._run is not None and stage == "fit":
            self._run.end("finished")  # already done, unless only the public hooks could be used
            # Let go only once fit() is over: a later teardown hook may still raise.
            self._run.after_teardown(lambda: setattr(self, "_run", None))

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException | None) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.end("failed" if exception is None or isinstance(exception, Exception) else "interrupted", exception)
