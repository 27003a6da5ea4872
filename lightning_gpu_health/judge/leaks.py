"""Rules about what piles up in memory."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable, Iterator

from lightning_gpu_health.judge import thresholds
from lightning_gpu_health.judge.costs import Evidence
from lightning_gpu_health.judge.rule import probe, rule
from lightning_gpu_health.record import units
from lightning_gpu_health.record.finding import Finding
from lightning_gpu_health.record.observed import Growth, Record

_MOST_FINDINGS = 8
_FAR_OFF = 10**6  # steps


_DETECTOR = probe("leaks", if_absent="leak detection was off")


def _slows_the_step(cause: Finding, symptom: Finding) -> bool:
    return bool(cause.evidence["slows_backward"]) and symptom.evidence["phase"] == "step"


@rule(_DETECTOR, explains={"slowdown": _slows_the_step}, about_speed=False)
def graph_leak(evidence: Evidence) -> Iterator[Finding]:
    return _worst(evidence.record, _graph_leak, with_graphs=True)


@rule(_DETECTOR, about_speed=False)
def tensor_growth(evidence: Evidence) -> Iterator[Finding]:
    record, kept = evidence.record, evidence.record.kept_predictions
    if kept and (_held(kept) >= thresholds.WASTED_BYTES or record.out_of_memory):
        message = "Trainer.predict keeps every prediction, in order to return them"
        fix = "pass return_predictions=False, and write each batch out with a BasePredictionWriter"
        yield _finding("tensor_growth", True, kept, record, message, f"{units.size(_held(kept))} kept", fix)
    yield from _worst(record, _tensor_growth, with_graphs=False)


def _worst(record: Record, judge: Callable[[Growth, Record], Finding | None], with_graphs: bool) -> Iterator[Finding]:
    growths = sorted(record.growths, key=lambda growth: -(growth.bytes_per_step or 0))
    found = (judge(growth, record) for growth in growths if bool(growth.graphs) == with_graphs)
    by_line: dict[object, list[Finding]] = {}
    for one in sorted(filter(None, found), key=lambda finding: not finding.is_warning):
        by_line.setdefault(
            (one.evidence["file"], one.evidence["line"]) if one.evidence["line"] else id(one), []
        ).append(one)
    yield from map(_as_one, list(by_line.values())[:_MOST_FINDINGS])


def _as_one(alike: list[Finding]) -> Finding:
    """One line, in a layer that is used several times, is one fault."""
    first = min(alike, key=lambda one: (not one.is_warning, str(one.evidence["holder"])))
    if len(alike) == 1:
        return first
    rate = sum(one.evidence["bytes_per_step"] or 0 for one in alike)
    summary = f"{first.evidence['summary']}; the same line fills {units.count(len(alike) - 1, 'more holder')}"
    holders = [one.evidence["holder"] for one in alike]
    return replace(
        first, evidence={**first.evidence, "summary": summary, "bytes_per_step": rate or None, "holders": holders}
    )


def _why_now(growth: Growth, record: Record) -> str | None:
    """Why a warning need not wait for the run's end. One that was printed cannot be taken back."""
    rate, in_epoch = growth.bytes_per_step or 0, (record.epoch_steps or record.planned_steps or 0) - growth.steps
    if growth.epochs >= thresholds.OUTLIVED_EPOCHS:
        return f"it has outlived {growth.epochs} epochs"
    if growth.store.is_certain or growth.reused:
        return "nothing in your code empties it"
    fills = growth.steps_until_full is not None and growth.steps_until_full <= in_epoch
    is_large = (
        _held(growth) >= thresholds.NOTABLE_GROWTH
        and _held(growth) + rate * max(0, in_epoch) >= thresholds.HUGE_EPOCH_BYTES
    )
    return "it takes too much memory before the epoch ends" if fills or is_large else None


def _is_endless(growth: Growth, record: Record) -> bool:
    """What was seen outranks what the source suggests."""
    store = growth.store
    is_bounded = store.bounded and growth.kind != "chain"  # a chain's graph grows, whatever its holder's size
    if not growth.growing or growth.was_released or is_bounded or growth.steps < thresholds.GROWTH_STEPS:
        return False
    if growth.epochs >= thresholds.GROWTH_EPOCHS:
        return True
    ended = record.status != "running"
    return not store.released and (
        store.always_adds or growth.graphs >= thresholds.MANY_GRAPHS or (ended and growth.graphs > 0)
    )


