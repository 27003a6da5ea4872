"""Other people's programs: bare, with us, with our first fix applied, and with two peers.

It prints what each tool said and the training times. Install requirements.txt from this folder first.
"""

import argparse
import inspect
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from programs import PROGRAMS

SCRIPT = str(Path(__file__).with_name("tool.py").resolve())
GPU_HEALTH = [sys.executable, "-m", "lightning_gpu_health"]
OURS = [*GPU_HEALTH, "run", "--report-dir", "report", SCRIPT]
COMMANDS = {
    "bare": [sys.executable, SCRIPT],
    "ours": OURS,
    "fixed": OURS,
    "traceml": [str(Path(sys.executable).with_name("traceml")), "run", SCRIPT, "--args"],
    "gpuprof": [sys.executable, SCRIPT],
}
VERDICTS = {
    "ours": r"(?s)gpu-health: .*(?=report: )",
    "traceml": r"(?:Verdict|Why|Next): .*?(?= *\|$)",
    "gpuprof": r"\[(?:HIGH|MED\w*)\].*",
}
OFFLINE = {"GPUPROF_SERVER": "", "IR_DATASETS_HOME": "ir"}


def run(program, variant, examples):
    """The seconds of training, and the tool's verdict. A run that fails has no time."""
    tool = "ours" if variant == "fixed" else variant
    environment = {**os.environ, **OFFLINE, "TOOL": tool, "LIGHTNING_EXAMPLES": str(examples.resolve())}
    with tempfile.TemporaryDirectory() as folder:
        command = [*COMMANDS[variant], program, variant]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        output, seconds = done.stdout + done.stderr, Path(folder, "seconds.json")
        if tool == "ours" and seconds.exists():
            output = subprocess.check_output([*GPU_HEALTH, "report", "report"], cwd=folder, text=True)
        said = re.findall(VERDICTS[tool], output, re.M) if tool in VERDICTS else []
        if not seconds.exists():
            return math.nan, "\n".join([*said, "It failed:", *re.findall(r"\w+Error: .*", output)[:1]])
        return json.loads(seconds.read_text()), "\n".join(said).strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", type=Path, help="the folder examples/ of Lightning 2.6.5")
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    parser.add_argument("--variants", nargs="+", choices=COMMANDS, default=COMMANDS)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    for program in args.programs:
        has_fix = "fixed" in inspect.signature(PROGRAMS[program]).parameters
        times = {variant: [] for variant in args.variants if variant != "fixed" or has_fix}
        for turn in range(args.rounds):
            for variant in list(times)[:: -1 if turn % 2 else 1]:  # a shared machine drifts
                seconds, said = run(program, variant, args.examples)
                times[variant].append(seconds)
                print(f"== {program}, {variant}, {seconds:.1f} s\n{said}", flush=True)
        print(f"## {program}:", ", ".join(f"{name} {statistics.median(one):.1f} s" for name, one in times.items()))


if __name__ == "__main__":
    main()
