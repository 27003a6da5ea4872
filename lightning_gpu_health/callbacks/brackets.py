"""Lightning runs nearly everything inside a named profiler bracket. This maps those names to phases."""

from __future__ import annotations

from contextlib import contextmanager
from threading import get_ident
from typing import Any, Callable, ContextManager, Iterator, cast

from lightning_gpu_health.callbacks import internals
from lightning_gpu_health.callbacks.shadows import Shadows, is_compiling
from lightning_gpu_health.guard import Guard
from lightning_gpu_health.measure import phases
from lightning_gpu_health.measure.gpu import other_work
from lightning_gpu_health.measure.phases import Account, Place
from lightning_gpu_health.measure.transfer import TransferProbe
from lightning_gpu_health.monitor import Monitor

PROBE = "phases"
_TRAIN_FETCH = "train_dataloader_next"
_TRIVIAL_HOOKS = ("on_train_batch_start", "on_before_backward")  # ours; timing them would cost more than they do
_MOST_NAMES = 1000  # a user may make up a bracket name in every step

# What a bracket is inside a zone: its account, the zone within it, and whether the device clock times it.
# Within "closed" nothing else counts: a callback's time is its own, whatever it calls.
_BRACKETS: dict[tuple[str, str], tuple[Account, str, bool]] = {
    ("loop", "run_training_batch"): (phases.STEP, "step", True),
    ("loop", "batch_to_device"): (phases.COPY, "copy", True),
    ("loop", "cast"): (phases.CAST, "closed", False),
    ("loop", "epoch start"): (phases.EPOCH_START, "closed", False),
    ("loop", "validation"): (phases.VALIDATION, "validation", False),
    ("loop", "other ranks"): (phases.PEERS_OUTSIDE, "closed", True),
    ("loop", "fetch"): (phases.FETCH, "closed", True),
    ("loop", "first fetch"): (phases.EPOCH_START, "closed", True),
    ("step", "fetch"): (phases.FETCH, "closed", True),
    ("step", "first fetch"): (phases.EPOCH_START, "closed", True),
    ("step", "other ranks"): (phases.PEERS_IN_STEP, "closed", True),
    ("copy", "on_after_batch_transfer"): (phases.STEP, "closed", True),
    ("validation", "validation start"): (phases.VALIDATION_WAIT, "closed", False),
    ("validation", "validation fetch"): (phases.VALIDATION_WAIT, "closed", True),
    ("validation", "batch_to_device"): (phases.VALIDATION, "closed", True),
    ("validation", "validation_step"): (phases.VALIDATION_STEP, "validation step", True),
    ("validation step", "validation fetch"): (phases.VALIDATION_WAIT, "closed", True),
}


class _Nothing:
    """Like nullcontext, with no Python call: a built-in method that takes any arguments and returns something false."""

    __enter__ = __exit__ = "".format


_NOTHING = cast("ContextManager[Any]", _Nothing())


