"""Where two runs differ: in which phases first, and only then in which settings."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from lightning_gpu_health.judge import thresholds
from lightning_gpu_health.record import figures, settings
from lightning_gpu_health.record.places import Place, file_name
from lightning_gpu_health.record.report import Report


@dataclass(frozen=True)
class Comparison:
    """Pairs hold the first run's value and the second's. The phases that differ most come first."""

    ms_per_step: dict[str, tuple[float, float]]
    step_parts: dict[str, tuple[float, float]]
    samples_per_step: tuple[float, float] | None
    settings: dict[str, tuple[object, object]]
    line: (
        tuple[Place, float | None, float] | None
    )  # the slower run's that grew most: ms a step before, if known, and after

    @property
    def totals(self) -> tuple[float, float]:
        return sum(a for a, _ in self.ms_per_step.values()), sum(b for _, b in self.ms_per_step.values())


def compare(first: Report, second: Report) -> Comparison:
    a, b = figures.ms_per_step(first.ranks), figures.ms_per_step(second.ranks)
    direction = 1 if sum(b.values()) >= sum(a.values()) else -1
    phases = sorted({**a, **b}, key=lambda phase: direction * (a.get(phase, 0.0) - b.get(phase, 0.0)))
    here, there = settings.of(first), settings.of(second)
    parts = first.ranks[0].step_parts_ms, second.ranks[0].step_parts_ms
    sizes = _samples_per_step(first), _samples_per_step(second)
    return Comparison(
        ms_per_step={phase: (a.get(phase, 0.0), b.get(phase, 0.0)) for phase in phases},
        step_parts={part: (ms, parts[1][part]) for part, ms in parts[0].items() if part in parts[1]},
        samples_per_step=(sizes[0], sizes[1]) if sizes[0] and sizes[1] else None,
        settings={
            name: (here.get(name), there.get(name)) for name in {**here, **there} if here.get(name) != there.get(name)
        },
        line=_line_that_grew(first, second, phases[0]) if direction > 0 else _line_that_grew(second, first, phases[0]),
    )


def _line_that_grew(faster: Report, slower: Report, phase: str) -> tuple[Place, float | None, float] | None:
    before, after = (figures.ms_per_step(report.ranks).get(phase, 0.0) for report in (faster, slower))
    listed = faster.places.get(phase, [])
    if after <= before or not faster.places:
        return None
    unlisted = max(0.0, 1 - sum(place.share for place in listed))  # the most that a line outside its list can have had
    found = []
    for place in slower.places.get(phase, []):
        twin = _same_line(place, slower, listed, faster)
        was = (twin.share if twin else min([unlisted, *(one.share for one in listed)])) * before
        found.append((place.share * after - was, place, was if twin else None))
    found.sort(key=lambda row: -row[0])
    runner_up = found[1][0] if len(found) > 1 else 0.0
    if not found or found[0][0] < max(thresholds.LEADING_SHARE * (after - before), 2 * runner_up):
        return None
    return found[0][1], found[0][2], found[0][1].share * after


def _same_line(place: Place, its_report: Report, others: Sequence[Place], their_report: Report) -> Place | None:
    """By its text, since lines move. One that was edited is known by its function and its call."""
    if not place.file:
        return next((other for other in others if not other.file and other.call == place.call), None)
    digest, alike = its_report.line_digests.get(place.key), [one for one in others if one.function == place.function]
    unchanged = [one for one in alike if digest and their_report.line_digests.get(one.key) == digest]
    gone = [one for one in alike if their_report.line_digests.get(one.key) not in its_report.line_digests.values()]
    edited = [one for one in gone if (file_name(one), one.call) == (file_name(place), place.call)]
    return min(unchanged or edited, key=lambda one: abs((one.line or 0) - (place.line or 0)), default=None)


def _samples_per_step(report: Report) -> float | None:
    """Over all ranks."""
    if not report.samples_per_second or not report.steps_per_second:
        return None
    return report.samples_per_second / report.steps_per_second
