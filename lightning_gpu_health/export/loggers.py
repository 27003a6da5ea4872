"""Sinks for the Trainer's loggers."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Iterator, Sequence

from lightning_gpu_health.export.sinks import Ending, Sink
from lightning_gpu_health.export.wandb_run import SECTION, WandbRun, WandbSink
from lightning_gpu_health.guard import attempt
from lightning_gpu_health.patches import Patches
from lightning_gpu_health.record.finding import Finding
from lightning_gpu_health.record.report import Report
from lightning_gpu_health.render import markdown


def checked(loggers: Any) -> list[Any]:
    """What a user gave to watch(), as loggers."""
    given = [] if loggers is None else list(loggers) if isinstance(loggers, (list, tuple)) else [loggers]
    found = [WandbRun(one) if type(one).__module__.startswith("wandb.") else one for one in given]
    for logger in found:
        if not callable(getattr(logger, "log_metrics", None)):
            raise TypeError(f"loggers must be Lightning or Fabric loggers or a wandb run, not {logger!r}")
    return found


def sinks_for(
    loggers: Sequence[Any], alerts: bool, with_media: bool, stage: str = "fit"
) -> Iterator[tuple[str, Callable[[], Sink]]]:
    section = SECTION if stage == "fit" else f"{SECTION}{stage}/"
    for logger in loggers:
        alike = [id(other) for other in loggers if type(other) is type(logger)]
        name = f"logger {type(logger).__name__}" + (f" {alike.index(id(logger)) + 1}" if len(alike) > 1 else "")
        if _is_a(logger, "WandbLogger") or isinstance(logger, WandbRun):
            yield name, partial(WandbSink, logger, section, alerts, with_media)
        if _is_a(logger, "TensorBoardLogger") and with_media:
            yield name, partial(TensorBoardSink, logger, section)
        yield name, partial(MetricsSink, logger, section)


class MetricsSink(Sink):
    """Our rows alone must not fail a run, although a logger may keep them and try again when Lightning flushes it."""

    def __init__(self, logger: Any, section: str) -> None:
        self._logger, self._section, self._patches = logger, section, Patches()
        self._has_failed = self._has_others_rows = False
        self._patches.put(logger, "log_metrics", self._note_rows)
        if hasattr(logger, "finalize"):
            self._patches.put(logger, "finalize", self._finalize)

    def log(self, step: int, values: dict[str, float]) -> None:
        _, error = attempt(lambda: self._write(step, {self._section + name: value for name, value in values.items()}))
        if error is not None:
            self._has_failed = True
            if _is_a(self._logger, "CSVLogger"):
                self._logger.experiment.metrics[:] = filter(_is_not_ours, self._logger.experiment.metrics)
            raise error

    def _write(self, step: int, row: dict[str, float]) -> None:
        self._logger.log_metrics(row, step=step)
        if _is_a(self._logger, "CSVLogger"):  # as Lightning does after each of the user's rows
            self._logger.save()

    def _note_rows(self, log_metrics: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._has_others_rows |= _is_not_ours(args[0] if args else kwargs.get("metrics", {}))
        return log_metrics(*args, **kwargs)

    def _finalize(self, finalize: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._patches.remove()
        if self._has_failed and not self._has_others_rows:
            return attempt(lambda: finalize(*args, **kwargs))[0]
        return finalize(*args, **kwargs)

    def conclude(self, ending: Ending) -> None:
        if not self._has_failed:
            self._patches.remove()


class TensorBoardSink(Sink):
    def __init__(self, logger: Any, section: str) -> None:
        self._logger, self._section, self._step = logger, section, 0

    def log(self, step: int, values: dict[str, float]) -> None:
        self._step = step

    def announce(self, report: Report, new: Sequence[Finding]) -> None:
        self._logger.experiment.add_text(self._section + "findings", markdown.findings(report), self._step)

    def conclude(self, ending: Ending) -> None:
        self.announce(ending.report, ending.new)


def _is_not_ours(row: Any) -> bool:
    return not any(SECTION in str(name) for name in row)


def _is_a(logger: object, class_name: str) -> bool:
    """By name, since each of Lightning's two namespaces has a class of its own."""
    return any(cls.__name__ == class_name for cls in type(logger).__mro__)
