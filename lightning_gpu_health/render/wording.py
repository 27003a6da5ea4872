"""The sentences that every output shares."""

from __future__ import annotations

import shlex
import unicodedata
from dataclasses import asdict
from typing import Any, Mapping, NamedTuple, Sequence

from lightning_gpu_health.record import figures, keys, liveness, trend, units
from lightning_gpu_health.record.finding import Finding
from lightning_gpu_health.record.places import Place, location, short_path
from lightning_gpu_health.record.report import ENOUGH_STEPS, Check, GateResult, Job, Rank, Report
from lightning_gpu_health.record.window import OWN_PHASE, merge

EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 3}

_BURSTY = 3.0  # times between short and long steps
_CLIMB = 48e6  # bytes
_CHECK_NAMES = {
    "busy_fraction": "busy",
    "data_wait_fraction": "data wait",
    "steps_per_second": "steps",
    "samples_per_second": "samples",
}


def as_text(value: object) -> str:
    """Names come from the user's program. Control characters in them are shown, not obeyed."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(
        repr(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") or _reorders(char) else char
        for char in text
    )


def _reorders(char: str) -> bool:
    return "\u202a" <= char <= "\u202e" or "\u2066" <= char <= "\u2069"


def verdict(report: Report) -> str:
    warnings = len(report.warnings)
    if warnings:
        return units.count(warnings, "warning")
    return "too short to judge" if report.job_steps < ENOUGH_STEPS else "no warnings"


def busy(report: Report) -> str:
    kind = report.environment.device_type
    if report.busy_fraction is None:
        return "CPU run" if kind == "cpu" else f"{kind.upper()} run"
    share = f"{units.percent(report.busy_fraction)} of the time"
    share += " (with waits for other ranks)" if report.busy_includes_waiting else ""
    if report.busy_source == "host":
        return f"{kind.upper()} run, busy {share}"
    return f"GPU busy {'at most ' if report.busy_source == 'cuda_events' else ''}{share}"


def name(report: Report) -> str:
    return (report.job and report.job.name) or report.environment.run_id or "a run"


def state(report: Report) -> str:
    return "probably dead" if liveness.is_probably_dead(report) else report.status.replace("running", "still running")


def length(report: Report) -> str:
    steps = report.axis.step_at(report.steps) - report.axis.start
    return units.count(steps, "step") + (f" ({report.steps:,} batches)" if steps != report.steps else "")


def saw_no_batch(report: Report) -> bool:
    return report.environment.is_plain_loop and not (report.steps or report.findings) and report.status == "finished"


def headline(report: Report) -> str:
    if saw_no_batch(report):
        return "no batch went through iterate(), so nothing was measured."
    ending = "" if report.status == "finished" else f", {state(report)}"
    ranks = f" on {report.environment.world_size:,} ranks" if report.environment.world_size > 1 else ""
    stage = "" if report.stage == "fit" else f" in {report.stage}()"
    taken = f"{length(report)} in {units.duration(report.wall_seconds)}{ranks}"
    return f"{verdict(report)}{stage}{ending}. {busy(report)}, {taken}."


def which_run(report: Report) -> str:
    unknown = "end not recorded"
    if report.status == "running":
        unknown = f"last saved {report.saved_at}" if report.saved_at else "not ended"
    when = f"ended {report.ended_at}" if report.ended_at else unknown
    return as_text(f"run {report.environment.run_id}, {when}")


def shares(report: Report) -> list[tuple[str, float]]:
    """Phases by their share of the time, the largest first. Like the busy fraction, they leave out warm-up and us."""
    seconds = {**(figures.ms_per_step(report.ranks) or report.seconds), OWN_PHASE: 0.0}
    whole = sum(seconds.values())
    return sorted(((phase, each / whole) for phase, each in seconds.items() if each), key=lambda pair: -pair[1])


def phase_name(phase: str) -> str:
    return "other (between steps)" if phase == "other" else phase


def remarks(report: Report) -> list[str]:
    """What a reader needs in order to trust the figures, or to stop worrying."""
    if saw_no_batch(report):
        return []
    said, environment = [], report.environment
    if liveness.is_probably_dead(report):
        age = units.duration(liveness.seconds_since(report.saved_at) or 0.0)
        said.append(f"It last saved {age} ago, at {report.saved_at}, so it was probably killed.")
    if report.job and report.job.pieces:
        said += _resumed(report.job)
    elif report.steps < ENOUGH_STEPS and any(finding.lost_fraction for finding in report.findings):
        said.append(f"With under {ENOUGH_STEPS} steps, only large costs are named.")
    elif report.steps < ENOUGH_STEPS:
        said.append(f"The run is too short to judge its speed: that takes {ENOUGH_STEPS} steps.")
    if report.busy_source == "host" and environment.device_type != "cpu":
        said.append("This device has no clock that we can read, so its work may be charged to a later phase.")
    elif report.busy_source == "cuda_events":
        is_traced = "step traces" in report.probes and report.probes["step traces"].status == "on"
        seen = "is estimated from a few traced steps" if is_traced else "cannot be seen"
        said.append(f"Without the driver's readings, idle time inside the step {seen}.")
    steady = merge(report.timeline.steady)
    reading = figures.driver_busy(steady, environment)
    if reading and figures.unexplained_busy(steady, environment, reading):
        said.append(f"The driver reads {units.percent(min(reading, 1.0))}: another process seems to share this GPU.")
    short, long = report.timeline.step_time(0.05), report.timeline.step_time(0.95)
    if (
        short
        and long
        and long >= max(_BURSTY * short, 0.005)
        and not any(one.is_warning or one.code == "idle_in_step" for one in report.findings)
        and (report.busy_fraction or 0) >= 0.8
    ):
        span = f"{units.number(1000 * short)} to {units.number(1000 * long)} ms"
        said.append(f"Step times vary from {span}, but the device is working throughout.")
    if report.own_seconds >= max(0.1, 0.05 * report.wall_seconds):
        said.append(f"gpu-health itself took {units.duration(report.own_seconds)}, which these shares leave out.")
    waiting = figures.mean_of(row.peer_wait_fraction for row in report.ranks) or 0.0
    if waiting >= 0.05:
        said.append(f"Ranks wait for each other {units.percent(waiting)} of the time, which is not counted as busy.")
    if report.status == "running":
        said += _climbing(report)
    missing = [row.rank for row in report.ranks if row.status == "missing"]
    if missing:
        said.append(f"Missing: {units.rank_list(missing)}.")
    if not environment.exact_phases:
        said.append("This Lightning's internals are not as expected, so only the step and validation were timed.")
    said += [f"{name} failed: {probe.reason}" for name, probe in report.probes.items() if probe.status == "failed"]
    workers = report.workers
    if workers.changes and workers.final != workers.initial:
        said.append(
            f"Workers went from {workers.initial} to {workers.final}: give your DataLoader num_workers={workers.final}."
        )
    elif workers.changes and workers.changes[-1].after == workers.initial:  # else the run ended before it took effect
        said.append(f"More workers were tried and taken back: keep num_workers={workers.initial}.")
    return said


def _resumed(job: Job) -> list[str]:
    whole = f"{units.count(job.steps, 'step')} in {units.duration(job.wall_seconds)}"
    said = [
        f"Resumed at step {job.global_step.start:,}. The job has {whole}, in {len(job.pieces)} pieces, "
        f"and lost {units.duration(job.lost_seconds)} between them."
    ]
    earlier = dict.fromkeys(one.code for piece in job.pieces[:-1] for one in piece.findings if one.standing == "fails")
    return [*said, f"Earlier pieces had {', '.join(earlier)}."] if earlier else said


def _climbing(report: Report) -> list[str]:
    """What was climbing at this save, which is all that a run leaves if it is killed."""
    windows = report.timeline.steady
    found = {
        "the training process's memory": trend.main_memory(windows),
        "the workers' memory": trend.trend(windows, keys.WORKER_MEMORY_MB, 1e6),
        "the GPU's memory": trend.trend(windows, keys.GPU_MEMORY_MB, 1e6),
    }
    return [
        f"At this save, {name} was climbing by {units.size(one.rate)} a step, and stood at {units.size(one.now)}."
        for name, one in found.items()
        if one and one.grown >= _CLIMB
    ]


def leading_line(report: Report) -> tuple[str, Place] | None:
    """A line that takes over a third of the job and that no finding shows, with its sentence.

    On a GPU it may just be waiting, so there is none.
    """
    job = report.startup_seconds + report.wall_seconds
    taken = [(seconds, phase, one) for phase, one, seconds in listed_places(report) if one.file]
    most, phase, leader = max(taken, key=lambda row: row[0], default=(0.0, "", None))
    if leader is None or report.environment.device_type != "cpu" or job < 1 or not report.steps or most <= job / 3:
        return None
    own = {where(leader), *(location(caller.file, caller.line) for caller in leader.callers[:1])}
    if any(place(one) in own for one in report.findings if is_shown_in_full(one)):
        return None
    call = f", mostly in {leader.call}" if leader.call else ""
    return f"One line of {units.in_words(phase)} takes {units.percent(min(1.0, most / job))} of the job{call}.", leader


def is_shown_in_full(finding: Finding) -> bool:
    return finding.is_warning or finding.code == "long_validation"


def listed_places(report: Report, least: float = 0.0) -> list[tuple[str, Place, float]]:
    """Each with its phase and its seconds, if those are the `least` share of the job. The costliest phase's first."""
    seconds = {**report.host_seconds, "startup": report.startup_seconds}
    phases = sorted(report.places, key=lambda phase: -seconds.get(phase, 0.0))
    listed = ((phase, one) for phase in phases for one in report.places[phase])
    rows = [(phase, one, one.seconds or one.share * seconds.get(phase, 0.0)) for phase, one in listed]
    return [row for row in rows if row[2] >= least * (report.startup_seconds + report.wall_seconds)]


