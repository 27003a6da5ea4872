"""Lightning passes over our idle hooks. Nobody else may notice."""

import importlib.util
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch

from lightning_gpu_health import GpuHealth, GraphLeakDetector, WorkerTuner
from tests.support.training import Model, Steps, fit, loader, trainer

pytestmark = pytest.mark.smoke

HOOKS = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)


@pytest.mark.parametrize("name", ["pytorch_lightning", "lightning.pytorch"])
def test_lightning_calls_only_the_hooks_that_are_needed(name):
    if not importlib.util.find_spec(name.partition(".")[0]):
        pytest.skip("lightning is not installed")
    namespace = importlib.import_module(name)

    class OfThatNamespace(Steps, namespace.LightningModule):
        pass

    fitted = trainer(GpuHealth(detect_leaks=False), namespace=namespace, profiler="simple")
    fitted.fit(OfThatNamespace(), loader(60))
    brackets = fitted.profiler.recorded_durations
    calls = {hook: len(brackets[f"[Callback]GpuHealth.{hook}"]) for hook in (*HOOKS, "on_train_batch_end")}
    assert calls == {**dict.fromkeys(HOOKS, 0), "on_before_backward": 3, "on_train_batch_end": 60}


@pytest.mark.parametrize("kind", [GpuHealth, GraphLeakDetector, WorkerTuner])
@pytest.mark.parametrize("hook", HOOKS)
def test_a_callback_may_pass_a_hook_on_to_ours(kind, hook):
    ours, passed = kind(), []

    def pass_on(*args):
        passed.append(getattr(ours, hook)(*args))
        getattr(kind, hook)(ours, *args)

    trainer(ours, pl.callbacks.LambdaCallback(**{hook: pass_on})).fit(Model(), loader(12))
    assert passed == [None] * 12
    assert ours.report.steps == 12


@pytest.mark.parametrize("hook", HOOKS)
def test_an_overridden_or_patched_hook_is_called_in_every_step(hook):
    seen = []

    def override(self, *args):
        seen.append(getattr(super(subclass, self), hook)(*args))

    subclass = type("Mine", (GpuHealth,), {hook: override})
    assert fit(Model(), loader(12), health=subclass()).steps == len(seen) == 12
    health = GpuHealth()
    with mock.patch.object(health, hook) as patched:
        fit(Model(), loader(12), health=health)
    assert patched.call_count == 12


def test_a_lightning_that_calls_every_hook_is_given_them_all(monkeypatch):
    def _call_callback_hooks(trainer, hook_name, *args, monitoring_callbacks=None, **kwargs):
        for callback in trainer.callbacks:
            getattr(callback, hook_name)(trainer, trainer.lightning_module, *args, **kwargs)

    monkeypatch.setattr(pl.trainer.call, "_call_callback_hooks", _call_callback_hooks)
    assert fit(Model(), loader(12)).steps == 12


@pytest.mark.parametrize("detect_leaks", [False, True])
def test_anomaly_detection_that_begins_late_and_only_around_backward_is_found(detect_leaks):
    class Manual(Model):
        def training_step(self, batch, batch_idx):
            with torch.autograd.set_detect_anomaly(batch_idx >= 20):
                self.manual_backward(self.loss(batch))

    model = Manual()
    model.automatic_optimization = False
    report = fit(model, loader(50), health=GpuHealth(detect_leaks=detect_leaks))
    assert "anomaly_mode" in [finding.code for finding in report.warnings]
