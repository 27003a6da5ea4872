"""GpuHealthCallback under a real Trainer."""

import copy
import json
import time
import weakref
from pathlib import Path

import pytest
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainerCallback

from lightning_gpu_health import Gate, GateFailed
from lightning_gpu_health.record.files import load_report
from lightning_gpu_health.session.hangs import watch as hangs
from lightning_gpu_health.transformers import GpuHealthCallback
from tests.support.marked import marked, named
from tests.support.training import collector_paused, finding, real_time, same_weights, warned
from tests.support.wandb_files import Stored
from tests.transformers.training import Collator, Net, arguments, rows


class Rows(TrainerCallback):
    def __init__(self):
        self.rows = []

    def on_log(self, args, state, control, logs=None, **kwargs):
        self.rows.append((state.global_step, dict(logs)))


def make(clock, *callbacks, load=0.0, batches=120, model=None, metrics=None, held_out=10, **settings):
    model = model or Net(0.02, clock.sleep)
    data = Collator(load, clock.sleep), rows(batches), rows(held_out)
    return Trainer(model, arguments(**settings), *data, compute_metrics=metrics, callbacks=list(callbacks))


def train(clock, *callbacks, **settings):
    health = GpuHealthCallback()
    make(clock, health, *callbacks, **settings).train()
    return health.report


