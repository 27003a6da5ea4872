"""Times the wait for other ranks at the end of a backward pass."""

from __future__ import annotations

from torch import Tensor
from torch.autograd import Variable

from lightning_gpu_health.measure.phases import PEERS_IN_STEP, PhaseClock, Place


def time_gradient_exchange(loss: Tensor, clock: PhaseClock) -> None:
    """The autograd engine runs its final callbacks in the order in which they were queued.

    Ours is queued as backward begins, before the one in which DDP waits for the all-reduce. So it runs when this
    rank's own gradients are done, and what it queues in turn runs when everyone's are.
    """

    def own_gradients_done() -> None:
        here = clock.place
        if here.zone == "step":
            Place(clock, PEERS_IN_STEP, "closed", here, timed=True).enter()
            Variable._execution_engine.queue_callback(here.enter)

    if loss.requires_grad:
        loss.register_hook(lambda gradient: Variable._execution_engine.queue_callback(own_gradients_done))
