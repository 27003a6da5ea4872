"""Holds a report against a gate. What could not be measured never passes."""

from __future__ import annotations

from dataclasses import replace
from statistics import median
from typing import Callable

from lightning_gpu_health.judge import thresholds
from lightning_gpu_health.judge.findings import RULES
from lightning_gpu_health.judge.gate import Gate
from lightning_gpu_health.record import figures, units
from lightning_gpu_health.record.baseline import Baseline
from lightning_gpu_health.record.finding import Finding
from lightning_gpu_health.record.report import ENOUGH_STEPS, Check, GateResult, Outcome, Report

_ROUNDING = 1e-9
_NOTABLE_GROWTH = 0.01  # of a step


def apply_gate(gate: Gate, report: Report, baseline: Baseline | None) -> GateResult:
    run = _Run(report)
    checks = []
    if gate.require_gpu:
        outcome: Outcome = "fail" if report.environment.device_type == "cpu" else "pass"
        checks.append(Check("device", outcome, report.environment.device, "a GPU"))
    if gate.min_busy_fraction is not None:
        checks.append(run.limit("busy_fraction", gate.min_busy_fraction))
    if gate.max_data_wait_fraction is not None:
        checks.append(run.limit("data_wait_fraction", gate.max_data_wait_fraction))
    if baseline and gate.max_busy_drop is not None:
        checks.append(run.busy_drop(baseline, gate.max_busy_drop))
    if baseline and gate.max_throughput_drop is not None:
        checks.append(run.throughput_drop(baseline, gate.max_throughput_drop))
    checks += [run.absence_of(code) for code in dict.fromkeys(gate.fail_on)]
    outcomes = {check.outcome for check in checks}
    if "fail" not in outcomes:
        return GateResult("inconclusive" if "inconclusive" in outcomes else "pass", checks, baseline=gate.baseline)
    phase, grew = _phase_that_grew(report, baseline) if baseline else (None, None)
    costly = [
        finding for finding in report.findings if finding.lost_fraction and "explained_by" not in finding.evidence
    ]
    named = [finding for finding in report.findings if finding.code in gate.fail_on and finding.is_warning]
    slowing = [finding for finding in costly if phase in (None, finding.evidence.get("phase"))]
    is_slower = any(check.outcome == "fail" and check.limit is not None for check in checks)
    causes = [*(slowing if is_slower else ()), *named, *slowing, *report.warnings]
    return GateResult("fail", checks, grew, _cause(causes[0], is_slower) if causes else None, gate.baseline)


def _cause(finding: Finding, is_slower: bool) -> str:
    file, line = finding.evidence.get("file"), finding.evidence.get("line")
    aside = ". This explains no lost time" if is_slower and finding.lost_fraction is None else ""
    return f"{finding.code}; {finding.fix}{f' ({file}:{line})' if file else ''}{aside}"


def why_not_judged(report: Report) -> str | None:
    missing = [row.rank for row in report.ranks if row.status != "finished"]
    if report.status != "finished":
        return f"the run is {report.status}, not finished; run it to its end"
    if missing:
        return f"{units.rank_list(missing)} did not finish, or did not report; see that rank's log"
    if report.steps < ENOUGH_STEPS:
        return f"too few steps to judge: {report.steps}; run at least {ENOUGH_STEPS}"
    return None


def why_not_alike(report: Report, baseline: Baseline) -> str | None:
    for what, here, there in (
        ("stage", report.stage, baseline.stage),
        ("device", report.environment.device, baseline.device),
        ("busy_source", report.busy_source, baseline.busy_source),
        ("number of ranks", report.environment.world_size, baseline.world_size),
    ):
        if here != there:
            return f"the {what} is {here}, but the baseline's is {there}"
    return None


