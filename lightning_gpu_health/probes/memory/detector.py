"""Joins the sentinel, which knows that graphs are alive, with the census, which knows who holds them."""

from __future__ import annotations

import gc
import math
import types
from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Callable, Iterable, Optional, Tuple

import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchmetrics import Metric

from lightning_gpu_health.probes.memory import graphs, heap
from lightning_gpu_health.probes.memory.census import Census, Holding, Progress
from lightning_gpu_health.probes.memory.sentinel import Sentinel
from lightning_gpu_health.probes.memory.source import Target, find_store, store_of_cache
from lightning_gpu_health.probes.memory.track import Level, Moment, Track
from lightning_gpu_health.probes.memory.trees import Budget, OutOfTime
from lightning_gpu_health.record.observed import Growth, Store
from lightning_gpu_health.support import objects
from lightning_gpu_health.support.cpu_clock import thread_time
from lightning_gpu_health.support.guard import Unavailable
from lightning_gpu_health.support.schedule import Schedule

Roots = Callable[[], Iterable[Tuple[str, Any]]]
FreeBytes = Callable[[bool], Optional[float]]  # on the GPU, or on the host

_SHORTEST_GAP = 8  # steps between censuses
_EARLY, _LATER = Schedule(_SHORTEST_GAP, growth=0.5), Schedule(_SHORTEST_GAP, 2048)
_WHILE_RISING = Schedule(_SHORTEST_GAP, growth=1 / 3)
_FEWEST_STEPS = 3  # for anything to be seen to grow
_EPOCH_ENDS = 3  # that get a census of their own
_VISITS_PER_STEP = 20  # a large census is made less often, so that it costs a step no more than this
_WATCHFUL_STEPS = 50
_LARGE_CENSUS = 5000
_READING, _LAST_READING = 0.015, 0.3  # seconds for source, in a step and at the end
_LAST_CENSUS = 0.8  # seconds
_FEWEST_GRAPHS = 8
_UNEXPLAINED_GRAPHS = 32


