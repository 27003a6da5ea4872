"""One call of train(). It wraps the Trainer's methods on the instance, and moves the clock as they run."""

from __future__ import annotations

import os
import weakref
from pathlib import Path
from typing import Any, Callable, Iterator

from transformers import DefaultFlowCallback, TrainerCallback, __version__

from lightning_gpu_health.export.metrics import is_a
from lightning_gpu_health.judge.job import pieces_of
from lightning_gpu_health.options import Options
from lightning_gpu_health.probes.base import Probe, Step, ValidationStep
from lightning_gpu_health.record import checkpoint, keys
from lightning_gpu_health.record.observed import Record
from lightning_gpu_health.record.report import Job, Piece
from lightning_gpu_health.session.lifetime import Lifetime
from lightning_gpu_health.session.timing import phases
from lightning_gpu_health.session.timing.phases import Category, Region
from lightning_gpu_health.support.guard import Unavailable
from lightning_gpu_health.support.patches import Patches
from lightning_gpu_health.support.user_code import UserCode
from lightning_gpu_health.support.wrapped import inner_loader, wrappers
from lightning_gpu_health.transformers.loggers import TrainerLoggers, wandb_runs
from lightning_gpu_health.transformers.loop import TrainerLoop

_EVENTS = [name for name in vars(TrainerCallback) if name.startswith("on_")]
_CARRIED = "gpu_health.json"  # in a checkpoint's folder


