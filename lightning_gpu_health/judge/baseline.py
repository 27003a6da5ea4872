"""Makes a baseline from finished runs."""

from __future__ import annotations

from statistics import median
from typing import Sequence

from lightning_gpu_health.judge.checks import why_not_alike, why_not_judged
from lightning_gpu_health.record import figures
from lightning_gpu_health.record.baseline import FORMAT, Baseline
from lightning_gpu_health.record.files import BadFile
from lightning_gpu_health.record.report import Readings, Report


def make_baseline(reports: Sequence[tuple[str, Report]]) -> Baseline:
    """Figures are rounded, so that the file reads well in a diff."""
    first = reports[0][1]
    phases = [figures.ms_per_step(report.ranks) for _, report in reports]
    baseline = Baseline(
        kind="gpu-health baseline",
        format=FORMAT,
        device=first.environment.device,
        busy_source=first.busy_source,
        world_size=first.environment.world_size,
        runs=[_rounded(figures.join_readings([row.trimmed for row in report.ranks])) for _, report in reports],
        ms_per_step={phase: round(median(run.get(phase, 0.0) for run in phases), 3) for phase in phases[0]},
        stage=first.stage,
    )
    for (name, report), run in zip(reports, baseline.runs):
        problem = why_not_judged(report) or why_not_alike(report, baseline)
        if problem or run.busy_fraction is None or not run.steps_per_second:
            raise BadFile(name, f"cannot go into a baseline: {problem or 'it has no readings'}")
    return baseline


def _rounded(readings: Readings) -> Readings:
    return Readings(**{name: value and float(f"{value:.4g}") for name, value in vars(readings).items()})
