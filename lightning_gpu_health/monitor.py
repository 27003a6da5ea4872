"""One run on one rank: starts and stops the probes, closes windows, and has them judged. It knows no Trainer."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from dataclasses import replace
from typing import Callable

import torch

from lightning_gpu_health.guard import Guard
from lightning_gpu_health.judge.assemble import assemble, summarise
from lightning_gpu_health.leaks.detector import LeakDetector
from lightning_gpu_health.measure import device_clock, machine
from lightning_gpu_health.measure.collector import CollectorProbe
from lightning_gpu_health.measure.exchange import FEW_RANKS, Exchange
from lightning_gpu_health.measure.fetch import FetchProbe
from lightning_gpu_health.measure.gpu import other_work
from lightning_gpu_health.measure.gpu.device import Device
from lightning_gpu_health.measure.host import HostProbe
from lightning_gpu_health.measure.ledger import Laps, Ledger
from lightning_gpu_health.measure.loader import LoaderProbe
from lightning_gpu_health.measure.phases import OWN, PhaseClock, Place
from lightning_gpu_health.measure.sampler import Sampler
from lightning_gpu_health.measure.stall import StallWatch
from lightning_gpu_health.record import figures
from lightning_gpu_health.record.cpu_clock import thread_time
from lightning_gpu_health.record.observed import Record
from lightning_gpu_health.record.report import Probe, Report, Status
from lightning_gpu_health.record.timeline import Timeline
from lightning_gpu_health.record.window import Window

FIRST_REVIEW_STEP = 90
_LONGEST_WINDOW = 1.0  # seconds, so that little is unrecorded if the process stalls
_FIRST_REVIEW, _LONGEST_REVIEW_GAP = 3.0, 30.0
_REVIEW_SHARE = 0.0003
_STALL_REVIEW_GAP = 5.0


def review_gap(elapsed: float, cost: float, ranks: int) -> float:
    """Seconds until the next review: often at first, and less often where joining many ranks makes one costly."""
    gap = min(_LONGEST_REVIEW_GAP, max(_FIRST_REVIEW, elapsed))
    return max(gap, cost / _REVIEW_SHARE) if ranks > FEW_RANKS else gap


class Monitor:
    def __init__(
        self,
        record: Record,
        guard: Guard,
        now: Callable[[], float],
        device: Device,
        loaders: LoaderProbe,
        leaks: LeakDetector | None = None,
        exchange: Exchange | None = None,
        local_ranks: int = 1,
    ) -> None:
        self.record = record
        self.gauges: dict[str, float] = {}  # levels that the caller keeps up to date
        self.counts = Window()  # sums that the caller adds to
        self.fetches = FetchProbe(loaders, self.counts, now)
        self.batch_bytes = 0
        self.on_tick: Callable[[], object] = lambda: None
        self.on_stall: Callable[[Report], object] = lambda report: None
        self._guard, self._device, self._loaders, self._leaks = guard, device, loaders, leaks
        self._exchange, self._local_ranks = exchange, local_ranks
        self._host = guard.start("host", HostProbe, record.environment.cores)
        self.clock = clock = PhaseClock(now)
        self._ledger, self._device_clock = self._open_ledger()
        self.other_work = guard.call(other_work.PROBE, device.watch_other_work, record.environment)
        self._end_step = (self._device_clock or self._ledger).end_step
        self._collector = guard.start("collector", CollectorProbe, clock)
        self._stalls = StallWatch(clock)
        self._sampler = Sampler(self._host, device.driver, guard, self._in_background)
        self._taps: dict[str, Window] = {}
        self._stall_reviewed = self._recorded_seconds = 0.0
        self._began = clock.since
        self._cut_at_time = clock.since + _LONGEST_WINDOW
        self._ledger.full_at, self._ledger.on_full = record.timeline.room(), self._close_window
        self._review_at = clock.since + _FIRST_REVIEW

    def _open_ledger(self) -> tuple[Ledger, device_clock.DeviceClock | None]:
        environment, stream = self.record.environment, self._device.stream
        laps = Laps() if environment.world_size > 1 else None
        ledger = Ledger(defaultdict(float), laps)
        follower = stream and self._guard.start(
            device_clock.PROBE, device_clock.DeviceClock, stream, ledger, self._guard
        )
        if not follower:
            return Ledger(self.clock.spent, laps), None
        environment.device_clock, self.clock.follower = True, follower.follow
        return ledger, follower

    def start(self) -> None:
        self._sampler.start()

    def end_step(self, samples: float | None, elements: int, epoch: int) -> bool:
        """Whether a review is due."""
        self.record.steps += 1
        leaks = self._leaks
        news = leaks is not None and leaks.end_step() and self._guard.call("leaks", leaks.look, epoch)
        self._end_step(samples, elements)
        if self.other_work:
            self._guard.call(other_work.PROBE, self.other_work.end_step)
        now = self.clock.since
        if now >= self._cut_at_time:
            self._cut()
        return bool(news) or now >= self._review_at or self.record.steps == FIRST_REVIEW_STEP

    def open_tap(self, name: str) -> None:
        self._taps[name] = Window()

    def take(self, tap: str) -> Window:
        """Everything since this tap was last taken from."""
        self._cut()
        window, self._taps[tap] = self._taps[tap], Window()
        return window

    def point(self, tap: str) -> dict[str, float]:
        """The metrics to log. Nothing if no step has ended since the last point."""
        window = self.take(tap)
        if not window.steps:
            self._taps[tap] = window
            return {}
        values = figures.metrics(window, self.record.environment, self._sampler.latest)
        if self.record.workers.final is not None:
            values["num_workers"] = float(self.record.workers.final)
        return values

    def review(self) -> Report:
        """Judge the run so far."""
        cpu = thread_time()
        self._cut()
        self._update()
        report = self.report()
        now = self.clock.since
        self._review_at = now + review_gap(now - self._began, thread_time() - cpu, len(report.ranks))
        return report

    def wind_down(self, status: Status) -> None:
        """Let the device and the sampler finish. The clock runs on, so that the last point's logging is counted."""
        clock, follower = self.clock, self._device_clock
        self.record.status = status
        if self.other_work:
            self.other_work.stop_watching()
        clock.root.enter()
        if follower is not None:
            self._guard.call("timing", follower.finish, status == "finished")
            clock.follower = None  # the host's wait for the device is already on the device's books
            clock.catch_up()
            clock.follower = follower.follow
        if self._collector:
            self._collector.close()
        with Place(clock, OWN, "closed", clock.root):
            self._sampler.stop()
        self._guard.call("closing the driver", self._device.driver.close)

    def stop(self, epoch: int) -> None:
        self.clock.catch_up()
        self.clock.now = lambda: self.clock.since
        thorough = self.record.status == "finished" or self.record.out_of_memory
        if self._leaks:
            self._guard.call("leaks", self._leaks.finish, epoch, thorough)
        self._cut()
        self._update()

    def report(self) -> Report:
        """The report as of the last review. Safe to call from any thread."""
        live = self.record
        record = replace(
            live,
            timeline=Timeline(list(live.timeline.windows), live.timeline.step_times),
            environment=copy.deepcopy(live.environment),
            workers=replace(live.workers, changes=copy.copy(live.workers.changes)),
            stall=self._stalls.stall,
            probes={name: Probe(*state) for name, state in list(self._guard.states.items())},  # type: ignore[arg-type]
        )
        post, exchange = summarise(record), self._exchange
        if record.rank == 0 and record.environment.world_size > 1:
            return assemble(record, post, exchange.posts if exchange else {})
        if exchange is not None:
            exchange.send_post(post)
        return assemble(record, post, None)

    def describe_loader(self, is_another: bool = False) -> None:
        record = self.record
        before, (loader, workers) = record.environment.loader, self._loaders.describe()
        cache = None if is_another else before.cache
        record.environment.loader = replace(
            loader, worker_limit=before.worker_limit, reloaded=before.reloaded, cache=cache
        )
        if is_another or not record.steps:
            record.workers.initial = record.workers.final = workers

    def limit_workers(self) -> None:
        loader = self.record.environment.loader
        worker_bytes = self._host.worker_bytes if self._host else 0.0
        sizes = (self.record.workers.final or 0, self.batch_bytes, loader.prefetch_factor or 2, worker_bytes)
        loader.worker_limit = self._guard.call("limits", machine.worker_limit, *sizes, self._local_ranks)

    def _cut(self) -> None:
        if self._device_clock is not None:
            self._device_clock.catch_up()
        self._close_window()

    def _close_window(self) -> None:
        window = self._ledger.cut()
        window.sums.update(self.counts.sums)
        self.counts.sums.clear()
        if window.steps:
            self.fetches.adapt(window)
        if self._collector:
            window.sums.update(self._collector.take())
        self._recorded_seconds += window.wall
        lags = self._device_clock is not None and self.record.status == "running"
        window.absorb(self._sampler.take(self._recorded_seconds if lags else math.inf))
        self._guard.call("loader", self._watch_loader, window)
        if self._leaks and (retained := self._guard.call("leaks", self._leaks.retained)) is not None:
            window.peaks["retained_graphs"] = retained
        if self._device.stream and "gpu_memory_mb" not in self._sampler.latest.peaks:
            reserved = self._guard.call("gpu_memory", self._device.reserved_bytes)
            window.peaks.update({"torch_memory_mb": reserved / 1e6} if reserved else {})
        if self.other_work and self.record.status == "running":
            self._guard.call(other_work.PROBE, self.other_work.see, window)
        window.peaks.update(self.gauges)
        window.lows.update(self.gauges)
        self.record.environment.anomaly_mode |= torch.is_anomaly_enabled() and self.record.status == "running"
        for tap in self._taps.values():
            tap.absorb(window)
        self.record.timeline.add(window)
        self._ledger.full_at = self._ledger.steps + self.record.timeline.room()
        self._cut_at_time = self.clock.since + _LONGEST_WINDOW

    def _watch_loader(self, window: Window) -> None:
        waits = self.fetches.take_waits()
        if waits and self._loaders.follow_the_slowest(waits):
            self.describe_loader(is_another=True)
        workers, pids, other_pids = self._loaders.workers()
        if self._host:
            self._host.worker_pids, self._host.other_worker_pids = pids, other_pids
        if workers is not None:
            self.record.workers.final = workers
        if self.record.workers.final is not None:
            window.peaks["workers"] = self.record.workers.final
        depth = self._loaders.queue_depth()
        if depth is not None:
            window.peaks["queue_depth"] = window.lows["queue_depth"] = depth

    def _update(self) -> None:
        """Copy into the record what is not kept in windows."""
        record, ledger = self.record, self._ledger
        host_seconds: defaultdict[str, float] = defaultdict(float)
        for account, seconds in self.clock.spent.items():
            host_seconds[account.phase] += seconds
        record.host_seconds, record.own_seconds = dict(host_seconds), self.clock.spent[OWN]
        record.timeline.step_times = {str(bucket): count for bucket, count in sorted(ledger.step_times.items())}
        record.laps = {str(step): lap for step, lap in ledger.laps.kept.items()} if ledger.laps else {}
        if self._device_clock is not None and self._device_clock.failed:
            record.environment.device_clock = False
        if self._leaks:
            record.growths = self._guard.call("leaks", self._leaks.growths) or []
        self.limit_workers()

    def _in_background(self) -> None:
        self._guard.call("stall", self._watch_for_stall)
        self.on_tick()

    def _watch_for_stall(self) -> None:
        queued = self._device_clock.queued_seconds() if self._device_clock else 0.0
        found, stall = self._stalls.look(self.record.steps, queued), self._stalls.stall
        if stall and not stall.over and (found or stall.seconds >= self._stall_reviewed + _STALL_REVIEW_GAP):
            self._stall_reviewed = stall.seconds * 1.2
            self.on_stall(self.report())
