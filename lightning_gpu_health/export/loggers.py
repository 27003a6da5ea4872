"""Sinks for the Trainer's loggers."""

from __future__ import annotations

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
        yield name, partial(CsvSink if _is_a(logger, "CSVLogger") else MetricsSink, logger, section)


class MetricsSink(Sink):
    """Our rows alone must not fail a run, although a logger may keep them and try again when Lightning flushes it."""

    def __init__(self, logger: Any, section: str) -> None:
        self._logger, self._section, self._patches = logger, section, Patches()
        self._has_failed = self._has_others_rows = self._is_inside = self._has_ended = False
        self._patches.put(logger, "log_metrics", self._note_rows)
        for method in ("save", "finalize"):
            if hasattr(logger, method):
                self._patches.put(logger, method, self._flush, method)

    def log(self, step: int, values: dict[str, float]) -> None:
        _, error = self._attempt(lambda: self._write(step, {self._section + name: values[name] for name in values}))
        if error is not None:
            self._has_failed = True
            raise error

    def _write(self, step: int, row: dict[str, float]) -> None:
        self._logger.log_metrics(row, step=step)
        if not self._has_others_rows and hasattr(self._logger, "save"):  # now, while a failure is plainly ours
            self._logger.save()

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

    def _flush(self, method: str, flush: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """After a failure this stays, through later calls of the Trainer too, until the logger has saved our rows."""
        if self._is_inside or self._has_others_rows or not self._has_failed:
            return flush(*args, **kwargs)
        result, error = self._attempt(lambda: flush(*args, **kwargs))
        if error is None and self._has_ended and method == "save":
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
        columns, path = list(writer.metrics_keys), writer.metrics_file_path
        with ExitStack() as on_error:
            on_error.callback(lambda: setattr(writer, "metrics", list(filter(_is_not_ours, writer.metrics))))
            on_error.callback(setattr, writer, "metrics_keys", columns)
            with nullcontext() if row.keys() <= self._names else _backed_up(writer._fs, path):
                self._logger.log_metrics(row, step=step)
                self._logger.save()  # as Lightning does after each of the user's rows
            on_error.pop_all()
        self._names = self._names.union(row)


@contextmanager
def _backed_up(files: Any, path: str) -> Iterator[None]:
    """An error inside puts the file back as it was."""
    backup = f"{path}.gpu-health"
    with ExitStack() as stack:
        if files.isfile(path):
            stack.callback(lambda: files.exists(backup) and files.rm_file(backup))
            files.cp_file(path, backup)
            stack.push(lambda kind, *_: bool(kind and files.mv(backup, path)))
        yield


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
