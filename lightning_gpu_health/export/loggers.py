"""Sinks for the Trainer's loggers."""

from __future__ import annotations

import shutil
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Callable, Iterator, Sequence

from lightning_gpu_health.export.sinks import Ending, Sink
from lightning_gpu_health.export.wandb_run import SECTION, WandbRun, WandbSink
from lightning_gpu_health.guard import attempt
from lightning_gpu_health.patches import Patches
from lightning_gpu_health.record.finding import Finding
from lightning_gpu_health.record.report import Report
from lightning_gpu_health.render import markdown

_FABRICS = ("lightning_fabric", "lightning.fabric")  # each Trainer's CSVLogger derives from its Fabric's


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
        is_csv = any(
            cls.__module__ == f"{package}.loggers.csv_logs" for cls in type(logger).__mro__ for package in _FABRICS
        )
        yield name, partial(CsvSink if is_csv else MetricsSink, logger, section)


def save(logger: Any) -> None:
    """TensorBoardLogger.save() would also write hparams.yaml, for good, perhaps before the user has given any."""
    if _is_a(logger, "TensorBoardLogger"):
        logger.experiment.flush()
    elif hasattr(logger, "save"):
        logger.save()


class MetricsSink(Sink):
    """Our rows alone must not fail a run, although a logger may keep them and try again when Lightning flushes it."""

    def __init__(self, logger: Any, section: str) -> None:
        self._logger, self._section, self._patches = logger, section, Patches()
        self._has_failed = self._has_others_rows = self._is_inside = self._has_ended = False
        self._patches.put(logger, "log_metrics", self._note_rows)
        for method in ("save", "finalize"):
            if hasattr(logger, method):
                self._patches.put(logger, method, self._flush)

    def log(self, step: int, values: dict[str, float]) -> None:
        _, error = self._attempt(lambda: self._write(step, {self._section + name: values[name] for name in values}))
        if error is not None:
            self._has_failed = True
            raise error

    def _write(self, step: int, row: dict[str, float]) -> None:
        self._logger.log_metrics(row, step=step)
        if not self._has_others_rows:  # now, while a failure is plainly ours
            save(self._logger)

    def _attempt(self, call: Callable[[], Any]) -> tuple[Any, Exception | None]:
        """Within it, the logger's methods raise as they are."""
        self._is_inside = True
        try:
            return attempt(call)
        finally:
            self._is_inside = False

    def _note_rows(self, log_metrics: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._has_others_rows |= _is_not_ours(args[0] if args else kwargs.get("metrics", {}))
        return log_metrics(*args, **kwargs)

    def _flush(self, flush: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """After a failure this stays, through later calls of the Trainer too, until the logger has saved our rows."""
        if self._is_inside or self._has_others_rows or not self._has_failed:
            return flush(*args, **kwargs)
        result, error = self._attempt(lambda: flush(*args, **kwargs))
        if error is None and self._has_ended and self._attempt(lambda: save(self._logger))[1] is None:
            self._patches.remove()
        return result

    def conclude(self, ending: Ending) -> None:
        self._has_ended = True
        if self._has_others_rows or not self._has_failed:
            self._patches.remove()


class CsvSink(MetricsSink):
    """For a new column, Lightning rewrites the whole file in place. On a full disk that would lose the user's rows."""

    _names: frozenset[str] = frozenset()  # that have their columns

    def _write(self, step: int, row: dict[str, float]) -> None:
        writer = self._logger.experiment
        try:
            with nullcontext() if row.keys() <= self._names else _undone_on_error(writer):
                self._logger.log_metrics(row, step=step)
                self._logger.save()  # as Lightning does after each of the user's rows
        finally:
            writer.metrics[:] = filter(_is_not_ours, writer.metrics)
        self._names = self._names.union(row)


@contextmanager
def _undone_on_error(writer: Any) -> Iterator[None]:
    """Puts back a CSV writer's file, its columns and the rows that it had yet to write."""
    files, path = writer._fs, writer.metrics_file_path
    backup, before = f"{path}.gpu-health", {"metrics": list(writer.metrics), "metrics_keys": list(writer.metrics_keys)}

    def remove(file: str) -> None:
        if files.exists(file):
            files.rm_file(file)

    with ExitStack() as always, ExitStack() as on_error:
        always.callback(remove, backup)
        if files.isfile(path):
            with files.open(path, "rb") as original, files.open(backup, "wb") as copy:
                shutil.copyfileobj(original, copy)
            on_error.callback(files.mv, backup, path)
        elif not files.exists(path):  # only what this write creates may be removed
            on_error.callback(remove, path)
        on_error.callback(vars(writer).update, before)
        yield
        on_error.pop_all()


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
