"""The machine and the settings that a run had."""

from dataclasses import dataclass, field
from typing import Any, Dict, List, Literal, Optional


@dataclass
class Loader:
    """The training loader. Of several combined ones, the slowest."""

    kind: Literal["map", "iterable", "other"] = "other"
    persistent_workers: bool = False
    pin_memory: bool = False
    reloaded: bool = False
    prefetch_factor: Optional[int] = None
    worker_limit: Optional[int] = None  # how many workers fit into memory and shared memory
    name: Optional[str] = None  # its key or index among several
    in_memory: bool = False  # its data set only indexes what is in memory
    cache: Optional[str] = None  # the name of what its data set fills as it loads
    is_map_style: bool = False  # its data set was seen, and is no stream
    start_method: Optional[str] = None  # that its first workers would have, unless they are forked
    has_generator: bool = False  # its data set draws from a random generator of its own, and has no workers
    package: Optional[str] = None  # only in reports before 0.3.0
    moves_batches: bool = False  # to the device, as Accelerate's does
    fetches_whole_batches: bool = False  # its data set is not asked for single samples


@dataclass
class Transfer:
    """The latest batch that was looked at on its way to the device. None where it held no tensor on the host."""

    loaded_pinned: Optional[bool] = None  # as the loader gave it
    pinned: Optional[bool] = None  # as it was copied
    cast_to: Optional[str] = None  # the dtype that the precision plugin converted it to


@dataclass
class Environment:
    run_id: str = ""
    host: str = ""
    device_type: str = "cpu"
    device: str = "cpu"
    device_clock: bool = False  # times come from CUDA events
    driver: Optional[Literal["nvml", "jetson"]] = None
    max_clock_mhz: Optional[float] = None  # only in reports before 0.3.0
    unused_gpus: int = 0
    exact_phases: bool = True  # False where only the public hooks could be used
    cores: float = 1.0  # this rank's share
    machine_cores: int = 1
    threads: int = 1
    world_size: int = 1
    local_ranks: int = 1  # on this machine
    strategy: str = ""
    precision: str = ""
    accumulate_grad_batches: int = 1
    log_every_n_steps: int = 0
    anomaly_mode: bool = False
    loader: Loader = field(default_factory=Loader)
    validation_loader: Optional[Loader] = None
    can_start_workers: bool = True  # a daemonic process cannot
    ignored: List[str] = field(default_factory=list)
    versions: Dict[str, str] = field(default_factory=dict)
    integrated_gpu: bool = False  # its memory is the host's
    gpu_phases: List[str] = field(default_factory=list)  # phases besides the step in which we may run kernels
    other_streams: bool = False  # this process works on more than the training stream
    transfer: Transfer = field(default_factory=Transfer)
    progress_bar: List[str] = field(default_factory=list)  # its class and that class's bases
    progress_bar_refresh_rate: Optional[float] = None
    can_save_async: bool = True  # AsyncCheckpointIO would take effect, and is not yet in use
    has_ddp: bool = False  # the model is wrapped in it, whatever the strategy is called
    has_trainer: bool = True  # Lightning's
    has_transformers_trainer: bool = False
    is_unedited: bool = False  # it was measured by `gpu-health run`, and the script does not name us
    in_place: List[str] = field(default_factory=list)  # the usual fixes that it already has
    times_copy: bool = True  # False where the copy to the device is part of the step
    splits_step: bool = False  # backward and the optimiser are told from the rest
    sample_share: float = 1.0  # of a rank's batch that is its own; less where ranks share a model and their batches
    tf32_unused: bool = False
    gpu_memory_mb: Optional[float] = None
    launch: Optional[str] = None  # the same for every fit of one run of a script
    is_trial: bool = False  # of Lightning's Tuner
    hyperparameters: Dict[str, Any] = field(default_factory=dict)  # numbers, booleans, and digests of the rest
    packages: Dict[str, str] = field(default_factory=dict)  # the versions of those that were sampled

    def add_gpu_phase(self, phase: str) -> None:
        if not self.loader.moves_batches:  # its copy would pass for work on the GPU
            self.gpu_phases = sorted({*self.gpu_phases, phase})  # a new list, since reports share the old one

    @property
    def is_plain_loop(self) -> bool:
        return not (self.has_trainer or self.has_transformers_trainer)

    @property
    def hides_peer_wait(self) -> bool:
        """Whether ranks wait for each other where we do not time it, so that it reads as busy."""
        return self.world_size > 1 and not self.has_ddp and "DDP" not in self.strategy

    @property
    def loader_uses_gpu(self) -> bool:
        return "data_wait" in self.gpu_phases
