import copy
import gc
import json
import os
import pickle
import random
import threading
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader

from lightning_gpu_health import Gate, GpuHealth, GraphLeakDetector, WorkerTuner
from tests.support.training import Batches, Logs, Model, fit, loader, python, same_weights, trainer

pytestmark = pytest.mark.smoke


def test_weights_and_random_streams_are_identical():
    def train(*callbacks):
        pl.seed_everything(3)
        model = Logs()
        trainer(*callbacks, max_epochs=3, logger=CSVLogger("logs")).fit(model, loader(40, shuffle=True))
        return model, (random.random(), np.random.rand(), torch.rand(1).item())

    (bare, bare_draws), (watched, draws) = train(), train(GpuHealth())
    assert same_weights(bare, watched)
    assert draws == bare_draws


@pytest.mark.parametrize("tune", [False, True])
def test_the_trainer_can_be_pickled_during_fit(tune):
    copies = []

    class Pickles(pl.Callback):
        def __reduce__(self):
            return pl.Callback, ()

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx == 5:
                copies.extend([pickle.loads(pickle.dumps(trainer)), copy.deepcopy(trainer.logger)])
                copies.extend([copy.deepcopy(trainer.profiler)])

    report = fit(Model(), loader(12), health=GpuHealth(tune_workers=tune), callbacks=[Pickles()], logger=CSVLogger("."))
    assert report.steps == 12
    for profiler in (copies[0].profiler, *copies[2:]):
        assert profiler.profile.__self__ is profiler.start.__self__ is profiler.__reduce_ex__.__self__ is profiler
    assert copies[0].fit_loop.run.__self__ is copies[0].fit_loop
    assert copies[1].log_metrics.__self__ is copies[1]
    assert copies[0].callbacks[0].report is None


class Collates(pl.LightningDataModule):
    def collate(self, items):
        return items[0]

    def train_dataloader(self):
        return DataLoader(Batches(4), collate_fn=self.collate, num_workers=1, multiprocessing_context="spawn")


def test_spawned_workers_that_pickle_the_trainer():
    health = GpuHealth()
    trainer(health).fit(Model(), datamodule=Collates())
    assert health.report.steps == 4


class Manual(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        optimizer.step()


class Automatic(Model):
    def training_step(self, batch, batch_idx):
        return self.loss(batch)


@pytest.mark.parametrize("kind", [Automatic, Manual])
def test_compile_gets_no_new_break_or_recompilation(kind):
    from torch._dynamo.utils import counters

    if kind is Manual and torch.__version__ < (2, 2):
        pytest.skip("this torch cannot compile manual optimisation, with or without us")

    def compiled(callback):
        torch._dynamo.reset()
        counters.clear()
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph)
            return graph.forward

        model = kind()
        trainer(callback).fit(torch.compile(model, backend=backend), loader(20))
        return model, (len(graphs), sum(counters["graph_break"].values()))

    health = GpuHealth()
    (bare, expected), (watched, counts) = compiled(pl.Callback()), compiled(health)
    assert expected[0] > 0
    assert counts == expected
    assert same_weights(bare, watched)
    assert health.report.steps == 20


def test_a_checkpoint_loads_without_this_package():
    fitted = trainer(GpuHealth(tune_workers=True))
    fitted.fit(Model(), loader(12))
    fitted.save_checkpoint("saved.ckpt")
    load = "import sys, torch; sys.modules['lightning_gpu_health'] = None; print(torch.load('saved.ckpt')['callbacks'])"
    assert "'format': 1" in python("-c", load).stdout


def test_a_checkpoint_says_nothing_of_us_unless_workers_are_tuned():
    fitted = trainer(GpuHealth())
    fitted.fit(Model(), loader(3))
    fitted.save_checkpoint("saved.ckpt")
    assert torch.load("saved.ckpt")["callbacks"] == {}


