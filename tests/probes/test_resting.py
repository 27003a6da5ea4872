"""Late in a steady run, probes look at few steps. What changes then must still be measured."""

import gc

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_gpu_health import GpuHealth
from lightning_gpu_health.probes import batch
from lightning_gpu_health.record import keys
from tests.support.training import Model, collector_paused, finding, fit, loader, warned


def total(report, key):
    return sum(window.total(key) for window in report.timeline.windows)


def batches_of(sizes):
    return DataLoader([torch.ones(size, 8) for size in sizes], batch_size=None)


def test_equal_batches_are_seldom_measured_and_a_short_last_one_is_counted(monkeypatch):
    measured, measure = [], batch.measure_batch
    monkeypatch.setattr(batch, "measure_batch", lambda one: measured.append(1) or measure(one))
    report = fit(Model(), batches_of([4] * 399 + [1]), max_epochs=2)
    assert total(report, keys.SAMPLES) == pytest.approx(2 * (4 * 399 + 1))
    assert len(measured) < 350


def test_batches_that_differ_now_and_then_are_all_counted():
    sizes = [64 if step % 90 == 89 else 4 for step in range(500)]
    assert total(fit(Model(), batches_of(sizes)), keys.SAMPLES) == pytest.approx(sum(sizes))


def test_a_new_batch_size_is_seen_within_17_steps():
    counted = total(fit(Model(), batches_of([4] * 300 + [5] * 100)), keys.SAMPLES)
    assert 1700 - 17 < round(counted) <= 1700


def test_collections_that_begin_late_have_their_whole_cost(clock):
    def step(seen):
        if seen in (300, 305, 450):
            gc.collect()
            return 0.51
        return 0.01

    with collector_paused():
        report = fit(Model(step, clock.sleep), loader(500), health=GpuHealth(lines=False))
    assert total(report, keys.GC.of("step")) == pytest.approx(1.5)


def test_fetches_that_turn_slow_late_are_measured(clock):
    report = fit(Model(0.01, clock.sleep), loader(500, lambda seen: 0.1 * (seen >= 300), clock.sleep))
    assert total(report, keys.FETCH_SECONDS) == pytest.approx(20, rel=0.1)


def test_anomaly_detection_that_begins_late_is_found():
    class Late(Model):
        def on_train_batch_start(self, batch, index):
            torch.autograd.set_detect_anomaly(300 <= index < 330)

    assert "anomaly_mode" in warned(fit(Late(), loader(350)))


@pytest.mark.parametrize("leak", [lambda kept, loss: [*kept, loss], lambda kept, loss: [sum(kept) + loss]])
def test_a_leak_that_begins_late_weighs_as_much_as_an_early_one(leak):
    def bytes_per_step(first):
        class Leaks(Model):
            kept = ()

            def training_step(self, batch, index):
                loss = super().training_step(batch, index)
                self.kept = leak(self.kept, loss) if index >= first else [loss.detach()]
                return loss

        return finding(fit(Leaks(), loader(first + 400)), "graph_leak").evidence["bytes_per_step"]

    assert bytes_per_step(400) == pytest.approx(bytes_per_step(0), rel=0.3)
