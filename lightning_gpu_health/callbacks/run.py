"""One fit(), from our setup hook to its end: joins the Trainer to the monitor, the tuner and the outlet."""

from __future__ import annotations

import math
import time
from functools import partial
from typing import Any, Callable

import torch

from lightning_gpu_health.callbacks import brackets, describe, internals, verdict
from lightning_gpu_health.callbacks.options import Options
from lightning_gpu_health.callbacks.outlet import Outlet
from lightning_gpu_health.callbacks.shadows import Shadows
from lightning_gpu_health.guard import Guard, Unavailable
from lightning_gpu_health.leaks import objects
from lightning_gpu_health.leaks.detector import LeakDetector
from lightning_gpu_health.loaders.state import CacheWatch
from lightning_gpu_health.loaders.tuner import Tuner
from lightning_gpu_health.measure import machine, peers, phases
from lightning_gpu_health.measure.batch import BatchMeter
from lightning_gpu_health.measure.exchange import PROBE as RANKS
from lightning_gpu_health.measure.exchange import Exchange, default_store
from lightning_gpu_health.measure.gpu.device import Device, open_device
from lightning_gpu_health.measure.loader import LoaderProbe
from lightning_gpu_health.monitor import Monitor
from lightning_gpu_health.record.observed import Record
from lightning_gpu_health.record.report import Report, Status

now = time.perf_counter

TUNER = "worker_tuner"
WAIT_FOR_RANKS = 10.0  # seconds at the end, without a gate
_WAIT_AFTER_AN_ERROR = 0.5
_BRACKETS_SEEN_BY = 5  # steps
_CACHE_LOOKS = (4, 10)  # steps
_ANOMALY_STRIDE = 29  # steps between looks at autograd's mode; a prime, so as not to keep time with the user's code


