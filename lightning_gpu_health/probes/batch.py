"""How much a batch holds."""

from __future__ import annotations

import sys
from itertools import islice
from math import isfinite, prod
from typing import Any, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils.rnn import PackedSequence

from lightning_gpu_health.probes.base import Context, Probe, Step
from lightning_gpu_health.probes.training_loaders import BatchSize
from lightning_gpu_health.support import objects
from lightning_gpu_health.support.walker import contents, walk

_MOST_PARTS = 256
_STEADY = 100  # equal batches in a row
_PLAIN = (list, tuple, dict)
_GRAPH_COUNTS = ("num_graphs", "_num_graphs")


def parts_of(batch: Any) -> Iterable[Any]:
    """What a batch holds at any depth, up to a limit. Only what is stored is read, since a mapping may be lazy."""
    cls = type(batch)
    parts = list(islice(batch.values() if cls is dict else batch, _MOST_PARTS)) if cls in _PLAIN else [batch]
    return parts if {*map(type, parts)} == {Tensor} else walk([batch], _inside, _MOST_PARTS)


def _inside(part: Any) -> list[Any]:
    if objects.kind_of(type(part)) != "container" and not _is_a_batch_class(type(part)):
        return []
    items = contents(part, _MOST_PARTS)
    return [] if issubclass(type(part), (list, tuple)) and _is_text(items) else items


def tensors_in(batch: object) -> list[Tensor]:
    return [part for part in parts_of(batch) if issubclass(type(part), Tensor)]


@objects.per_class
def _is_a_batch_class(cls: type) -> bool:
    """A mapping, a dataclass, or a class with a `to`, by which Lightning moves it."""
    names = {name for ancestor in objects.ancestors(cls) for name in objects.class_dict(ancestor)}
    return bool(names & {"keys", "to", "__dataclass_fields__"}) and not issubclass(cls, (Module, Tensor))


def _is_text(items: Sequence[object]) -> bool:
    return bool(items) and issubclass(type(items[0]), (str, bytes))


def measure_batch(batch: object) -> BatchSize:
    """The samples are the first dimension, if all parts agree on it."""
    sizes: set[int] = set()
    packed: set[int] = set()
    graphs: set[int] = set()
    elements = byte_count = 0
    for part in parts_of(batch):
        cls = type(part)
        if id(part) in packed:
            continue
        if issubclass(cls, Tensor):
            shape, item_bytes = _shape(part) if cls is Tensor else _shape_of_subclass(part)
            count = prod(shape)
            elements, byte_count = elements + count, byte_count + count * item_bytes
            sizes.update(shape[:1])
        elif issubclass(cls, PackedSequence):  # its first dimension counts tokens
            packed.update(map(id, part))
        elif issubclass(cls, (list, tuple)):
            sizes.update([objects.length_of(part)] if _is_text(objects.first_items(part, 1)) else ())
        elif "numpy" in sys.modules and issubclass(cls, sys.modules["numpy"].ndarray):
            elements += part.size
            byte_count += part.nbytes
            sizes.update(part.shape[:1])
        elif _is_a_batch_class(cls):  # the tensors of a batch of graphs count nodes and edges
            graphs.update(n for name, n in objects.attributes(part) if name in _GRAPH_COUNTS and type(n) is int)
    sizes = graphs or sizes
    return BatchSize(sizes.pop() if len(sizes) == 1 else None, elements, byte_count)


def _shape(tensor: Tensor) -> tuple[tuple[int, ...], int]:
    """A tensor's shape, and the bytes of one element."""
    return (tensor.size(0),) if tensor.is_nested else tuple(tensor.shape), tensor.element_size()


def _shape_of_subclass(tensor: Tensor) -> tuple[tuple[int, ...], int]:
    with torch._C.DisableTorchFunctionSubclass():
        return _shape(tensor)


class BatchProbe(Probe):
    """Measures each batch. After a long row of equal ones it rests, but for an epoch's last, until one differs."""

    name = "batch size"
    _size = BatchSize()
    _equal = 0  # in a row

    def count_batch(self, step: Step) -> None:
        record, loaders = self.context.record, self.context.loaders
        loaders.batch = BatchSize()  # should measuring fail
        size = measure_batch(step.batch)
        loaders.batch = size._replace(samples=None) if self.context.options.batch_size_fn else size
        self._size, self._equal = size, self._equal + 1 if size == self._size else 0
        if self._equal >= _STEADY:
            self.rest()
            if record.epoch_steps:
                self.next_step = min(self.next_step, (record.steps // record.epoch_steps + 1) * record.epoch_steps)


class BatchSizeFnProbe(Probe):
    @classmethod
    def name_in(cls, context: Context) -> str | None:
        return "batch_size_fn" if context.options.batch_size_fn else None

    def count_batch(self, step: Step) -> None:
        loaders = self.context.loaders
        loaders.batch = loaders.batch._replace(samples=None)
        if step.batch is not None and self.context.options.batch_size_fn:
            count = float(self.context.options.batch_size_fn(step.batch))
            if not (isfinite(count) and count >= 0):
                raise ValueError(f"it returned {count}, which is no count")
            loaders.batch = loaders.batch._replace(samples=count)
