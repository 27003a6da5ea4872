"""Looks for what holds the host's memory, once that has begun to climb."""

from __future__ import annotations

import gc
import operator
import sys
import types
from contextlib import suppress
from dataclasses import replace
from typing import Any, Iterator, NamedTuple

from lightning_gpu_health.probes.base import Context, Probe, Step
from lightning_gpu_health.probes.memory import heap
from lightning_gpu_health.probes.memory.census import HOOKS
from lightning_gpu_health.probes.memory.containers import Container, Containers
from lightning_gpu_health.probes.memory.source import Target, find_assignment, find_store, store_of_cache
from lightning_gpu_health.probes.memory.trees import Budget, OutOfTime
from lightning_gpu_health.record.observed import Pile, Store
from lightning_gpu_health.support import machine, objects
from lightning_gpu_health.support.schedule import Schedule
from lightning_gpu_health.support.walker import walk

_RISE = 12e6  # bytes since the last look
_SHORTEST_GAP = 8  # steps
_IN_WORKERS = 100e6
_WORTH_A_COLLECTION = 200e6
_MOST_DATA_SETS = 20
_MOST_READ = 10  # holders of a kind whose lines are looked for
_READING = 0.02  # seconds for source, in one look
_DATA_SET = "dataset"  # the name that the main loader's goes by
_PYPLOT = "matplotlib.pyplot"


class _Reading(NamedTuple):
    collected: int  # objects, by all full collections so far
    in_use: tuple[float, float]


class HostMemoryProbe(Probe):
    """Names the container that grows with the memory, or finds that the growth is garbage."""

    @classmethod
    def name_in(cls, context: Context) -> str | None:
        return "memory holders" if context.options.detect_leaks else None

    def __init__(self, context: Context) -> None:
        self.context, self.next_step = context, _SHORTEST_GAP
        self._first_bytes = self._bytes = 0.0
        self._reading: _Reading | None = None
        self._lengths: tuple[int, dict[str, list[int]]] = 0, {}  # at the last look, and its step
        self._path = ""  # of the holder that was named last
        self._has_seen_workers, self._looks = False, Schedule(_SHORTEST_GAP, 512, 1 / 3)

    def end_step(self, step: Step) -> bool:
        record, loaders = self.context.record, self.context.loaders
        self.next_step, self._first_bytes = record.steps + _SHORTEST_GAP, self._first_bytes or record.main_bytes
        self.rest()
        if record.main_bytes < self._first_bytes - _RISE:  # what start-up left has been freed
            self._first_bytes = self._bytes = record.main_bytes
        if not self._has_seen_workers and loaders.worker_bytes * len(loaders.pids) > _IN_WORKERS:
            with suppress(OutOfTime):
                self._look_for_workers()
                self._has_seen_workers = True
            return False
        if self._grown() > _WORTH_A_COLLECTION / 2:
            self._weigh_garbage()
        has_risen = record.main_bytes >= max(self._bytes, self._first_bytes) + _RISE
        return has_risen and self._looks.is_due(record.steps) and self._look()

    def stop(self) -> None:
        """See whether the holder was emptied. Without one, try a collection, which in mid-run could pause for long."""
        record = self.context.record
        if record.pile is not None:
            now, before = self._census().found.get(self._path), self._lengths[1][self._path]
            if now is not None and sum(one.length for one in now) < sum(before) / 2:
                record.pile = replace(record.pile, was_released=True)
        has_ended = record.status == "finished" or (record.crash and record.crash.resource == "host_memory")
        if has_ended and record.pile is None and self._grown() > _WORTH_A_COLLECTION and heap.is_small():
            self._weigh_garbage()
            gc.collect()
            self._weigh_garbage()

    def _weigh_garbage(self) -> None:
        """Note what was freed since the last reading as garbage, if a collection found some and no holder grew."""
        record, before = self.context.record, self._reading
        now = self._reading = _Reading(gc.get_stats()[2]["collected"], machine.memory_in_use())
        if before and now.collected > before.collected and record.pile is None and not record.growths:
            record.garbage_bytes = max(record.garbage_bytes, *map(operator.sub, before.in_use, now.in_use))

    def _grown(self) -> float:
        return self.context.record.main_bytes - self._first_bytes if self._first_bytes else 0.0

    def _census(self) -> Containers:
        return Containers([*self._data_sets(), *self.context.loop.holders(), *_figures()])

    def _look(self) -> bool:
        """Whether a holder explains the growth since the last look."""
        record, census = self.context.record, self._census()
        (step, before), rise = self._lengths, record.main_bytes - self._bytes
        self._lengths = record.steps, {path: [one.length for one in found] for path, found in census.found.items()}
        self._bytes = record.main_bytes
        grown = {path: _grown(found, before.get(path, [])) for path, found in census.found.items() if step}
        weights = {path: sum(growth.size for growth in growths) for path, growths in grown.items() if growths}
        # Items of a kind that we cannot weigh may be the cause, unless they are plain numbers and words.
        opaque = [path for path in weights if _is_opaque(grown[path][0].container)]
        path = max(weights, key=weights.__getitem__, default=None)
        path = path if path and weights[path] >= rise / 5 else opaque[0] if len(opaque) == 1 else None
        if path is None:
            record.pile = None
            return False
        (_, added, found), known = grown[path][0], record.pile
        is_known = known and known.holder == objects.plain_path(path)
        store = known.store if known and is_known else Store()
        with suppress(OutOfTime):
            if store.line is None:
                store = _store(found, census.classes_for(found.holding), census.functions, Budget(_READING))
        most = objects.capacity(found.value, found.holding.owner.value)
        steps_to_fill = None if most is None else (most - found.length) * (record.steps - step) / added
        self._path, record.pile = path, replace(self._pile(found, store), steps_to_fill=steps_to_fill)
        return True

    def _pile(self, found: Container, store: Store) -> Pile:
        holding, has_cache = found.holding, bool(self.context.record.environment.loader.cache)
        pile = Pile(objects.plain_path(holding.path), store, in_loading=holding.path.startswith(_DATA_SET))
        if holding.owner.path == _PYPLOT:
            return replace(pile, kind="figures")
        if holding.name in HOOKS:
            return replace(pile, kind="hooks")
        if type(holding.owner.value) is objects.LRU_CACHE:
            return replace(pile, kind="lru_cache", in_loading=pile.in_loading or has_cache)
        return replace(pile, kind="cache") if pile.in_loading and issubclass(type(found.value), dict) else pile

    def _look_for_workers(self) -> None:
        """Guess the workers' holders, whose copies are out of sight: what loading adds to, and what weighs most."""
        record, census = self.context.record, Containers(self._data_sets())
        longest = {path: max(found, key=lambda one: one.length) for path, found in census.found.items()}
        own = {path: one for path, one in longest.items() if path.startswith(_DATA_SET)}
        in_modules = [pair for pair in longest.items() if type(pair[1].holding.owner.value) is types.ModuleType]
        candidates = [*list(own.items())[:_MOST_READ], *in_modules[:_MOST_READ]]
        budget = Budget(_READING)
        stores = ((one, _store(one, census.classes_of_roots, census.functions, budget)) for _, one in candidates)
        record.worker_pile = next((self._pile(one, store) for one, store in stores if store.line), None)
        weights = {path: one.length * one.bytes_per_item(with_buffers=False) for path, one in own.items()}
        if path := max(weights, key=weights.__getitem__, default=None):
            store = find_assignment(own[path].name or "", type(own[path].holding.owner.value), budget)
            record.copied = Pile(path, store, True, size=weights[path])

    def _data_sets(self) -> Iterator[tuple[str, Any]]:
        for data in walk([self.context.loaders.main_dataset()], _wrapped_data_sets, _MOST_DATA_SETS):
            if objects.kind_of(type(data)) == "container":
                yield "", types.SimpleNamespace(dataset=data)
            elif objects.kind_of(type(data)) == "object":
                yield _DATA_SET, data


