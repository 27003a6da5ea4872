"""Finds the line that switches autograd's anomaly mode on, by reading the user's source."""

from __future__ import annotations

import ast
import linecache
import sys
from contextlib import suppress
from typing import Iterator

from lightning_gpu_health.measure.lines.user_code import USER, UserCode


def switched_on_at(user_code: UserCode) -> tuple[str, int] | None:
    """None unless exactly one line can have done it."""
    modules = (vars(module).get("__file__") for module in sys.modules.copy().values() if type(module) is type(sys))
    files = {file for file in (*modules, *linecache.cache.copy()) if type(file) is str}
    found = [(file, line) for file in files if user_code.package(file) == USER for line in _switches(file)]
    return found[0] if len(found) == 1 else None


def _switches(file: str) -> Iterator[int]:
    source = "".join(linecache.getlines(file))
    with suppress(SyntaxError, ValueError, RecursionError):
        for call in ast.walk(ast.parse(source)) if "detect_anomaly" in source else ():
            if isinstance(call, ast.Call):
                name = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
                values = [word.value for word in call.keywords if word.arg == "detect_anomaly"]
                if name in ("detect_anomaly", "set_detect_anomaly"):
                    values += call.args[:1] or [call]
                yield from (value.lineno for value in values if getattr(value, "value", True) is not False)
