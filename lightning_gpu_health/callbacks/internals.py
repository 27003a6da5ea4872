"""All access to Lightning's private parts, and to the two namespaces that it is installed under."""

from __future__ import annotations

import os
from contextlib import suppress
from importlib import import_module
from itertools import islice
from operator import attrgetter
from types import CodeType
from typing import TYPE_CHECKING, Any, Iterator, Sequence

import pytorch_lightning

from lightning_gpu_health.guard import Unavailable

NAMESPACES: list[Any] = [pytorch_lightning]
with suppress(ImportError):
    NAMESPACES.append(import_module("lightning.pytorch"))

if TYPE_CHECKING:
    Callback = pytorch_lightning.Callback
else:
    # Each namespace's Trainer checks for its own base class.
    Callback = type("Callback", tuple(namespace.Callback for namespace in NAMESPACES), {"__module__": __name__})

_MOST_LOADERS = 100
_NEEDED = (
    "profiler.profile",
    "profiler.start",
    "profiler.stop",
    "fit_loop.run",
    "fit_loop.setup_data",
    "fit_loop._data_fetcher",
    "fit_loop._combined_loader",
    "fit_loop.epoch_loop.batch_progress.current.ready",
    "fit_loop.epoch_loop.val_loop.run",
)


def is_a(value: object, name: str) -> bool:
    """Whether `value` is of Lightning's class `name`, such as "callbacks.Checkpoint", in either namespace."""
    return isinstance(value, tuple(attrgetter(name)(namespace) for namespace in NAMESPACES))


def namespace_of(trainer: object) -> Any:
    return NAMESPACES[-1 if any(cls.__module__.startswith("lightning.") for cls in type(trainer).__mro__) else 0]


def hook_caller(trainer: object) -> CodeType | None:
    """The code of Lightning's loop over its callbacks, provided that it still asks whether a hook is callable."""
    with suppress(AttributeError):
        code: CodeType = namespace_of(trainer).trainer.call._call_callback_hooks.__code__
        if "callable" in code.co_names:
            return code
    return None


def does_nothing(owner: object, hook: str) -> bool:
    """Whether a hook is still Lightning's empty one."""
    function = getattr(getattr(owner, hook, None), "__func__", None)
    return getattr(function, "__module__", "").endswith((".callbacks.callback", ".core.hooks"))


def is_plain(profiler: object) -> bool:
    return type(profiler) in [namespace.profilers.PassThroughProfiler for namespace in NAMESPACES]


def default_report_dir(trainer: Any) -> str:
    """Beside ModelCheckpoint's default folder. `trainer.log_dir` is shared between runs under some loggers."""
    if not trainer.loggers:
        return os.path.join(trainer.default_root_dir, "gpu_health")
    logger = trainer.loggers[0]
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    root = trainer.default_root_dir if logger.save_dir is None else logger.save_dir
    return os.path.join(root, str(logger.name), version, "gpu_health")


def was_spawned(trainer: Any) -> bool:
    """Whether fit() runs in a child process, from which a callback's state does not return."""
    return hasattr(trainer.strategy.launcher, "_start_method")


def _paths(nested: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    yield path, nested
    if isinstance(nested, (dict, list, tuple)):
        for key, part in islice(nested.items() if isinstance(nested, dict) else enumerate(nested), _MOST_LOADERS):
            yield from _paths(part, f"{path}[{key!r}]" if path else repr(key))


class Loop:
    """The fit loop. Where a private part is missing, each answer falls back to what is public."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._fit_loop = trainer.fit_loop
        self._epoch_loop: Any = getattr(trainer.fit_loop, "epoch_loop", None)

    def check(self) -> bool:
        for path in _NEEDED:
            try:
                attrgetter(path)(self._trainer)
            except AttributeError:
                raise Unavailable(f"this Lightning has no trainer.{path}, so only its public hooks are used") from None
        return True

    def unbracketed(self) -> list[tuple[Any, str, str]]:
        """Methods that Lightning's profiler does not see, as (owner, method, what it is)."""
        validation = self._fit_loop.epoch_loop.val_loop
        found = [
            (self._fit_loop, "setup_data", "epoch start"),
            (validation, "run", "validation"),
            (validation, "setup_data", "validation start"),
            (validation, "reset", "validation start"),
            (self._trainer, "save_checkpoint", "save_checkpoint"),
            (self._epoch_loop, "_broadcast_sigterm_tensor", "other ranks"),
            (self._trainer.strategy.model, "_sync_buffers", "other ranks"),
        ]
        return [(owner, method, what) for owner, method, what in found if hasattr(type(owner), method)]

    def axis_step(self) -> int:
        """The step that the user's own metrics are logged at. With several optimisers, `global_step` is another."""
        try:
            step: int = self._epoch_loop._batches_that_stepped
        except AttributeError:
            step = max(0, self.global_step() - 1)
        return step

    def last_axis_step(self) -> int:
        """Once training is over, Lightning's counter has moved on."""
        return max(0, getattr(self._epoch_loop, "_batches_that_stepped", self.global_step()) - 1)

    def should_log(self) -> bool:
        trainer = self._trainer
        every = trainer.log_every_n_steps
        if not every or ((self.axis_step() + 1) % every and not trainer.should_stop):
            return False
        accumulating = getattr(self._fit_loop, "_should_accumulate", None)
        return not (accumulating and accumulating())

    def global_step(self) -> int:
        return int(self._trainer.global_step)

    def loaders(self) -> Sequence[Any]:
        combined = getattr(self._fit_loop, "_combined_loader", None)
        return list(getattr(combined, "flattened", None) or [self._trainer.train_dataloader])

    def loader_names(self) -> Sequence[str]:
        """Each loader's keys and indices in what train_dataloader() returned, in the order of `loaders`."""
        paths = _paths(getattr(getattr(self._fit_loop, "_combined_loader", None), "iterables", None))
        names = {id(loader): name for name, loader in paths}
        return [names.get(id(loader), str(index)) for index, loader in enumerate(self.loaders())]

    def iterators(self) -> list[Any]:
        combined = getattr(self._fit_loop, "_combined_loader", None)
        iterators: list[Any] = getattr(getattr(combined, "_iterator", None), "iterators", [])
        return iterators

    def fetched(self) -> int:
        return int(self._fit_loop._data_fetcher.fetched)

    def has_prefetched(self) -> bool:
        """Whether the epoch's first batch was fetched before the epoch began, as an unsized loader's is."""
        return self.fetched() > int(self._fit_loop.epoch_loop.batch_progress.current.ready)

    def batches_left(self) -> int | None:
        length = self._fit_loop._data_fetcher.length
        return None if length is None else int(length) - self.fetched()

    def is_last_step(self) -> bool:
        """Of the epoch or of the run; from its fetch to its end."""
        trainer, progress = self._trainer, self._fit_loop.epoch_loop.batch_progress.current
        return bool(
            progress.completed + 1 >= trainer.num_training_batches or 0 < trainer.max_steps <= self.axis_step() + 1
        )

    def steps_fetch(self) -> bool:
        """Whether training_step takes `dataloader_iter`."""
        return hasattr(getattr(self._fit_loop, "_data_fetcher", None), "iterator_wrapper")
