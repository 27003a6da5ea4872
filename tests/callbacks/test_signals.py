"""A signal's handler may raise while our code runs. That error is the user's, and no other is."""

import gc
import signal

import pytest
from pytorch_lightning.utilities import rank_zero_only

from lightning_gpu_health import GpuHealth
from tests.support.training import Model, Recorder, fit, loader, trainer

pytestmark = [pytest.mark.usefixtures("forgiving"), pytest.mark.smoke]


@pytest.fixture
def handle():
    before = signal.getsignal(signal.SIGUSR2)
    yield lambda handler: signal.signal(signal.SIGUSR2, handler)
    signal.signal(signal.SIGUSR2, before)


def time_out(number, frame):
    raise TimeoutError("the user's")


def once(*arguments):
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    raise TimeoutError("the user's")


@pytest.mark.parametrize("handler", [time_out, once, rank_zero_only(time_out)], ids=["plain", "once", "decorated"])
def test_its_error_reaches_the_user(handle, handler):
    handle(handler)
    with pytest.raises(TimeoutError, match="the user's"):
        fit(Model(), loader(20), health=GpuHealth(batch_size_fn=lambda batch: signal.raise_signal(signal.SIGUSR2)))


def test_a_failure_behind_the_same_decorator_is_still_caught(handle):
    handle(rank_zero_only(time_out))
    with pytest.warns(RuntimeWarning, match="training goes on"):
        assert fit(Model(), loader(20), health=GpuHealth(batch_size_fn=rank_zero_only(lambda batch: 1 / 0))).steps == 20


def test_at_the_end_of_a_run_its_error_waits_for_the_report(handle):
    class Interrupted(Recorder):
        def log_metrics(self, metrics, step=None):
            signal.raise_signal(signal.SIGUSR2)

    handle(time_out)
    health, before = GpuHealth(), list(gc.callbacks)
    fitting = trainer(health, logger=Interrupted(), log_every_n_steps=50)  # so our only row is the last
    with pytest.raises(TimeoutError, match="the user's"):
        fitting.fit(Model(), loader(20))
    assert (health.report.steps, gc.callbacks, "run" in vars(fitting.fit_loop)) == (20, before, False)
