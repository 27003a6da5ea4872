"""``gpu-health demo``: a small real model with two planted problems, before and after their fixes."""

from __future__ import annotations

import logging
import time
import warnings

import click
import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_gpu_health.callbacks.public import GpuHealth
from lightning_gpu_health.record import units
from lightning_gpu_health.record.report import Report
from lightning_gpu_health.render import terminal

STEPS = 120
BATCH = 96
WIDTH = 1024
CATALOGUE = 60_000


class Products(Dataset):  # type: ignore[type-arg]
    def __init__(self, fixed: bool) -> None:
        self.inputs = torch.randn(STEPS * BATCH, 256, generator=torch.Generator().manual_seed(0))
        self.catalogue = [f"product {number:06}" for number in range(CATALOGUE)]
        self.names = self.catalogue[-STEPS * BATCH :]
        self.numbers = {name: number for number, name in enumerate(self.catalogue)}
        self.fixed = fixed

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        if index % BATCH == 0:
            time.sleep(0.015)  # stands in for a network
        name = self.names[index]
        if self.fixed:
            return self.inputs[index], self.numbers[name] % 10
        number = self.catalogue.index(name)
        return self.inputs[index], number % 10


class Classifier(pl.LightningModule):
    def __init__(self, leak: bool) -> None:
        super().__init__()
        hidden = [layer for _ in range(2) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
        self.layers = nn.Sequential(nn.Linear(256, WIDTH), nn.ReLU(), *hidden, nn.Linear(WIDTH, 10))
        self.leak = leak
        self.losses: list[Tensor] = []

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        if self.leak:
            self.losses.append(loss)
        else:
            self.losses.append(loss.detach())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05)


def _train(report_dir: str, fixed: bool) -> tuple[Report | None, Classifier]:
    torch.manual_seed(0)
    health, model = GpuHealth(report_dir=report_dir, tune_workers=fixed, verbose=False), Classifier(leak=not fixed)
    trainer = pl.Trainer(
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=1,
        max_epochs=1,
        callbacks=[health],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(Products(fixed), batch_size=BATCH))
    report = health.report
    if report is not None:
        for change in report.workers.changes:
            terminal.show(
                terminal.wrap(f"step {change.step}: num_workers {change.before} -> {change.after}: {change.reason}")
            )
        terminal.show(terminal.summary(report, f"{report_dir}/report.html"))
    return report, model


def demo(report_dir: str) -> None:
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    for name in ("pytorch_lightning", "lightning", "lightning_fabric", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.ERROR)
    torch.set_num_threads(1)
    terminal.show(
        terminal.wrap(
            "Two problems are planted: the data set searches a long list for each sample, and the model calls "
            "self.losses.append(loss). Each batch also waits 15 ms, as if for a network. "
            "The training and the measurements are real.",
            rest="",
        )
    )
    terminal.show(click.style("\n1. As written, with GpuHealth()\n", bold=True))
    before, slow = _train(f"{report_dir}/before", fixed=False)
    terminal.show(click.style("\n2. With a dict, loss.detach() and GpuHealth(tune_workers=True)\n", bold=True))
    after, fast = _train(f"{report_dir}/after", fixed=True)
    if before and after:
        same = all(map(torch.equal, slow.parameters(), fast.parameters()))
        gain = f"{units.number(before.wall_seconds / after.wall_seconds)} times as fast"
        times = f"{units.duration(before.wall_seconds)} down to {units.duration(after.wall_seconds)}"
        terminal.show(f"\nGain: {gain} ({times}). The weights are {'identical' if same else 'different'}.")
