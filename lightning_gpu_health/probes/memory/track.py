"""One holder's history from census to census, kept as numbers and weak references."""

from __future__ import annotations

import math
import weakref
from bisect import bisect_right
from dataclasses import dataclass
from typing import Sequence

from torch import Tensor

from lightning_gpu_health.probes.memory import graphs
from lightning_gpu_health.probes.memory.census import Holding
from lightning_gpu_health.record.observed import Store

_TAGS = 4
_PAUSE = 16  # steps without growth that mean nothing
_FEW = 8  # up to this many attached tensors may be a state, such as an LSTM's pair, and not a pile


@dataclass(frozen=True)
class Moment:
    """A step of the run. `starts` holds the node numbers at which the latest steps began, the next last.

    While no holder has a graph, it leaves out most steps.
    """

    step: int
    epoch: int
    starts: Sequence[int]
    nodes_per_step: int

    def start_of(self, tensor: Tensor) -> int | None:
        """Where the step that made this tensor began, if that was lately."""
        index = bisect_right(self.starts, graphs.node_of(tensor)._sequence_nr())
        return self.starts[index - 1] if index else None


@dataclass(frozen=True)
class Level:
    """How much a holder held at one census."""

    step: int
    epoch: int
    length: int = 0  # of its longest container
    attached: float = 0.0
    host_bytes: float = 0.0
    gpu_bytes: float = 0.0

    @property
    def amount(self) -> float:
        """Its attached tensors, or its bytes if it has none."""
        return self.attached or self.host_bytes + self.gpu_bytes

    def is_above(self, other: Level) -> bool:
        grew = self.host_bytes + self.gpu_bytes > 1.01 * (other.host_bytes + other.gpu_bytes)
        return grew or self.attached > other.attached


class Tag:
    """A token on a held tensor's node. If it outlives the tensor, the tensor's successors may be built on it."""

    def __init__(self, tensor: Tensor, level: Level) -> None:
        node, token = graphs.node_of(tensor), graphs.Token()
        token.attach(node)
        self.token = weakref.ref(token)
        self.number = node._sequence_nr()
        self.level = level
        self.walked = False
        self.passes: list[None] = []
        passes = self.passes
        # The step's own backward is over, so only a later one calls this.
        node.register_prehook(lambda gradients: None if passes else passes.append(None))


