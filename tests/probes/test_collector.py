import gc
import time
import timeit

import pytest

from lightning_gpu_health import GpuHealth
from lightning_gpu_health.record import keys
from tests.support.training import Model, collector_paused, finding, fit, loader, real_time


@pytest.fixture
def only_when_asked():
    with collector_paused():
        yield


@pytest.mark.usefixtures("only_when_asked")
@pytest.mark.parametrize("phase", ["step", "data_wait"])
def test_the_extra_time_of_a_step_that_held_a_collection_is_its_cost(clock, phase):
    def work(name, seen):
        if name == phase and seen % 20 == 19:
            gc.collect()
            return 0.26
        return 0.01

    model, data = Model(lambda n: work("step", n), clock.sleep), loader(80, lambda n: work("data_wait", n), clock.sleep)
    report = fit(model, data, health=GpuHealth(lines=False))
    pauses = [window.named("gc") for window in report.timeline.windows]
    assert ({name for one in pauses for name in one}, sum(sum(one.values()) for one in pauses)) == (
        {phase},
        pytest.approx(1.0),
    )


@real_time
def test_a_collection_in_every_step(small_heap):
    found = finding(fit(Model(1, lambda _: (time.sleep(0.005), gc.collect())), loader(60)), "gc_pauses")
    assert (found.severity, found.evidence["phase"], found.lost_fraction > 0.4) == ("warning", "step", True)


@real_time
@pytest.mark.parametrize("small_heap", [0.002], indirect=True)
def test_collections_that_are_shorter_than_the_gap_between_samples_count_in_full(small_heap):
    took = []
    report = fit(Model(1, lambda _: (time.sleep(0.005), took.append(timeit.timeit(gc.collect, number=1)))), loader(200))
    counted = sum(window.total(keys.GC.of("step")) for window in report.timeline.windows)
    assert counted == pytest.approx(sum(took), rel=0.3)


@real_time
def test_a_long_step_that_happens_to_hold_a_collection_is_not_the_collectors(small_heap):
    def load_a_shard(_):
        gc.collect()
        time.sleep(0.4)

    report = fit(Model(0.005), loader(60, lambda n: n % 6 == 0, load_a_shard))
    assert [one.code for one in report.warnings] == ["input_bound"]


@pytest.fixture
def small_heap(request):
    """One whose collection takes about 10 ms, or the seconds given, however fast the host is."""
    gc.freeze()
    heap = []
    while min(timeit.repeat(gc.collect, number=1, repeat=3)) < getattr(request, "param", 0.01):
        heap += [[] for _ in range(20_000)]
    yield heap
    gc.unfreeze()