PLACE_COLUMNS = ("phase", "share", "where", "function", "call", "seconds", "called from", "inside")


def place_rows(report: Report) -> list[list[str]]:
    return [
        [
            *(phase, units.percent(one.share), where(one) if one.file else "-", one.function or "-", one.call or "-"),
            f"{seconds:.2f}",
            ", ".join(location(caller.file, caller.line) for caller in one.callers) or "-",
            _inside(vars(one.inside)) if one.inside else "-",
        ]
        for phase, one, seconds in listed_places(report)
    ]


def where(one: Place) -> str:
    return location(one.file, one.line) if one.file else one.call or ""


def context(one: Place) -> str:
    """To follow `where`."""
    return f" in {one.function}" + (f", calling {one.call}" if one.call else "") if one.file else ""


def place(finding: Finding) -> str | None:
    file, line = finding.evidence.get("file"), finding.evidence.get("line")
    return location(file, line) if file else None


class Pointer(NamedTuple):
    """A line beside the one that is named: how it belongs to that, and where it is."""

    label: str
    text: str
    file: object = None
    line: object = None


def around(named: Finding | Place) -> list[Pointer]:
    """The callers of a finding's or a place's line, the line of its loader, and the library's line inside it."""
    fields = named.evidence if isinstance(named, Finding) else asdict(named)
    callers, inside = fields.get("callers"), fields.get("inside")
    lines = (
        [(one.get("file"), one.get("line")) for one in callers if type(one) is dict] if type(callers) is list else []
    )
    found = [Pointer("called from", location(*one), *one) for one in lines]
    if type(made := fields.get("loader_line")) is dict:
        where_made = made.get("file"), made.get("line")
        found.append(Pointer("its loader is made at", location(*where_made), *where_made))
    is_below = type(inside) is dict and (inside.get("file"), inside.get("line")) != (
        fields.get("file"),
        fields.get("line"),
    )
    return [*found, Pointer("inside", _inside(inside or {}))] if is_below else found


