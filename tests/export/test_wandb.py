"""Real offline runs, read back from their files."""

import json

import pytest
from pytorch_lightning.loggers import WandbLogger

from lightning_gpu_health import Gate, GateFailed, GpuHealth
from tests.support.training import Logs, fit, loader
from tests.support.wandb_files import AXIS, Stored

wandb = pytest.importorskip("wandb")


def finish(run):
    files = run.dir
    run.finish()
    return Stored(files)


@pytest.fixture(autouse=True)
def _finished():
    yield
    wandb.teardown()


@pytest.mark.parametrize("started_by", ["lightning", "the user"])
def test_a_run_read_back(clock, tmp_path, started_by):
    if started_by == "the user":
        wandb.init(dir=tmp_path)
    logger = WandbLogger(save_dir=tmp_path)
    health = GpuHealth(alerts=started_by == "the user")
    report = fit(Logs(0.01, clock.sleep), loader(150, 0.03, clock.sleep), health=health, logger=logger)
    assert (tmp_path / logger.name / logger.version / "gpu_health/report.json").exists()
    stored = finish(logger.experiment)
    assert list(stored.column("gpu_health/data_wait_ms")) == list(stored.column("loss")) == [49, 99, 149]
    assert stored.column("gpu_health/data_wait_ms")[99] == pytest.approx(30)
    axes = {metric.name: metric.step_metric for metric in stored.of("metric")}
    assert {axes[key] for key in stored.rows[0] if key.startswith("gpu_health/")} == {AXIS}
    assert "loss" not in axes
    assert len(stored.rows) == 3 + 3 + 1  # the user's points, ours, and the last word
    assert (stored.summary["gpu_health/verdict"], stored.summary["gpu_health/top_finding"]) == (
        "1 warning",
        "input_bound",
    )
    assert stored.summary["gpu_health/busy_fraction"] == pytest.approx(report.busy_fraction)
    last = stored.rows[-1]
    table = json.loads((stored.files / last["gpu_health/findings.path"]).read_text())
    assert table["data"][0][:2] == ["warning", "input_bound"]
    assert "waits for the training loader" in (stored.files / last["gpu_health/report.path"]).read_text("utf-8")
    chart = json.loads((stored.files / last["gpu_health/time_by_phase_table.path"]).read_text())
    assert [150, "data_wait", pytest.approx(0.75)] in chart["data"]
    assert [alert.title for alert in stored.of("alert")] == ["gpu-health: input_bound"] * (started_by == "the user")


def test_the_loggers_prefix(clock, tmp_path):
    logger = WandbLogger(save_dir=tmp_path, prefix="fold1")
    fit(Logs(0.01, clock.sleep), loader(50), logger=logger)
    stored = finish(logger.experiment)
    assert "fold1-gpu_health/step_ms" in {metric.name for metric in stored.of("metric")} & set(stored.rows[0])
    assert stored.summary["fold1-gpu_health/verdict"] == "no warnings"


def test_a_run_that_fails_its_gate_still_logs_its_model(clock, tmp_path):
    logger, health = WandbLogger(save_dir=tmp_path, log_model=True), GpuHealth(gate=Gate(min_busy_fraction=0.9))
    with pytest.raises(GateFailed):
        fit(
            Logs(0.01, clock.sleep),
            loader(60, 0.03, clock.sleep),
            health=health,
            logger=logger,
            enable_checkpointing=True,
        )
    stored = finish(logger.experiment)
    assert [artifact.type for artifact in stored.of("artifact")].count("model") == 1
    assert stored.summary["gpu_health/gate"] == "fail"