class _Run:
    def __init__(self, report: Report) -> None:
        self.report = report
        self.whole = figures.join_readings([row.whole for row in report.ranks])
        self.trimmed = figures.join_readings([row.trimmed for row in report.ranks])
        self.doubt = why_not_judged(report)

    def limit(self, name: str, limit: float, note: str = "") -> Check:
        at_most = name == "data_wait_fraction"
        show: Callable[[float], str] = _percent if name.endswith("fraction") else _rate
        reading, untrimmed = getattr(self.trimmed, name), getattr(self.whole, name)
        allowed = f"{'at most' if at_most else 'at least'} {show(limit)}{note}"
        if reading is None or untrimmed is None:
            why = self.doubt or "it could not be measured; see gpu-health env"
            return Check(name, "inconclusive", "not measured", allowed, limit=limit, note=why)
        shown = show(reading) + (f" ({self.report.busy_source})" if name == "busy_fraction" else "")
        if show(untrimmed) != show(reading):
            shown += f", untrimmed {show(untrimmed)}"
        within = reading <= limit + _ROUNDING if at_most else reading >= limit - _ROUNDING
        outcome: Outcome = "inconclusive" if self.doubt else "pass" if within else "fail"
        return Check(name, outcome, shown, allowed, reading, untrimmed, limit, self.doubt)

    def busy_drop(self, baseline: Baseline, drop: float) -> Check:
        check = self._against("busy_fraction", baseline, lambda usual: max(0.0, usual - drop))
        name, past = self._throughput(baseline)
        now = getattr(self.trimmed, name)
        comparable = not self.doubt and not why_not_alike(self.report, baseline)
        if check.outcome != "pass" and comparable and now and now >= thresholds.CLEARLY_FASTER * max(past):
            note = f"lower, but throughput rose by {units.percent(now / median(past) - 1)}: the model got faster"
            return replace(check, outcome="pass", note=note)
        return check

    def throughput_drop(self, baseline: Baseline, drop: float) -> Check:
        return self._against(self._throughput(baseline)[0], baseline, lambda usual: usual * (1 - drop))

    def _throughput(self, baseline: Baseline) -> tuple[str, list[float]]:
        counted = all(run.samples_per_second for run in (self.trimmed, *baseline.runs))
        name = "samples_per_second" if counted else "steps_per_second"
        return name, [getattr(run, name) for run in baseline.runs]

    def _against(self, name: str, baseline: Baseline, limit_for: Callable[[float], float]) -> Check:
        past = [getattr(run, name) for run in baseline.runs]
        usual = median(past)
        show = _percent if name.endswith("fraction") else _rate
        check = self.limit(name, limit_for(usual), f" (baseline {show(usual)})")
        unlike = why_not_alike(self.report, baseline)
        if unlike and not self.doubt:
            return replace(check, outcome="inconclusive", note=f"{unlike}; make a baseline on this set-up")
        if check.outcome == "fail" and usual - (check.reading or 0) <= max(past) - min(past):
            note = (
                f"the drop is within the baseline's own spread ({show(min(past))} to {show(max(past))}); "
                "run longer, or run the base and the head commit in one job"
            )
            return replace(check, outcome="inconclusive", note=note)
        return check

    def absence_of(self, code: str) -> Check:
        report = self.report
        for finding in report.findings:
            if finding.code == code and (finding.is_warning or "explained_by" in finding.evidence):
                return Check(code, "fail", "found", "not found", note=finding.message)
        doubt = "the run ignored this code" if code in report.environment.ignored else RULES[code].why_blind(report)
        if any(finding.code == code and finding.evidence.get("unproven") for finding in report.findings):
            doubt = "it is a note only because the device's idle time could not be measured; see gpu-health env"
        doubt = doubt or self.doubt
        return Check(code, "inconclusive" if doubt else "pass", "not found", "not found", note=doubt)


def _phase_that_grew(report: Report, baseline: Baseline) -> tuple[str | None, str | None]:
    now, before = figures.ms_per_step(report.ranks), baseline.ms_per_step
    phase = max(now, key=lambda phase: now[phase] - before.get(phase, 0.0), default=None)
    if phase is None or now[phase] - before.get(phase, 0.0) <= _NOTABLE_GROWTH * sum(before.values()):
        return None, None
    return phase, f"{phase}, from {units.number(before.get(phase, 0.0))} to {units.number(now[phase])} ms a step"


def _percent(fraction: float) -> str:
    return f"{100 * fraction:.1f}".rstrip("0").rstrip(".") + "%"


def _rate(per_second: float) -> str:
    return f"{units.number(per_second)}/s"
