"""One run on one rank. It tells the probes what happens, has the record judged, and hands the results to the sinks.

It knows no training framework: an adapter drives it. It guards each call, so no probe or sink can end training.
"""

from __future__ import annotations

import copy
import os
import threading
from dataclasses import replace
from functools import partial
from typing import Any, Callable

import torch

from lightning_gpu_health.export.loggers import run_name
from lightning_gpu_health.export.publisher import Publisher
from lightning_gpu_health.export.sinks import Sink
from lightning_gpu_health.judge.assemble import assemble, summarise
from lightning_gpu_health.probes.base import Context, Probe, Step, ValidationStep
from lightning_gpu_health.probes.gpu.device import Device, open_device
from lightning_gpu_health.probes.training_loaders import TrainingLoaders
from lightning_gpu_health.probes.training_loop import Loop
from lightning_gpu_health.record import figures, report
from lightning_gpu_health.record.observed import RankSummary, Record
from lightning_gpu_health.record.report import FIRST_REVIEW_STEP, Report, Status
from lightning_gpu_health.record.timeline import Timeline
from lightning_gpu_health.render.html import NotebookReport
from lightning_gpu_health.session import exchange, gating
from lightning_gpu_health.session.opening import Opening, probes, sinks
from lightning_gpu_health.session.timing.phases import OWN, PhaseClock, Region
from lightning_gpu_health.session.timing.recorder import WindowRecorder
from lightning_gpu_health.session.timing.sampler import Sampler
from lightning_gpu_health.support import objects
from lightning_gpu_health.support.cpu_clock import thread_time
from lightning_gpu_health.support.guard import Guard, Listeners, attempt
from lightning_gpu_health.support.schedule import Schedule

REVIEWS = Schedule(3.0, 30.0)  # in seconds
REVIEW_SHARE = 0.0003  # of the time, where joining many ranks makes a review costly
_WAIT_FOR_LENGTHS = 2.0  # seconds; after that they are compared while training runs
_WAIT_FOR_RANKS, _WAIT_AFTER_AN_ERROR = 10.0, 0.5  # seconds for the others' last figures, without a gate


