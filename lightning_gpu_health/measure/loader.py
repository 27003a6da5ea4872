"""The training loaders as they are now: their workers, and how many batches lie ready."""

from __future__ import annotations

import multiprocessing.queues
import queue
from collections import deque
from contextlib import suppress
from itertools import islice
from typing import Any, Callable, Sequence

from torch.utils.data import DataLoader, IterableDataset

from lightning_gpu_health.record.environment import Loader

_QUEUES = (queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue, deque)
_MOST_ATTRIBUTES = 100


class LoaderProbe:
    def __init__(self, loaders: Callable[[], Sequence[Any]], iterators: Callable[[], Sequence[Any]]) -> None:
        self._loaders = loaders
        self._iterators = iterators
        self._queue: Any = None

    def describe(self) -> tuple[Loader, int | None]:
        """The loader's settings, and the number of workers that the user gave it. Call it once an epoch."""
        loaders = self._loaders()
        self._queue = _find_queue([getattr(loader, "dataset", loader) for loader in loaders])
        plain = [loader for loader in loaders if isinstance(loader, DataLoader)]
        if not plain:
            return Loader(), None
        main = max(plain, key=lambda loader: loader.num_workers)
        described = Loader(
            kind="iterable" if isinstance(main.dataset, IterableDataset) else "map",
            persistent_workers=bool(main.persistent_workers),
            pin_memory=bool(main.pin_memory),
            prefetch_factor=main.prefetch_factor,
        )
        return described, main.num_workers

    def workers(self) -> tuple[int | None, tuple[int, ...]]:
        """The highest worker count among the live iterators, and all their workers' process ids."""
        iterators = [iterator for iterator in self._iterators() if hasattr(iterator, "_num_workers")]
        pids = tuple(worker.pid for iterator in iterators for worker in getattr(iterator, "_workers", ()))
        return max((iterator._num_workers for iterator in iterators), default=None), pids

    def queue_depth(self) -> int | None:
        with suppress(NotImplementedError):  # macOS cannot size a process queue
            if self._queue is not None:
                return len(self._queue) if isinstance(self._queue, deque) else int(self._queue.qsize())
            for iterator in (first for first in self._iterators()[:1] if hasattr(first, "_tasks_outstanding")):
                asked = iterator._send_idx - iterator._rcvd_idx
                if asked >= iterator._num_workers * iterator._prefetch_factor:  # else the epoch is running out
                    return int(asked - iterator._tasks_outstanding + iterator._data_queue.qsize())
        return None

    def delivered(self, with_queued: bool) -> list[int]:
        """How many batches each loader has taken from its workers. Empty unless all of them have workers."""
        iterators = [getattr(iterator, "live_iterator", iterator) for iterator in self._iterators()]
        with suppress(AttributeError, NotImplementedError):
            return [
                iterator._send_idx - iterator._tasks_outstanding + (_finished(iterator) if with_queued else 0)
                for iterator in iterators
            ]
        return []


def _finished(iterator: Any) -> int:
    """Batches that the workers are done with. With pin_memory they pass through two queues, and else through one."""
    return sum(int(waiting.qsize()) for waiting in {iterator._worker_result_queue, iterator._data_queue})


def _find_queue(owners: list[Any]) -> Any:
    """A queue on a data set, or on an object that the data set holds."""
    for _ in range(2):
        owners = [
            value
            for owner in owners
            if type(owner).__dictoffset__
            for value in islice(object.__getattribute__(owner, "__dict__").values(), _MOST_ATTRIBUTES)
        ]
        for value in owners:
            if issubclass(type(value), _QUEUES):
                return value
    return None
