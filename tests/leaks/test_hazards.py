"""The detector meets objects that are huge, cyclic, changing, or that run code when looked at."""

import gc
import threading
import weakref
from collections import deque

import pytest
import torch

from lightning_gpu_health.probes.memory import graphs
from lightning_gpu_health.probes.memory.census import Census, Progress
from tests.leaks import patterns
from tests.support.training import Model, fit, loader, python, warned

pytestmark = pytest.mark.smoke


def test_none_of_the_users_code_is_run(clock):
    calls = []

    def spy(name):
        return lambda *args, **kwargs: calls.append(name)

    class Meta(type):
        __hash__, __eq__, __getattr__ = spy("hash"), spy("eq"), spy("class getattr")

    class Proxy(metaclass=Meta):
        __class__, __dict__, value = property(spy("class")), property(spy("dict")), property(spy("property"))
        __getattr__, __len__, __repr__, __bool__ = spy("getattr"), spy("len"), spy("repr"), spy("bool")

    class Sly(list):
        __len__, __iter__, __getitem__ = spy("len"), spy("iter"), spy("getitem")

    class SlyDict(dict):
        __len__, values, items = spy("len"), spy("values"), spy("items")

    class Watched(torch.Tensor):
        grad_fn = property(spy("grad_fn"))

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function)
            return super().__torch_function__(function, types, args, kwargs or {})

    model = patterns.Appended()
    tensor = (torch.ones(2, requires_grad=True) * 2).as_subclass(Watched)
    vars(model).update(proxy=Proxy(), inside=[Proxy(), Sly([tensor] * 40), SlyDict(a=tensor)], odd=[tensor])
    calls.clear()
    assert warned(fit(model, loader(60))) == ["graph_leak"]
    assert calls == []


def test_nodes_that_several_tensors_share_do_not_hide_the_rest_of_a_graph():
    def grown(tensor, nodes):
        for _ in range(nodes):
            tensor = tensor + tensor
        return tensor

    weight = torch.ones(1, requires_grad=True)
    trunk = grown(weight, 300)
    tensors = [grown(trunk, 1), grown(trunk, 1), grown(weight, 2000)]
    assert graphs.weigh(tensors, 0, 2302, 1.0) == (pytest.approx(2302 * graphs.NODE_BYTES), 0)


def test_nothing_is_kept_alive():
    class Lets(patterns.Appended):
        def on_train_batch_end(self, *args):
            if self.global_step == 70:
                held = [weakref.ref(loss) for loss in self.losses[:-1]]
                self.losses = []
                self.alive = sum(loss() is not None for loss in held)

    model = Lets()
    gc.disable()
    try:
        report = fit(model, loader(80))
    finally:
        gc.enable()
    assert model.alive == 0
    assert report.timeline.windows[-1].peaks["retained_graphs"] <= 10


def test_odd_tensors_and_cycles(clock):
    model = Model()
    loop = [torch.ones(2).to_sparse(), torch.empty(2, device="meta"), {}]
    loop[2].update(loop=loop, model=model)
    base = torch.ones(4, requires_grad=True) * 1
    with torch.no_grad():
        stale = base[:2]
    parts = base.unbind()
    base.add_(1)
    with torch.inference_mode():
        inferred = torch.ones(2)
    deep = []
    for _ in range(5000):
        deep = [deep]
    vars(model).update(loop=loop, stale=stale, parts=parts, inferred=inferred, deep=deep)
    assert fit(model, loader(45)).findings == []


def test_containers_that_another_thread_is_changing():
    model, stop = Model(), threading.Event()
    model.shared = shared = ({}, deque(maxlen=50), [], set())

    def churn():
        tensor = torch.ones(1)
        while not stop.is_set():
            for key in range(50):
                shared[0][key] = tensor
                shared[1].append(tensor)
                shared[2].append(tensor)
                shared[3].add(key)
            for container in shared:
                container.clear()

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        visits = [Census([("model", model)]).progress.visits for _ in range(100)]
    finally:
        stop.set()
        thread.join()
    assert min(visits) > 0


def test_ten_million_objects_are_sampled():
    model = Model()
    plain = Census([("model", model)]).progress.visits
    model.flat, model.nested = [None] * 10**7, [[list(range(100))] * 1000 for _ in range(100)]
    model.table = dict.fromkeys(range(10**6))
    assert Census([("model", model)]).progress.visits - plain < 5000


CHAINS = """
import sys, threading, torch
from lightning_gpu_health.probes.memory.detector import LeakDetector

class Holder:
    total = 0.0

def main(steps, operations):
    holder, weight = Holder(), torch.ones(1, requires_grad=True)
    detector = LeakDetector(lambda: [("model", holder)], lambda on_gpu: None, lambda: step + 1)
    for step in range(steps):
        loss = weight
        for _ in range(operations):
            loss = loss + 1
        if detector.wants_loss:
            detector.see_loss(loss)
        if operations == 1:
            holder.total = holder.total + loss
        holder.last = loss
        detector.end_step(0)
    detector.finish(1, True)
    print([(growth.holder, growth.graphs // 1000) for growth in detector.growths()])
    vars(holder).clear()

threading.stack_size(2**20)  # where a few thousand touched nodes are enough to crash
thread = threading.Thread(target=main, args=map(int, sys.argv[1:]))
thread.start()
thread.join()
print("freed")
"""


@pytest.mark.parametrize(("steps", "operations", "found"), [(100_000, 1, "[('model.total', 99)]"), (9, 100_000, "[]")])
def test_long_chains_are_freed_without_a_crash(steps, operations, found):
    result = python("-c", CHAINS, steps, operations)
    assert (result.returncode, result.stdout.split("\n")[:2]) == (0, [found, "freed"]), result.stderr


def test_a_large_healthy_model_is_seldom_walked(monkeypatch):
    model, walks, start = Model(), [], Progress.__init__
    model.spare = torch.nn.ModuleList(torch.nn.Identity() for _ in range(1000))
    monkeypatch.setattr(Progress, "__init__", lambda *args: walks.append(start(*args)))
    fit(model, loader(100))
    assert 2 <= len(walks) <= 5
