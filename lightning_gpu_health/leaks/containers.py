"""The user's containers, whatever they hold: how long each is, and what an item weighs. Few items are touched."""

from __future__ import annotations

import sys
from collections import deque
from dataclasses import dataclass
from itertools import islice
from typing import Any, Iterable

import torch

from lightning_gpu_health.leaks import graphs, objects
from lightning_gpu_health.leaks.census import Census, Holding

_SMALL = 16
_ITEMS, _DEEPEST = 4, 4
_SIZED = (str, bytes, bytearray, int, float, list, tuple, dict, set)


@dataclass(frozen=True)
class Container:
    holding: Holding
    name: str | None  # the attribute that it is under
    value: Any
    length: int

    def last_items(self) -> list[Any]:
        return _last_items(self.value)

    def bytes_per_item(self, with_buffers: bool = True) -> float:
        items = self.last_items()
        return sum(weigh(item, with_buffers) for item in items) / max(1, len(items))


class Containers(Census):
    """For each attribute, the longest container in it. Only small containers are looked into."""

    def __init__(self, roots: Iterable[tuple[str, Any]]) -> None:
        self.found: dict[str, Container] = {}
        super().__init__(roots)

    def _fill(self, holding: Holding, value: Any, weight: float, name: str | None, depth: int) -> None:
        kind = objects.kind_of(type(value))
        if kind == "object" and depth <= 2:
            for inner_name, inner in objects.attributes(value):
                self._fill(holding, inner, weight, inner_name, depth + 1)
        elif kind == "container" and (not depth or self._is_new(value)):
            length, longest = objects.length_of(value), self.found.get(holding.path)
            if longest is None or length > longest.length:
                self.found[holding.path] = Container(holding, name, value, length)
            for item, _ in objects.sample(value)[1] if length <= _SMALL and depth < 2 else ():
                self._fill(holding, item, weight, name, depth + 1)


def weigh(value: Any, with_buffers: bool, depth: int = 0) -> float:
    """About the bytes that a value keeps. Without buffers, only Python's own objects, whose counts a reader changes."""
    cls = type(value)
    own = float(sys.getsizeof(value) if cls in _SIZED else vars(type)["__basicsize__"].__get__(cls) + 16)
    numpy, images = sys.modules.get("numpy"), sys.modules.get("PIL.Image")
    if issubclass(cls, torch.Tensor):
        _, size, on_gpu = graphs.storage_of(value)
        return own + size * (with_buffers and not on_gpu)
    if numpy and issubclass(cls, numpy.ndarray):
        return own + float(vars(numpy.ndarray)["nbytes"].__get__(value)) * with_buffers
    if images and issubclass(cls, images.Image):
        width, height = map(int, vars(value).get("_size", (0, 0)))
        return own + 4.0 * width * height * with_buffers
    if depth >= _DEEPEST or objects.kind_of(cls) == "nothing":
        return own
    if objects.kind_of(cls) == "object":
        return own + sum(weigh(inner, with_buffers, depth + 2) for _, inner in objects.attributes(value)[:_SMALL])
    items = _last_items(value)
    each = sum(weigh(item, with_buffers, depth + 1) for item in items) / max(1, len(items))
    return own + each * objects.length_of(value)


def _last_items(container: Any) -> list[Any]:
    cls = type(container)
    base: Any = next(one for one in (list, tuple, dict, deque, set, frozenset) if issubclass(cls, one))
    if base in (list, tuple):
        return list(base.__getitem__(container, slice(-_ITEMS, None)))
    items = reversed(dict.values(container)) if base is dict else base.__iter__(container)
    try:
        return list(islice(items, _ITEMS))
    except RuntimeError:  # another thread changed it
        return []