class LeakDetector:
    """Follows what grows from step to step, and says when it next wants to look."""

    def __init__(self, roots: Roots, free_bytes: FreeBytes, steps: Callable[[], int]) -> None:
        if not hasattr(torch._C._autograd, "_get_sequence_nr"):
            raise Unavailable("this build of torch does not number its graph nodes")
        self._roots, self._free_bytes, self._steps = roots, free_bytes, steps
        self._sentinel = Sentinel()
        self._next_number: Callable[[], int] = torch._C._autograd._get_sequence_nr  # of this thread's next node
        self._starts = deque([self._next_number()], maxlen=64)
        self._tracks: dict[str, Track] = {}
        self._growths: dict[str, Growth] = {}
        self._stores: dict[Target, Store] = {}
        self._epoch = self._last_step = 0  # that we were told of
        self._nodes_per_step = 0
        self.wants_loss = True
        self._next_census = _SHORTEST_GAP
        self._alarm = 2 * _FEWEST_GRAPHS
        self._progress: Progress | None = None  # of a census that goes on in the next step
        self._holding: set[str] = set()  # the paths at which that has found tensors
        self._youngest: list[int] = []  # for how many steps its unsettled holders have been watched
        self._census_began = 0  # the step
        self._censuses = 0  # that were completed
        self._epoch_ends: list[int] = []  # steps
        self._spanning: Growth | None = None  # graphs without a known holder that piled up through an epoch

    @property
    def _step(self) -> int:
        return self._steps()

    @property
    def next_step(self) -> int:
        """The next step whose end is wanted. That is the one before a look, so that the look knows its step's nodes."""
        if any(track.top.attached for track in self._tracks.values()):
            return self._step + 1
        return min(self._sentinel.next_step, self._next_census) - 1

    def see_loss(self, loss: Tensor) -> None:
        with torch._C.DisableTorchFunction():
            self._sentinel.mark(loss, self._starts[-1])

    def end_step(self, epoch: int) -> bool:
        """Do what is due, and say whether there is news: something is growing, and has just been measured."""
        step, self._epoch = self._step, epoch
        self._starts.append(self._next_number())
        self._nodes_per_step, self._last_step = (self._starts[-1] - self._starts[-2]) // (step - self._last_step), step
        if step >= self._sentinel.next_step:
            self._sentinel.end_step(step, epoch)
            if self.retained() >= self._alarm:  # a leak that begins late need not wait for the next census
                self._alarm *= 2
                self._next_census = step
        self.wants_loss = step + 1 >= self._sentinel.next_step
        counts = step >= self._next_census
        if counts:
            self._take_census()
        return counts and self._progress is None and any(growth.growing for growth in self.growths())

    @property
    def wants_epoch_end(self) -> bool:
        return len(self._epoch_ends) < _EPOCH_ENDS and self._step > max([_FEWEST_STEPS, *self._epoch_ends])

    def end_epoch(self, epoch: int) -> None:
        """Count what has piled up, before the epoch's end can release it."""
        steps = self._step - max(self._epoch_ends, default=0)
        self._epoch_ends.append(self._step)
        if self._progress is None and (self._tracks or self._step <= _SHORTEST_GAP or self.retained() > 1):
            self._epoch = epoch
            self._take_census()
        if self._growths:  # the next step shows what was released
            self._next_census = self._step + 1
        if (unexplained := self._unexplained()) and unexplained.graphs >= 0.8 * steps:
            self._spanning = replace(unexplained, growing=False, was_released=True, spans_epoch=True)

    @property
    def has_seen_all(self) -> bool:
        """Whether the last census was completed, and one before it to compare with."""
        return self._progress is None and (self._censuses > 1 or self._step <= 2 * _SHORTEST_GAP)

    def retained(self) -> int:
        """How many earlier steps' graphs are alive. The census sees those that the loss does not pass through."""
        seen = [
            self._growths[path].graphs
            for path, track in self._tracks.items()
            if path in self._growths and track.is_held
        ]
        return max([self._sentinel.retained(self._step), *seen])

    def has_doubts(self) -> bool:
        """Whether an earlier step's graph is alive or was, or the sentinel has had no graph to watch."""
        return bool(self._growths) or not self._sentinel.has_marked or self._sentinel.retained(self._step) > 1

    def finish(self, epoch: int, thorough: bool, holders_may_end: bool = False) -> None:
        """Take the last census. With `holders_may_end`, one that is gone was a function's variable, and no release."""
        if self._step <= _FEWEST_STEPS:
            return
        self._epoch = epoch
        self._progress, deadline, reading = None, thread_time() + _LAST_CENSUS, Budget(_LAST_READING)
        self._take_census(not holders_may_end, reading)
        while self._progress is not None and thread_time() < deadline:
            self._take_census(not holders_may_end, reading)
        if thorough and self._unexplained() and heap.is_small():
            gc.collect()  # garbage in a cycle keeps tokens alive too
            growth = self._unexplained()
            with torch._C.DisableTorchFunction():
                found = growth and heap.find_pile(max(_FEWEST_GRAPHS, growth.graphs // 16))
            if growth and found:
                cls, name = type(found[0]), found[1]
                target = Target(frozenset([name]), cls, False, True)
                store = find_store(target, objects.ancestors(cls), [], Budget(math.inf))
                holder = f"{objects.class_name(cls)}.{name}"
                self._growths[holder] = replace(growth, holder=holder, store=store)

    def growths(self) -> list[Growth]:
        is_explained = any(growth.graphs for growth in self._growths.values())
        unexplained = self._unexplained() or (None if is_explained or self._sentinel.saw_garbage else self._spanning)
        return [*self._growths.values(), *([unexplained] if unexplained else [])]

    def _unexplained(self) -> Growth | None:
        retained, oldest = self._sentinel.retained(self._step), self._sentinel.oldest()
        explained = any(growth.graphs and growth.growing for growth in self._growths.values())
        held = sum(track.top.attached for track in self._tracks.values())
        if retained < _UNEXPLAINED_GRAPHS or oldest is None or explained or held > retained / 2:
            return None
        steps = self._step - oldest[0]
        per_step = graphs.NODE_BYTES * self._nodes_per_step * min(1.0, retained / steps)
        return Growth(
            None, "pile", retained, steps, self._epoch - oldest[1], per_step, was_released=self._sentinel.saw_release
        )

    def _take_census(self, notes_gone: bool = True, reading: Budget | None = None) -> None:
        """One step's part of it."""
        step = self._step
        moment = Moment(step, self._epoch, list(self._starts), self._nodes_per_step)
        if self._progress is None:
            self._progress, self._holding, self._youngest, self._census_began = Progress(), set(), [], step
        self._budget, self._free = reading or Budget(_READING), lru_cache(maxsize=2)(self._free_bytes)
        with torch._C.DisableTorchFunction():
            Census(self._roots(), self._progress, partial(self._observe, moment))
        self._next_census = step + 1
        if self._progress.is_complete:
            for path in self._tracks.keys() - self._holding if notes_gone else ():
                self._restart(path, Level(step, self._epoch))
                if not self._tracks[path].longest_released:
                    del self._tracks[path]
            # One that began before an epoch ended has not seen what that released, or what outlived it.
            is_stale = bool(self._growths) and self._census_began <= max(self._epoch_ends, default=0)
            self._next_census = step + (1 if is_stale else self._gap(self._progress.visits))
            self._progress, self._censuses = None, self._censuses + 1
        self._drop_echoes()

    def _gap(self, visits: int) -> int:
        """Steps to the next census: few while something rises, and more after a large one."""
        step = self._step
        gap = min([(_EARLY if step < _WATCHFUL_STEPS else _LATER).gap(step), *map(_WHILE_RISING.gap, self._youngest)])
        rising = any(track.rises for track in self._tracks.values()) or self._sentinel.oldest() is not None
        affordable = min(step // 2 if rising else 3 * step, visits // _VISITS_PER_STEP)
        return max(int(gap), affordable if rising or visits > _LARGE_CENSUS else 0)

    def _observe(self, moment: Moment, holding: Holding, census: Census) -> None:
        """Update a holder's history."""
        attached = holding.attached()
        level = Level(
            moment.step, moment.epoch, holding.longest, sum(weight for _, weight in attached), *holding.sizes()
        )
        path = holding.path
        is_new = path not in self._tracks
        track = self._tracks.setdefault(path, Track(level))
        if track.was_emptied(level):
            self._restart(path, level)
        track.update(holding, [tensor for tensor, _ in attached], level, moment)
        if track.chain or (track.rises and self._is_piling(track)):
            if track.store is None:
                with suppress(OutOfTime):
                    self._find_line(track, holding, census)
            track.metric = holding.owner.path if objects.derives(type(holding.owner.value), Metric) else None
            is_cache = objects.derives(type(holding.owner.value), Dataset) and track.top.epoch == track.first.epoch
            self._growths[path] = self._describe(path, track, holding.capped or is_cache)
        worth_watching = is_new or track.top.step == moment.step != track.first.step
        self._holding.add(path)
        if worth_watching and not track.longest_released:
            self._youngest.append(moment.step - track.first.step)

    def _find_line(self, track: Track, holding: Holding, census: Census) -> None:
        """Look for the line that stores into a holder; only once for all the layers of one class."""
        self._budget.check()
        captor = [holding.owner.value] if type(holding.owner.value) is types.FunctionType else []
        target = Target.of(holding, track.top.attached > 0, track.chain is not None)
        code = census.classes_for(holding), [*captor, *census.functions]
        if target.owner is None or target not in self._stores:
            self._stores[target] = store_of_cache(holding.owner.value) or find_store(target, *code, self._budget)
        if any(graphs.is_shared(tensor) for tensor, _ in holding.tensors):
            shared = replace(target, attached=False, keys=holding.keys_with(graphs.is_shared))
            track.shared_store = find_store(shared, *code, self._budget)
        track.store = self._stores[target]

    @staticmethod
    def _is_piling(track: Track) -> bool:
        first, top = track.first, track.top
        if top.attached > first.attached:
            return top.attached >= _FEWEST_GRAPHS or track.rises >= 3
        if track.single:  # one tensor whose shape varies is no pile; one that is concatenated onto is
            return track.rises >= 4 and top.host_bytes + top.gpu_bytes > 3 * (first.host_bytes + first.gpu_bytes)
        return track.rises >= 2

    def _restart(self, path: str, level: Level) -> None:
        track = self._tracks[path]
        top, outlasts_an_epoch = track.top, any(track.top.step <= end <= level.step for end in self._epoch_ends)
        track.is_flushed |= bool(track.rises) and not outlasts_an_epoch and level.epoch == top.epoch
        if growth := self._growths.get(path):
            reached_the_end = top.step in self._epoch_ends and track.is_growing(top.step) and not growth.is_capped
            spans = growth.spans_epoch or (reached_the_end and not track.is_flushed and track.holds_only_new(level))
            self._growths[path] = replace(growth, growing=False, was_released=True, spans_epoch=spans)
        track.restart(level)

    def _describe(self, path: str, track: Track, is_capped: bool) -> Growth:
        first, since, top = track.first, track.paced_from, track.top
        steps, span = max(1, top.step - first.step), max(1, top.step - since.step)
        rate = 1.0 if track.chain else min(1.0, max(0.0, top.attached - since.attached) / span)
        graph_host, graph_gpu = track.graph_bytes or (0.0, 0.0)
        host = max(0.0, top.host_bytes - since.host_bytes) / span + rate * graph_host
        gpu = max(0.0, top.gpu_bytes - since.gpu_bytes) / span + rate * graph_gpu
        left = [free / used for on_gpu, used in ((False, host), (True, gpu)) if used and (free := self._free(on_gpu))]
        per_step = max(1.0, (top.attached - since.attached) / span)
        return Growth(
            holder=objects.plain_path(path),
            kind="metric" if track.metric else "chain" if track.chain else "pile",
            graphs=steps if track.chain else round(top.attached / per_step) if rate else 0,
            steps=steps,
            epochs=self._epoch - first.epoch,
            bytes_per_step=host + gpu,
            steps_until_full=int(min(left)) if left else None,
            growing=track.is_growing(self._step),
            was_released=steps <= 4 * track.longest_released,
            spans_epoch=path in self._growths and self._growths[path].spans_epoch,
            is_capped=is_capped and not track.chain,  # a chain's graph grows, whatever its holder's size
            reused=bool(track.chain and track.chain.passes),
            store=track.store or Store(),
            shared_store=track.shared_store,
        )

    def _drop_echoes(self) -> None:
        """Leave one growth for each cause: a metric's worst state, and an unproven chain only if there is no other."""
        ranked = sorted(self._growths.items(), key=lambda item: (not item[1].graphs, -(item[1].bytes_per_step or 0)))
        tracks = [(path, growth, self._tracks[path]) for path, growth in ranked if path in self._tracks]
        proven = any(growth.graphs and not (track.chain and track.unsure) for _, growth, track in tracks)
        metrics = set()
        for path, _, track in tracks:
            if (proven and track.chain and track.unsure) or (track.metric and track.metric in metrics):
                del self._growths[path]
            metrics.add(track.metric)
