"""What the probes may ask of a plain loop."""

from __future__ import annotations

import inspect
import sys
import types
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Sequence

import torch

from lightning_gpu_health.leaks.source import as_loop
from lightning_gpu_health.measure.batch import measure_batch

_MOST_FRAMES = 4


@dataclass(eq=False)
class Pass:
    """One time through a loader."""

    loader: Any
    iterator: Any = None
    fetched: int = 0
    is_over: bool = False

    def length(self) -> int | None:
        with suppress(TypeError, NotImplementedError):
            return len(self.loader)
        return None


class PlainLoop:
    """`passes` are those that feed training now. The first one's beginning and end are the epoch's."""

    def __init__(self, model: torch.nn.Module | None, is_users: Callable[[str], bool]) -> None:
        self.model, self.steps, self._is_users = model, 0, is_users
        self.passes: list[Pass] = []
        self._loaders: list[Any] = [None]
        self._iterators: list[Any] = []

    def join(self, one: Pass) -> None:
        self.passes.append(one)
        self._iterators.append(one.iterator)
        self._loaders = [joined.loader for joined in self.passes]

    def drop(self, one: Pass) -> None:
        """Nothing of ours may keep its workers alive."""
        if one in self.passes:
            del self._iterators[self.passes.index(one)]
            self.passes.remove(one)
            self._loaders = [joined.loader for joined in self.passes] or self._loaders[:1]
        one.iterator = iter(())

    def clear(self) -> None:
        self.passes.clear()
        self._iterators.clear()

    def iterator_of(self, one: Pass) -> Any:
        """The tuner may have put another in its place."""
        return self._iterators[self.passes.index(one)] if one in self.passes else one.iterator

    def loaders(self) -> Sequence[Any]:
        return self._loaders

    def loader_names(self) -> Sequence[str]:
        return [str(index) for index in range(len(self._loaders))]

    def iterators(self) -> list[Any]:
        return self._iterators

    def batches_left(self) -> int | None:
        length = self.passes[0].length() if self.passes else None
        return None if length is None else length - self.passes[0].fetched

    def is_last_step(self) -> bool:
        return self.batches_left() in (0, 1)

    def steps_fetch(self) -> bool:
        return False

    def global_step(self) -> int:
        return self.steps

    def trainable_parameters(self) -> int:
        return sum(parameter.requires_grad for parameter in self.model.parameters()) if self.model else 0

    def optimizers(self) -> Iterator[Any]:
        variables = (value for frame in self.frames() for value in _variables(frame).values())
        return iter({value for value in variables if isinstance(value, torch.optim.Optimizer)})

    def flops(self) -> tuple[float, float] | None:
        return None

    def outputs_kept_by(self) -> tuple[str, int] | None:
        return None

    def holders(self) -> Iterator[tuple[str, Any]]:
        """The model, and the variables of the user's functions that are running. We are on their thread."""
        yield "model", getattr(self.model, "_original_module", self.model)
        for frame in self.frames():
            yield "<loop>", as_loop(frame.f_code, frame.f_globals)
            if frame.f_locals is not sys.modules["__main__"].__dict__:  # those are searched anyway
                yield "", types.SimpleNamespace(**_variables(frame))

    def frames(self) -> list[types.FrameType]:
        frame = inspect.currentframe()
        found: list[types.FrameType] = []
        while frame is not None and len(found) < _MOST_FRAMES:
            found += [frame] if self._is_users(frame.f_code.co_filename) else []
            frame = frame.f_back
        return found


def _variables(frame: types.FrameType) -> dict[str, Any]:
    """Before Python 3.13 a function keeps the dict that we are given, which would keep its old tensors alive."""
    snapshot = frame.f_locals
    variables = {name: value for name, value in snapshot.items() if type(name) is str}
    if type(snapshot) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        for name, value in variables.items():
            if isinstance(value, (torch.Tensor, list, tuple, dict)) and measure_batch(value)[1]:
                del snapshot[name]
    return variables
