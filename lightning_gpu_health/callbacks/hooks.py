"""The hooks that our callbacks share. Of those in one Trainer, one leads: it measures for them all."""

from __future__ import annotations

import copy
import copyreg
from multiprocessing.context import get_spawning_popen
from typing import Any, Callable, SupportsIndex

from torch import Tensor

from lightning_gpu_health.callbacks import internals, namespaces
from lightning_gpu_health.callbacks.handback import SpawnedReport
from lightning_gpu_health.callbacks.run import Run
from lightning_gpu_health.callbacks.startup import Startup
from lightning_gpu_health.judge.job import pieces_of
from lightning_gpu_health.options import Options, is_switched_off, joined
from lightning_gpu_health.probes.base import Probe
from lightning_gpu_health.record import checkpoint as carried
from lightning_gpu_health.record.report import Report, Status
from lightning_gpu_health.session.timing import phases
from lightning_gpu_health.support.compiling import is_compiling
from lightning_gpu_health.support.guard import attempt

_NOT_STORED = ("_run", "_startup", "_leader", "_reports", "_reports_of_copies", "_originals", "_spawned", "state_key")
_ONLY_IN_FIRST_RELEASE = ("_report", "_handback")


class Hooks(namespaces.Callback):
    _rank_as_leader = 0
    _yields_to_others = False  # it has no say beside another GpuHealth
    _given_class: type[Hooks] | None = None  # see `_keep_gate`

    def __init__(self, options: Options) -> None:
        namespaces.adopt_bases()
        self._options = options
        self._run: Run | None = None
        self._startup: Startup | None = None  # until the run has it
        self._leader: Hooks | None = None
        self._reports: dict[str, Report] = {}
        self._reports_of_copies: dict[str, Report] = {}
        self._originals: list[dict[str, Report]] = []  # that dict of each callback that this is a deep copy of
        self._tuner_state: dict[str, Any] = {}
        self._spawned = SpawnedReport()

    @property
    def report(self) -> Report | None:
        """The report of the last fit(), or of this one so far; else of a deep copy's. None before the first."""
        return self.reports.get("fit")

    @property
    def reports(self) -> dict[str, Report]:
        """The latest report of each stage that has run: "fit", "validate", "test" and "predict"."""
        self._reports.update(self._spawned.take())
        run = (self._leader or self)._run
        latest = run and (run.report or run.session.so_far())
        return {**self._reports_of_copies, **self._reports, **({latest.stage: latest} if latest else {})}

    @property
    def state_key(self) -> str:
        """Lightning first reads this as a Trainer is made with us, which is the one chance to protect a gate."""
        if "log" not in vars(self):
            self._keep_gate()
        return type(self).__qualname__

    def _keep_gate(self) -> None:
        """Become a subclass of our own: Lightning drops a callback whose class configure_callbacks() returns too."""
        cls = type(self)
        if self._options.gate is not None and self._given_class is None:
            names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "_given_class": cls}
            self.__class__ = type(cls.__name__, (cls,), names)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return copyreg._reconstructor, (self._given_class or type(self), object, None), self.__getstate__()  # type: ignore[attr-defined]

    def __setattr__(self, name: str, value: Any) -> None:
        """Begin to time start-up when Lightning gives us the module's `log`, which it does before any hook."""
        super().__setattr__(name, value)
        if name == "log" and "_options" in vars(self):
            attempt(lambda: self._begin_startup(value.__self__.trainer))

    def _begin_startup(self, trainer: Any) -> None:
        ours, stage = self._team(trainer), internals.stage_of(trainer)
        self._drop_startup()
        is_nested = stage != "fit" and self._run is not None and self._run.session.is_running
        is_wanted = (stage == "fit" or self._options.whole) and not is_nested
        if ours[0] is self and is_wanted and not is_switched_off(say=False):
            self._startup = Startup(trainer, self._options)
            self._startup.patches.put(trainer.strategy, "setup", self._after_setup_hooks, trainer)
            self._startup.patches.put(trainer.strategy, "on_exception", self._after_exception_hooks, trainer)
            self._startup.opening.start()

    def _after_setup_hooks(self, trainer: Any, setup: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Make up for a subclass that skips our `setup`, if a gate or another callback of ours depends on it."""
        stage = internals.stage_of(trainer)
        if self._startup and (len(self._team(trainer)) > 1 or (self._options.gate and stage == "fit")):
            Hooks.setup(self, trainer, trainer.lightning_module, stage)
        self._drop_startup()
        return setup(*args, **kwargs)

    def _after_exception_hooks(self, trainer: Any, on_exception: Callable[..., None], exception: BaseException) -> None:
        """End the run where our own hook was not called: Lightning's Tuner takes the callbacks out while it runs."""
        Hooks.on_exception(self, trainer, trainer.lightning_module, exception)
        on_exception(exception)

    def _drop_startup(self) -> None:
        if self._startup is not None:
            self._startup.close()
            self._startup = None

    def _team(self, trainer: Any) -> list[Hooks]:
        """Our callbacks in this Trainer, the leader first."""
        ours = [callback for callback in trainer.callbacks if isinstance(callback, Hooks)] or [self]
        return sorted(ours, key=lambda callback: (-callback._rank_as_leader, callback._options.gate is None))

    def __getstate__(self) -> dict[str, Any]:
        """The options, without any run or report. Pickles end up in saved models, so they name no internals."""
        state = {name: value for name, value in vars(self).items() if name not in _NOT_STORED}
        return {
            **state,
            "_options": vars(self._options),
            **({"_spawned": self._spawned} if get_spawning_popen() else {}),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = state["_options"]
        is_old = isinstance(options, Options)
        Hooks.__init__(self, options if is_old else Options(**options))
        dropped = {*_NOT_STORED, "_options", *(_ONLY_IN_FIRST_RELEASE if is_old else ())} - {"_spawned"}
        vars(self).update({name: value for name, value in state.items() if name not in dropped})
        if "_spawned" in state and not is_old:  # our Trainer has been sent to a rank
            self._keep_gate()

    def __deepcopy__(self, memo: dict[int, Any]) -> Hooks:
        """A copy whose report reaches this one too, since some libraries train a copy of their callbacks."""
        twin = memo[id(self)] = object.__new__(self._given_class or type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin._originals = [*self._originals, self._reports_of_copies]
        return twin

    def state_dict(self) -> dict[str, Any]:
        """The tuner's state. It is empty unless workers are tuned."""
        return self._run.session.state() if self._run and self._run.stage == "fit" else self._tuner_state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._run is not None:
            self._run.resume(state_dict)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Add the job so far. Under Lightning's key for callbacks, it would warn whoever resumes without us."""
        is_wanted = self._options.whole and carried.KEY not in checkpoint and not internals.is_tuning(trainer)
        report = self.report if is_wanted else None
        if report and report.job and report.steps and report.job.global_step.end == checkpoint.get("global_step"):
            checkpoint[carried.KEY] = attempt(lambda: carried.as_text(pieces_of(report)))[0]

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._run is not None and self._run.stage == "fit" and checkpoint.get(carried.KEY):
            self._run.continue_job(checkpoint[carried.KEY])

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._startup is None or self._startup.trainer.state is not trainer.state:
            attempt(lambda: self._begin_startup(trainer))
        startup, ours, stage = self._startup, self._team(trainer), internals.stage_of(trainer)
        self._leader = None if ours[0] is self else ours[0]
        if stage == "fit" or startup is not None:
            self._end(None)  # another callback's on_exception may have raised before ours was called
            self._reports.pop(stage, None)
        if stage == "fit":
            self._tuner_state = {}
            is_switched_off(ours[0] is self and trainer.global_rank == 0, self._options.to_stderr)
        if startup is None:
            return

        def on_end(ended: Run) -> None:
            self._tuner_state = ended.session.state() if stage == "fit" else self._tuner_state
            if ended.report is None:
                return
            for callback in ours:
                for reports in (callback._reports, *callback._originals):
                    reports[stage] = ended.report
                if trainer.global_rank == 0 and internals.was_spawned(trainer):
                    callback._spawned.give(ended.report)

        wishes = [one._options for one in ours if one is self or not one._yields_to_others]
        is_gated = stage == "fit" and not internals.is_tuning(trainer)
        gates = [options.gate for options in wishes if options.gate and is_gated]
        self._run, self._startup = Run(startup, joined(wishes), gates, on_end), None
        if stage != "fit":
            self._run.safely(self._run.arm)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None:
            self._run.safely(self._run.arm)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None:
            self._run.safely(self._run.see_loaders)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._enter(phases.STEP)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        if not is_compiling() and self._run is not None and self._run.session.is_running:
            self._run.session.before_backward(loss)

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

    def _end_evaluation_step(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._run is not None and self._run.stage != "fit":
            self._run.safely(self._run.end_step, batch, batch_idx, outputs)
        elif self._run is not None and trainer.validating:
            self._run.safely(self._run.end_validation_step, batch_idx, dataloader_idx)

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_evaluation_step

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None:
            self._run.tell(Probe.end_epoch)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._run is not None and stage == self._run.stage:
            self._run.end("finished")  # already done, unless only the public hooks could be used
            # Let go only once fit() is over: a later teardown hook may still raise.
            self._run.then = lambda: setattr(self, "_run", None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._startup and not isinstance(exception, Exception):  # given up on, before any setup hook of ours
            attempt(lambda: Hooks.setup(self, trainer, pl_module, internals.stage_of(trainer)))
        self._drop_startup()
        self._end(exception)

    def _end(self, exception: BaseException | None) -> None:
        status: Status = "failed" if exception is None or isinstance(exception, Exception) else "interrupted"
        try:
            if self._run is not None:
                self._run.end(status, exception)
        finally:
            self._run = None
