"""The longest that one of our hooks takes, in runs that are hard on the leak detector."""

import gc
import tempfile
import time

import torch
from common import Tiny, print_versions, trainer

from lightning_gpu_health import GpuHealth


class Timed(GpuHealth):
    longest = 0.0

    def on_train_batch_end(self, *args):
        self.timed(super().on_train_batch_end, args)

    def on_before_backward(self, *args):
        self.timed(super().on_before_backward, args)

    def timed(self, hook, args):
        began = time.thread_time()
        hook(*args)
        self.longest = max(self.longest, time.thread_time() - began)


class Node:
    def __init__(self, children=()):
        self.children = list(children)


def batches(count):
    return [torch.ones(4, 8)] * count


def many_objects():
    model = Tiny()
    model.tree = [Node(Node(range(1000)) for _ in range(100)) for _ in range(100)]
    model.table = dict.fromkeys(range(10**7))
    model.tree.append(model.tree)
    return model, batches(300)


def many_modules():
    model = Tiny()
    model.spare = torch.nn.ModuleList(torch.nn.Linear(1, 1) for _ in range(10_000))
    return model, batches(100)


class LongStep(Tiny):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        for _ in range(100_000):
            loss = loss + 1
        self.last = loss
        return loss


class Rows(torch.utils.data.Dataset):
    """Ten million objects, beside a cache whose growth starts the search for a holder."""

    def __init__(self):
        self.rows, self.cache = [str(number) for number in range(10**7)], {}

    def __len__(self):
        return 300

    def __getitem__(self, index):
        self.cache[index] = torch.ones(500_000)
        return torch.ones(4, 8)


if __name__ == "__main__":
    print_versions()
    cases = {
        "ten million objects": many_objects,
        "10,000 modules": many_modules,
        "100,000 operations": lambda: (LongStep(), batches(17)),
        "a data set of ten million objects": lambda: (Tiny(), Rows()),
    }
    for name, make in cases.items():
        (model, data), health = make(), Timed(verbose=False)
        gc.collect()
        with tempfile.TemporaryDirectory() as folder:
            trainer(folder, health).fit(model, torch.utils.data.DataLoader(data, batch_size=None))
        print(f"{name}: {1000 * health.longest:.0f} ms")
