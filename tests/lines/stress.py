"""Samples threads that recurse, yield and make cyclic garbage with finalizers. It needs only the standard library."""

import gc
import runpy
import sys
import threading
import time
from pathlib import Path

stack_of = runpy.run_path(str(Path(__file__).parents[2] / "lightning_gpu_health/measure/lines/stack.py"))["stack_of"]
running = True


class Cycle:
    def __init__(self):
        self.me = self

    def __del__(self):
        if id(self) % 4096 < 256:  # now and then, let another thread run in the middle of a collection
            time.sleep(0)


def generate(depth):
    Cycle()
    yield from generate(depth - 1) if depth else range(3)


def recurse(depth):
    return recurse(depth - 1) if depth else sum(generate(10))


def work():
    while running:
        recurse(300)
        recurse(3)


gc.set_threshold(20, 10, 1000)
sys.setswitchinterval(1e-5)
threads = [threading.Thread(target=work) for _ in range(2)]
for thread in threads:
    thread.start()
taken = 0
while taken < int(sys.argv[1]):
    if taken % 50 == 0:
        Cycle()
    taken += bool(stack_of(threads[taken % 2].ident))
running = False
for thread in threads:
    thread.join()
print(sys.version.split()[0], taken)