def _inside(inside: Mapping[str, Any]) -> str:
    package = f"{inside.get('package')} {inside.get('version') or ''}".strip()
    return f"{package}, in {inside.get('function')} ({location(inside.get('file'), inside.get('line'))})"


def details(finding: Finding, report: Report) -> list[tuple[str, str]]:
    """The evidence, the fix with its gain, and any other ways."""
    evidence = str(finding.evidence.get("summary", ""))
    ranks, others = finding.evidence.get("ranks"), finding.evidence.get("other_fixes")
    if isinstance(ranks, list) and "rank" not in finding.evidence:
        evidence += " (all ranks)" if len(ranks) == len(report.ranks) else f" ({units.rank_list(ranks)})"
    lines = [("evidence", evidence), *_candidates(finding), ("fix", finding.fix)]
    gains = [str(finding.evidence["gain"])] if "gain" in finding.evidence else []
    if finding.recoverable_fraction >= 0.005:
        kept = max(1 - finding.recoverable_fraction, 0.001)
        saving = f"{units.duration(report.wall_seconds)} down to {units.duration(report.wall_seconds * kept)}"
        factor = f"{1 / kept:.2f}" if kept > 0.8 else units.number(1 / kept)
        gains.insert(0, f"about {factor}x as fast ({saving})")
    if gains and "explained_by" not in finding.evidence and not finding.evidence.get("is_over"):
        lines.append(("gain", "; ".join(gains)))
    return [*lines, *(("or", str(other)) for other in (others if isinstance(others, list) else ()))]


