"""What a rule is: a pure function from evidence to findings, declared with all that the rest needs to know of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Callable, Iterable, Mapping, Optional, Sequence

from lightning_gpu_health.record.finding import Finding
from lightning_gpu_health.record.keys import Key
from lightning_gpu_health.record.report import Report

if TYPE_CHECKING:
    from lightning_gpu_health.judge.evidence import Evidence

Find = Callable[["Evidence"], Iterable[Finding]]
Need = Callable[[Report], Optional[str]]  # says why the run could not have shown the finding, if so
Explains = Callable[[Finding, Finding], bool]  # given the cause and the symptom


Guarded = Callable[..., Any]  # calls a function under a name, and gives None if it fails


def unguarded(name: str, function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


@dataclass(frozen=True)
class Rule:
    """A finding's code, the function that finds it, what it needs in order to, and the symptoms that it explains."""

    code: str
    find: Find
    needs: Sequence[Need] = ()
    explains: Mapping[str, Explains] = field(default_factory=dict)  # by the symptom's code
    about_speed: bool = True  # so it waits for enough steps, and needs the phases
    echoes: bool = False  # a rank that waits for another has it too, so it does not say who is slow
    is_live: bool = True  # a warning may be printed during the run
    can_warn: bool = True  # else it is always a note
    is_fatal: bool = False  # it ends a run, so it comes before what only costs time

    def why_blind(self, report: Report) -> str | None:
        needs = (probe(f"rule {self.code}"), *self.needs, *([exact_phases] if self.about_speed else []))
        return next(filter(None, (need(report) for need in needs)), None)


def rule(*needs: Need, explains: Mapping[str, Explains] | None = None, **traits: bool) -> Callable[[Find], Rule]:
    """Declare a function as a rule. Its name is the finding's code."""
    return lambda find: Rule(find.__name__, find, needs, explains or {}, **traits)


def same_phase(cause: Finding, symptom: Finding) -> bool:
    return cause.evidence.get("phase") == symptom.evidence.get("phase")


def same_line(cause: Finding, symptom: Finding) -> bool:
    """Whether both have the same first place. The parts of a library, where no line is the user's, count as one."""
    first, second = ([(one["file"], one["line"]) for one in f.evidence.get("places", ())[:1]] for f in (cause, symptom))
    return bool(first) and first == second and same_phase(cause, symptom)


def exact_phases(report: Report) -> str | None:
    return (
        None if report.environment.exact_phases else "the phases could not be told apart with this version of Lightning"
    )


def marked(phase: str, key: Key | None = None) -> Need:
    """Without a Trainer, a phase is seen only where the loop marks it. `key` tells that from other time in it."""

    def need(report: Report) -> str | None:
        is_marked = any(window.total(key) if key else window.phase(phase) for window in report.timeline.windows)
        return None if is_marked or not report.environment.is_plain_loop else f'the loop has no health.phase("{phase}")'

    return need


def driver(report: Report) -> str | None:
    return (
        None if report.busy_source in ("nvml", "jetson") else "it needs the GPU driver's readings; see gpu-health env"
    )


def probe(name: str, if_absent: str | None = None) -> Need:
    def need(report: Report) -> str | None:
        state = report.probes.get(name)
        if state is None:
            return if_absent
        return None if state.status == "on" else f"{name} is {state.status}: {state.reason}"

    return need


def signal(key: Key) -> Need:
    why = f"it needs the signal {key}, which this machine did not give; see gpu-health env"
    return lambda report: None if any(key in window.sums for window in report.timeline.windows) else why
