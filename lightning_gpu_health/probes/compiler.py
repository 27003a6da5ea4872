"""What is compiled or tuned anew while training runs: torch.compile's graphs, and cuDNN's choice of algorithms."""

from __future__ import annotations

import re
import sys
from collections import Counter
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from lightning_gpu_health.probes.base import Context, Probe, Step
from lightning_gpu_health.probes.training_loop import MOST_PARAMETERS
from lightning_gpu_health.record import keys
from lightning_gpu_health.record.source_text import masked
from lightning_gpu_health.record.timeline import WARMUP_STEPS
from lightning_gpu_health.record.window import Window
from lightning_gpu_health.support.user_code import USER

_TIMERS = ("_compile.compile_inner", "_compile.<locals>.compile_inner", "_compile")  # by torch's version
_LIMIT = re.compile(r"(recompile|cache.size).limit", re.IGNORECASE)
_GUARDS_LINE = re.compile(r"# ([^#\n]+?):(\d+) in \S+")
_VERSION = re.compile(r"^\d+/(\d+): ")
_KEY = re.compile(r"\b[LG]\[$|tensor $")  # what stands before the name of a variable
_MOST_SHAPES = 1000


def _dynamo() -> Any:
    """The module with torch.compile's records, if the run has imported it."""
    module = sys.modules.get("torch._dynamo.utils")
    return module if hasattr(module, "guard_failures") and hasattr(module, "compilation_time_metrics") else None


def _compile_times() -> list[float]:
    timers = dynamo.compilation_time_metrics if (dynamo := _dynamo()) else {}
    return next((timers[name] for name in _TIMERS if name in timers), []) if timers else []


def has_compiled() -> bool:
    return bool(_compile_times())


class CompilerProbe(Probe):
    name = "compiler"

    def __init__(self, context: Context) -> None:
        self.context, self._seen, self._seconds = context, len(_compile_times()), 0.0
        self._before = _failures(), _limits_reached()  # an earlier run's
        self._shapes: set[int] = set()

    def end_step(self, step: Step) -> None:
        record, times = self.context.record, _compile_times()
        if not times and not torch.backends.cudnn.benchmark:
            self.rest()
        if len(times) != self._seen:
            new, self._seen = times[self._seen :], len(times)
            if record.compiles.gave_up_at is None and self._has_given_up():
                record.compiles = replace(record.compiles, gave_up_at=record.steps)
            if record.steps > WARMUP_STEPS and new:
                self._seconds += sum(new)
                record.compiles = replace(record.compiles, steps=record.compiles.steps + 1, latest=record.steps)
        if (elements := self.context.loaders.batch.elements) not in self._shapes and len(self._shapes) < _MOST_SHAPES:
            self._shapes.add(elements)
            if record.steps > WARMUP_STEPS and self._tunes_convolutions():
                record.compiles = replace(record.compiles, new_shapes=record.compiles.new_shapes + 1)

    def fill(self, window: Window) -> None:
        window.add(keys.COMPILE_SECONDS, self._seconds or None)
        self._seconds = 0.0

    def update(self) -> None:
        record, failures = self.context.record, _failures()
        new = {code: failed[len(self._before[0].get(code, ())) :] for code, failed in failures.items()}
        code = max(new, key=lambda one: len(new[one]), default=None)
        if code is None or not new[code]:
            return
        attempts, text = _attempts([str(getattr(failure, "reason", failure)) for failure in new[code]])
        gave_up = self._has_given_up()
        lines = [(file, int(line)) for file, line in _GUARDS_LINE.findall(text)] + [
            (code.co_filename, code.co_firstlineno)
        ]
        package = self.context.lines.namer.user_code.package
        lines = [(code.co_filename if code.co_filename.endswith(file) else file, line) for file, line in lines]
        file, line = next(
            (pair for pair in lines if package(pair[0]) == USER and record.profile.text(*pair)), (None, None)
        )
        # A guard quotes the user's source after a "#", and may compare with a string of theirs.
        reason = _VERSION.sub("", masked(text.strip().partition("\n")[0], keeps=_KEY).strip())[:200]
        record.compiles = replace(
            record.compiles,
            count=max(1, attempts - gave_up),
            gave_up=gave_up,
            reason=reason,
            file=file,
            line=line,
        )

    def _has_given_up(self) -> bool:
        return _limits_reached() > self._before[1]

    def _tunes_convolutions(self) -> bool:
        if self.context.device.type != "cuda" or not torch.backends.cudnn.benchmark:
            return False
        model = self.context.loop.model
        layers = () if model is None else islice(model.modules(), MOST_PARAMETERS)
        return any(isinstance(layer, torch.nn.modules.conv._ConvNd) for layer in layers)


def _attempts(reasons: list[str]) -> tuple[int, str]:
    """How often a function was to be compiled again, and why its newest version did not do.

    Each time, torch gives a reason for every version so far. Old releases give one in all, with no number.
    """
    versions = [int(found[1]) if (found := _VERSION.match(reason)) else 0 for reason in reasons]
    newest = max(reversed(range(len(reasons))), key=versions.__getitem__)
    return max(Counter(versions).values()), reasons[newest]


def _failures() -> dict[Any, list[Any]]:
    """The guards that have failed, by function."""
    found = dict(dynamo.guard_failures) if (dynamo := _dynamo()) else {}
    return {code: list(failed) for code, failed in found.items()}


def _limits_reached() -> int:
    counters = dynamo.counters if (dynamo := _dynamo()) else {}
    kinds = (counters.get(kind, {}) for kind in ("unimplemented", "graph_break"))
    return sum(count for kind in kinds for text, count in list(kind.items()) if _LIMIT.search(text))
