"""What the callbacks in one Trainer ask for, taken together."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Callable, Sequence

from lightning_gpu_health.judge.findings import CODES
from lightning_gpu_health.judge.gate import Gate
from lightning_gpu_health.record.figures import METRICS

_TAKEN_FROM_ANY = ("detect_leaks", "tune_workers", "max_workers", "report_dir", "batch_size_fn", "alerts")


@dataclass(frozen=True)
class Options:
    """Released pickles name this class and its fields."""

    whole: bool = False  # there is a GpuHealth; else a detector or a tuner is on its own
    detect_leaks: bool = False
    tune_workers: bool = False
    max_workers: int | None = None
    gate: Gate | None = None
    report_dir: str | None = None
    batch_size_fn: Callable[[Any], Any] | None = None
    ignore: tuple[str, ...] = ()
    alerts: bool = False
    verbose: bool = True

    @property
    def ignored(self) -> list[str]:
        if self.whole:
            return list(self.ignore)
        own = (
            *(("graph_leak", "tensor_growth") if self.detect_leaks else ()),
            *(("input_bound",) if self.tune_workers else ()),
        )
        return [code for code in CODES if code not in own]

    @property
    def metrics(self) -> tuple[str, ...]:
        return METRICS if self.whole else ("retained_graphs", *(("num_workers",) if self.tune_workers else ()))


def joined(wishes: Sequence[Options]) -> Options:
    """Each setting is the first one's that has any. A code that some gate fails on is not ignored."""
    first_given = {name: next(filter(None, (getattr(one, name) for one in wishes)), None) for name in _TAKEN_FROM_ANY}
    gated = {code for one in wishes if one.gate for code in one.gate.fail_on}
    ignore = tuple(code for code in wishes[0].ignore if code not in gated)
    return replace(wishes[0], ignore=ignore, **{name: value for name, value in first_given.items() if value})
