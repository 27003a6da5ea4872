"""Looks for what holds the host's memory, once that has begun to climb."""

from __future__ import annotations

import gc
import sys
import types
from collections import deque
from dataclasses import replace
from typing import Any, Iterator

from lightning_gpu_health.leaks import heap, objects
from lightning_gpu_health.leaks.containers import Container, Containers
from lightning_gpu_health.leaks.source import Target, find_assignment, find_store, store_of_cache
from lightning_gpu_health.measure import machine
from lightning_gpu_health.measure.probe import Context, Probe, Step
from lightning_gpu_health.record.observed import Pile, Store

_RISE = 12e6  # bytes since the last look
_SHORTEST_GAP = 8  # steps; it widens with the run
_IN_WORKERS = 100e6
_WORTH_A_COLLECTION = 200e6
_PYPLOT = "matplotlib.pyplot"


class HostMemoryProbe(Probe):
    @classmethod
    def name_in(cls, context: Context) -> str | None:
        return "memory holders" if context.detect_leaks else None

    def __init__(self, context: Context) -> None:
        self.context, self.next_step = context, _SHORTEST_GAP
        self._first_bytes = self._bytes = 0.0
        self._in_use = 0.0, 0.0
        self._lengths: tuple[int, dict[str, int]] = 0, {}  # at the last look, and its step
        self._has_seen_workers = False
        gc.callbacks.append(self._on_collection)

    def end_step(self, step: Step) -> bool:
        record, loaders = self.context.record, self.context.loaders
        self.next_step, self._first_bytes = record.steps + _SHORTEST_GAP, self._first_bytes or record.main_bytes
        if not self._has_seen_workers and loaders.worker_bytes * len(loaders.pids) > _IN_WORKERS:
            self._has_seen_workers = True
            self._look_for_workers()
        if record.main_bytes < max(self._bytes, self._first_bytes) + _RISE:
            return False
        self.next_step += min(512, record.steps // 3)
        with heap.collector_paused():
            return self._look()

    def stop(self) -> None:
        """A collection may pause for long, and makes a parent copy pages too. So we run one only at the end."""
        record = self.context.record
        if record.status == "finished" and record.pile is None and self._grown() > _WORTH_A_COLLECTION:
            gc.collect()
        gc.callbacks.remove(self._on_collection)

    def _on_collection(self, moment: str, info: dict[str, int]) -> None:
        if info["generation"] == 2 and self._grown() > _WORTH_A_COLLECTION / 2:
            before, self._in_use, record = self._in_use, machine.memory_in_use(), self.context.record
            if moment == "stop":
                record.garbage_bytes = max(record.garbage_bytes, *(was - now for was, now in zip(before, self._in_use)))

    def _grown(self) -> float:
        return self.context.record.main_bytes - self._first_bytes if self._first_bytes else 0.0

    def _look(self) -> bool:
        record, census = (
            self.context.record,
            Containers([*self._data_sets(), *self.context.loop.holders(), *_figures()]),
        )
        (step, before), rise = self._lengths, record.main_bytes - self._bytes
        self._lengths, self._bytes = (
            (record.steps, {path: one.length for path, one in census.found.items()}),
            record.main_bytes,
        )
        added = {path: one.length - before.get(path, 0) for path, one in census.found.items() if step}
        weights = {path: count * census.found[path].bytes_per_item() for path, count in added.items() if count >= 2}
        # Items of a kind that we cannot weigh may be the cause, unless they are plain numbers and words.
        opaque = [path for path in weights if _is_opaque(census.found[path])]
        path = max(weights, key=weights.__getitem__, default=None)
        path = path if path and weights[path] >= rise / 5 else opaque[0] if len(opaque) == 1 else None
        if path is None:
            record.pile = None
            return False
        found, known = census.found[path], record.pile
        store = known.store if known and known.holder == objects.plain_path(path) else _store(found, census)
        most = objects.capacity(found.value, found.holding.owner.value)
        steps_to_fill = None if most is None else (most - found.length) * (record.steps - step) / added[path]
        record.pile = Pile(objects.plain_path(path), store, path.startswith("dataset"), steps_to_fill)
        return True

    def _look_for_workers(self) -> None:
        """Their copies are out of sight. So: what loading adds to, by its source; and what weighs most in objects."""
        record, census = self.context.record, Containers(self._data_sets())
        own = {path: one for path, one in census.found.items() if path.startswith("dataset")}
        stores = ((path, _store(one, census)) for path, one in list(own.items())[:10])
        record.worker_pile = next(
            (Pile(objects.plain_path(path), store, True) for path, store in stores if store.line), None
        )
        weights = {path: one.length * one.bytes_per_item(with_buffers=False) for path, one in own.items()}
        if path := max(weights, key=weights.__getitem__, default=None):
            store = find_assignment(own[path].name or "", type(own[path].holding.owner.value))
            record.copied = Pile(path, store, True, size=weights[path])

    def _data_sets(self) -> Iterator[tuple[str, Any]]:
        waiting = deque([self.context.loaders.main_dataset()])
        for _ in range(20):
            data = waiting.popleft() if waiting else None
            if objects.kind_of(type(data)) == "container":
                yield "", types.SimpleNamespace(dataset=data)
            elif objects.module_name(type(data)).startswith("torch."):  # Subset, ConcatDataset
                waiting += [vars(data).get("dataset"), *vars(data).get("datasets", ())[:8]]
            elif data is not None:
                yield "dataset", data


def _figures() -> list[tuple[str, Any]]:
    """pyplot keeps every figure until it is closed."""
    helpers = sys.modules.get("matplotlib._pylab_helpers")
    return [(_PYPLOT, types.SimpleNamespace(figures=helpers.Gcf.figs))] if helpers else []


def _is_opaque(found: Container) -> bool:
    return any(type(item) not in (int, float, str, bool, dict, tuple, list) for item in found.last_items())


def _store(found: Container, census: Containers) -> Store:
    holding = found.holding
    if (cached := store_of_cache(holding.owner.value)) is not None:
        return cached
    if holding.owner.path == _PYPLOT:
        return Store(always_adds=True)
    target = Target.of(replace(holding, inner_name=found.name), attached=False)
    return find_store(target, census.classes, census.functions)
