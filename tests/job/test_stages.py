"""Start-up, short runs, the parts of a step, and validate(), test() and predict()."""

import json
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from click.testing import CliRunner

from lightning_gpu_health import Gate, GpuHealth
from lightning_gpu_health.cli.main import main
from lightning_gpu_health.record.files import load_report
from tests.support.training import Model, Recorder, Validates, finding, fit, loader, trainer, warned

STAGES = ("validate", "test", "predict")


class Evaluates(Validates):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.work()
        return self.net(batch) + torch.rand(1)

    test_step = predict_step = validation_step


def data_module(clock, prepare=0.0, setup=0.0, steps=60):
    class Data(pl.LightningDataModule):
        def prepare_data(self):
            clock.sleep(prepare)

        def setup(self, stage):
            clock.sleep(setup)

        def train_dataloader(self):
            return loader(steps)

        val_dataloader = train_dataloader

    return Data()


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("prepare", "setup", "step", "expected"),
    [
        (7, 2, 0.02, ("warning", "prepare_data")),
        (0, 10, 0.02, ("warning", "setup")),
        (0, 4, 0.02, None),
        (0, 10, 1.0, None),
        (0, 40, 5.0, ("note", "setup")),
    ],
)
def test_start_up_runs_from_the_call_of_fit(clock, prepare, setup, step, expected):
    report = fit(Model(step, clock.sleep), data_module(clock, prepare, setup))
    assert (report.startup_seconds, report.wall_seconds) == pytest.approx((prepare + setup, 60 * step))
    assert [(one.severity, one.evidence["stage"]) for one in report.findings] == [expected] * bool(expected)


def test_the_sanity_check_and_a_restore_are_stages(clock):
    class Restores(Evaluates):
        def on_load_checkpoint(self, checkpoint):
            clock.sleep(20)

    health = GpuHealth()
    first = trainer(health, num_sanity_val_steps=2, limit_val_batches=2)
    first.fit(Restores(lambda n: 6.0 if n < 2 else 0.02, clock.sleep), data_module(clock))
    assert finding(health.report, "slow_startup").evidence["stage"] == "sanity_check"
    first.save_checkpoint("saved.ckpt")
    trainer(health, max_epochs=2).fit(Restores(0.02, clock.sleep), data_module(clock), ckpt_path="saved.ckpt")
    assert finding(health.report, "slow_startup").evidence["stage"] == "restore"


def test_a_long_first_step_is_a_note_and_a_run_cut_short_is_held_against_its_plan(clock):
    report = fit(Model(lambda n: 0.02 if n else 20.0, clock.sleep), loader(60))
    assert [(one.severity, one.evidence["stage"]) for one in report.findings] == [("note", "first_step")]
    health = GpuHealth()
    with pytest.raises(ZeroDivisionError):
        trainer(health).fit(Model(lambda n: 0.02 / (n < 60), clock.sleep), data_module(clock, 0, 10, 10**5))
    assert health.report.findings == []


def test_thirty_long_steps_show_a_plain_cause_and_decide_no_gate(clock):
    health = GpuHealth(gate=Gate(min_busy_fraction=0.5, allow_inconclusive=True))
    report = fit(Model(0.16, clock.sleep), loader(30, 1.84, clock.sleep), health=health)
    assert (warned(report), report.gate.verdict) == (["input_bound"], "inconclusive")
    assert report.busy_fraction == pytest.approx(0.08)


@pytest.mark.smoke
@pytest.mark.parametrize("stage", STAGES)
def test_a_starved_evaluation(clock, stage, capsys):
    health, logger = GpuHealth(report_dir="out"), Recorder()
    loaders = [loader(40, 0.03, clock.sleep), loader(40, 0.03, clock.sleep)]
    getattr(trainer(health, logger=logger, log_every_n_steps=20), stage)(Evaluates(0.01, clock.sleep), loaders)
    report = health.reports[stage]
    assert (health.report, report, report.stage, report.steps) == (None, load_report(f"out/{stage}"), stage, 80)
    assert (warned(report), report.busy_fraction) == (["input_bound"], pytest.approx(0.25))
    assert "num_workers" in report.warnings[0].fix and "tune_workers" not in report.warnings[0].fix
    assert list(logger.column(f"gpu_health/{stage}/data_wait_ms")) == [19, 39, 59, 79]
    assert f"1 warning in {stage}()" in capsys.readouterr().out
    assert CliRunner().invoke(main, ["check", f"out/{stage}", "--min-busy-fraction", "0.5"]).exit_code == 1


