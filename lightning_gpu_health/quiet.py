"""Hears chosen warnings and keeps them from the terminal, without disturbing the user's filters."""

from __future__ import annotations

import re
import warnings
from contextlib import suppress
from typing import Any, Callable


class Muffled:
    """An entry at the front of `warnings.filters`. Unlike catch_warnings, it makes no once-only warning show again."""

    def __init__(self, pattern: str, heard: Callable[[], object] = int) -> None:
        self._pattern, self._heard = re.compile(pattern), heard
        self._entry: Any = ("ignore", self, Warning, None, 0)
        self._lists: list[Any] = []  # catch_warnings swaps the list for a copy

    def match(self, text: str) -> bool:
        if self._pattern.search(text):
            self._heard()
            return True
        return False

    @property
    def is_first(self) -> bool:
        return bool(warnings.filters) and warnings.filters[0] is self._entry

    def go_first(self) -> None:
        filters: Any = warnings.filters
        with suppress(ValueError):
            filters.remove(self._entry)
        filters.insert(0, self._entry)
        self._lists.append(filters)

    __enter__ = go_first

    def __exit__(self, *error: object) -> None:
        self._lists.append(warnings.filters)
        for filters in self._lists:
            with suppress(ValueError):
                filters.remove(self._entry)
        self._lists.clear()
