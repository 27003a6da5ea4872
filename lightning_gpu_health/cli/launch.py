"""Runs a script in which every Trainer, in any of its processes, gets a GpuHealth through an entry point."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
from typing import Sequence

import click

from lightning_gpu_health import autoload


def launch(script: str, args: Sequence[str], report_dir: str | None) -> int:
    """The script's exit status, as a shell would give it."""
    with tempfile.TemporaryDirectory(prefix="gpu-health-") as folder:
        marker = os.path.join(folder, "fit")
        if report_dir and "://" not in report_dir:
            report_dir = os.path.abspath(os.path.expanduser(report_dir))
        environment = {**os.environ, autoload.MARKER: marker, autoload.REPORT_DIR: report_dir or ""}
        child = subprocess.Popen([sys.executable, "--", script, *args], env=environment)
        handlers = {number: signal.signal(number, lambda sent, _: _pass_on(child, sent)) for number in _signals()}
        try:
            status = child.wait()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        if not os.path.exists(marker):
            click.echo(
                "gpu-health: no Trainer.fit() ran in the script, nor an evaluation, so nothing was measured.", err=True
            )
    return 128 - status if status < 0 else status


def _signals() -> list[int]:
    return [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1") if hasattr(signal, name)]


def _pass_on(child: subprocess.Popen[bytes], number: int) -> None:
    # Ctrl-C in a terminal reaches the script by itself, and a second would cut its shutdown short.
    if number != signal.SIGINT or not (sys.stdin and sys.stdin.isatty()):
        child.send_signal(number)
