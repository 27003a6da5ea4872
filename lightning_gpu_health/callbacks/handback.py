"""Gets the report from a spawned rank 0 back to the parent, in which no hook runs."""

from __future__ import annotations

import os
import tempfile
import uuid
import weakref
from contextlib import suppress
from typing import Any, get_args

from lightning_gpu_health.record.files import load_report, write_whole
from lightning_gpu_health.record.report import Report, Stage
from lightning_gpu_health.record.schema import to_json
from lightning_gpu_health.render.html import NotebookReport


class SpawnedReport:
    """Names temporary files. They are written only by a spawned child, and removed when they have been read."""

    def __init__(self, path: str | None = None, home: int | None = None) -> None:
        self._home = os.getpid() if home is None else home
        if path is None or self._home == os.getpid():  # a copy in the same process is another callback
            path = os.path.join(tempfile.gettempdir(), f"gpu-health-{uuid.uuid4().hex}.json")
            weakref.finalize(self, _remove, path, self._home)
        self._path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return SpawnedReport, (self._path, self._home)

    def give(self, report: Report) -> None:
        write_whole(f"{self._path}.{report.stage}", to_json(report))

    def take(self) -> dict[str, Report]:
        """By stage."""
        paths = filter(os.path.exists, _files(self._path)) if os.getpid() == self._home else ()
        reports: dict[str, Report] = {report.stage: NotebookReport.of(report) for report in map(load_report, paths)}
        _remove(self._path, self._home)
        return reports


Handback = SpawnedReport  # its name in released pickles


def _remove(path: str, home: int) -> None:
    for file in _files(path) if os.getpid() == home else ():
        with suppress(OSError):
            os.remove(file)


def _files(path: str) -> list[str]:
    return [f"{path}.{stage}" for stage in get_args(Stage)]
