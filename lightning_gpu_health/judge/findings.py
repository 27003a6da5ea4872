"""Runs every rule, and leaves one warning for each cause, the costliest first."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable, Iterable

from lightning_gpu_health.judge import device, leaks, loading, overheads, thresholds
from lightning_gpu_health.judge.costs import Evidence
from lightning_gpu_health.judge.slowdown import slowdown
from lightning_gpu_health.judge.too_many_workers import too_many_workers
from lightning_gpu_health.record.finding import Finding
from lightning_gpu_health.record.observed import Record
from lightning_gpu_health.record.report import ENOUGH_STEPS

Rule = Callable[[Evidence], Iterable[Finding]]

RULES_FOR_ANY_RUN: tuple[Rule, ...] = (leaks.leaks, device.anomaly_mode, device.gpu_unused, device.stall)
RULES_ABOUT_SPEED: tuple[Rule, ...] = (
    loading.input_bound,
    loading.prefetch_draining,
    loading.epoch_start_stall,
    loading.cpu_oversubscribed,
    too_many_workers,
    overheads.h2d_bound,
    overheads.slow_logger,
    overheads.slow_callback,
    overheads.slow_hook,
    overheads.slow_checkpoint,
    overheads.slow_validation,
    overheads.slow_loop,
    overheads.gc_pauses,
    device.gpu_throttled,
    device.idle_in_step,
)


def judge(record: Record) -> tuple[list[Finding], int | None]:
    """The ranked findings, and the recommended number of workers."""
    evidence = Evidence(record)
    found = [finding for rule in RULES_FOR_ANY_RUN for finding in rule(evidence)]
    recommended = record.workers.final
    if record.timeline.steps >= ENOUGH_STEPS and evidence.whole.wall > 0:
        slower = slowdown(evidence)
        if slower:
            evidence.onset = slower.evidence["onset_step"]
            found.append(slower)
        found += [finding for rule in RULES_ABOUT_SPEED for finding in rule(evidence)]
        found = [finding for finding in found if not _is_already_said(finding, found)]
        fewer = (finding.evidence["recommended"] for finding in found if finding.code == "too_many_workers")
        recommended = next(fewer, loading.recommended_workers(evidence))
    return rank(_one_warning_per_cause(found), record.environment.ignored), recommended


def rank(findings: Iterable[Finding], ignored: Iterable[str]) -> list[Finding]:
    kept = [finding for finding in findings if finding.code not in ignored]
    return sorted(kept, key=lambda f: (not f.is_warning, f.lost_fraction is None, -(f.lost_fraction or 0)))


def as_symptom(finding: Finding, cause: str) -> Finding:
    return replace(finding, severity="note", fix=f"see {cause}", evidence={**finding.evidence, "explained_by": cause})


def is_urgent(finding: Finding) -> bool:
    """Whether to say it during training. A printed line cannot be taken back, so it must be beyond doubt."""
    if not finding.is_warning:
        return False
    if finding.code == "slowdown":
        return bool(finding.evidence["factor"] >= thresholds.SLOWDOWN_LIVE)
    return finding.lost_fraction is None or finding.lost_fraction >= thresholds.LIVE_SHARE


def _is_already_said(finding: Finding, found: list[Finding]) -> bool:
    others = (other for other in found if other.is_warning or not finding.is_warning)
    return finding.code == "too_many_workers" and any(
        other.code == "cpu_oversubscribed" or (other.code == "epoch_start_stall" and "num_workers=0" in other.fix)
        for other in others
    )


def _one_warning_per_cause(findings: list[Finding]) -> list[Finding]:
    settled = list(findings)
    for index, symptom in enumerate(findings):
        causes = [cause for cause in settled if cause.is_warning and _explains(cause, symptom)]
        if causes:
            cause = rank(causes, ())[0]
            settled[index] = as_symptom(symptom, cause.code)
            if cause.code == "graph_leak" and symptom.code == "slowdown":  # only then does a leak cost time
                settled[settled.index(cause)] = replace(cause, lost_fraction=symptom.lost_fraction)
    return settled


def _explains(cause: Finding, symptom: Finding) -> bool:
    same_phase = cause.evidence.get("phase") == symptom.evidence.get("phase")
    if symptom.code == "input_bound":
        return cause.code in ("prefetch_draining", "cpu_oversubscribed", "too_many_workers") and same_phase
    if symptom.code == "idle_in_step":
        return cause.code == "anomaly_mode" or (cause.code in ("gc_pauses", "cpu_oversubscribed") and same_phase)
    if symptom.code != "slowdown" or cause.code in ("slowdown", "stall") or symptom.lost_fraction is None:
        return False
    if cause.code == "graph_leak":
        return bool(cause.evidence["slows_backward"]) and symptom.evidence["phase"] == "step"
    return same_phase and (cause.lost_fraction is None or cause.lost_fraction >= symptom.lost_fraction / 2)
