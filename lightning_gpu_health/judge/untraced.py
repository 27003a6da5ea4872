"""Why the GPU is idle inside a step that could not be traced, as far as stack samples and the driver can prove it."""

from __future__ import annotations

import re
from typing import Iterator

from lightning_gpu_health.judge.costs import Evidence
from lightning_gpu_health.judge.lines import Blame, shares_of
from lightning_gpu_health.record import keys
from lightning_gpu_health.record.places import COLLECTIVE, COLLECTOR, Place

_READS = re.compile(r"""\.(item|cpu|tolist|nonzero|synchronize)\(|\.to\(["']cpu""")
_WAITS = re.compile(_READS.pattern + r"|\bfloat\(\w+\)|^(if|elif|assert)\b(?!.*\bin\b)|torch\.(as_)?tensor\(.*device")
_ON_THE_HOST = re.compile(r"\b(np|numpy|cv2|time|json|pickle)\.")


def explain(evidence: Evidence, idle: float, busy: float) -> tuple[str, Blame, str]:
    """The cause, the lines and the phase of `idle` seconds, in a run whose kernels took `busy` seconds.

    Neither a wait for the device nor work that hides behind it can last longer than its kernels. So what a line takes
    beyond that is exposed work. A sample does not show whether a line waits, so that is read from its text.
    """
    for phase, places, samples in _in_steps(evidence):
        text = {place: evidence.record.profile.texts.get(place.key, "").partition("#")[0] for place, _ in places}
        waits = [(one, min(time, busy)) for one, time in places if _WAITS.search(text[one]) and _may_be_torch(one)]
        if sum(seconds for _, seconds in waits) >= idle / 2:
            return "sync", Blame(shares_of(waits), samples), phase
        exposed = [(place, seconds - busy) for place, seconds in places if seconds > busy]
        if sum(seconds for _, seconds in exposed) >= idle / 3:
            first = exposed[0][0]
            is_on_host = not _may_be_torch(first) or _ON_THE_HOST.search(text[first])
            cause = "host_work" if is_on_host else "sync" if first in dict(waits) else "unknown"
            return cause, Blame(shares_of(exposed), samples), phase
    return "unknown", Blame(), "step"


def waits_for_the_device(blame: Blame) -> bool:
    """By the text of its first line."""
    first = blame.places[0] if blame.places else None
    return bool(first and _READS.search(blame.text(first).partition("#")[0]) and _may_be_torch(first))


def _in_steps(evidence: Evidence) -> Iterator[tuple[str, list[tuple[Place, float]], float]]:
    """For training and for validation: the lines with their seconds, and the number of samples."""
    whole = evidence.whole
    for phase, wanted, seconds in (
        ("step", lambda part: part != COLLECTOR, whole.phase("step")),
        ("validation", lambda part: part == keys.VALIDATION_STEP, whole.total(keys.VALIDATION_STEP)),
    ):
        blame = evidence.blame(phase, wanted)
        yield phase, [(one, one.share * seconds) for one in blame.places if one.call != COLLECTIVE], blame.samples


def _may_be_torch(place: Place) -> bool:
    return not place.call or place.call.startswith(("torch", "Lightning", "lightning", "pytorch_lightning"))