class Run:
    """It holds the Trainer weakly, since it may itself wait for the collector. `resumed_from` is a checkpoint."""

    def __init__(self, trainer: Any, options: Options, resumed_from: object) -> None:
        trainer = self._trainer = weakref.proxy(trainer)
        self._resumed_from, self._patches, self._rows = resumed_from, Patches(), TrainerLoggers(trainer)
        self._loggers: list[Any] = []
        user_code, folder = (
            UserCode.of_script(options.user_packages),
            os.path.join(trainer.args.output_dir, "gpu_health"),
        )
        self.lifetime = Lifetime(options, user_code, self._loggers, lambda: folder)
        self._session, self._loop = self.lifetime.session, TrainerLoop(trainer, None, user_code.has)
        self._has_begun = False
        self._batch: Any = None
        self._validations = 0  # passes since the last step

    def begin_epoch(self, loader: Any, on_error: Callable[[BaseException], None] | None) -> None:
        """The session begins with the first epoch, by when every logger has. `on_error` is to end the run."""
        if not self._has_begun:
            self._has_begun = True
            self._session.guard.call("timing", self._begin, loader, on_error)
        if self._session.is_running:
            self._loop.epoch, self._loop.fetched, self._loop.has_run_out = self._loop.epoch + 1, 0, False

    def end(self, error: BaseException | None) -> None:
        def leave() -> int:
            if error is not None and not self._has_begun:
                self.begin_epoch(None, None)
            self._batch = None
            return self._loop.logger_step()

        try:
            self.lifetime.end(error, leave)
        finally:
            self._patches.remove()
            self._loop.loader, self._loop.iterators()[:] = None, []

    def _begin(self, loader: Any, on_error: Callable[[BaseException], None] | None) -> None:
        trainer, session = self._trainer, self._session
        if not hasattr(trainer, "get_batch_samples"):
            raise Unavailable("it needs transformers 4.46 or later")
        self._loop = TrainerLoop(trainer, loader, self.lifetime.opening.lines.namer.user_code.has)
        self._loggers += [self._rows, *wandb_runs(trainer)]
        self.lifetime.begin(self._loop, trainer.args.device, self._describe)
        clock = self._clock = session.context.clock
        self._between = Region(clock, phases.OTHER, "loop", clock.root)
        self._step = Region(clock, phases.STEP, "step", self._between, timed=True)
        self._fetching = Region(clock, phases.FETCH, "closed", self._between, timed=True)
        optimizer = Region(clock, phases.OPTIMIZER, "step", self._between, timed=True)
        self._in_backward = Region(clock, phases.BACKWARD, "backward", optimizer, timed=True)
        session.context.lines.adopt(loader, "data_wait")
        self._wrap(on_error)

    def _describe(self, record: Record) -> None:
        args, environment = self._trainer.args, record.environment
        names = [type(one).__name__ for one in wrappers(self._trainer.model_wrapped)]
        environment.has_transformers_trainer = environment.splits_step = True
        environment.has_ddp = "DistributedDataParallel" in names
        environment.strategy = (
            "" if environment.world_size == 1 else str(self._trainer.accelerator.distributed_type.value)
        )
        environment.precision = "bf16" if args.bf16 else "fp16" if args.fp16 else "32"
        environment.accumulate_grad_batches = args.gradient_accumulation_steps
        environment.log_every_n_steps = int(self._trainer.state.logging_steps)
        environment.versions["transformers"] = __version__
        has_length = not any(word in str(type(self._trainer.train_dataset)) for word in ("Iterable", "NoneType"))
        record.epoch_steps, record.planned_steps = self._loop.planned_steps(has_length)
        name = args.run_name if args.run_name != args.output_dir else None
        record.job = Job(name=name, pieces=self._session.guard.call("job", _pieces_in, self._resumed_from) or [])

    def _wrap(self, on_error: Callable[[BaseException], None] | None) -> None:
        trainer, put = self._trainer, self._patches.put
        put(trainer, "get_batch_samples", self._fetch)
        put(trainer, "training_step", self._training_step)
        put(trainer.accelerator, "backward", self._backward)
        put(trainer, "evaluate", self._call, phases.VALIDATION)
        put(trainer, "evaluation_loop", self._evaluation_loop)
        put(trainer, "_save_checkpoint", self._save)
        put(trainer.callback_handler, "on_epoch_begin", self._on_epoch_begin)
        put(trainer.callback_handler, "on_substep_end", self._on_step_end, False)
        put(trainer.callback_handler, "on_step_end", self._on_step_end, True)
        put(trainer.callback_handler, "on_epoch_end", self._on_epoch_end)
        put(trainer.callback_handler, "on_train_end", self._on_train_end)
        if trainer.args.world_size > 1 and hasattr(trainer, "_get_num_items_in_batch"):
            put(trainer, "_get_num_items_in_batch", self._call, phases.PEERS_OUTSIDE)
        for method in ("get_batch_samples", "training_step", "_maybe_log_save_evaluate") if on_error else ():
            put(trainer, method, _reporting_errors, on_error)
        for callback in trainer.callback_handler.callbacks:
            is_timed = (
                not is_a(callback, "GpuHealthCallback")
                and type(callback) is not DefaultFlowCallback
                and hasattr(callback, "__dict__")
            )
            for event in _EVENTS if is_timed else ():
                if getattr(type(callback), event, None) not in (None, getattr(TrainerCallback, event)):
                    self._wrap_event(callback, event)

    def _wrap_event(self, callback: Any, event: str) -> None:
        phase, family = ("logging", keys.LOGGER) if event == "on_log" else ("callbacks", keys.CALLBACK)
        is_periodic = event in ("on_epoch_begin", "on_epoch_end", "on_evaluate", "on_save", "on_prediction_step")
        if event == "on_log":
            self._patches.put(callback, event, self._rows.on_log, callback)
        if event not in ("on_train_begin", "on_train_end", "on_prediction_step"):
            category = phases.category(phase, family.of(f"{type(callback).__name__}.{event}"), is_periodic)
            self._patches.put(callback, event, self._call, category)

    def _region(self, category: Category, timed: bool = True) -> Region:
        return Region(self._clock, category, "closed", self._clock.region, timed)

    def _call(self, category: Category, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._region(category, timed=category.phase != "callbacks"):
            return method(*args, **kwargs)

    def _fetch(self, get_batch_samples: Callable[..., Any], /, epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        """All the batches of an optimiser's step, which the Trainer fetches together."""
        session, loop, region = self._session, self._loop, self._fetching
        if not loop.fetched:
            session.guard.call("timing", self._open_epoch, epoch_iterator)
            region = Region(self._clock, phases.EPOCH_START, "closed", self._between, timed=True)
        iterators = loop.iterators()  # where the tuner puts its own
        session.begin_fetch(region)
        try:
            return get_batch_samples(iterators[0] if iterators else epoch_iterator, *args, **kwargs)
        finally:
            loop.fetched += 1
            session.end_fetch(region)

    def _open_epoch(self, iterator: Any) -> None:
        """A resumed epoch has a loader of its own, inside its iterator."""
        self._loop.iterators()[:] = [iterator]
        if (loader := inner_loader(iterator)) is not None and loader is not inner_loader(self._loop.loader):
            self._session.context.lines.adopt(loader, "data_wait")
        self._session.tell(Probe.see_loaders)
        self._session.tell(Probe.begin_epoch)

    def _training_step(self, training_step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._batch = args[1] if len(args) > 1 else kwargs.get("inputs")
        self._step.enter()
        return training_step(*args, **kwargs)

    def _backward(self, backward: Callable[..., Any], /, loss: Any, *args: Any, **kwargs: Any) -> Any:
        """A step is forward up to backward, and the optimiser's after it."""
        if self._clock.region.zone != "step":
            return backward(loss, *args, **kwargs)
        self._session.before_backward(loss)
        with self._in_backward:
            return backward(loss, *args, **kwargs)

    def _on_epoch_begin(self, tell_callbacks: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A plain DataLoader starts its workers between this event and the first fetch."""
        control = tell_callbacks(*args, **kwargs)
        Region(self._clock, phases.EPOCH_START, "closed", self._clock.root).enter()
        return control

    def _on_step_end(self, may_log: bool, tell_callbacks: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._between.enter()
        control = tell_callbacks(*args, **kwargs)
        with self._between.own:
            self._session.guard.call("timing", self._end_step, may_log and control.should_log)
        return control

    def _on_epoch_end(self, tell_callbacks: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._clock.root.enter()
        control = tell_callbacks(*args, **kwargs)
        self._loop.has_run_out = True
        self._session.tell(Probe.end_epoch)
        self._loop.iterators().clear()
        return control

    def _on_train_end(self, tell_callbacks: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._clock.root.enter()
        self._session.flush(self._loop.logger_step())
        self._rows.is_closed = True
        return tell_callbacks(*args, **kwargs)

    def _end_step(self, logs: bool) -> None:
        step, self._batch, self._validations = Step(self._batch, self._loop.epoch), None, 0
        self._session.end_step(step, self._loop.logger_step() if logs else None)

    def _evaluation_loop(
        self, evaluation_loop: Callable[..., Any], /, dataloader: Any, *args: Any, **kwargs: Any
    ) -> Any:
        prefix = str(kwargs.get("metric_key_prefix", "")).partition("_")[2]
        name, self._validations = repr(prefix) if prefix else str(self._validations), self._validations + 1
        self._session.context.lines.adopt(dataloader, "validation")
        with self._region(phases.VALIDATION_STEP):
            return evaluation_loop(_Watched(dataloader, lambda: self._validate(dataloader, name)), *args, **kwargs)

    def _validate(self, loader: Any, name: str) -> Iterator[Any]:
        with self._region(phases.VALIDATION_WAIT):
            batches = enumerate(loader)
        while (fetched := self._watched_fetch(batches)) is not None:
            yield fetched.pop()
            self._session.guard.call(
                "timing", self._session.end_validation_step, ValidationStep(loader, name, fetched[0])
            )

    def _watched_fetch(self, batches: Iterator[tuple[int, Any]]) -> list[Any] | None:
        """The next index and batch, in a list that can let go of the batch."""
        with self._region(phases.VALIDATION_WAIT):
            return list(next(batches, ())) or None

    def _save(self, save_checkpoint: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = self._call(phases.CHECKPOINT, save_checkpoint, *args, **kwargs)
        with self._clock.own_time():
            self._session.guard.call("job", self._carry_the_job)
        return result

    def _carry_the_job(self) -> None:
        """Leave the job so far in the checkpoint, so that a resumed run is judged as a whole."""
        folder = Path(self._trainer.args.output_dir, f"checkpoint-{self._loop.global_step()}")
        if self._trainer.args.should_save and folder.is_dir() and (report := self._session.so_far()):
            (folder / _CARRIED).write_text(checkpoint.as_text(pieces_of(report)))


class _Watched:
    """A loader whose batches come from `batches`."""

    def __init__(self, loader: Any, batches: Callable[[], Iterator[Any]]) -> None:
        self._loader, self._batches = loader, batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches()

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._loader.__class__


def _reporting_errors(
    on_error: Callable[[BaseException], None], method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    try:
        return method(*args, **kwargs)
    except BaseException as error:
        on_error(error)
        raise


def _pieces_in(folder: object) -> list[Piece]:
    """Those of the job up to a checkpoint."""
    file = Path(folder, _CARRIED) if isinstance(folder, (str, os.PathLike)) else None
    return checkpoint.pieces_in(file.read_text()) if file and file.is_file() else []
