"""Rules about the time around the step: the copy, loggers, callbacks, hooks, saving, the collector."""

from __future__ import annotations

from functools import partial
from typing import Iterator, Sequence

from lightning_gpu_health.judge import advice, lines, thresholds
from lightning_gpu_health.judge.evidence import Cost, Evidence, waiter
from lightning_gpu_health.judge.lines import Blame
from lightning_gpu_health.judge.rule import marked, probe, rule, same_line, same_phase
from lightning_gpu_health.record import keys, places, units
from lightning_gpu_health.record.figures import driver_busy
from lightning_gpu_health.record.finding import Finding
from lightning_gpu_health.record.report import Report
from lightning_gpu_health.record.window import Window

_PREPARES_BATCHES = (keys.HOOK.of("on_before_batch_transfer"),)  # its modules are transforms


def _named(evidence: Evidence, kind: keys.Key, phase: str) -> Iterator[tuple[str, str, Cost, Blame]]:
    """Each costly ``kind:Name.part``, summed by name, with its costliest part and its lines."""
    parts = evidence.whole.named(kind)
    by_name: dict[str, list[keys.Key]] = {}
    for key in sorted(parts, key=parts.__getitem__, reverse=True):
        by_name.setdefault(key.rpartition(".")[0] or key, []).append(kind.of(key))
    for name, own in by_name.items():
        cost = evidence.lost(phase, partial(_seconds_of, own, 1.0))
        if cost and (work := _runs_the_model(evidence, phase, own)):
            cost = evidence.lost(phase, partial(_seconds_of, own, 1 - work))
        if cost:
            parts_of_it = [*own, *(part + places.RUNS_MODEL for part in own if part in _PREPARES_BATCHES)]
            yield name, own[0].rpartition(".")[2], cost, evidence.blame(phase, parts_of_it.__contains__)


def _seconds_of(parts: Sequence[keys.Key], share: float, window: Window) -> float:
    return share * sum(map(window.total, parts))


def _runs_the_model(evidence: Evidence, phase: str, parts: Sequence[keys.Key]) -> float:
    """The share of a hook's time in which it runs the model. That is work, and no wait."""
    working = {part + places.RUNS_MODEL for part in parts if part not in _PREPARES_BATCHES}
    samples = lines.of_phase(evidence.record.profile.between(), phase, {*parts, *working}.__contains__)
    whole = sum(seconds for seconds, _ in samples.values())
    return sum(seconds for site, (seconds, _) in samples.items() if site.part in working) / whole if whole else 0.0


def _timed_copy(report: Report) -> str | None:
    is_timed = report.environment.times_copy or report.seconds.get("h2d_copy")
    return None if is_timed else "the copy is part of the step; pass device= to iterate()"


def _trainer(report: Report) -> str | None:
    has_callbacks = not report.environment.is_plain_loop
    return None if has_callbacks else "a plain loop has no callbacks; use slow_hook"


@rule(_timed_copy)
def h2d_bound(evidence: Evidence) -> Iterator[Finding]:
    cost, environment = evidence.lost("h2d_copy", lambda window: window.phase("h2d_copy")), evidence.environment
    if cost is None:
        return
    transfer, whole = environment.transfer, evidence.whole
    pinned = environment.loader.pin_memory if transfer.pinned is None else transfer.pinned
    summary = f"{cost.per_step()}; the batch is in {'pinned' if pinned else 'pageable'} memory"
    casting = whole.total(keys.CAST) >= whole.phase("h2d_copy") / 4
    if casting:
        summary += (
            f"; Lightning casts the batch on the host, for {units.duration(whole.total(keys.CAST) / whole.steps)}"
        )
    message = f"{waiter(environment)} waits for each batch to be copied"
    fix = advice.copy(environment, pinned, casting)
    yield cost.finding("h2d_bound", "h2d_copy", message, summary, fix, evidence.blame("h2d_copy"), pinned=pinned)


@rule(marked("logging"))
def slow_logger(evidence: Evidence) -> Iterator[Finding]:
    for name, _, cost, blame in _named(evidence, keys.LOGGER, "logging"):
        # Enough to bring it down to the share at which we stop mentioning it.
        times = max(2, round(cost.share / (1 - min(cost.share, 0.99)) / thresholds.NOTE_SHARE + 0.5))
        fix = advice.slow_logger(evidence.environment, times)
        message = f"{waiter(evidence.environment)} waits for the logger {name}"
        yield cost.finding("slow_logger", "logging", message, cost.per_step(), fix, blame, 1 - 1 / times, name=name)


