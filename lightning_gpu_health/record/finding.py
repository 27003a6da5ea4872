"""What a diagnosis says."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Dict, Literal, Optional

Severity = Literal["warning", "note"]

LEAK_CODES = ("graph_leak", "tensor_growth")
CODES = (
    "input_bound",
    "prefetch_draining",
    "slowdown",
    "epoch_start_stall",
    "h2d_bound",
    "slow_logger",
    "slow_callback",
    "slow_hook",
    "slow_checkpoint",
    "slow_validation",
    "slow_loop",
    *LEAK_CODES,
    "gc_pauses",
    "anomaly_mode",
    "cpu_oversubscribed",
    "too_many_workers",
    "gpu_unused",
    "gpu_throttled",
    "idle_in_step",
    "straggler",
    "stall",
)


@dataclass(frozen=True)
class Finding:
    """`evidence["summary"]` holds the evidence as a sentence, beside its figures."""

    code: str
    severity: Severity
    message: str
    fix: str
    lost_fraction: Optional[float] = None
    evidence: Dict[str, Any] = field(default_factory=dict)

    @property
    def is_warning(self) -> bool:
        return self.severity == "warning"

    @property
    def key(self) -> tuple[str, str]:
        """The same for one problem, whenever and on whichever rank it is seen."""
        return self.code, str(self.evidence.get("name") or self.evidence.get("holder") or "")
