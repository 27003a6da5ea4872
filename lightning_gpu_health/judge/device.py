"""Rules about the device and the step itself."""

from __future__ import annotations

import math
from typing import Iterator

from lightning_gpu_health.judge import thresholds
from lightning_gpu_health.judge.costs import Cost, Evidence
from lightning_gpu_health.judge.rule import driver, probe, rule, signal
from lightning_gpu_health.record import keys, units
from lightning_gpu_health.record.environment import Environment
from lightning_gpu_health.record.figures import driver_busy
from lightning_gpu_health.record.finding import Finding
from lightning_gpu_health.record.window import Window, merge, split


@rule(probe("autograd"), explains={"idle_in_step": lambda cause, symptom: True}, about_speed=False)
def anomaly_mode(evidence: Evidence) -> Iterator[Finding]:
    if evidence.environment.anomaly_mode:
        yield Finding(
            "anomaly_mode",
            "warning",
            "autograd anomaly detection is on",
            "set Trainer(detect_anomaly=False), and remove any torch.autograd.set_detect_anomaly(True)",
            evidence={"summary": "every operation records a stack trace, and every gradient is checked"},
        )


@rule(probe("device"), about_speed=False)
def gpu_unused(evidence: Evidence) -> Iterator[Finding]:
    gpus = evidence.environment.unused_gpus
    if gpus:
        yield Finding(
            "gpu_unused",
            "warning",
            "the run is on the CPU, although this machine has a GPU",
            'set Trainer(accelerator="gpu")',
            evidence={"summary": f"torch sees {units.count(gpus, 'CUDA device')}", "gpus": gpus},
        )


@rule(driver, signal(keys.THROTTLED))
def gpu_throttled(evidence: Evidence) -> Iterator[Finding]:
    lately = merge(evidence.since(evidence.onset or 0))
    share = lately.mean(keys.THROTTLED) or 0.0
    if share < thresholds.THROTTLED_SHARE or lately.total(keys.THROTTLED) < 1.0:  # the bits flash during a clock change
        return
    summary = f"the driver reports a thermal or power limit {units.percent(share)} of the time"
    # NVML's maximum is beyond what most cards reach under load, so the measure is what this one ran at when it could.
    clock, free = lately.mean(keys.THROTTLED_MHZ), merge(evidence.record.timeline.windows).mean(keys.UNTHROTTLED_MHZ)
    lost = None
    if clock and free:
        lost = share * lately.phase("step") / evidence.whole.wall * max(0.0, 1 - clock / free)
        summary += f", at {clock:,.0f} MHz against {free:,.0f} without it"
    elif clock:
        summary += f", at {clock:,.0f} MHz"
    harmless = bool(clock and free and clock > (1 - thresholds.NOTE_SHARE) * free)
    yield Finding(
        "gpu_throttled",
        "note" if harmless else "warning",
        "the GPU's clocks are held down",
        "check its cooling and power supply; nvidia-smi -q -d PERFORMANCE,TEMPERATURE names the limit",
        lost,
        {"summary": summary, "phase": "step", "throttled_fraction": share, "clock_mhz": clock},
    )


@rule(driver, echoes=True)
def idle_in_step(evidence: Evidence) -> Iterator[Finding]:
    whole, environment = evidence.whole, evidence.environment
    longest = evidence.record.timeline.longest_steps(thresholds.PAUSES + 1)
    pauses = sum(seconds - longest[-1] for seconds in longest)
    reading, idle = driver_busy(whole, environment), _idle_share(whole, environment, pauses)
    if reading is None or idle is None:
        return
    lasting = max(idle, _idle_share(merge(evidence.since(evidence.onset or 0)), environment, pauses) or 0.0)
    recent = _idle_share(merge(split(evidence.windows, 2)[-1]), environment, 0.0)
    if environment.driver == "jetson":  # its readings are single moments, so their mean has a sampling error
        samples = whole.weight(keys.DRIVER_BUSY) * thresholds.JETSON_SAMPLES_PER_SECOND
        lasting -= 2 * math.sqrt(max(0.0, reading * (1 - reading)) / samples)
    if lasting < thresholds.NOTE_SHARE or (recent is not None and recent < min(lasting, thresholds.WARNING_SHARE) / 2):
        return
    in_step = (whole.phase("step") - whole.total(keys.PEER_WAIT.of("step"))) / whole.wall
    yield Cost(max(0.0, idle) * (whole.wall - pauses), whole.wall, whole.steps, lasting).finding(
        "idle_in_step",
        "step",
        "the GPU is idle inside the training step",
        f"the step fills {units.percent(in_step)} of the time, yet the driver reads {units.percent(reading)}",
        "remove .item(), .cpu() and CPU work from the step and its hooks; for many small kernels, "
        'try torch.compile(model, mode="reduce-overhead")',
        driver_busy_fraction=reading,
    )


def _idle_share(window: Window, environment: Environment, pauses: float) -> float | None:
    """The least share of the time in which a step was under way and no kernel ran, leaving out `pauses` seconds."""
    reading = driver_busy(window, environment)
    if reading is None or window.wall <= pauses:
        return None
    in_step = window.phase("step") - window.total(keys.PEER_WAIT.of("step")) - pauses
    return (in_step - reading * window.wall) / (window.wall - pauses)


@rule(probe("stall"), about_speed=False, echoes=True)
def stall(evidence: Evidence) -> Iterator[Finding]:
    found = evidence.record.stall
    if found is None:
        return
    wall = sum(window.wall for window in evidence.record.timeline.windows)
    share = min(1.0, found.seconds / wall) if found.over and wall else None
    yield Finding(
        "stall",
        "note" if share is not None and share < thresholds.WARNING_SHARE else "warning",
        f"no step ended for {units.duration(found.seconds)}: stuck in {found.phase}",
        "find what that line waits for: a lock, a file system, the network, a worker or another rank",
        share,
        {
            "summary": f"after step {found.step:,}; training {'went on afterwards' if found.over else 'is stuck'}",
            "phase": found.phase,
            "step": found.step,
            "stack": found.stack,
            "file": found.file,
            "line": found.line,
        },
    )
