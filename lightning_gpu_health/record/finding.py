"""What a diagnosis says."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Dict, Literal, Optional

Severity = Literal["warning", "note"]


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
