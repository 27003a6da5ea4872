"""The typed form of a baseline file."""

from dataclasses import dataclass
from typing import Dict, List, Literal

from lightning_gpu_health.record.report import BusySource, Readings, Stage

FORMAT = 1


@dataclass(frozen=True)
class Baseline:
    """Each run's trimmed readings, and the median milliseconds that a step spent in each phase."""

    kind: Literal["gpu-health baseline"]
    format: int
    device: str
    busy_source: BusySource
    world_size: int
    runs: List[Readings]
    ms_per_step: Dict[str, float]
    stage: Stage = "fit"
