"""Every probe, in the order in which they are told of each event. The end of a fetch is told in reverse."""

from __future__ import annotations

from importlib import import_module

from lightning_gpu_health.measure.probe import Probe

_PROBES = (
    "measure.gpu.step_trace:StepTraceProbe",  # first, so that no other probe takes its calls for the loader's
    "measure.batch:BatchProbe",
    "measure.batch:BatchSizeFnProbe",
    "measure.fetch:FetchProbe",
    "measure.loader:LoaderProbe",
    "measure.in_turn:LoadersInTurnProbe",
    "measure.lines.probe:LinesProbe",
    "measure.first_step:FirstStepProbe",
    "measure.transfer:TransferProbe",
    "measure.host:HostProbe",
    "measure.worker_memory:WorkerMemoryProbe",
    "measure.collector:CollectorProbe",
    "measure.autograd:AutogradProbe",
    "measure.peers:PeersProbe",
    "measure.stall:StallProbe",
    "measure.gpu.probes:DriverProbe",
    "measure.gpu.probes:AllocatorProbe",
    "measure.gpu.other_work:OtherWorkProbe",
    "measure.flops:FlopsProbe",
    "measure.compiler:CompilerProbe",
    "measure.resources:ResourceProbe",
    "measure.crash:CrashProbe",
    "leaks.probe:LeakProbe",
    "leaks.host_memory:HostMemoryProbe",
    "leaks.predictions:PredictionsProbe",
    "loaders.state:CacheProbe",
    "loaders.tuner:Tuner",
)
PROBES: list[type[Probe]] = [
    getattr(import_module(f"{__package__}.{module}"), name) for module, name in (entry.split(":") for entry in _PROBES)
]