def _wrapped_data_sets(data: Any) -> list[Any]:
    """Those inside one of torch's, such as a Subset or a ConcatDataset."""
    is_torchs = objects.module_name(type(data)).startswith("torch.")
    return [objects.stored(data, "dataset"), *objects.stored(data, "datasets", ())[:8]] if is_torchs else []


def _figures() -> list[tuple[str, Any]]:
    """pyplot's open figures, as a holder."""
    helpers = sys.modules.get("matplotlib._pylab_helpers")
    return [(_PYPLOT, types.SimpleNamespace(figures=helpers.Gcf.figs))] if helpers else []


def _is_opaque(found: Container) -> bool:
    return any(type(item) not in (int, float, str, bool, dict, tuple, list) for item in found.last_items())


class _Growth(NamedTuple):
    size: float  # bytes
    items: int
    container: Container


def _grown(found: list[Container], lengths_before: list[int]) -> list[_Growth]:
    """A holder's containers that have gained items, the heaviest gain first. New ones count with what holds them."""
    added = [(one, one.length - before) for one, before in zip(found, lengths_before or [0] * len(found))]
    growths = [_Growth(items * one.bytes_per_item(), items, one) for one, items in added if items >= 2]
    return sorted(growths, key=lambda growth: -growth.size)


def _store(found: Container, classes: list[type], functions: list[types.FunctionType], budget: Budget) -> Store:
    holding = found.holding
    if (cached := store_of_cache(holding.owner.value)) is not None:
        return cached
    if holding.owner.path == _PYPLOT:
        return Store()
    target = Target.of(replace(holding, inner_name=found.name), attached=False)
    key = objects.keys_by_id(holding.value).get(id(found.value))
    return find_store(replace(target, keys=frozenset([key] if key else [])), classes, functions, budget)
