import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner

from lightning_gpu_health.cli.main import main
from lightning_gpu_health.record.files import load_report
from tests.support.training import ROOT, Model, finding, fit, flat, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets Linux's limits")


def end(kind):
    return python(ROOT / "tests/memory/endings.py", kind, GPU_HEALTH_STRICT="0")


@pytest.mark.parametrize(
    ("kind", "resource", "warning", "error"),
    [
        ("files", "open_files", "resource_low", "RuntimeError"),
        ("memory", "host_memory", "host_memory_growth", "MemoryError"),
        pytest.param("at once", "host_memory", None, "MemoryError", marks=pytest.mark.slow),
    ],
)
def test_the_warning_comes_before_the_crash(kind, resource, warning, error):
    result = end(kind)
    assert (result.returncode, error in result.stderr) == (1, True), result.stderr
    found = load_report("gpu_health").warnings[0]
    assert (found.code, found.evidence["resource"], found.evidence["was_growing"]) == ("crash", resource, bool(warning))
    assert not warning or f"):\nwarning[{warning}]" in result.stdout


def test_after_a_kill_the_last_save_says_what_was_climbing():
    assert end("killed").returncode == -9
    assert "memory was climbing by 2.0 MB a step" in flat(CliRunner().invoke(main, ["report", "gpu_health"]).output)


@pytest.mark.parametrize("size", [64e6, 8e9])
def test_batches_that_will_not_fit_into_shared_memory(monkeypatch, size):
    class Corner(Model):
        def loss(self, batch):
            return super().loss(batch[:4, :8])

    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=size, used=0, free=size))
    report = fit(Corner(), torch.utils.data.DataLoader([torch.ones(2000, 2000)] * 4, batch_size=None, num_workers=2))
    assert bool(report.warnings) == (size == 64e6)
    if report.warnings:
        found = finding(report, "resource_low")
        assert (found.evidence["used"], found.evidence["limit"], "--shm-size" in found.fix) == (64e6, 64e6, True)
