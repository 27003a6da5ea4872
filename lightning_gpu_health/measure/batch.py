"""How much a batch holds."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping
from itertools import islice
from math import prod
from typing import Any, Iterator

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_gpu_health.guard import Guard

_MOST_PARTS = 256
_FEW_PARTS = 8


def parts_of(batch: object) -> Iterator[Any]:
    """The batch, and what it holds at any depth, up to a limit."""
    parts: list[Any] = [batch]
    for part in islice(parts, _MOST_PARTS):
        yield part
        if isinstance(part, (Tensor, str, bytes)):
            continue
        if isinstance(part, (list, tuple)):
            parts += () if _holds_text(part) else part[:_MOST_PARTS]
        elif isinstance(part, Mapping):
            parts += islice(part.values(), _MOST_PARTS)
        elif dataclasses.is_dataclass(part):
            parts += [getattr(part, field.name, None) for field in dataclasses.fields(part)]
        elif hasattr(type(part), "to"):  # a batch class of its own, which Lightning moves by that method
            parts += islice(getattr(part, "__dict__", {}).values(), _MOST_PARTS)


def _holds_text(part: object) -> bool:
    return isinstance(part, (list, tuple)) and len(part) > 0 and isinstance(part[0], (str, bytes))


def measure_batch(batch: object) -> tuple[int | None, int, int]:
    """Samples, elements and bytes. The samples are the first dimension, if all parts agree on it."""
    sizes: set[int] = set()
    packed: set[int] = set()
    graphs: set[int] = set()
    elements = byte_count = 0
    for part in parts_of(batch):
        if id(part) in packed:
            continue
        if isinstance(part, Tensor):
            shape = (part.size(0),) if part.is_nested else part.shape
            count = prod(shape)
            elements += count
            byte_count += count * part.element_size()
            if shape:
                sizes.add(shape[0])
        elif hasattr(type(part), "num_graphs"):  # a batch of graphs, whose tensors count nodes and edges
            graphs.add(part.num_graphs)
        elif _holds_text(part):
            sizes.add(len(part))
        elif isinstance(part, PackedSequence):  # its first dimension counts tokens
            packed.update(map(id, part))
        elif "numpy" in sys.modules and isinstance(part, sys.modules["numpy"].ndarray):
            elements += part.size
            byte_count += part.nbytes
            sizes.update(part.shape[:1])
    sizes = graphs or sizes
    return sizes.pop() if len(sizes) == 1 else None, elements, byte_count


class BatchMeter:
    """Most batches are a tensor or a few, shaped like the last. Then that one's measure will do."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._shapes: object = None
        self._measure: tuple[int | None, int, int] | None = None

    def measure(self, batch: Any) -> tuple[int | None, int, int]:
        shapes: Any = None
        try:
            if type(batch) is Tensor:
                shapes = batch.shape
            elif type(batch) in (list, tuple) and len(batch) <= _FEW_PARTS:
                shapes = [part.shape for part in batch if type(part) is Tensor]
                shapes = shapes if len(shapes) == len(batch) else None
        except RuntimeError:  # a nested tensor has no shape
            pass
        if shapes is None or shapes != self._shapes:
            self._shapes, self._measure = shapes, self._guard.call("batch size", measure_batch, batch)
        return self._measure or (None, 0, 0)