class Brackets:
    def __init__(self, trainer: Any, loop: internals.Loop, monitor: Monitor, guard: Guard, ours: type) -> None:
        self.before_epoch: Callable[[], object] = lambda: None
        self._trainer, self._loop, self._monitor, self._guard, self._ours = trainer, loop, monitor, guard, ours
        self._clock = clock = monitor.clock
        self._fetches = monitor.fetches
        self._transfers = TransferProbe(monitor.record.environment)
        self._thread = get_ident()
        # An epoch opens in one place, and whatever comes first in it leads on to the other.
        self._opening = Place(clock, phases.EPOCH_START, "loop", clock.root)
        self._running = Place(clock, phases.OTHER, "loop", clock.root)
        self._epoch_is_new = self._has_fetched = False
        self._lightnings_profile: Callable[[str], ContextManager[Any]] = trainer.profiler.profile
        self._fetching: Place | None = None
        self._fetch_name = self._train_fetch = _TRAIN_FETCH  # the latest of any fetch, and of a training fetch

    def install(self, shadows: Shadows) -> None:
        profiler = self._trainer.profiler
        if internals.is_plain(profiler) and not vars(profiler).keys() & {"profile", "start", "stop"}:
            shadows.replace(profiler, profile=self._profile, start=self._start, stop=self._stop)  # they do nothing
        else:
            shadows.put(profiler, "profile", self._profile_beside)
            shadows.put(profiler, "start", self._start_beside)
            shadows.put(profiler, "stop", self._stop_beside)
        for owner, method, what in self._loop.unbracketed():
            shadows.put(owner, method, self._call, what)
        shadows.put(self._trainer.precision_plugin, "convert_input", self._cast)
        if self._monitor.record.environment.device_type == "cuda":
            shadows.put(self._trainer.strategy, "batch_to_device", self._copy)
        for logger in self._trainer.loggers:
            for method in ("log_metrics", "save"):
                shadows.put(logger, method, self._call, f"[Logger]{type(logger).__name__}.{method}")

    def are_as_expected(self) -> bool:
        """Whether the epoch, the fetch and the step have all been seen. Ask once a few batches have run."""
        return self._has_fetched and any(
            "run_training_batch" in place.inner for place in (self._opening, self._running)
        )

    def _profile(self, action_name: str) -> ContextManager[Any]:
        """Runs some twenty times a step. Lightning's own is a generator, so this costs less than what it replaces."""
        if is_compiling():
            return self._lightnings_profile(action_name)
        found = self._clock.place.inner.get(action_name)
        if found is _NOTHING or get_ident() != self._thread:
            return _NOTHING
        return found or self._resolve(action_name)

    def _profile_beside(self, original: Callable[[str], ContextManager[Any]], action_name: str) -> ContextManager[Any]:
        if is_compiling():
            return original(action_name)
        return _both(self._profile(action_name), original(action_name))

    def _start_beside(self, original: Callable[[str], None], action_name: str) -> None:
        original(action_name)
        self._start(action_name)

    def _stop_beside(self, original: Callable[[str], None], action_name: str) -> None:
        self._stop(action_name)
        original(action_name)

    def _call(self, what: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(*args, **kwargs)
        with self._profile(what):
            return original(*args, **kwargs)

    def _cast(self, convert_input: Callable[[Any], Any], data: Any) -> Any:
        cast = self._call("cast", convert_input, data)
        if self._is_time_to_look("loop"):
            self._guard.call("transfer", self._transfers.see_cast, data, cast)
        return cast

    def _copy(self, batch_to_device: Callable[..., Any], /, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_time_to_look("copy"):
            self._guard.call("transfer", self._transfers.see_copy, batch)
        return batch_to_device(batch, *args, **kwargs)

    def _is_time_to_look(self, zone: str) -> bool:
        return (
            not is_compiling() and self._transfers.is_due(self._monitor.record.steps) and self._clock.place.zone == zone
        )

    def _start(self, action_name: str) -> None:
        """Only fetches are bracketed by start() and stop() alone."""
        if is_compiling() or get_ident() != self._thread:
            return
        if action_name == self._train_fetch or action_name.endswith(_TRAIN_FETCH):
            self._train_fetch = action_name
            what = self._open_epoch() if self._epoch_is_new else "fetch"
        elif action_name.endswith("_next"):
            what = "validation fetch"
        else:
            return
        clock = self._clock
        place = clock.place.inner.get(what) or self._resolve(what)
        if type(place) is Place:
            self._fetching, self._fetch_name = place, action_name
            place.enter()
            if self._fetches.is_worthwhile and place.account is phases.FETCH:
                self._guard.call("loader", self._fetches.begin)
            if self._monitor.other_work:
                self._guard.call(other_work.PROBE, self._monitor.other_work.begin_fetch, place.account.phase)

    def _open_epoch(self) -> str:
        self._epoch_is_new, self._has_fetched = False, True
        self._monitor.counts.add("epochs", 1)
        self.before_epoch()
        return "fetch" if self._guard.call(PROBE, self._loop.has_prefetched) else "first fetch"

    def _stop(self, action_name: str) -> None:
        if not is_compiling() and self._fetching is not None and action_name == self._fetch_name:
            if self._monitor.other_work:
                self._guard.call(other_work.PROBE, self._monitor.other_work.end_fetch)
            self._fetching.after.enter()
            self._fetching = None
            self._guard.call("loader", self._fetches.end)

    def _resolve(self, name: str) -> ContextManager[Any]:
        here = self._clock.place
        if name == "run_training_epoch" and here is self._clock.root:
            self._epoch_is_new = True
            return self._opening
        found = self._guard.call(PROBE, self._place_for, here, name) or _NOTHING
        if len(here.inner) < _MOST_NAMES:
            here.inner[name] = found
        return found

    def _place_for(self, here: Place, name: str) -> Place | None:
        """None where a bracket is just part of the place that it is in."""
        after = self._running if here is self._opening else here
        kind, _, rest = name.partition("]") if name.startswith("[") else ("", "", name)
        owner, _, action = rest.rpartition(".")  # a callback's state_key may hold dots, its hook cannot

        def named(phase: str, tag: str, timed: bool = False) -> Place:
            return Place(self._clock, phases.account(phase, tag, after.account.periodic), "closed", after, timed)

        if kind == "[Logger":
            return None if here.account.phase == "logging" else named("logging", f"logger:{rest}", timed=True)
        if name == "save_checkpoint":
            return Place(self._clock, phases.CHECKPOINT, "checkpoint", after, timed=True)
        if here.zone == "closed":
            return None
        if kind == "[Callback":
            callbacks = [callback for callback in self._trainer.callbacks if callback.state_key == owner]
            if callbacks and all(internals.does_nothing(callback, action) for callback in callbacks):
                return None
            if callbacks and isinstance(callbacks[0], self._ours):
                return None if action in _TRIVIAL_HOOKS else Place(self._clock, phases.OWN, "closed", after)
            if callbacks and internals.is_a(callbacks[0], "callbacks.Checkpoint"):
                return Place(self._clock, phases.CHECKPOINT, "checkpoint", after)
            return named("callbacks", f"callback:{type(callbacks[0]).__name__ if callbacks else owner}.{action}")
        is_hook = kind in ("[LightningModule", "[LightningDataModule")
        source = self._trainer.lightning_module if kind == "[LightningModule" else self._trainer.datamodule
        if is_hook and internals.does_nothing(source, action):
            return None
        if (here.zone, action) in _BRACKETS and (kind or not owner):
            account, zone, timed = _BRACKETS[here.zone, action]
            return Place(self._clock, account, zone, after, timed)
        if is_hook and here.zone in ("loop", "validation") and not action.endswith("_dataloader"):
            return named("callbacks", f"hook:{action}")
        return None


@contextmanager
def _both(ours: ContextManager[Any], theirs: ContextManager[Any]) -> Iterator[Any]:
    with ours, theirs as value:
        yield value
