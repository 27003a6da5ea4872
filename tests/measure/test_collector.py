import gc
from types import SimpleNamespace

from lightning_gpu_health.measure import phases
from lightning_gpu_health.measure.collector import CollectorProbe
from lightning_gpu_health.record.window import Window


def test_a_collection_is_charged_to_the_phase_that_it_interrupted(clock):
    phase_clock = phases.PhaseClock(clock.now)

    class Garbage:
        def __del__(self):
            clock.sleep(0.25)
            phases.Region(phase_clock, phases.FETCH, "closed").enter()

    phases.Region(phase_clock, phases.STEP, "step").enter()
    lines = SimpleNamespace(is_on=False, has_collected=False)
    probe, garbage = CollectorProbe(SimpleNamespace(clock=phase_clock, lines=lines)), Garbage()
    garbage.cycle = garbage
    del garbage
    gc.collect()
    probe.stop()
    probe.fill(window := Window())
    assert {name: seconds for name, seconds in window.sums.items() if seconds} == {"gc:step": 0.25}