def test_of_several_evaluation_loaders_the_slow_one_is_named(clock):
    health, loaders = GpuHealth(), {"slow": loader(40, 0.05, clock.sleep), "fast": loader(40, num_workers=2)}
    trainer(health).test(Evaluates(0.01, clock.sleep), loaders)
    (found,) = health.reports["test"].warnings
    assert (found.evidence["loader"], "(now 0)" in found.fix) == ("'slow'", True)


def test_fit_and_then_test_leaves_the_fits_results_alone(clock, capsys):
    health, model = GpuHealth(report_dir="out", gate=Gate(min_busy_fraction=0.9)), Evaluates(0.02, clock.sleep)
    both = trainer(health)
    both.fit(model, loader(60))
    report, saved, _ = health.report, Path("out/report.json").read_text(), capsys.readouterr()
    both.test(model, loader(60), verbose=False)
    assert (health.report is report, Path("out/report.json").read_text(), capsys.readouterr().out) == (True, saved, "")
    assert (sorted(health.reports), health.reports["test"].gate) == (["fit", "test"], None)
    CliRunner().invoke(main, ["baseline", "out", "-o", "base.json"])
    result = CliRunner().invoke(main, ["check", "out/test", "--baseline", "base.json", "--json"])
    assert (result.exit_code, "the stage is test" in json.loads(result.output)["checks"][0]["note"]) == (3, True)


def test_predictions_and_random_streams_are_identical():
    def predict(*callbacks):
        pl.seed_everything(0)
        return torch.cat(trainer(*callbacks).predict(Evaluates(), loader(20, num_workers=1))).tolist(), torch.rand(1)

    assert predict() == predict(GpuHealth())


@pytest.mark.parametrize("returns", [True, False])
def test_predictions_that_are_kept(clock, returns):
    class Large(Model):
        def predict_step(self, batch, batch_idx):
            return torch.empty(10**6)

    health = GpuHealth()
    trainer(health).predict(Large(), loader(70), return_predictions=returns)
    found = health.reports["predict"].warnings
    assert [(one.code, one.evidence["file"], one.evidence["bytes_per_step"]) for one in found] == [
        ("tensor_growth", __file__, 4 * 10**6)
    ] * returns
    assert all("return_predictions=False" in one.fix for one in found)


class Parts(Model):
    """Forward takes 10 ms, backward 20 and each optimiser 5."""

    def __init__(self, clock, kind):
        super().__init__(0.01, clock.sleep)
        self.kind, self.automatic_optimization = kind, not kind.startswith("manual")

    def forward_pass(self, batch):
        self.work()
        loss = self.loss(batch)
        loss.register_hook(lambda gradient: self.sleep(0.02))
        return loss

    def training_step(self, batch, batch_idx):
        if self.automatic_optimization:
            return self.forward_pass(batch)
        backward = torch.Tensor.backward if self.kind == "manual, by hand" else self.manual_backward
        for optimizer in self.optimizers():
            optimizer.step(closure=lambda: backward(self.forward_pass(batch)))
        return None

    def configure_optimizers(self):
        sleep, closures = self.sleep, 1 + (self.kind == "closure twice")

        class Slow(torch.optim.SGD):
            def step(self, closure):
                for _ in range(closures):
                    closure()
                sleep(0.005)

        return [Slow(self.parameters(), lr=0.01) for _ in range(2 - self.automatic_optimization)]


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("plain", [10, 20, 5]),
        ("accumulating", [10, 20, 2.5]),
        ("closure twice", [20, 40, 5]),
        ("manual", [20, 40, 10]),
        ("manual, by hand", [None] * 3),
    ],
)
def test_the_parts_of_a_step(clock, kind, expected):
    logger, every = Recorder(), 1 + (kind == "accumulating")
    fit(Parts(clock, kind), loader(40), logger=logger, log_every_n_steps=10, accumulate_grad_batches=every)
    row = logger.rows[1][1]
    assert [row.get(f"gpu_health/{part}_ms") for part in ("forward", "backward", "optimizer")] == pytest.approx(
        expected
    )
