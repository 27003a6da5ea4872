"""Runs on the stand-in, each with its true busy time."""

import time

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_gpu_health import GpuHealth
from lightning_gpu_health.record.timeline import WARMUP_STEPS
from tests.cuda import standin
from tests.cuda.standin import kernel
from tests.support.training import finding, trainer, warned


class Batches(Dataset):
    def __init__(self, length, load, batch):
        self.length, self.load, self.batch = length, load, batch

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.load() if callable(self.load) else time.sleep(self.load)
        return torch.ones(4, 8) if self.batch is None else self.batch


def loader(length=80, load=0.0, batch=None, **settings):
    """`load` is seconds, or a function to call for each batch."""
    return DataLoader(Batches(length, load, batch), batch_size=None, **settings)


class Model(pl.LightningModule):
    """`before` and `after` run around the forward pass, which takes `gpu` seconds of the device."""

    def __init__(self, gpu=0.04, before=lambda step: None, after=lambda loss: None):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
        self.gpu, self.before, self.after, self.starts = gpu, before, after, []

    def training_step(self, batch, batch_idx):
        self.starts.append(standin.idle_at())
        self.before(batch_idx)
        kernel(self.gpu)
        loss = self.net(batch[:4, :8]).square().mean()
        self.after(loss)
        return loss

    def on_train_end(self):
        self.ended = standin.idle_at()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def busy(self, first=WARMUP_STEPS):
        return standin.kernel_seconds(self.starts[first], self.ended) / (self.ended - self.starts[first])


class Validates(Model):
    def validation_step(self, batch, batch_idx):
        kernel(self.gpu)
        self.log("val_loss", self.net(batch).mean())


def train(model, *loaders, callbacks=(), **settings):
    trainer(*callbacks, accelerator="cuda", **settings).fit(model, *loaders)


class Fit:
    """A watched run. Making one checks that its busy fraction is within 7 points of the truth."""

    def __init__(self, model, *loaders, tune=False, callbacks=(), **settings):
        health = GpuHealth(verbose=False, tune_workers=tune)
        train(model, *loaders, callbacks=[health, *callbacks], **settings)
        self.model, self.report, self.truth = model, health.report, model.busy()
        self.warned, self.codes = warned(self.report), [found.code for found in self.report.findings]
        print(f"truly {self.truth:.1%} busy, reported {self.report.busy_fraction:.1%}", *self.report.findings, sep="\n")
        assert self.report.busy_fraction == pytest.approx(self.truth, abs=0.07)

    def __getitem__(self, code):
        return finding(self.report, code)

    def advises(self, words):
        return any(words in found.fix for found in self.report.findings)
