"""GPU work outside the training step, or off the training stream. None of it is idle time."""

import threading
import time

import pytorch_lightning as pl
import torch

from tests.cuda.runs import Fit, Model, Validates, loader
from tests.cuda.standin import kernel
from tests.support.training import real_time

pytestmark = real_time


def test_in_the_data_set():
    assert Fit(Model(0.02), loader(load=lambda: kernel(0.02))).warned == []


def test_in_the_validation_data_set():
    assert Fit(Validates(0.02), loader(20), loader(20, lambda: kernel(0.04)), max_epochs=3).warned == []


def test_a_slow_data_set_that_uses_the_gpu_is_given_no_workers():
    def decode():
        torch.ones(8, device="cuda").sum().item()
        time.sleep(0.04)

    fit = Fit(Model(0.02), loader(60, decode), tune=True)
    assert fit.warned == ["input_bound"]
    assert (fit.report.workers.final, fit.report.workers.recommended) == (0, 0)
    assert fit.advises("on_after_batch_transfer") and not fit.advises("num_workers")


def test_after_the_transfer():
    class Augments(Model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            kernel(0.02)
            return batch

    assert Fit(Augments(0.02), loader()).warned == []


def test_in_the_transfer():
    class Augments(Model):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            kernel(0.02)
            return batch.to(device, non_blocking=True)

    assert Fit(Augments(0.02), loader()).warned == []


def test_in_a_callback():
    class Averages(pl.Callback):
        def on_train_batch_end(self, *args):
            kernel(0.015)

    assert Fit(Model(0.025), loader(), callbacks=[Averages()]).warned == []


def on_a_side_stream(seconds, then):
    side = torch.cuda.Stream()

    def work(*args):
        with torch.cuda.stream(side):
            kernel(seconds)
        then(side)

    return work


def test_a_step_on_a_side_stream_that_is_joined():
    step = on_a_side_stream(0.04, lambda side: torch.cuda.current_stream().wait_stream(side))
    assert Fit(Model(0, step), loader()).warned == []


def test_a_step_on_a_side_stream_that_is_never_joined():
    assert Fit(Model(0, on_a_side_stream(0.05, lambda side: None)), loader(load=0.035)).warned == []


def test_a_loader_with_a_stream_of_its_own():
    fit = Fit(Model(0.01), loader(load=on_a_side_stream(0.03, torch.cuda.Stream.synchronize)))
    assert not fit.advises("num_workers")


def test_a_loader_whose_thread_has_a_stream_of_its_own():
    decode, ready = on_a_side_stream(0.04, torch.cuda.Stream.synchronize), threading.Semaphore(0)
    producer = threading.Thread(target=lambda: [(decode(), ready.release()) for _ in range(100)])

    class StartsIt(Model):
        def on_train_start(self):
            producer.start()

    fit = Fit(StartsIt(0.01), loader(100, ready.acquire))
    producer.join()
    assert fit.warned == []


def test_training_that_moves_to_another_stream():
    class Moves(Model):
        def on_train_start(self):
            torch.cuda.set_stream(torch.cuda.Stream())

    model = Moves(0.04, lambda step: step % 10 or torch.ones((), device="cuda").item())
    assert Fit(model, loader(load=0.02)).warned == []
