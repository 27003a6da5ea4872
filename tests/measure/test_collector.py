import gc

from lightning_gpu_health.measure import phases
from lightning_gpu_health.measure.collector import CollectorProbe


def test_a_collection_is_charged_to_the_phase_that_it_interrupted(clock):
    phase_clock = phases.PhaseClock(clock.now)

    class Garbage:
        def __del__(self):
            clock.sleep(0.25)
            phases.Place(phase_clock, phases.FETCH, "closed").enter()

    phases.Place(phase_clock, phases.STEP, "step").enter()
    probe, garbage = CollectorProbe(phase_clock), Garbage()
    garbage.cycle = garbage
    del garbage
    gc.collect()
    probe.close()
    assert {name: seconds for name, seconds in probe.take().items() if seconds} == {"gc:step": 0.25}
