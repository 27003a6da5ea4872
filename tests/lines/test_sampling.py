"""The sampler harms nothing, and its output stays text."""

import copy
import gc
import importlib
import itertools
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner
from torch.utils.data import DataLoader

from lightning_gpu_health import GpuHealth
from lightning_gpu_health.cli.main import main
from lightning_gpu_health.probes.lines import bursts
from lightning_gpu_health.probes.lines.other_threads import OtherThreads
from lightning_gpu_health.probes.lines.stack import stack_of
from lightning_gpu_health.record.places import Profile, Site
from tests.lines.planted import KillsItsWorker, TwoLines
from tests.support.training import ROOT, AfterStep, Model, finding, fit, flat, loader, python, real_time, trainer


@pytest.mark.smoke
def test_the_switch_interval_is_put_back_and_workers_keep_their_collector():
    usual, seen = sys.getswitchinterval(), []

    def check(worker):
        Path("collects").write_text(str(gc.isenabled()))

    data = DataLoader(TwoLines(10, 0.01, 0), batch_size=None, num_workers=1, worker_init_fn=check)
    fit(Model(), data, callbacks=[AfterStep(lambda: seen.append(sys.getswitchinterval()))])
    assert (min(seen) < usual, sys.getswitchinterval(), data.worker_init_fn) == (True, usual, check)
    assert Path("collects").read_text() == "True"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a clock for each thread")
def test_other_threads_are_looked_at_without_letting_go_of_the_gil():
    """Waiting to get it back would charge Python code to the next call that lets go of it, such as a tokenizer."""
    turns, stop, usual = [0], threading.Event(), sys.getswitchinterval()

    def spin():
        while not stop.is_set():
            turns[0] += 1

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        others = OtherThreads(threading.get_ident())
        time.sleep(0.05)
        was_at_work = others.are_at_work()
        sys.setswitchinterval(0.5)
        try:
            pool.submit(spin)
            while not turns[0]:
                time.sleep(0.01)
            before, is_at_work, after = turns[0], others.are_at_work(), turns[0]
        finally:
            stop.set()
            sys.setswitchinterval(usual + 1e-9)
    assert (was_at_work, is_at_work, after - before) == (False, True, 0)


@pytest.mark.parametrize("by_variable", [False, True])
def test_switched_off(monkeypatch, by_variable):
    monkeypatch.setenv("GPU_HEALTH_LINES", "0" if by_variable else "1")
    threads = set()
    look = AfterStep(lambda: threads.update(thread.name for thread in threading.enumerate()))
    report = fit(Model(0.005), loader(20), health=GpuHealth(lines=by_variable), callbacks=[look])
    assert (report.places, "gpu-health lines" in threads) == ({}, False)


@pytest.mark.parametrize(("value", "error"), [(3, TypeError), (["my-lib"], ValueError)])
def test_bad_user_packages(value, error):
    with pytest.raises(error, match="user_packages"):
        GpuHealth(user_packages=value)


def test_a_copy_of_the_loader_keeps_to_its_own_data():
    data, lengths = loader(6), []

    def copy_and_count():
        twin = copy.copy(data)
        vars(twin)["sampler"] = range(2)
        lengths.extend([len(list(twin)), len(list(copy.deepcopy(data)))])

    fit(Model(), data, callbacks=[AfterStep(copy_and_count)], max_steps=1)
    assert lengths == [2, 6]


def test_a_killed_worker_is_the_users_error_and_leaves_its_lines():
    health = GpuHealth()
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        trainer(health).fit(Model(), DataLoader(KillsItsWorker(), batch_size=None, num_workers=1))
    assert health.report.places["data_wait"][0].function.endswith("__getitem__")
    assert finding(health.report, "crash").evidence["resource"] == "host_memory"


def test_a_stack_is_read_with_the_collector_left_as_it_was():
    for switch, state in ((gc.disable, False), (gc.enable, True)):
        switch()
        assert stack_of(threading.get_ident())[2][0].co_name.startswith("test_a_stack")
        assert (stack_of(-1), gc.isenabled()) == ([], state)


