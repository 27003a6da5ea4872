"""The microseconds that we, TraceML and gpuprof add to a step of Hugging Face's Trainer.

The training thread is timed while the variants take turns, as in overhead.py. Other threads are timed while each runs
alone: some work for each step and some by the clock, so no one rate holds for both during the others' turns.
Install benchmarks/requirements.txt first. TraceML's aggregator runs on this machine, and its time is left out.
"""

import argparse
import contextlib
import io
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import torch
from overhead import TITLES, TURN, leave_out, one_round
from transformers import Trainer, TrainingArguments

from lightning_gpu_health.transformers import GpuHealthCallback


def traceml():
    integration = import_module("traceml_ai.integrations.huggingface")
    assert not integration.init().disabled
    return [integration.TraceMLTrainerCallback()]


VARIANTS = {
    "bare": list,
    "Ours": lambda: [GpuHealthCallback()],
    "TraceML": traceml,
    "gpuprof.profile()": list,
    "gpuprof's callback": lambda: [import_module("gpuprof.integrations").HFTrainerCallback(run_name="benchmark")],
}


class Net(torch.nn.Module):
    def __init__(self, before_step):
        super().__init__()
        self.layer, self.before_step, self.steps = torch.nn.Linear(8, 1), before_step, 0

    def forward(self, x):
        self.before_step(self.steps)
        self.steps += 1
        return {"loss": self.layer(x).square().mean()}


def prepare(name, steps, before_step):
    settings = {"save_strategy": "no", "logging_steps": 50, "report_to": [], "use_cpu": True, "disable_tqdm": True}
    arguments = TrainingArguments("out", per_device_train_batch_size=4, num_train_epochs=1, **settings)
    return Trainer(
        Net(before_step), arguments, train_dataset=[{"x": torch.ones(8)}] * 4 * steps, callbacks=VARIANTS[name]()
    )


def cpu_seconds():
    """Those of this thread, and of the others."""
    own = time.thread_time()
    return own, time.process_time() - own


def train(name, steps, accelerator, conductor):
    """Send None at the end of each turn. At last, send each title's microseconds a step, here and in other threads."""
    turns = []

    def take_turns(step):
        if step % TURN == 0:
            turns.append(cpu_seconds())
            left = time.perf_counter()
            conductor.send(None)
            conductor.recv()
            for callback in timed.callback_handler.callbacks:
                if isinstance(callback, GpuHealthCallback) and callback._run is not None:
                    leave_out(callback._run.lifetime.session, time.perf_counter() - left)

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        os.chdir(folder)
        prepare(name, 100, int).train()  # lazy imports
        timed = prepare(name, steps, take_turns)
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        take_turns(0)
        began = cpu_seconds()
        with import_module("gpuprof").profile("benchmark") if name == "gpuprof.profile()" else contextlib.nullcontext():
            timed.train()
        ended = cpu_seconds()
    half = turns[len(turns) // 2 :]
    spans = (half[0], half[-1], (len(half) - 1) * TURN), (began, ended, steps)
    conductor.send([[1e6 * (b - a) / count for a, b in zip(first, last)] for first, last, count in spans])
    conductor.recv()


def together_and_alone(steps):
    """For each variant and title, the microseconds a step on the training thread and on the others."""
    figures, order = {}, random.Random(0)
    for name, together in zip(VARIANTS, one_round(VARIANTS, steps, ["cpu"], order, train)):
        (alone,) = one_round([name], steps, ["cpu"], order, train)
        figures[name] = [(own, others) for (own, _), (_, others) in zip(together, alone)]
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ["GPUPROF_SERVER"], rounds = "", []
    for _ in range(args.rounds):
        serve = [Path(sys.executable).with_name("traceml"), "serve"]
        with tempfile.TemporaryDirectory() as folder, subprocess.Popen(
            serve, cwd=folder, stdout=subprocess.DEVNULL
        ) as server:
            try:
                rounds.append(together_and_alone(args.steps))
            finally:
                server.kill()
    for index, title in enumerate(TITLES):
        bare = statistics.median(sum(one["bare"][index]) for one in rounds)
        print(f"{title}, added to a bare step of {bare:.0f} us:")
        for name in list(VARIANTS)[1:]:
            added = [sum(one[name][index]) - sum(one["bare"][index]) for one in rounds]
            beside = statistics.median(one[name][index][1] for one in rounds)
            middle, spread = statistics.median(added), f"{min(added):.0f} to {max(added):.0f}"
            print(f"  {name:22}{middle:6.0f} ({spread}), {beside:.0f} in other threads, ratio {1 + middle / bare:.2f}")


if __name__ == "__main__":
    main()
