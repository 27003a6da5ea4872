"""A whole example: JPEG files, the tuner, and an offline W&B run."""

import os
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
import wandb
from PIL import Image

from lightning_gpu_health.record.files import load_report
from lightning_gpu_health.record.timeline import WARMUP_STEPS
from tests.cuda import standin
from tests.support.training import ROOT, real_time
from tests.support.wandb_files import Stored

pytestmark = real_time


@pytest.fixture
def two_cores():
    """Too few for the decoding, so the right finding is the same on any machine."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(before)[:2])
    yield
    os.sched_setaffinity(0, before)


def test_tuned_in_wandb(monkeypatch, two_cores):
    for index in range(16):
        path = Path("photos", str(index % 2), f"{index}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(index).integers(0, 255, (384, 384, 3), dtype=np.uint8)).save(path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr("sys.argv", ["example", "photos", "--steps", "120"])
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # the stand-in has none
    example, starts = import_module("tuned_in_wandb"), []

    class TakesTime(example.Cnn):
        def on_train_batch_start(self, batch, batch_idx):
            starts.append(standin.idle_at())

        def on_before_backward(self, loss):
            standin.kernel(0.02)

    monkeypatch.setattr(example, "Cnn", TakesTime)
    example.main()
    wandb.teardown()
    report = load_report(next(Path().glob("gpu-health-example/*/gpu_health")))
    first, last = starts[WARMUP_STEPS], starts[-1]
    truth = standin.kernel_seconds(first, last) / (last - first)
    print(f"truly {truth:.1%} busy, reported {report.busy_fraction:.1%}", report.workers, *report.findings, sep="\n")
    assert report.busy_fraction == pytest.approx(truth, abs=0.07)
    assert (report.findings[0].code, report.findings[0].evidence["cause"]) == ("input_bound", "cpu")
    assert report.workers.changes
    logged = Stored(next(Path("wandb").glob("offline-run-*")) / "files").column("gpu_health/busy_fraction")
    assert np.median(list(logged.values())) == pytest.approx(truth, abs=0.15)