class Run:
    """Its methods are called through `guard`."""

    def __init__(self, trainer: Any, options: Options, ours: type, on_end: Callable[[Report | None], None]) -> None:
        self.guard = Guard(quiet=trainer.global_rank != 0)
        self.report: Report | None = None
        self.tuner: Tuner | None = None
        self.tuner_state: dict[str, Any] = {}
        self.public_hooks = False  # the phases come from the batch hooks alone
        self.wants_backward = True  # in this step
        self.hook_caller = internals.hook_caller(trainer)
        self._trainer, self._options, self._ours, self._on_end = trainer, options, ours, on_end
        self._verdict = verdict.Verdict(trainer, options.gate, self.guard) if options.gate else None
        self._set_up_at = now()
        self._shadows, self._bracket_shadows = Shadows(), Shadows()
        self._measuring: Monitor | None = None  # from the start of training to its end
        self._outlet: Outlet | None = None
        self._brackets: brackets.Brackets | None = None
        self._leaks: LeakDetector | None = None
        self._exchange: Exchange | None = None
        self._is_armed = self._has_begun = self._has_ended = False
        self._logs = self._steps_fetch = False
        self._fetched = 0
        self._epoch, self._batch_index = 0, math.inf
        self._batches = BatchMeter(self.guard)

    def arm(self) -> None:
        """Training starts inside the fit loop, before any hook: its first act is to start the loader's workers."""
        self._is_armed = True
        self.public_hooks = True
        self._loop = internals.Loop(self._trainer)
        if self.guard.start(brackets.PROBE, self._loop.check):
            self._shadows.put(self._trainer.fit_loop, "run", self._train)
            if self._options.tune_workers:
                self._shadows.put(self._trainer.fit_loop, "setup_data", self._set_up_data)
            self.public_hooks = False

    def _set_up_data(self, setup_data: Callable[[], Any]) -> None:
        """The user's first workers are forked here, before any hook can edit the data. The tuner must see it so."""
        setup_data()
        if self._measuring is not None and self.tuner is None and not self._measuring.record.steps:
            self.guard.call("start", self.train_start)

    def _train(self, fit_loop: Callable[[], Any]) -> Any:
        if self._has_begun:  # a learning-rate finder, inside the run
            return fit_loop()
        self.guard.call("start", self.begin)
        result = fit_loop()
        self.end("finished")
        return result

    def begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        trainer, options, guard = self._trainer, self._options, self.guard
        loop = self._loop = internals.Loop(trainer)
        root_device = trainer.strategy.root_device
        device = guard.call("device", open_device, root_device, guard) or Device(root_device.type, root_device.type)
        environment = describe.environment(trainer, device, describe.new_run_id())
        environment.ignored, environment.exact_phases = options.ignored, not self.public_hooks
        record = Record(environment, rank=trainer.global_rank, tuning=options.tune_workers)
        if trainer.world_size > 1:
            self._exchange = guard.start(
                RANKS, lambda: Exchange(default_store(), record.rank, trainer.world_size, guard)
            )
        outlet = self._outlet = Outlet(trainer, options, guard, self._exchange)
        guard.call("report folder", self._choose_folder, outlet, environment.run_id)
        if options.detect_leaks:
            free_bytes = lambda on_gpu: device.free_bytes() if on_gpu else machine.free_memory()  # noqa: E731
            self._leaks = guard.start("leaks", LeakDetector, partial(describe.holders, trainer), free_bytes)
        self._loaders = LoaderProbe(loop)
        monitor = self._measuring = Monitor(
            record, guard, now, device, self._loaders, self._leaks, self._exchange, describe.local_ranks(trainer)
        )
        record.startup_seconds = monitor.clock.since - self._set_up_at
        self._logs = bool(trainer.loggers)
        if self._logs:
            monitor.open_tap("log")
        if not self.public_hooks and self._is_armed:
            found = self._brackets = brackets.Brackets(trainer, loop, monitor, guard, self._ours)
            found.before_epoch = self._before_epoch
            found.install(self._bracket_shadows)
        monitor.on_tick, monitor.on_stall = outlet.save_pending, outlet.progress
        monitor.start()
        guard.call("findings", lambda: outlet.progress(monitor.report()))  # an earlier run's report must not stand

    def _choose_folder(self, outlet: Outlet, run_id: str) -> None:
        if self._trainer.global_rank == 0 and self._options.whole:
            outlet.save_into(self._options.report_dir or internals.default_report_dir(self._trainer), run_id)

    def train_start(self) -> None:
        self.begin()
        monitor = self._measuring
        if monitor is None:
            return
        self._steps_fetch = self._loop.steps_fetch()
        self.guard.call("loader", self._describe_loader, monitor)
        if self._options.tune_workers and self.tuner is None:
            self.tuner = self.guard.start(TUNER, self._start_tuner, monitor)

    def _describe_loader(self, monitor: Monitor) -> None:
        record = monitor.record
        monitor.describe_loader()
        record.environment.loader.reloaded = self._trainer.reload_dataloaders_every_n_epochs > 0
        record.epoch_steps, record.planned_steps = describe.planned_steps(self._trainer)

    def _start_tuner(self, monitor: Monitor) -> Tuner:
        if self.public_hooks or self._steps_fetch:
            why = "training_step fetches its own batches" if self._steps_fetch else "this Lightning is not as expected"
            monitor.record.tuner_note = f"{why}; set the number yourself"
            raise Unavailable(monitor.record.tuner_note)

        assert self._outlet is not None
        tuner = Tuner(self._loop, monitor.record, self._options.max_workers, now, monitor, self._outlet.say)
        tuner.resume(self.tuner_state)
        tuner.attach()
        return tuner

    def _before_epoch(self) -> None:
        self._fetched = self.guard.call("loader", self._loop.fetched) or 0
        if self.tuner is not None:
            self.guard.call(TUNER, self.tuner.attach)

    def end_epoch(self) -> None:
        if self.tuner is not None and not self._has_ended:
            self.guard.call(TUNER, self.tuner.end_epoch)

    def enter(self, account: phases.Account) -> None:
        """Where only the public hooks can be used."""
        if self._measuring is not None and not self._trainer.sanity_checking:
            clock = self._measuring.clock
            phases.Place(clock, account, "closed", clock.root, timed=account is not phases.OTHER).enter()

    def before_backward(self, loss: torch.Tensor) -> None:
        monitor, leaks = self._measuring, self._leaks
        if monitor is None:
            return
        if torch.is_anomaly_enabled():
            monitor.record.environment.anomaly_mode = True
        if leaks is not None and leaks.wants_loss:
            with phases.Place(monitor.clock, phases.OWN, "closed", monitor.clock.place):
                self.guard.call("leaks", leaks.see_loss, loss)
        if self._exchange is not None:
            self.guard.call("timing the wait for other ranks", peers.time_gradient_exchange, loss, monitor.clock)

    def end_step(self, batch: Any, batch_index: int) -> None:
        monitor, outlet, guard = self._measuring, self._outlet, self.guard
        if monitor is None or outlet is None:
            return
        if self.public_hooks:
            self.enter(phases.OTHER)
        samples: float | None
        samples, elements, monitor.batch_bytes = self._batches.measure(batch)
        if self._options.batch_size_fn is not None:
            samples = None if batch is None else guard.call("batch_size_fn", _count, self._options.batch_size_fn, batch)
        if self._steps_fetch:  # we are shown only the last of the batches that the step took
            before, self._fetched = self._fetched, self._loop.fetched()
            samples = samples and samples * (self._fetched - before)
        if batch_index <= self._batch_index:
            self._new_epoch(monitor)
        self._batch_index = batch_index
        if monitor.record.steps == _BRACKETS_SEEN_BY:
            self._check_brackets(monitor)
        review_is_due = monitor.end_step(samples, elements, self._epoch)
        self.wants_backward = (
            monitor.record.steps % _ANOMALY_STRIDE == 0
            or (self._leaks is not None and self._leaks.wants_loss)
            or self._exchange is not None
        )
        if self._logs and self._loop.should_log():
            outlet.log(self._loop.axis_step(), monitor.point("log"))
        if self._exchange is not None:
            outlet.release_points()
        if monitor.record.steps in _CACHE_LOOKS:
            guard.call("caches", self._look_for_a_cache, monitor.record)
        if self.tuner is not None and monitor.record.steps >= self.tuner.due:
            guard.call(TUNER, self.tuner.end_step, monitor.record.steps)
        if review_is_due:
            guard.call("findings", self._review, monitor, outlet)

    def _look_for_a_cache(self, record: Record) -> None:
        if record.steps == _CACHE_LOOKS[0]:
            self._cache_watch = CacheWatch(self._loaders.main_dataset())
        else:
            record.environment.loader.cache = self._cache_watch.growing(record.steps - _CACHE_LOOKS[0])
            del self._cache_watch

    def _new_epoch(self, monitor: Monitor) -> None:
        self._epoch = self._trainer.current_epoch
        self.guard.call("loader", self._describe_loader, monitor)
        monitor.gauges["trainable_parameters"] = describe.trainable_parameters(self._trainer)

    def _check_brackets(self, monitor: Monitor) -> None:
        """A Lightning that has renamed its brackets would leave every phase at 0."""
        if self._brackets is not None and not self._brackets.are_as_expected():
            self._bracket_shadows.remove()
            self.public_hooks, monitor.record.environment.exact_phases = True, False
            self.guard.unavailable(brackets.PROBE, "this Lightning's brackets have other names; its hooks are used")

    def _review(self, monitor: Monitor, outlet: Outlet) -> None:
        monitor.gauges["trainable_parameters"] = describe.trainable_parameters(self._trainer)
        self.report = monitor.review()
        outlet.progress(self.report)

    def so_far(self) -> Report | None:
        monitor = self._measuring
        return self.report if monitor is None else self.guard.call("findings", monitor.review)

    def end(self, status: Status, error: BaseException | None = None) -> None:
        """Each part is guarded by itself: whichever fails, the Trainer is left as we found it."""
        if self._has_ended:
            if self._verdict is not None and error is not None:
                self._verdict.cancel()
            return
        if error is not None or self._is_armed:
            self.guard.call("start", self.begin)
        monitor, outlet, guard = self._measuring, self._outlet, self.guard
        self._has_ended, self._measuring = True, None
        self.report = None
        if monitor is not None and outlet is not None:
            monitor.record.out_of_memory = bool(guard.call("end", describe.is_out_of_memory, error))
            guard.call("end", self._stop, monitor, outlet, status)
            self._bracket_shadows.remove()
            if self.tuner is not None:
                guard.retry(TUNER)
                guard.call(TUNER, self.tuner.close)
            guard.call("end", self._conclude, monitor, outlet, status)
        self._bracket_shadows.remove()
        self._shadows.remove()
        if self._verdict is not None and status == "finished" and self._has_begun:
            self._verdict.enforce_at_the_end(self.report, outlet.path if outlet else None, self._exchange)
        elif self._exchange is not None:
            self._exchange.close()
        objects.forget_classes()
        self._on_end(self.report)

    def after_teardown(self, forget: Callable[[], None]) -> None:
        if self._verdict is not None and self._has_begun:
            self._verdict.then = forget
        else:
            forget()

    def _stop(self, monitor: Monitor, outlet: Outlet, status: Status) -> None:
        monitor.wind_down(status)
        if self._logs:
            outlet.log(self._loop.last_axis_step(), monitor.point("log"))
        monitor.stop(self._trainer.current_epoch)
        if self.tuner is not None and monitor.record.tuner_note and not monitor.record.workers.changes:
            self.guard.unavailable(TUNER, monitor.record.tuner_note)

    def _conclude(self, monitor: Monitor, outlet: Outlet, status: Status) -> None:
        exchange, is_first = self._exchange, self._trainer.global_rank == 0
        patience = verdict.WAIT_FOR_FIGURES if self._verdict else WAIT_FOR_RANKS
        if status != "finished":
            patience = _WAIT_AFTER_AN_ERROR
        if exchange is not None and is_first:
            exchange.gather(patience)
            outlet.release_points(everything=True)
        self.report = monitor.report()
        if exchange is not None and not is_first and not (self._verdict and status == "finished"):
            exchange.flush(min(patience, 2.0))
        if self._verdict is not None:
            self._verdict.decide(self.report, exchange)
        outlet.conclude(self.report)


def _count(batch_size_fn: Callable[[Any], Any], batch: Any) -> float:
    count = float(batch_size_fn(batch))
    if not (math.isfinite(count) and count >= 0):
        raise ValueError(f"it returned {count}, which is no count")
    return count