def _graph_leak(growth: Growth, record: Record) -> Finding | None:
    holder = growth.holder or "something that could not be found"
    endless = _is_endless(growth, record)
    emptied = growth.was_released or growth.store.released
    per_epoch = (growth.bytes_per_step or 0) * min(record.epoch_steps or 0, record.planned_steps or 1e18)
    # Emptied, but perhaps too late. One that was seen to be emptied soon is no danger, however long the epoch.
    huge = emptied and not growth.was_released and not growth.store.bounded and per_epoch >= thresholds.HUGE_EPOCH_BYTES
    huge = (huge and growth.growing and growth.steps >= thresholds.GROWTH_STEPS) or (
        emptied and not growth.store.bounded and _held(growth) >= thresholds.HUGE_EPOCH_BYTES
    )
    if growth.reused:
        fix = (
            "detach the state that is carried between steps (state = state.detach()), and drop retain_graph=True; "
            "this changes the gradients, which then stop at the step's start"
        )
    elif growth.kind == "metric":
        fix = "give the metric detached tensors, as in update(preds.detach(), target), and reset() it each epoch"
    elif growth.kind == "chain":
        fix = "update it from detached values, as in total += loss.detach() or average.lerp_(weight.detach(), 0.01)"
    elif growth.holder:
        fix = "detach every tensor that is stored, be it a loss, an output or a slice, as in loss.detach()"
    else:
        fix = "detach() what is stored from the step, and look for a gradient hook that captures its own tensor"
    if endless:
        message = f"{holder} keeps the graph of every step alive"
    else:
        message = f"{holder} keeps graphs alive{' until it is emptied' if emptied else ''}"
    held = f"{units.count(growth.graphs, 'graph')} held"
    return _finding("graph_leak", endless or huge, growth, record, message, held, fix)


def _tensor_growth(growth: Growth, record: Record) -> Finding | None:
    rate = growth.bytes_per_step or 0
    dying = record.out_of_memory and growth.growing
    if not dying and not _is_endless(growth, record):
        return None
    never_reset = growth.kind == "metric" and growth.epochs >= thresholds.GROWTH_EPOCHS
    by_the_end = rate * (record.planned_steps or record.steps)
    serious = never_reset or rate >= thresholds.SERIOUS_BYTES_PER_STEP or by_the_end >= thresholds.SERIOUS_BYTES
    if not serious and rate < thresholds.NOTABLE_BYTES_PER_STEP and growth.kind != "metric":
        return None
    if growth.kind == "metric":
        fix = "call the metric's reset() at each epoch's end, or pass the metric itself to self.log, which does"
    else:
        fix = "clear it at each epoch's end, or keep only the latest in a deque(maxlen=...)"
    message = f"tensors pile up in {growth.holder}"
    return _finding("tensor_growth", serious, growth, record, message, f"{units.size(_held(growth))} added", fix)


def _held(growth: Growth) -> float:
    return (growth.bytes_per_step or 0) * max(growth.steps, growth.graphs)


def _finding(code: str, serious: bool, growth: Growth, record: Record, message: str, held: str, fix: str) -> Finding:
    summary = held + (" so far" if record.status == "running" else "")
    if growth.bytes_per_step:
        summary += f", growing by {units.size(growth.bytes_per_step)} a step"
    if serious and record.status == "running" and growth is not record.kept_predictions:
        why = _why_now(growth, record)
        serious, summary = bool(why), summary + (f"; {why}" if why else "")
    if record.out_of_memory and growth.growing:
        serious, summary = True, summary + " when the run ran out of memory"
    elif serious and growth.steps_until_full is not None and growth.steps_until_full < _FAR_OFF:
        summary += f"; memory lasts about {units.rough(growth.steps_until_full)} more steps"
    speed = "every backward pass walks them, so steps slow down" if growth.reused else "a leak like this costs no time"
    return Finding(
        code,
        "warning" if serious else "note",
        message,
        fix,
        evidence={
            "summary": summary,
            "gain": f"about {units.size(_held(growth))} of memory; {speed}",
            "holder": growth.holder,
            "file": growth.store.file,
            "line": growth.store.line,
            "bytes_per_step": round(growth.bytes_per_step) if growth.bytes_per_step else None,
            "graphs": growth.graphs,
            "steps_until_out_of_memory": growth.steps_until_full,
            "slows_backward": growth.reused,
        },
    )