def _waits_for_gpu(blame: Blame, evidence: Evidence) -> bool:
    """Whether the first line waits for the device, as a traced step saw or as its call shows."""
    if not blame.places or not evidence.environment.device_clock:
        return False
    first = blame.places[0]
    waiting = {(site.file, site.line) for trace in evidence.record.traces for site in trace.waits if site.file}
    return (first.file, first.line) in waiting or first.call in places.READS_FROM_DEVICE


@rule(_trainer)
def slow_callback(evidence: Evidence) -> Iterator[Finding]:
    for name, hook, cost, blame in _named(evidence, keys.CALLBACK, "callbacks"):
        fix = advice.slow_callback(evidence.environment, name, hook, _waits_for_gpu(blame, evidence))
        message = f"{waiter(evidence.environment)} waits for the callback {name}"
        summary = f"{cost.in_all()}; most of it is in {hook}"
        yield cost.finding("slow_callback", "callbacks", message, summary, fix, blame, name=name, hook=hook)


@rule(marked("callbacks", keys.HOOK.of("callbacks")))
def slow_hook(evidence: Evidence) -> Iterator[Finding]:
    for hook, _, cost, blame in _named(evidence, keys.HOOK, "callbacks"):
        fix = advice.slow_hook(hook, _waits_for_gpu(blame, evidence))
        message = f"{waiter(evidence.environment)} waits for the hook {hook}"
        yield cost.finding("slow_hook", "callbacks", message, cost.in_all(), fix, blame, name=hook)


@rule(marked("checkpoint"))
def slow_checkpoint(evidence: Evidence) -> Iterator[Finding]:
    cost = evidence.lost("checkpoint", lambda window: window.phase("checkpoint"))
    if cost:
        blame = evidence.blame("checkpoint")
        fix = advice.slow_checkpoint(evidence.environment, blame)
        message = f"{waiter(evidence.environment)} waits while checkpoints are saved"
        yield cost.finding("slow_checkpoint", "checkpoint", message, cost.in_all(), fix.text, blame, fix.removes)


@rule(echoes=True)
def slow_loop(evidence: Evidence) -> Iterator[Finding]:
    """Time that no bracket covers. Under the public hooks alone, that is nearly everything."""
    cost = evidence.lost(
        "other",
        lambda w: w.phase("other") - w.total(keys.PEER_WAIT.of("other")),
        thresholds.SMALLEST_LOOP_COST,
    )
    if cost is None or not evidence.environment.exact_phases:
        return
    between_epochs = evidence.whole.total(keys.PERIODIC.of("other")) >= cost.seconds / 2
    summary = f"{cost.per_step()}; it is outside the loader, the step and every hook"
    summary = f"{cost.in_all()}; most of it is between epochs" if between_epochs else summary
    what = "for Lightning's loop" if evidence.environment.has_trainer else "between passes over the loader"
    what = "for the Trainer's loop" if evidence.environment.has_transformers_trainer else what
    message, fix = (
        f"{waiter(evidence.environment)} waits {what}",
        advice.slow_loop(evidence.environment, between_epochs),
    )
    yield cost.finding("slow_loop", "other", message, summary, fix, evidence.blame("other", "".__eq__))


def _outweighs(cause: Finding, symptom: Finding) -> bool:
    """A warning about the loader has the better fix, so it stays."""
    return same_line(cause, symptom) and not symptom.is_warning


@rule(probe("collector"), explains={"idle_in_step": same_phase, "input_bound": _outweighs})
def gc_pauses(evidence: Evidence) -> Iterator[Finding]:
    pauses = evidence.whole.named(keys.GC)
    if not pauses:
        return
    hidden_in_step = evidence.environment.device_type != "cpu"  # behind queued kernels, unless the driver reads low
    idle = 1 - (driver_busy(evidence.whole, evidence.environment) or 1.0)
    cost = evidence.weigh(
        lambda window: sum(
            min(seconds, window.phase(phase) * (idle if hidden_in_step and phase == "step" else 1.0))
            for phase, seconds in window.named(keys.GC).items()
        )
    )
    phase = max(pauses, key=pauses.__getitem__)
    cost = cost if phase == "step" else evidence.exposed(phase, cost)
    if cost:
        summary = f"{cost.in_all()}; most of it is during {units.in_words(phase)}"
        blame = evidence.blame(phase, places.COLLECTOR.__eq__)
        # Left to itself, the collector makes one full collection for ten of the middle generation at most.
        is_called = evidence.whole.total(keys.FULL_COLLECTIONS) > evidence.whole.total(keys.MIDDLE_COLLECTIONS) / 5
        fix = advice.gc_pauses(evidence.environment, is_called, blame)
        yield cost.finding("gc_pauses", phase, "Python's garbage collector takes the time", summary, fix, blame)
