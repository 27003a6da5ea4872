"""How much a batch holds."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping
from itertools import islice
from math import isfinite, prod
from typing import Any, Iterator

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_gpu_health.measure.probe import Context, Probe, Step

_MOST_PARTS = 256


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


class BatchProbe(Probe):
    name = "batch size"

    def count_batch(self, step: Step) -> None:
        samples, step.elements, self.context.loaders.batch_bytes = measure_batch(step.batch)
        step.samples = None if self.context.batch_size_fn else samples


class BatchSizeFnProbe(Probe):
    @classmethod
    def name_in(cls, context: Context) -> str | None:
        return "batch_size_fn" if context.batch_size_fn else None

    def count_batch(self, step: Step) -> None:
        if step.batch is not None and self.context.batch_size_fn:
            count = float(self.context.batch_size_fn(step.batch))
            if not (isfinite(count) and count >= 0):
                raise ValueError(f"it returned {count}, which is no count")
            step.samples = count
