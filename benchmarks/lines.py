"""How often the top line is the planted one, and how far its share is off, in runs of 100 steps.

Each step is three lines, with 60%, 25% and 15% of its time. The first is of the kind and length under test; the
others are Python code and a sleep. Their true shares are timed in the same run. In "level", the first two are equal.
"""

import argparse
import ctypes
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter

from lightning_gpu_health import watch
from lightning_gpu_health.judge.lines import Blame

hold_gil = ctypes.PyDLL(None).usleep
clock = time.perf_counter


def python_code(seconds):
    end = clock() + seconds
    while clock() < end: pass  # fmt: skip  # noqa: E701


def other_python_code(seconds):
    end = clock() + seconds
    while clock() < end: pass  # fmt: skip  # noqa: E701


def releases_gil(seconds):
    time.sleep(seconds)


def holds_gil(seconds):
    hold_gil(int(seconds * 1e6))


def other_sleep(seconds):
    time.sleep(seconds)


def step(kind, length, second, spent):
    together = max(1, round(0.002 / length))  # no sleep can be as short as a quarter of 0.1 ms
    for _ in range(max(1, round(0.012 / length / together))):
        pair = ((kind, length), (other_python_code, length * second))
        for function, seconds in (*pair * together, (other_sleep, together * length / 4)):
            began = clock()
            function(seconds * random.uniform(0.9, 1.1))
            spent[function.__name__] += clock() - began


def ours(kind, length, second=25 / 60):
    spent = Counter()
    with tempfile.TemporaryDirectory() as folder, watch(report_dir=folder, verbose=False) as health:
        for _ in health.iterate(range(100)):
            step(kind, length, second, spent)
    return health.report.places["step"], spent[kind.__name__] / sum(spent.values())


def py_spy(program, kind, length):
    with tempfile.NamedTemporaryFile("r") as output:
        target = [sys.executable, __file__, "--bare", kind.__name__, str(length)]
        command = [program, "record", "-r", "200", "-f", "raw", "--idle", "-o", output.name, "--", *target]
        subprocess.run(command, capture_output=True, check=False)
        stacks = [line.rpartition(" ") for line in output if "step (" in line]
    total = sum(int(count) for _, _, count in stacks)
    return f"{sum(int(n) for stack, _, n in stacks if f';{kind.__name__} (' in stack) / total:.0%}" if total else "-"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--py-spy", help="its path; it needs ptrace")
    parser.add_argument("--bare", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.bare:
        for _ in range(100):
            step(globals()[args.bare[0]], float(args.bare[1]), 25 / 60, Counter())
        return
    print(f"{'kind':14}{'ms':>6}{'right':>8}{'true':>7}{'ours':>7}{'worst':>7}{'py-spy':>8}")
    for kind in (python_code, releases_gil, holds_gil):
        for length in (0.0001, 0.002, 0.05):
            runs = [ours(kind, length) for _ in range(args.runs)]
            right = sum(places[0].function == kind.__name__ for places, _ in runs)
            shares = [sum(one.share for one in places if one.function == kind.__name__) for places, _ in runs]
            worst = max(abs(share - truth) for share, (_, truth) in zip(shares, runs))
            theirs = py_spy(args.py_spy, kind, length) if args.py_spy else "-"
            figures = (
                f"{statistics.mean(truth for _, truth in runs):7.0%}{statistics.mean(shares):7.0%}{100 * worst:7.1f}"
            )
            print(f"{kind.__name__:14}{1000 * length:6g}{right:5}/{args.runs:<2}{figures}{theirs:>8}", flush=True)
    named = sum(Blame(ours(python_code, 0.002, 1.0)[0]).leader is not None for _ in range(args.runs))
    print(f"level: a line was named in {named} of {args.runs} runs")


if __name__ == "__main__":
    main()
