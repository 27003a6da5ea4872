"""Runs one program in the current folder, under one tool, and writes how long its training took."""

import contextlib
import json
import os
import sys
import time
from importlib import import_module
from pathlib import Path

import lightning.pytorch
import pytorch_lightning
from programs import PROGRAMS

from lightning_gpu_health import watch

TOOL = os.environ["TOOL"]


@contextlib.contextmanager
def training():
    """What a program does after training is left out."""
    began = time.perf_counter()
    with import_module("gpuprof").profile("run") if TOOL == "gpuprof" else contextlib.nullcontext():
        yield
    Path("seconds.json").write_text(json.dumps(time.perf_counter() - began))
    sys.exit()


def batches(loader, model):
    """For a loop without a Trainer, which each tool asks to have marked in its own way."""
    with training():
        if TOOL == "ours":
            with watch(model, report_dir="report") as health:
                yield from health.iterate(loader)
        elif TOOL == "traceml":
            traceml = import_module("traceml_ai")
            traceml.init(mode="auto")
            for batch in loader:
                with traceml.trace_step(model):
                    yield batch
        else:
            yield from loader


def time_fit(trainer_class):
    fit = trainer_class.fit

    def timed(*args, **kwargs):
        with training():
            fit(*args, **kwargs)

    trainer_class.fit = timed


if __name__ == "__main__":
    time_fit(lightning.pytorch.Trainer)
    time_fit(pytorch_lightning.Trainer)
    PROGRAMS[sys.argv[1]](**{"fixed": True} if sys.argv[2:] == ["fixed"] else {})