def in_lines(finding: Finding, report: Report) -> str:
    """A finding as plain text, for an alert."""
    where = [*([("where", text)] if (text := place(finding)) else []), *(one[:2] for one in around(finding))]
    lines = [finding.message, *(f"{label}: {text}" for label, text in (*where, *details(finding, report)))]
    return "\n".join(map(as_text, lines))


def _candidates(finding: Finding) -> list[tuple[str, str]]:
    """Where no line leads, the first few are still the place to look."""
    listed = finding.evidence.get("places") if not place(finding) else None
    shown = [
        f"{location(one['file'], one.get('line'))} ({units.percent(one['share'])})"
        for one in (listed[:3] if isinstance(listed, list) else ())
        if isinstance(one, dict) and one.get("file") and isinstance(one.get("share"), float) and one["share"] >= 0.1
    ]
    return [("lines", ", ".join(shown))] if shown else []


def gate_headline(result: GateResult) -> str:
    matching = sum(check.outcome == result.verdict for check in result.checks)
    word = {"pass": "passed", "fail": "failed", "inconclusive": "inconclusive"}[result.verdict]
    return f"gate {word}, {matching} of {units.count(len(result.checks), 'check')}"


def check_name(check: Check) -> str:
    return (f"fit {check.fit}: " if check.fit else "") + _CHECK_NAMES.get(check.name, check.name)


def gate_advice(result: GateResult, paths: Sequence[str], to_read: str | None = None) -> list[tuple[str, str]]:
    """Labelled lines to follow the checks. `paths` are the runs that were checked, and `to_read` the worst report."""
    advice = [("note", note) for note in dict.fromkeys(check.note for check in result.checks) if note]
    reasons = [
        ("grew", result.grew),
        ("line", result.line),
        *(("new", one) for one in result.new),
        ("cause", result.cause),
    ]
    advice += [(label, text) for label, text in reasons if text]
    if not paths or result.verdict == "pass":
        return advice
    advice.append(("next", f"gpu-health report {_argument(to_read or paths[0])}"))
    if result.baseline and any(check.outcome == "fail" and check.by_baseline for check in result.checks):
        output, runs = f"-o {_argument(result.baseline)}", result.baseline_runs
        if len(paths) >= runs:
            advice.append(("accept", f"gpu-health baseline {' '.join(map(_argument, paths))} {output}"))
        else:
            again = f"gpu-health baseline RUN... {output}"
            advice.append(("renew", f"if this is meant, measure {runs} runs of this commit, and give all to: {again}"))
    return advice


def _argument(path: str) -> str:
    path = short_path(path)
    return shlex.quote(f"./{path}" if path.startswith("-") else path)


RANK_COLUMNS = ("rank", "host", "status", "steps", "busy", "data wait", "waits for others", "workers")


def rank_row(row: Rank) -> list[str]:
    shares = (row.whole.busy_fraction, row.whole.data_wait_fraction, row.peer_wait_fraction)
    cells = [
        row.rank,
        row.host,
        row.status,
        row.steps,
        *(s if s is None else units.percent(s) for s in shares),
        row.workers,
    ]
    return ["-" if cell is None else str(cell) for cell in cells]