@pytest.mark.parametrize(
    ("error", "status"), [(ValueError, "failed"), (KeyboardInterrupt, "interrupted"), (None, "finished")]
)
def test_every_ending_leaves_a_report_and_nothing_else(error, status, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *args: None)  # after Ctrl-C, Lightning would ignore the next for good

    class Ends(Model):
        def work(self):
            super().work()
            if error and self.seen == 15:
                raise error

    fit(Model(), loader(2))  # so that lazy imports have opened what they keep open
    before = set(threading.enumerate()), psutil.Process().num_fds(), list(gc.callbacks)
    fitted = trainer(GpuHealth(), logger=CSVLogger(".", "", ""))
    loop = fitted.fit_loop
    owners = [fitted, fitted.profiler, fitted.logger, fitted.strategy, fitted.precision_plugin, fitted.state]
    owners += [loop, loop.epoch_loop, loop.epoch_loop.val_loop]
    try:
        fitted.fit(Ends(), loader(20))
    except (ValueError, SystemExit):
        assert error
    saved = json.loads(Path("gpu_health/report.json").read_text())
    assert (saved["status"], saved["steps"]) == (status, 14 if error else 20)
    assert set(threading.enumerate()) <= before[0]
    assert psutil.Process().num_fds() <= before[1]
    assert gc.callbacks == before[2]
    for owner in owners:
        assert not [name for name in vars(owner) if callable(getattr(type(owner), name, None))]


def test_an_error_before_training_leaves_a_report():
    class Broken(Model):
        def configure_optimizers(self):
            raise ValueError("no optimiser")

    health = GpuHealth()
    with pytest.raises(ValueError, match="no optimiser"):
        trainer(health).fit(Broken(), loader(3))
    assert (health.report.status, health.report.steps, health.report.busy_fraction) == ("failed", 0, None)


def test_the_callback_does_not_keep_the_model_alive():
    health, model = GpuHealth(tune_workers=True), Model()
    fit(model, loader(20), health=health)
    del health.log, health.log_dict  # the model's methods, which Lightning puts on every callback
    model = weakref.ref(model)
    gc.collect()
    assert model() is None
    assert health.report.steps == 20


@pytest.mark.parametrize(
    ("make", "error", "name"),
    [
        (lambda: GpuHealth(detect_leaks="yes"), TypeError, "detect_leaks"),
        (lambda: GpuHealth(tune_workers=4), TypeError, "tune_workers"),
        (lambda: GpuHealth(gate={"min_busy_fraction": 0.8}), TypeError, "gate"),
        (lambda: GpuHealth(report_dir=3), TypeError, "report_dir"),
        (lambda: GpuHealth(batch_size_fn=32), TypeError, "batch_size_fn"),
        (lambda: GpuHealth(ignore=["input_bond"]), ValueError, "ignore.*input_bound"),
        (lambda: GpuHealth(ignore=None), TypeError, "ignore"),
        (lambda: GpuHealth(ignore="stall", gate=Gate(fail_on="stall")), ValueError, "ignore.*fail_on"),
        (lambda: GpuHealth(True), TypeError, "positional"),
        (lambda: WorkerTuner(max_workers=0), ValueError, "max_workers"),
        (lambda: WorkerTuner(max_workers=2.5), TypeError, "max_workers"),
        (lambda: Gate(), ValueError, "no limits"),
        (lambda: Gate(min_busy_fraction=80), ValueError, "min_busy_fraction"),
        (lambda: Gate(min_busy_fraction=float("nan")), ValueError, "min_busy_fraction"),
        (lambda: Gate(min_busy_fraction=True), TypeError, "min_busy_fraction"),
        (lambda: Gate(max_throughput_drop=0.1), ValueError, "needs a baseline"),
    ],
)
def test_a_wrong_argument_fails_at_construction_by_name(make, error, name):
    with pytest.raises(error, match=name):
        make()


def test_the_switch_in_the_environment(monkeypatch, capsys):
    monkeypatch.setenv("GPU_HEALTH_DISABLE", "1")
    health = GpuHealth(gate=Gate(require_gpu=True))
    trainer(health, GraphLeakDetector(), WorkerTuner()).fit(Model(), loader(3))
    assert health.report is None
    assert not os.listdir()
    assert capsys.readouterr().out.count("\n") == 1


def test_quiet(capsys):
    fit(Model(), loader(3), health=GpuHealth(verbose=False))
    assert capsys.readouterr().out == ""
