import pytest

from lightning_gpu_health.loaders import tuner


@pytest.fixture
def plan(monkeypatch):
    """Replaces the control law by {step: workers}. Every check and the handover are the real ones."""
    moves, end_step = {}, tuner.Tuner.end_step

    def planned(self, step):
        self._next_look = self._epochs_to_trust = float("inf")
        end_step(self, step)
        self.due = 0
        if step in moves:
            safe = [slot for slot in self._slots if slot.vet(wait=True)]
            self._change(step, safe, self._record.workers.final, moves[step], "planned")

    monkeypatch.setattr(tuner.Tuner, "end_step", planned)
    return moves
