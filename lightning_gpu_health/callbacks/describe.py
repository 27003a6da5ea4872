"""What a Trainer's public side says about a run."""

from __future__ import annotations

import math
import platform
import time
import uuid
from typing import Any, Iterator

import torch

from lightning_gpu_health import __version__
from lightning_gpu_health.callbacks import internals, namespaces
from lightning_gpu_health.callbacks.options import Options
from lightning_gpu_health.export import loggers
from lightning_gpu_health.export.publisher import SinkMaker
from lightning_gpu_health.export.sinks import FileSink, StepSummarySink, TerminalSink
from lightning_gpu_health.measure import machine
from lightning_gpu_health.measure.gpu.device import Device
from lightning_gpu_health.record.environment import Environment


def local_ranks(trainer: Any) -> int:
    return max(1, int(trainer.world_size // max(1, trainer.num_nodes)))


def environment(trainer: Any, device: Device) -> Environment:
    versions = {"python": platform.python_version(), "torch": torch.__version__, "cuda": torch.version.cuda}
    versions.update(lightning=namespaces.of(trainer).__version__, gpu_health=__version__)
    return Environment(
        run_id=f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}",
        host=platform.node(),
        device_type=device.type,
        device=device.name,
        driver=device.driver.name,
        max_clock_mhz=device.driver.max_clock_mhz,
        unused_gpus=device.unused_gpus,
        cores=machine.cores_per_rank(local_ranks(trainer), trainer.world_size),
        machine_cores=machine.all_cores(),
        threads=torch.get_num_threads(),
        world_size=trainer.world_size,
        strategy=type(trainer.strategy).__name__,
        precision=str(trainer.precision),
        accumulate_grad_batches=trainer.accumulate_grad_batches,
        log_every_n_steps=trainer.log_every_n_steps,
        versions={name: str(version) for name, version in versions.items() if version},
        integrated_gpu=device.integrated or device.driver.name == "jetson",
        gpu_phases=["h2d_copy"] if device.driver.name and _has_own_transfer(trainer) else [],
        progress_bar=_class_names(trainer.progress_bar_callback) if trainer.progress_bar_callback else [],
        can_save_async=_can_save_async(trainer.strategy),
    )


def _class_names(value: object) -> list[str]:
    return [cls.__name__ for cls in type(value).__mro__]


def _has_own_transfer(trainer: Any) -> bool:
    """The user's own hook may run kernels beside the copy. Only the driver can tell the two apart."""
    owners = (owner for owner in (trainer.lightning_module, trainer.datamodule) if owner is not None)
    return not all(internals.does_nothing(owner, "transfer_batch_to_device") for owner in owners)


def _can_save_async(strategy: Any) -> bool:
    """The sharding strategies write their checkpoints themselves, past the plugin."""
    names = {*_class_names(strategy), *_class_names(strategy.checkpoint_io)}
    return not names & {"FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "AsyncCheckpointIO"}


def planned_steps(trainer: Any) -> tuple[int | None, int | None]:
    """Batches in an epoch, and in the whole run, where they are known."""
    per_epoch = trainer.num_training_batches
    limits = [trainer.max_steps * trainer.accumulate_grad_batches] if trainer.max_steps > 0 else []
    if math.isfinite(per_epoch) and (trainer.max_epochs or 0) > 0:
        limits.append(per_epoch * trainer.max_epochs)
    return int(per_epoch) if math.isfinite(per_epoch) else None, int(min(limits)) if limits else None


def sinks(trainer: Any, options: Options, run_id: str) -> Iterator[tuple[str, SinkMaker]]:
    """Only rank 0 has anything to say."""
    if trainer.global_rank == 0:
        if options.whole:
            yield (
                "saving the report",
                lambda: FileSink(options.report_dir or internals.default_report_dir(trainer), run_id),
            )
        yield from loggers.sinks_for(trainer.loggers, options.alerts, with_media=options.whole)
        if options.verbose:
            yield "printing", lambda: TerminalSink(always=options.whole)
        yield "the job summary", StepSummarySink


def is_out_of_memory(error: BaseException | None) -> bool:
    text = str(error).lower() if isinstance(error, (RuntimeError, OSError)) else ""
    signs = ("out of memory", "can't allocate memory", "cannot allocate memory", "not enough memory")
    return isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)) or any(sign in text for sign in signs)