class Track:
    """How one holder has grown, and when it was emptied."""

    def __init__(self, level: Level) -> None:
        self.first = self.top = level  # where the present growth began, and the highest that it has got
        self.rises, self._first_rise = 0, level
        self.longest_pause = 0
        self.short_rises = 0  # in a row, of under half the pace before
        self.longest_released = 0  # steps of the longest growth that ended in a release
        self.is_flushed = False  # it was seen to be emptied in the middle of an epoch
        self.chain: Tag | None = None
        self.unsure = False  # the walk was too long to prove the chain
        self.graph_bytes: tuple[float, float] | None = None
        self.store: Store | None = None
        self.shared_store: Store | None = None
        self.metric: str | None = None
        self.single = False
        self._oldest: weakref.ref[Tensor] | None = None
        self._least_gain = math.inf  # what a rise may be short by, for a holder that gains only now and then
        self._tags: list[Tag] = []
        self._held: list[tuple[weakref.ref[Tensor], int]] = []

    @property
    def is_held(self) -> bool:
        """Whether the start of what has piled up is still alive."""
        start = self.chain.token if self.chain else self._oldest
        return bool(self.rises) and start is not None and start() is not None

    @property
    def paced_from(self) -> Level:
        """From where to take its pace. It may have been level for long before it first rose."""
        return self._first_rise if self.rises > 2 else self.first

    def is_growing(self, step: int) -> bool:
        """Whether it has kept its pace until lately. One short rise is taken for levelling off, and more are not."""
        return step - self.top.step <= max(_PAUSE, self.longest_pause) and self.short_rises != 1

    def holds_only_new(self, level: Level) -> bool:
        """Whether all that it holds at `level` can have come since its top. A holder that is trimmed holds more."""
        return self.chain is not None or level.amount <= 1.5 * self._expected_gain(level) + self.top.amount / 10

    def _expected_gain(self, level: Level) -> float:
        first, top = self.first, self.top
        return (top.amount - first.amount) * (level.step - top.step) / max(1, top.step - first.step)

    def was_emptied(self, level: Level) -> bool:
        """Whether what had piled up is gone. Counts alone could miss a list that was cleared and refilled."""
        if self.chain:
            return self.chain.token() is None
        first, top = self.first, self.top
        halved = level.host_bytes + level.gpu_bytes < (top.host_bytes + top.gpu_bytes) / 2
        # Calling a torchmetrics metric replaces its whole list with copies, which is no release.
        rate = (top.length - first.length) / (top.step - first.step) if top.step > first.step else 1.0
        kept_pace = level.length - top.length > 0.9 * rate * (level.step - top.step)
        replaced = self._oldest is not None and self._oldest() is None
        return halved or level.attached < top.attached / 2 or (replaced and not kept_pace)

    def restart(self, level: Level) -> None:
        if self.rises:
            self.longest_released = max(self.longest_released, level.step - self.first.step)
        self.first = self.top = level
        self.rises = self.longest_pause = self.short_rises = 0
        self.chain = self._oldest = None

    def update(self, holding: Holding, attached: list[Tensor], level: Level, moment: Moment) -> None:
        self.single = holding.oldest is None
        replaced = self._was_replaced(attached)
        is_state = level.attached <= _FEW or level.attached == self.top.attached  # many, as in an average of weights
        if attached and is_state and not self.chain:
            self._look_for_chain(attached, replaced, level, moment)
        if level.is_above(self.top) or (self.chain and replaced):
            self.longest_pause = max(self.longest_pause, level.step - self.top.step)
            gain = level.amount - self.top.amount
            is_short = not self.chain and gain + self._least_gain < self._expected_gain(level) / 2
            self._least_gain = min(self._least_gain, gain) if gain > 0 else self._least_gain
            self.top, self.short_rises = level, self.short_rises + 1 if is_short else 0
            self.rises, self._first_rise = self.rises + 1, self._first_rise if self.rises else level
            if attached and self.graph_bytes is None:
                newest = attached[-_FEW:] if self.chain else attached[-1:]
                stand_for = level.attached / len(newest) if self.chain else 1.0
                start = moment.start_of(attached[-1]) or 0
                self.graph_bytes = graphs.weigh(newest, start, moment.nodes_per_step, stand_for)
        if (self._oldest is None or self._oldest() is None) and holding.oldest is not None and holding.longest > 2:
            self._oldest = weakref.ref(holding.oldest)

    def _was_replaced(self, attached: list[Tensor]) -> bool:
        replaced = any(
            held() is not now or seen != graphs.version_of(now) for (held, seen), now in zip(self._held, attached)
        )
        self._held = [(weakref.ref(tensor), graphs.version_of(tensor)) for tensor in attached[:_FEW]]
        return replaced

    def _look_for_chain(self, attached: list[Tensor], replaced: bool, level: Level, moment: Moment) -> None:
        """See whether the tensors are built on their earlier values. Each tag is walked to only once."""
        by_number = {graphs.node_of(tensor)._sequence_nr(): tensor for tensor in attached}
        newest = [by_number[number] for number in sorted(by_number)[-_TAGS:]]
        # What is still held as it was, such as a first step's value that later ones refer to, is no link of a chain.
        self._tags = [tag for tag in self._tags if tag.token() and not (replaced and tag.number in by_number)]
        if not self._tags:
            self._tags = [Tag(tensor, level) for tensor in newest]
            return
        tag = min(self._tags, key=lambda tag: tag.number)
        if tag.walked or not replaced:
            return
        for tensor in newest:
            start = moment.start_of(tensor)
            if start is not None and start > tag.number:
                tag.walked = True
                found = graphs.reaches(graphs.node_of(tensor), tag.number, start)
                if found or (found is None and level.attached <= _FEW):
                    self.chain, self.first, self.unsure = tag, tag.level, found is None
                    return