@pytest.mark.smoke
@pytest.mark.parametrize("samples", [3_000, pytest.param(720_000, marks=pytest.mark.slow)])
def test_many_samples_beside_recursion_generators_threads_and_collections(samples):
    result = python(ROOT / "tests/lines/stress.py", samples, timeout=1500)
    assert (result.returncode, result.stdout.split()[-1]) == (0, str(samples)), result.stderr


def test_a_profile_stays_bounded():
    profile = Profile()
    for step in range(0, 10**6, 20):
        profile.add(step, Site("step", call=str(step % 1009)), 1.0)
    assert sum(len(samples) for _, samples in profile._slices) < 20_000
    assert sum(seconds for seconds, _ in profile.between().values()) == 50_000


SOURCE = """import time{}
def work():
    time.sleep(0.008)
    time.sleep(SECONDS)
"""


@real_time
def test_compare_follows_a_line_that_moved_and_names_stay_text(tmp_path, monkeypatch):
    folder = tmp_path / "<b>\x1b[2J"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    for name, padding, seconds in (("a", "", 0.003), ("b", "\n\n\n", 0.015)):
        (folder / f"work_{os.getpid()}.py").write_text(SOURCE.format(padding))
        sys.modules.pop(f"work_{os.getpid()}", None)
        importlib.invalidate_caches()
        importlib.import_module("linecache").checkcache()
        module, model = importlib.import_module(f"work_{os.getpid()}"), Model()
        module.SECONDS, model.work = seconds, module.work
        fit(model, loader(80), health=GpuHealth(report_dir=name))
    compared = flat(CliRunner().invoke(main, ["compare", "a", "b"]).output)
    assert ".py:7, from " in compared
    old, new = (CliRunner().invoke(main, ["report", name, "--lines"], color=True).output for name in "ab")
    assert ("time.sleep(SECONDS)" in new, "time.sleep(" in old) == (True, False)  # the file has changed since
    assert "\x1b[2J" not in new and "<b>\\x1b" not in Path("b/report.html").read_text()
    assert "&lt;b&gt;\\x1b[2J" in Path("b/report.html").read_text()


def test_the_line_that_switched_anomaly_mode_on():
    Path("train.py").write_text(
        "import torch\nfrom lightning_gpu_health.probes.source_search import anomaly_switch\n"
        "from lightning_gpu_health.support.user_code import UserCode\n"
        "torch.autograd.set_detect_anomaly(False)\ntorch.autograd.set_detect_anomaly(True)\n"
        "print(anomaly_switch(UserCode())[1])\n"
    )
    assert python("train.py").stdout.strip() == "5"


def test_the_switch_interval_is_left_alone_while_a_pool_of_threads_works():
    usual, seen = sys.getswitchinterval(), []

    class Pooled(Model):
        def work(self):
            list(pool.map(lambda _: sum(number for number in range(50_000)), range(8)))
            seen.append(sys.getswitchinterval() < usual / 2)

    with ThreadPoolExecutor(4) as pool:
        fit(Pooled(), loader(80))
    assert sum(seen[20:]) <= 10


@pytest.mark.parametrize(
    ("cpu_clock", "cores", "microseconds"),
    [(float, 2, [5, 5, 5]), (itertools.count().__next__, 2, [5, 25, 25]), (float, 1, [25, 25, 25])],
)
def test_a_sampler_that_spins_asks_for_the_gil_more_gently(monkeypatch, cpu_clock, cores, microseconds):
    monkeypatch.setattr(bursts.machine, "bound_cores", lambda: cores)
    monkeypatch.setattr(bursts, "thread_time", cpu_clock)
    monkeypatch.setattr(OtherThreads, "are_at_work", lambda _: False)
    seen, done = [], threading.Event()

    class Sampled:
        thread, note, steps, stops, take = threading.get_ident(), int, int, done.wait, id

        def end_burst(self):
            if len(seen) == 3:
                done.set()

    set_interval = bursts._switch_interval
    monkeypatch.setattr(bursts, "_switch_interval", lambda seconds: seen.append(seconds) or set_interval(seconds))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(bursts.Bursts(200).run, Sampled()).result()
    assert [round(1e6 * seconds) for seconds in seen] == microseconds
