"""The folder that a run saves into, which earlier and simultaneous runs may share."""

from __future__ import annotations

import json
import re
from contextlib import ExitStack, suppress
from typing import Any

from filelock import FileLock
from fsspec.core import url_to_fs

from lightning_gpu_health.record.files import REPORT_NAME, is_local, rename, write_whole

LOCK_NAME = ".report.lock"
LOCK_PATIENCE = 3.0  # seconds


class ReportFolder:
    """report.json is the run's that saved last. Any other is kept as report-<its run id>.json."""

    def __init__(self, location: str, run_id: str) -> None:
        self.location = location.rstrip("/") or "/"
        self.report_path = f"{self.location}/{REPORT_NAME}"
        self._run_id = run_id

    def save(self, suffix: str, text: str) -> None:
        filesystem, root = url_to_fs(self.location)
        filesystem.makedirs(root, exist_ok=True)
        with ExitStack() as stack:
            with suppress(NotImplementedError):  # a file system without locks
                stack.enter_context(
                    FileLock(f"{root}/{LOCK_NAME}", LOCK_PATIENCE) if is_local(filesystem) else ExitStack()
                )
            owner = self._owner(filesystem, f"{root}/{REPORT_NAME}")
            if suffix != "json" and owner != self._run_id:  # another run has saved since ours did
                write_whole(f"{self.location}/report-{self._run_id}.{suffix}", text)
                return
            for kept in ("json", "html") if owner != self._run_id else ():
                with suppress(FileNotFoundError):
                    rename(filesystem, f"{root}/report.{kept}", f"{root}/report-{owner}.{kept}")
            write_whole(f"{self.location}/report.{suffix}", text)
            with suppress(FileNotFoundError):
                filesystem.rm_file(f"{root}/report-{self._run_id}.{suffix}")

    def _owner(self, filesystem: Any, path: str) -> str:
        """The id of the run whose report lies there. It becomes part of a file's name, so it must be a plain word."""
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError, RecursionError):
            run_id: str = json.loads(filesystem.cat_file(path))["environment"]["run_id"]
            if re.fullmatch(r"[\w-]{1,64}", run_id):
                return run_id
        return f"before-{self._run_id}"
