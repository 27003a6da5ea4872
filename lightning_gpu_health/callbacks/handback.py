"""Gets the report from a spawned rank 0 back to the parent, in which no hook runs."""

from __future__ import annotations

import os
import tempfile
import uuid
import weakref
from contextlib import suppress
from typing import Any

from lightning_gpu_health.record.files import load_report, write_whole
from lightning_gpu_health.record.report import Report
from lightning_gpu_health.record.schema import to_json
from lightning_gpu_health.render.html import NotebookReport


class SpawnedReport:
    """Names a temporary file. It is written only by a spawned child, and removed when it has been read."""

    def __init__(self, path: str | None = None, home: int | None = None) -> None:
        self._home = os.getpid() if home is None else home
        if path is None or self._home == os.getpid():  # a copy in the same process is another callback
            path = os.path.join(tempfile.gettempdir(), f"gpu-health-{uuid.uuid4().hex}.json")
            weakref.finalize(self, _remove, path, self._home)
        self._path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return SpawnedReport, (self._path, self._home)

    def give(self, report: Report) -> None:
        write_whole(self._path, to_json(report))

    def take(self) -> Report | None:
        if os.getpid() != self._home or not os.path.exists(self._path):
            return None
        report = load_report(self._path)
        _remove(self._path, self._home)
        return NotebookReport.of(report)


Handback = SpawnedReport  # its name in released pickles


def _remove(path: str, home: int) -> None:
    if os.getpid() == home:
        with suppress(OSError):
            os.remove(path)
