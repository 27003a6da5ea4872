"""What a long run pays with everything on, as a share of a 20 ms step.

On the training thread: one Trainer has the callback and its patches put in and taken out every ten steps, so that both
halves see the same machine. Beside it: our threads' CPU time, here and in two workers, during 20 ms steps.
The samplers are told that the run is an hour old, since its first seconds are dense on purpose. Our clock is put
forward by 20 ms in each step, so that reviews come as often as they would. With --sleep, a step really lasts that long.
"""

import argparse
import statistics
import tempfile
import threading
import time
from unittest import mock

import torch
from common import Tiny, print_versions, trainer
from overhead import Discards

from lightning_gpu_health import GpuHealth
from lightning_gpu_health.probes.base import Probe
from lightning_gpu_health.probes.lines import bursts
from lightning_gpu_health.session import session
from lightning_gpu_health.session.timing import phases
from lightning_gpu_health.support.background import Pace

TURN, SETTLED, STEP = 10, 4000, 0.02


class Alternates(Tiny):
    def __init__(self, health, sleeps):
        super().__init__()
        self.health, self.is_on, self.since, self.turns = health, True, None, []
        self.sleeps, self.skipped = sleeps, 0.0

    def training_step(self, batch, index):
        if self.sleeps and index >= SETTLED:
            time.sleep(STEP)
        elif self.is_on:
            self.skipped += STEP
        return super().training_step(batch, index)

    def on_train_batch_end(self, outputs, batch, index):
        if index < SETTLED or index % TURN:
            return
        if self.since:
            self.turns.append((time.thread_time() - self.since) / TURN)
        self.is_on = not self.is_on
        (self.trainer.callbacks.append if self.is_on else self.trainer.callbacks.remove)(self.health)
        for patch in self.health._run.brackets.patches._placed:
            vars(patch.owner).update({patch.name: patch}) if self.is_on else vars(patch.owner).pop(patch.name)
        for name, probe in self.health._run.session._probes.of[Probe.end_epoch]:
            if name == "step traces":  # or a trace would run on through the other half, and take that for a long step
                probe.end_epoch()
        self.since = time.thread_time()


def on_the_training_thread(folder, accelerator, steps, sleeps=False):
    model = Alternates(GpuHealth(tune_workers=True, verbose=False), sleeps)
    data = torch.utils.data.DataLoader([torch.ones(4, 8)] * (SETTLED + steps + 1), batch_size=None)
    clock = mock.patch.object(phases, "now", lambda: time.perf_counter() + model.skipped)
    with clock, torch.autograd.set_multithreading_enabled(False):
        trainer(folder, model.health, logger=Discards(), accelerator=accelerator).fit(model, data)
    added = [on - off for off, on in zip(model.turns[::2], model.turns[1::2])]
    return statistics.mean(model.turns[::2]), statistics.mean(added), statistics.stdev(added) / len(added) ** 0.5


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 1700

    def __getitem__(self, index):
        time.sleep(STEP)
        ours = (thread for thread in threading.enumerate() if thread.name.startswith("gpu-health"))
        return torch.ones(4, 8), sum(time.clock_gettime(time.pthread_getcpuclockid(one.ident)) for one in ours)


class Sleeps(Tiny):
    def __init__(self):
        super().__init__()
        self.readings = []

    def training_step(self, batch, index):
        time.sleep(STEP)
        if index in (198, 1698):  # both come from the first worker
            ours = (thread for thread in threading.enumerate() if thread.name.startswith("gpu-health"))
            here = sum(time.clock_gettime(time.pthread_getcpuclockid(one.ident)) for one in ours)
            self.readings.append((time.perf_counter(), here, batch[1]))
        return super().training_step(batch[0], index)


def beside_it(folder, accelerator):
    model, data = Sleeps(), torch.utils.data.DataLoader(Data(), batch_size=None, num_workers=2)
    trainer(folder, GpuHealth(verbose=False), accelerator=accelerator).fit(model, data)
    wall, here, worker = (last - first for first, last in zip(*model.readings))
    return here / wall, worker / wall


def as_after_an_hour():
    """Give samples and reviews the pace that they have in a long run."""
    bursts.share_of_time = lambda seconds, steps, share=bursts.share_of_time: share(3600, int(3600 / STEP))
    session.REVIEWS.shortest = session.REVIEWS.longest
    make = Pace.__init__
    Pace.__init__ = lambda pace, shortest, longest, share, **_: make(pace, longest, longest, share)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--steps", type=int, default=20000)
    parser.add_argument("--sleep", action="store_true")
    args = parser.parse_args()
    print_versions()
    torch.set_num_threads(1)
    as_after_an_hour()
    with tempfile.TemporaryDirectory() as folder:
        bare, added, error = on_the_training_thread(folder, args.accelerator, args.steps, args.sleep)
        here, worker = beside_it(folder, args.accelerator)
    print(
        f"training thread: {1e6 * added:.0f} us (standard error {1e6 * error:.0f}) on a bare step of {1e6 * bare:.0f}"
    )
    print(f"our threads: {1e6 * here * STEP:.0f} us a step; in a worker: {worker:.2%} of its time")
    print(f"in all, with two workers: {added / STEP + here + 2 * worker:.2%} of a {1000 * STEP:.0f} ms step")


if __name__ == "__main__":
    main()
