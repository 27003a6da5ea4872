"""What a probe is: an object that the session tells what happens, and that adds its readings to the record."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable

from torch import Tensor

from lightning_gpu_health.options import Options
from lightning_gpu_health.probes.gpu.device import Device
from lightning_gpu_health.probes.lines.sampler import LineSampler
from lightning_gpu_health.probes.training_loaders import TrainingLoaders
from lightning_gpu_health.probes.training_loop import Loop
from lightning_gpu_health.record.observed import Record
from lightning_gpu_health.record.window import Window
from lightning_gpu_health.session.timing.phases import PhaseClock
from lightning_gpu_health.session.timing.recorder import WindowRecorder
from lightning_gpu_health.support.background import Pace

_WATCHFUL_STEPS = 200  # in which no probe rests
_STRIDE = 17  # steps between the looks of a probe that rests; a prime, which keeps time with no pattern


@dataclass
class Context:
    """What the probes of one run share."""

    record: Record
    clock: PhaseClock
    device: Device
    loop: Loop
    loaders: TrainingLoaders
    lines: LineSampler
    options: Options
    recorder: WindowRecorder
    say: Callable[[str], object]  # prints a line for the user
    resumed: dict[str, Any] = field(default_factory=dict)  # our state from a checkpoint


@dataclass
class Step:
    """A step that has just ended."""

    batch: Any
    epoch: int
    batches: int = 1  # that it took, of which `batch` is the last
    outputs: Any = None


@dataclass
class ValidationStep:
    """A batch of validation that has just been used."""

    loader: Any
    name: str  # the loader's key or index
    index: int  # of the batch in this pass over the loader
    batches: int | None = None  # in the whole pass, if that is known


class Probe:
    """Measures one thing. Making it starts it. It overrides the hooks that it needs.

    It may raise, since the session catches that. Every hook but `sample` is called on the training thread.
    """

    name = ""
    pace: Pace | None = None  # of `sample`
    next_step: float = 0  # it hears of no fetch, backward pass or end of a step before this one; the first is 1

    def __init__(self, context: Context) -> None:
        self.context = context

    @classmethod
    def name_in(cls, context: Context) -> str | None:
        """Its name in the report's `probes`, or None if this run has no use for it."""
        return cls.name

    def rest(self) -> None:
        """Skip steps until the next in which all resting probes look. They cost less together than each alone."""
        if (steps := self.context.record.steps) >= _WATCHFUL_STEPS:
            self.next_step = (steps // _STRIDE + 1) * _STRIDE

    def see_loaders(self) -> None:
        """The training loaders have been made, perhaps anew."""

    def end_validation_step(self, step: ValidationStep) -> bool | None:
        """True asks for the run to be judged now."""

    def begin_epoch(self) -> None:
        """An epoch's first fetch is about to begin."""

    def begin_fetch(self, phase: str) -> None: ...

    def end_fetch(self) -> None: ...

    def see_transfer(self, batch: object, cast: object = None) -> None:
        """A training batch and what the precision plugin has made of it; or, alone, as it is about to be copied."""

    def before_backward(self, loss: Tensor) -> None: ...

    def wants_output(self) -> bool | None:
        """Whether a loop that hides its loss should call `see_output` in the coming step."""

    def see_output(self, output: Tensor) -> None: ...

    def count_batch(self, step: Step) -> None:
        """Set `batch` of the context's `loaders`, before the step is counted. It holds until it is set again."""

    def end_step(self, step: Step) -> bool | None:
        """True asks for the run to be judged now."""

    def end_epoch(self) -> None: ...

    def sample(self, elapsed: float) -> Window | None:
        """On the sampler's thread: the readings for the last `elapsed` seconds."""

    def fill(self, window: Window) -> None:
        """Add to a window that is being closed."""

    def update(self) -> None:
        """Bring the record up to date, before it is judged."""

    def save_state(self, state: dict[str, Any]) -> None:
        """Add plain values for a checkpoint."""

    def see_error(self, error: BaseException) -> None:
        """What is ending the run. Its traceback still holds the step's tensors."""

    def stop(self) -> None: ...
