from lightning_gpu_health.measure import phases
from lightning_gpu_health.measure.stall import StallWatch


def test_a_hang_is_found_after_a_pause_that_ended(clock):
    phase_clock = phases.PhaseClock(clock.now)
    phases.Place(phase_clock, phases.FETCH, "closed").enter()
    watch, found = StallWatch(phase_clock), []
    for step in range(100):
        for _ in range({30: 8, 40: 30, 80: 3600}.get(step, 0)):
            clock.sleep(1)
            if watch.look(step):
                found.append(step)
        clock.sleep(0.01)
        watch.look(step + 1)
    assert found == [40, 80]
    assert (watch.stall.step, watch.stall.over) == (80, True)
