"""The training loaders as they are now: their workers, and how many batches lie ready."""

from __future__ import annotations

import multiprocessing
import weakref
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, Sequence

from torch.utils.data import IterableDataset, default_collate, default_convert

from lightning_gpu_health.probes.in_memory import is_in_memory
from lightning_gpu_health.probes.prefetch_queue import PrefetchQueue
from lightning_gpu_health.probes.training_loop import Loop
from lightning_gpu_health.record.environment import Loader
from lightning_gpu_health.record.observed import Record
from lightning_gpu_health.support import machine, objects
from lightning_gpu_health.support.wrapped import inner_iterator, inner_loader, is_accelerates, is_torchs, workers_of

_NOTABLE_WAIT = 0.002  # seconds a fetch
_MOST_SEARCHES = 20  # in vain, for the iterator inside a wrapper


class BatchSize(NamedTuple):
    samples: float | None = None
    elements: int = 0
    byte_count: int = 0


class TrainingLoaders:
    """The loaders that feed training. The main one is the slowest; until one is slow, that with the most workers."""

    def __init__(self, source: Loop, record: Record) -> None:
        self.source, self._record = source, record
        self.pids: tuple[int, ...] = ()  # of the main loader's workers
        self.other_pids: tuple[int, ...] = ()
        self.batch, self.worker_bytes = BatchSize(), 0.0
        self.queue, self.are_several = PrefetchQueue(()), False
        self.given: int | None = None  # its num_workers
        self.main_id: int | None = None  # of the DataLoader in it
        self._main: int | None = None
        self._inner: dict[int, weakref.ref[Any]] = {}
        self._searches_left = _MOST_SEARCHES

    def describe(self, is_another: bool = False) -> None:
        """Put the main loader's settings into the record."""
        record, (loader, workers) = self._record, self._settings()
        self.given = workers
        kept = {
            name: getattr(record.environment.loader, name)
            for name in ("worker_limit", "reloaded", "cache", "has_generator")
        }
        record.environment.loader = replace(loader, **{**kept, "cache": None} if is_another else kept)
        if is_another or not record.steps:
            record.workers.initial = record.workers.final = workers

    def limit_workers(self) -> None:
        loader, workers = self._record.environment.loader, self._record.workers.final or 0
        sizes = self.batch.byte_count, loader.prefetch_factor or 2, self.worker_bytes
        loader.worker_limit = machine.worker_limit(workers, *sizes, self._record.environment.local_ranks)

    def _settings(self) -> tuple[Loader, int | None]:
        loaders = self.source.loaders()
        plain = [inner_loader(loader) for loader in loaders]
        if self._main is None or self._main >= len(loaders):
            self._main = max(range(len(plain)), key=lambda index: getattr(plain[index], "num_workers", -1))
        loader, main, self.are_several = loaders[self._main], plain[self._main], len(loaders) > 1
        self.main_id = id(main)
        name = self.source.loader_names()[self._main] if len(loaders) > 1 else None
        # With workers, a data set's own queue is in use in their copies alone.
        self.queue = PrefetchQueue(
            () if getattr(main, "num_workers", 0) else [objects.stored(loader, "dataset", loader)]
        )
        return replace(described(loader), name=name), None if main is None else main.num_workers

    def main_loader(self) -> Any:
        """The DataLoader in it, or None."""
        loaders = self.source.loaders()
        return inner_loader(loaders[min(self._main or 0, len(loaders) - 1)])

    def main_dataset(self) -> object:
        return getattr(self.main_loader(), "dataset", None)

    def follow_the_slowest(self, waits: Sequence[float]) -> None:
        """`waits` holds each loader's mean."""
        slowest = max(range(len(waits)), key=waits.__getitem__)
        if waits[slowest] > max(_NOTABLE_WAIT, 2 * waits[self._main or 0]):
            self._main = slowest
            self.describe(is_another=True)

    def find_workers(self) -> int | None:
        """Bring the process ids up to date, and give the main loader's number."""
        iterators, main = [self._torchs(index, True) for index in range(len(self.source.iterators()))], self._main or 0
        pids = [tuple(worker.pid for worker in workers_of(iterator)) for iterator in iterators]
        self.pids, self.other_pids = (pids.pop(main), sum(pids, ())) if main < len(pids) else ((), ())
        return getattr(iterators[main], "_num_workers", None) if main < len(iterators) else None

    def yielded(self) -> int:
        """How many batches the main loader's DataLoader has given in this pass."""
        return int(getattr(self._torchs(self._main or 0, search=True), "_num_yielded", 0))

    def queue_depth(self) -> int | None:
        with suppress(NotImplementedError):  # macOS cannot size a process queue
            depth, iterator = self.queue.depth(), self._torchs(self._main or 0)
            if depth is not None or not hasattr(iterator, "_tasks_outstanding"):
                return depth
            asked = iterator._send_idx - iterator._rcvd_idx
            if asked >= iterator._num_workers * iterator._prefetch_factor:  # else the epoch is running out
                return int(asked - iterator._tasks_outstanding + iterator._data_queue.qsize())
        return None

    def delivered(self, with_queued: bool) -> int | None:
        """How many batches the main loader has taken from its workers, if it has any."""
        iterator = self._torchs(self._main or 0)
        iterator = getattr(iterator, "live_iterator", iterator)
        with suppress(AttributeError, NotImplementedError):
            return int(iterator._send_idx - iterator._tasks_outstanding + (_finished(iterator) if with_queued else 0))
        return None

    def _torchs(self, index: int, search: bool = False) -> Any:
        """A loader's live iterator; of a wrapper, the one inside. That is held weakly, or its workers would live on."""
        iterators = self.source.iterators()
        outer = iterators[index] if index < len(iterators) else None
        if outer is None or is_torchs(outer):
            return outer
        inner = self._inner[index]() if index in self._inner else None
        if (inner is None or getattr(inner, "_shutdown", False)) and search and self._searches_left:
            inner = inner_iterator(outer)
            self._searches_left = _MOST_SEARCHES if inner is not None else self._searches_left - 1
            self._inner.update({} if inner is None else {index: weakref.ref(inner)})
        return inner


def _finished(iterator: Any) -> int:
    """Batches that the workers are done with. With pin_memory they pass through two queues, and else through one."""
    return sum(int(waiting.qsize()) for waiting in {iterator._worker_result_queue, iterator._data_queue})


def described(loader: Any) -> Loader:
    """The settings of the DataLoader in any kind of loader."""
    inner = inner_loader(loader)
    context = None if inner is None else inner.multiprocessing_context
    method = context.get_start_method() if context else multiprocessing.get_start_method(allow_none=True)
    method = method or multiprocessing.get_all_start_methods()[0]
    start_method = None if method == "fork" else method
    if inner is None:
        return Loader(start_method=start_method)
    is_stream = issubclass(type(inner.dataset), IterableDataset)
    return Loader(
        kind="iterable" if is_stream else "map" if inner is loader else "other",
        persistent_workers=bool(inner.persistent_workers),
        pin_memory=bool(inner.pin_memory),
        prefetch_factor=inner.prefetch_factor,
        in_memory=inner.collate_fn in (default_collate, default_convert) and is_in_memory(inner.dataset),
        is_map_style=not is_stream,
        moves_batches=is_accelerates(loader),
        fetches_whole_batches=inner.batch_sampler is None,
        start_method=None if inner.num_workers else start_method,  # the user's workers have shown that they can start
    )