class Session:
    """An adapter calls `start`, then `tell` and `end_step` as the loop runs, then `stop`, `conclude` and `close`."""

    def __init__(self, opening: Opening, rank: int) -> None:
        self.guard, self._opening, self._hangs = Guard(quiet=rank != 0), opening, opening.hangs
        self._has_compared_lengths = False
        self.is_running = False
        self.exchange: exchange.Exchange | None = None
        self._probes = Listeners(self.guard, Probe)
        self._sinks = Listeners(self.guard, Sink)
        self.tell = self._probes.tell
        self._told_of_fetch: list[tuple[str, Probe]] = []
        self._sampler = Sampler()
        self._home = os.getpid(), threading.get_ident()
        self._has_stopped_probes = False
        self.has_started = False  # it stays so, and there is a report from then on

    def open_device(self, root: torch.device) -> Device:
        return self.guard.call("device", open_device, root, self.guard) or Device(root.type, root.type)

    def start(self, record: Record, loop: Loop, device: Device, resumed: dict[str, Any] | None = None) -> None:
        """Start the clock, the probes and the sinks. `resumed` is our state from a checkpoint."""
        guard, opening, options, clock = self.guard, self._opening, self._opening.options, PhaseClock()
        record.environment.run_id, record.environment.is_unedited = opening.run_id, options.to_stderr
        record.environment.ignored, record.tuning = options.ignored, options.tune_workers and record.stage == "fit"
        if not record.rank:
            record.job = replace(record.job, name=attempt(partial(run_name, opening.loggers))[0] or record.job.name)
        if (ranks := record.environment.world_size) > 1:
            guarded = partial(guard.call, exchange.PROBE)
            join = lambda: exchange.Exchange(exchange.default_store(), record.rank, ranks, guarded)  # noqa: E731
            self.exchange = guard.start(exchange.PROBE, join)
        if self.exchange is not None:
            self.exchange.on_asked = self._hangs.ask
            self.exchange.start()
        publisher = self._publisher = Publisher(
            self._sinks, list(sinks(record, opening)), options.metrics, self.exchange
        )
        self._sampler.chores = publisher.work_in_background
        publisher.as_of_now = lambda: guard.call("findings", self._snapshot) if self.is_running else None
        recorder = WindowRecorder(record, clock, device.stream, self._sampler, guard)
        recorder.fill = partial(self.tell, Probe.fill)
        context = self.context = Context(
            record=record,
            clock=clock,
            device=device,
            loop=loop,
            loaders=TrainingLoaders(loop, record),
            lines=opening.lines,
            options=options,
            recorder=recorder,
            say=publisher.say,
            resumed={} if resumed is None else resumed,
        )
        for kind in probes(record):
            name = kind.name_in(context)
            probe = name and self._probes.start(name, kind, context)
            if name and probe and probe.pace:
                self._sampler.add(probe.pace, partial(guard.call, name, probe.sample))
        self._review_at = clock.since + REVIEWS.shortest
        context.recorder.open_tap("log")
        self._sampler.start()
        self.is_running = self.has_started = True
        self._hangs.follow(context)
        self._hangs.alarm.report = self._snapshot
        guard.call("findings", lambda: publisher.progress(self._report()))  # an earlier run's report must not stand

    def compare_lengths(self) -> None:
        """Before the first step: have rank 0 hold the length of this rank's loader against the others'."""
        record, has_compared, self._has_compared_lengths = self.context.record, self._has_compared_lengths, True
        if self.exchange is not None and record.epoch_steps and record.stage == "fit" and not has_compared:
            self.exchange.compare_lengths(record.epoch_steps, self._hangs.see_lengths, _WAIT_FOR_LENGTHS)

    def begin_fetch(self, region: Region) -> None:
        """Enter a region in which a batch is fetched. What the probes do meanwhile is our own time."""
        step = self.context.record.steps + 1
        told = self._told_of_fetch = []
        for name, probe in self._probes.of[Probe.begin_fetch]:
            if step >= probe.next_step:
                if not told:
                    region.own.enter()
                told.append((name, probe))
                self.guard.call(name, probe.begin_fetch, region.category.phase)
        region.enter()

    def end_fetch(self, region: Region) -> None:
        if self._told_of_fetch:
            region.own.enter()
        while self._told_of_fetch:
            name, probe = self._told_of_fetch.pop()
            self.guard.call(name, probe.end_fetch)
        region.after.enter()

    def before_backward(self, loss: torch.Tensor) -> None:
        step = self.context.record.steps + 1
        for name, probe in self._probes.of[Probe.before_backward]:
            if step >= probe.next_step:
                self.guard.call(name, probe.before_backward, loss)

    def end_validation_step(self, step: ValidationStep) -> None:
        """Count a batch of a validation that is part of training."""
        with self.context.clock.own_time():
            if self.tell(Probe.end_validation_step, step):
                self.guard.call("findings", self._review)

    def end_step(self, step: Step, log_at: int | None) -> None:
        """Count a step, and judge the run if that is due. With `log_at`, a point is logged at that step."""
        context, record = self.context, self.context.record
        record.steps, record.epoch = record.steps + 1, step.epoch
        for name, probe in self._probes.of[Probe.count_batch]:
            if record.steps >= probe.next_step:
                self.guard.call(name, probe.count_batch, step)
        samples, elements, _ = context.loaders.batch
        context.recorder.end_step(samples and samples * step.batches, elements)
        has_news = False
        for name, probe in self._probes.of[Probe.end_step]:
            if record.steps >= probe.next_step and self.guard.call(name, probe.end_step, step) is True:
                has_news = True
        if log_at is not None:
            self.guard.call("metrics", self._log, log_at)
        if self.exchange is not None:
            self._publisher.release_points()
        if has_news or context.clock.since >= self._review_at or record.steps == FIRST_REVIEW_STEP:
            self.guard.call("findings", self._review)

    def flush(self, log_at: int) -> None:
        """Log what is left now, since the loggers are about to close."""
        self.guard.call("metrics", self._log, log_at)
        self._publisher.release_points(everything=True)

    def so_far(self) -> Report | None:
        """The report as of now; on another thread or in a fork, as of the last window. It changes no review."""
        is_training = self.is_running and self._home == (os.getpid(), threading.get_ident())
        return self.guard.call("findings", self._judge if is_training else self._snapshot) if self.has_started else None

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        self.tell(Probe.save_state, state)
        return state

    def stop(self, status: Status, log_at: int | None, error: BaseException | None = None) -> None:
        """Stop measuring. Each part is tried, whichever has failed. The clock runs until the last point is logged."""
        self.is_running, self.context.record.status = False, status
        clock, recorder = self.context.clock, self.context.recorder
        if error is not None:
            self.tell(Probe.see_error, error)
        self._hangs.end_training(error)
        self.guard.finish("timing", recorder.finish)
        with Region(clock, OWN, "closed", clock.root):
            self._sampler.stop()
            self.guard.finish("lines", self.context.lines.stop)
        if log_at is not None:
            self.guard.finish("metrics", self._log, log_at)
        clock.stop()
        self._stop_probes()
        self.guard.finish("timing", recorder.cut)
        self.tell(Probe.update)

    def close(self) -> None:
        """End our threads and put everything back, however far `start` or `stop` got. Only the exchange stays."""
        self.is_running = False
        self._sampler.stop()
        self._stop_probes()
        self._sinks.finish(Sink.close)
        objects.forget_classes()

    def let_go(self) -> None:
        """End what outlives `close`: the watch for hangs, and the exchange."""
        try:
            self._opening.close()
        finally:
            if self.exchange is not None:
                self.exchange.close()

    def _stop_probes(self) -> None:
        if not self._has_stopped_probes:
            self._has_stopped_probes = True
            self._probes.finish(Probe.stop)

    def conclude(self, gates: gating.Gates | None) -> tuple[Report | None, str | None]:
        """The final report, with any gate's result in it, and where it was saved."""
        record, ranks = self.context.record, self.exchange
        is_finished = record.status == "finished"
        is_gated = gates is not None and is_finished
        patience = gating.WAIT_FOR_FIGURES if is_gated else _WAIT_FOR_RANKS if is_finished else _WAIT_AFTER_AN_ERROR
        if ranks is not None and not record.rank:
            ranks.gather(patience, while_alive=is_gated)
        self._publisher.release_points(everything=True)
        final = self.guard.finish("findings", self._report)
        if final is not None and gates is not None:
            self.guard.finish("the gate", gates.decide, ranks, final)
        path = self._publisher.conclude(final) if final else None
        if final is not None:
            self._hangs.alarm.report = partial(self._with_hang, final)
            self._hangs.alarm.resume()
        if ranks is not None and record.rank and not is_gated:
            ranks.flush(min(patience, 2.0))
        return final, path

    def _with_hang(self, final: Report) -> Report:
        """The final report, brought up to date for a standstill in teardown."""
        latest = self._snapshot()
        final.findings, final.line_digests = latest.findings, latest.line_digests
        return final

    def _log(self, axis_step: int) -> None:
        record, window = self.context.record, self.context.recorder.take("log", if_it_has_steps=True)
        if window.steps:
            values = figures.metrics(window, record.environment, self._sampler.latest)
            values.update({} if record.workers.final is None else {"num_workers": float(record.workers.final)})
            self._publisher.log(axis_step, values)

    def _review(self) -> None:
        cpu, now = thread_time(), self.context.clock.since
        latest = self._judge()
        cost = thread_time() - cpu if len(latest.ranks) > exchange.FEW_RANKS else 0.0
        self._review_at = now + max(REVIEWS.gap(latest.wall_seconds), cost / REVIEW_SHARE)
        self._publisher.progress(latest)

    def _judge(self) -> Report:
        self.context.recorder.cut()
        self.tell(Probe.update)
        return self._report()

    def _report(self) -> Report:
        """The report of the record as last updated, which is also sent to rank 0. Any thread may call this."""
        return self._snapshot(self._share)

    def _share(self, own: RankSummary) -> None:
        self.context.record.first_seen = own.first_seen
        if self.exchange is not None and self.context.record.rank:
            self.exchange.send_summary(own)

    def _snapshot(self, share: Callable[[RankSummary], object] = id) -> Report:
        live = self.context.record
        record = replace(
            live,
            timeline=Timeline(list(live.timeline.windows), live.timeline.step_times),
            environment=copy.deepcopy(live.environment),
            startup=dict(live.startup),
            standstill=self._hangs.standstill,
            uneven=self._hangs.uneven,
            workers=replace(live.workers, changes=copy.copy(live.workers.changes)),
        )
        own = summarise(record, self.guard.call)
        states = {**self.guard.states, **self._hangs.guard.states}
        record.probes = {name: report.Probe(*state) for name, state in states.items()}
        own = replace(own, failed_probes={name: one for name, one in record.probes.items() if one.status == "failed"})
        share(own)
        if record.rank == 0 and record.environment.world_size > 1:
            others = self.exchange.summaries if self.exchange else {}
            return NotebookReport.of(assemble(record, own, others, self.guard.call))
        return NotebookReport.of(assemble(record, own, None))
