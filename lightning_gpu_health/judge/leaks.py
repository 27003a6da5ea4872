"""Rules about what piles up in memory."""

from __future__ import annotations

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
    return _worst(evidence.record, _tensor_growth, with_graphs=False)


def _worst(record: Record, judge: Callable[[Growth, Record], Finding | None], with_graphs: bool) -> Iterator[Finding]:
    growths = sorted(record.growths, key=lambda growth: -(growth.bytes_per_step or 0))
    found = (judge(growth, record) for growth in growths if bool(growth.graphs) == with_graphs)
    yield from sorted(filter(None, found), key=lambda finding: not finding.is_warning)[:_MOST_FINDINGS]


def _is_endless(growth: Growth, record: Record) -> bool:
    """What was seen outranks what the source suggests."""
    store = growth.store
    if not growth.growing or growth.was_released or store.bounded or growth.steps < thresholds.GROWTH_STEPS:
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
        fix = "update it from detached values, as in total = total + loss.detach()"
    elif growth.holder:
        fix = "store loss.detach() instead of loss, and likewise any output or slice of one"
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
    if record.out_of_memory and growth.growing:
        serious, summary = True, summary + " when the run ran out of memory"
    elif serious and growth.steps_until_full is not None and growth.steps_until_full < _FAR_OFF:
        summary += f"; memory lasts about {float(f'{growth.steps_until_full:.2g}'):,.0f} more steps"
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