@pytest.mark.parametrize("accumulated", [1, 4])
def test_the_wait_for_data_is_counted_by_batch(clock, accumulated, capsys):
    report = train(clock, load=0.03, gradient_accumulation_steps=accumulated, num_train_epochs=2)
    assert (report.steps, report.job.global_step.end, report.axis.step_at(240)) == (240, *[240 // accumulated] * 2)
    assert report.seconds["data_wait"] + report.seconds["epoch_start"] == pytest.approx(240 * 0.03)
    assert (report.seconds["step"], report.samples_per_second) == pytest.approx((240 * 0.02, 40), rel=0.02)
    assert (warned(report), load_report("out/gpu_health")) == (["input_bound"], report)
    said = capsys.readouterr().out
    assert ("dataloader_num_workers=" in said, "GpuHealth(" in said) == (True, False)


def test_evaluation_metrics_saving_and_callbacks_have_their_phases(clock):
    class Slow(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            clock.sleep(0.01)

        def on_log(self, *args, **kwargs):
            clock.sleep(0.001)

        def on_save(self, *args, **kwargs):
            pass

    health = GpuHealthCallback()
    every = {"eval_strategy": "steps", "eval_steps": 20, "save_strategy": "steps", "save_steps": 60}
    trainer = make(clock, health, Slow(), metrics=lambda _: clock.sleep(0.5) or {}, **every)
    trainer._save_rng_state = lambda _: clock.sleep(0.1)
    trainer.train()
    seconds = health.report.seconds
    assert [seconds[phase] for phase in ("validation", "checkpoint", "callbacks")] == pytest.approx([4.2, 0.2, 1.2])
    assert (seconds["logging"], finding(health.report, "slow_callback").evidence["name"]) == (
        pytest.approx(0.019),
        "Slow",
    )
    assert "eval_steps" in finding(health.report, "long_validation").fix


def test_metrics_join_the_trainers_rows_and_leave_its_history_alone(clock):
    plain, watched = Rows(), Rows()
    trainers = []
    for callbacks in ([plain], [GpuHealthCallback(), watched]):
        trainers.append(make(clock, *callbacks, gradient_accumulation_steps=2))
        trainers[-1].train()
    assert [step for step, row in watched.rows if "gpu_health/busy_fraction" in row] == [10, 20, 30, 40, 50, 60]
    theirs = [(step, {name: row[name] for name in row if "gpu_health" not in name}) for step, row in watched.rows]
    assert (theirs[:-1], trainers[1].state.log_history[:-1]) == (plain.rows[:-1], trainers[0].state.log_history[:-1])
    assert same_weights(*(trainer.model for trainer in trainers))


def test_wandb_and_tensorboard(clock):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(clock, load=0.03, report_to=["wandb", "tensorboard"], gradient_accumulation_steps=2, logging_steps=25)
    files = wandb.run.dir
    wandb.finish()
    stored, (events,) = Stored(files), Path("out").rglob("events.*")
    assert list(stored.column("gpu_health/busy_fraction")) == [25, 50, 60]
    assert [row["train/global_step"] for row in stored.rows if "train/loss" in row] == [25, 50]
    assert stored.summary["gpu_health/lost_device_seconds"] == pytest.approx(120 * 0.03, rel=0.05)
    points = EventAccumulator(str(events.parent)).Reload().Scalars("train/gpu_health/busy_fraction")
    assert [point.step for point in points] == [25, 50, 60]


def test_a_resumed_job_is_whole(clock):
    train(clock, load=0.03, save_strategy="steps", save_steps=70)
    health = GpuHealthCallback()
    make(clock, health, load=0.03).train(resume_from_checkpoint="out/checkpoint-70")
    job = health.report.job
    assert (health.report.steps, job.steps, job.global_step.start, len(job.pieces)) == (50, 120, 70, 2)
    assert health.report.lost_device_seconds == pytest.approx(120 * 0.03, rel=0.05)


@pytest.mark.parametrize("is_late", [False, True])
def test_an_error_reaches_the_user_and_leaves_a_report(clock, is_late):
    def fail(seconds):
        raise MemoryError

    health = GpuHealthCallback()
    trainer = make(clock, *[health] * (not is_late), model=Net(0, fail))
    if is_late:
        trainer.add_callback(health)
    before = set(vars(trainer))
    with pytest.raises(MemoryError):
        trainer.train()
    assert (health.report.status, warned(health.report)) == ("failed", ["crash"])
    assert not [name for name in vars(trainer).keys() - before if callable(getattr(Trainer, name, None))]


@pytest.mark.parametrize("failing_step", [20, 21])
def test_an_error_is_put_down_to_a_standstill_only_in_its_step(monkeypatch, failing_step):
    def work(_):
        if trainer.state.global_step == 20:
            time.sleep(3.5)
        if trainer.state.global_step == failing_step:
            raise TimeoutError

    monkeypatch.setattr(hangs, "SECOND", 0.05)
    health = GpuHealthCallback()
    trainer = Trainer(Net(0, work), arguments(), train_dataset=rows(30), callbacks=[health])
    with pytest.raises(TimeoutError):
        trainer.train()
    assert ("the run ended there" in finding(health.report, "stall").evidence["summary"]) == (failing_step == 20)


def test_a_gate_raises_once_training_is_over(clock):
    trainer = make(clock, GpuHealthCallback(gate=Gate(min_busy_fraction=0.8)), load=0.03)
    with pytest.raises(GateFailed, match="busy"):
        trainer.train()
    assert trainer.state.global_step == 120


@pytest.mark.parametrize("trains", [False, True])
def test_a_dropped_trainer_frees_its_model_at_once(clock, trains):
    health = GpuHealthCallback()
    with collector_paused():
        trainer = make(clock, health, batches=20)
        trainer.train() if trains else trainer.evaluate()
        model = weakref.ref(trainer.model)
        del trainer
        assert model() is None


def test_a_subclass_and_a_copy(clock):
    health = GpuHealthCallback()
    settings = Seq2SeqTrainingArguments(
        "out", per_device_train_batch_size=2, num_train_epochs=1, use_cpu=True, report_to=[]
    )
    original = Seq2SeqTrainer(Net(), settings, Collator(), rows(20), callbacks=[health])
    twin = copy.copy(original)
    twin.train_dataset = rows(30)
    twin.train()
    assert (health.report.steps, health.report.job.model) == (30, "Net")


def test_predictions_that_pile_up_in_evaluation(clock, fresh_heap):
    model = Net(0.02, clock.sleep, outputs=2**19)
    every = {"eval_strategy": "epoch", "eval_do_concat_batches": False}
    report = train(clock, model=model, batches=2, held_out=80, metrics=lambda _: {}, **every)
    assert "preprocess_logits_for_metrics" in finding(report, "tensor_growth").fix


def test_the_tuner_gives_the_true_reason(clock):
    health = GpuHealthCallback(tune_workers=True)
    make(clock, health, load=0.03).train()
    assert "Accelerate's loader" in json.dumps(vars(finding(health.report, "input_bound")))


@real_time
@pytest.mark.parametrize("workers", [0, 1])
def test_the_collators_line_is_named(workers):
    health = GpuHealthCallback()
    settings = arguments(dataloader_num_workers=workers)
    Trainer(Net(0.002), settings, Collator(0.025), rows(70), callbacks=[health]).train()
    assert named(finding(health.report, "input_bound")) == marked(Collator)


def test_wrong_arguments():
    with pytest.raises(TypeError, match="tune_worker"):
        GpuHealthCallback(tune_worker=True)
    with pytest.raises(ValueError, match="did you mean 'graph_leak'"):
        GpuHealthCallback(ignore=["graph_leek"])
