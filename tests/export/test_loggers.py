import csv
import json
from pathlib import Path

import pytest
from pytorch_lightning.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger

from tests.judge.cases import Gan
from tests.support.training import Logs, Model, Recorder, fit, loader, python

ON_A_CPU = {
    *("busy_fraction", "input_wait_ms", "data_wait_ms", "h2d_copy_ms", "input_wait_max_ms", "data_wait_fraction"),
    *("step_ms", "outside_step_ms", "samples_per_second", "retained_graphs", "num_workers"),
    *("cpu_fraction", "host_memory_mb", "forward_ms", "backward_ms", "optimizer_ms"),
}


def csv_column(logger, name):
    with open(Path(logger.log_dir, "metrics.csv")) as file:
        return {int(row["step"]): float(row[name]) for row in csv.DictReader(file) if row.get(name)}


@pytest.mark.smoke
def test_each_point_covers_every_step_since_the_last(clock):
    class Copies(Logs):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            clock.sleep(0.002)
            return batch

        def on_train_batch_start(self, *args):
            clock.sleep(0.004)

    logger = Recorder()
    fit(
        Copies(0.024, clock.sleep),
        loader(45, lambda n: 0.1 * (n % 10 == 3), clock.sleep),
        logger=logger,
        log_every_n_steps=20,
    )
    points = {step: {key[11:]: row[key] for key in row} for step, row in logger.rows if "loss" not in row}
    assert list(points) == [19, 39, 44]
    assert set(points[44]) == ON_A_CPU
    expected = {
        "data_wait_ms": 10,
        "h2d_copy_ms": 2,
        "input_wait_ms": 12,
        "input_wait_max_ms": 102,
        "step_ms": 24,
        "outside_step_ms": 4,
        "data_wait_fraction": 0.25,
        "busy_fraction": 0.6,
        "samples_per_second": 100,
        "retained_graphs": 0,
        "num_workers": 0,
    }
    assert {key: points[39][key] for key in expected} == pytest.approx(expected)
    assert points[44]["data_wait_ms"] == pytest.approx(20)


class LoggingGan(Gan):
    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        self.log("loss", 1.0)


@pytest.mark.smoke
@pytest.mark.parametrize("kind", ["two optimisers", "accumulation"])
def test_csv_on_the_axis_of_the_users_metrics(clock, kind):
    logger = CSVLogger("logs")
    model, accumulate = (LoggingGan(clock.sleep), 1) if kind == "two optimisers" else (Logs(0.022, clock.sleep), 3)
    fit(model, loader(30), logger=logger, log_every_n_steps=5, max_epochs=2, accumulate_grad_batches=accumulate)
    ours = csv_column(logger, "gpu_health/step_ms")
    assert list(ours) == list(csv_column(logger, "loss"))
    assert list(ours.values()) == pytest.approx([22] * (60 // accumulate // 5))


def test_tensorboard_beside_other_loggers(clock):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    board, table = TensorBoardLogger("board"), CSVLogger("table")
    fit(Logs(0.01, clock.sleep), loader(100, 0.03, clock.sleep), logger=[board, table])
    read = events.EventAccumulator(board.log_dir).Reload()
    values = {event.step: event.value for event in read.Scalars("gpu_health/data_wait_ms")}
    assert values == pytest.approx(csv_column(table, "gpu_health/data_wait_ms"))
    assert values[99] == pytest.approx(30)
    assert b"input_bound" in read.Tensors("gpu_health/findings/text_summary")[-1].tensor_proto.string_val[0]
    assert Path(board.log_dir, "gpu_health/report.json").exists()


def test_mlflow_on_a_local_store(clock, tmp_path, monkeypatch):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    logger = MLFlowLogger(tracking_uri=f"file:{tmp_path}/mlruns")
    fit(Logs(0.01, clock.sleep), loader(60), logger=logger)
    stored = logger.experiment.get_run(logger.run_id).data.metrics
    assert {key[11:] for key in stored if key.startswith("gpu_health/")} == ON_A_CPU
    assert stored["gpu_health/step_ms"] == pytest.approx(10)


@pytest.mark.parametrize("make", [lambda: False, lambda: CSVLogger("logs"), Recorder], ids=["none", "csv", "custom"])
def test_two_runs_never_overwrite_each_others_report(make, tmp_path):
    for steps in (3, 4, 5):
        fit(Model(), loader(steps), logger=make(), enable_checkpointing=True)
    reports = list(tmp_path.rglob("report*.json"))
    assert sorted(json.loads(path.read_text())["steps"] for path in reports) == [3, 4, 5]
    assert len(list(tmp_path.rglob("report*.html"))) == 3
    assert all((path.parents[1] / "checkpoints").is_dir() for path in reports)


def test_wandb_is_not_imported_unless_it_is_used():
    script = "import sys; from tests.support.training import *; fit(Model(), loader(3)); print('wandb' in sys.modules)"
    assert python("-c", script).stdout.endswith("False\n")
