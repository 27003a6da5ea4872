import math

import pytest

from lightning_gpu_health.record import keys
from lightning_gpu_health.record.trend import trend
from lightning_gpu_health.record.window import Window


@pytest.mark.parametrize(
    ("memory", "to_come"),
    [
        (lambda step: 2 * step, math.inf),
        (lambda step: 600 * (1 - math.exp(-step / 150)), 600 * math.exp(-2)),
        (lambda step: step + 600 * (1 - math.exp(-step / 70)), math.inf),
    ],
    ids=["a leak", "a cache", "a leak beside a warm-up"],
)
def test_how_much_is_still_to_come(memory, to_come):
    windows = [Window(step, 5, peaks={keys.MAIN_MEMORY_MB: memory(step + 5)}) for step in range(0, 300, 5)]
    assert trend(windows, keys.MAIN_MEMORY_MB).to_come == pytest.approx(to_come, rel=0.15)
