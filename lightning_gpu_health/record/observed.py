"""Everything that one rank has measured: what the rules in `judge` read."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Dict, List, Literal, Optional

from lightning_gpu_health.record.environment import Environment
from lightning_gpu_health.record.finding import Finding
from lightning_gpu_health.record.report import Probe, Rank, Status, Workers
from lightning_gpu_health.record.timeline import Timeline


@dataclass(frozen=True)
class Store:
    """What the user's source says about a holder."""

    file: str | None = None
    line: int | None = None
    always_adds: bool = False  # the store never overwrites, and nothing in sight stops it
    released: bool = False  # something clears or resets it
    bounded: bool = False  # something caps its size


@dataclass(frozen=True)
class Growth:
    """Something in which graphs or tensors have been piling up."""

    holder: str | None
    kind: Literal["pile", "chain", "metric"]
    graphs: int  # 0 for tensors without a graph
    steps: int  # for how long it has grown
    epochs: int  # how many epoch boundaries it has grown across
    bytes_per_step: float | None = None
    steps_until_full: int | None = None
    growing: bool = True
    was_released: bool = False
    reused: bool = False  # a later backward passes through it
    store: Store = Store()


@dataclass(frozen=True)
class Stall:
    step: int
    phase: str
    seconds: float
    stack: list[str]
    file: str | None
    line: int | None
    over: bool = False


@dataclass
class Record:
    environment: Environment = field(default_factory=Environment)
    timeline: Timeline = field(default_factory=Timeline)
    status: Status = "running"
    rank: int = 0
    steps: int = 0
    planned_steps: int | None = None
    epoch_steps: int | None = None
    startup_seconds: float = 0.0
    own_seconds: float = 0.0
    host_seconds: dict[str, float] = field(default_factory=dict)
    workers: Workers = field(default_factory=Workers)
    tuning: bool = False
    tuner_note: str | None = None  # why the tuner did not raise the count, or no further
    tuner_is_done: bool = False  # it tried more workers, and they did not pay
    growths: list[Growth] = field(default_factory=list)
    out_of_memory: bool = False
    stall: Stall | None = None
    probes: dict[str, Probe] = field(default_factory=dict)
    step_samples: dict[str, list[float]] = field(default_factory=dict)

    first_seen: dict[str, int] = field(default_factory=dict)  # the step at which each finding was first made

    @property
    def has_more_epochs(self) -> bool:
        """Whether the run is planned to go through its data more than once."""
        return self.planned_steps is None or self.epoch_steps is None or self.planned_steps > self.epoch_steps


SAMPLED_PHASES = ("data_wait", "h2d_copy", "step", "logging", "callbacks", "other")


@dataclass(frozen=True)
class RankSummary:
    """What a rank tells rank 0. `step_samples` holds its own milliseconds in `SAMPLED_PHASES`, by step."""

    row: Rank
    seconds: Dict[str, float]
    host_seconds: Dict[str, float]
    findings: List[Finding]
    failed_probes: Dict[str, Probe]
    recommended_workers: Optional[int]
    step_samples: Dict[str, List[float]]
    first_seen: Dict[str, int] = field(default_factory=dict)
