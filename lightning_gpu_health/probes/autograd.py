"""How autograd is set up: its anomaly mode, how many parameters it trains, and the hooks on those."""

from __future__ import annotations

from itertools import islice

import torch

from lightning_gpu_health.probes.base import Probe, Step
from lightning_gpu_health.probes.source_search import anomaly_switch, hook_registration
from lightning_gpu_health.probes.training_loop import MOST_PARAMETERS
from lightning_gpu_health.record import keys
from lightning_gpu_health.record.observed import ParameterHooks, Store
from lightning_gpu_health.record.window import Window

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_PILE = 16  # hooks on one parameter


class AutogradProbe(Probe):
    name = "autograd"
    _trainable: int | None = None
    _has_searched = False
    _first_hooks: int | None = None

    def before_backward(self, loss: torch.Tensor) -> None:
        self.context.record.environment.anomaly_mode |= torch.is_anomaly_enabled()

    def end_step(self, step: Step) -> None:
        self.rest()

    def update(self) -> None:
        self._trainable = self.context.loop.trainable_parameters()
        record = self.context.record
        if record.environment.anomaly_mode and not self._has_searched:
            self._has_searched, record.anomaly_line = True, anomaly_switch(self.context.lines.namer.user_code)

        self._count_hooks()

    see_loaders = update

    def _count_hooks(self) -> None:
        model, record = self.context.loop.model, self.context.record
        parameters = () if model is None else islice(model.parameters(), MOST_PARAMETERS)
        with torch._C.DisableTorchFunction():
            stores = [getattr(one, name, None) or {} for one in parameters for name in _HOOKS]
        count, fullest = sum(map(len, stores)), max(stores, key=len, default={})
        self._first_hooks = count if self._first_hooks is None else self._first_hooks
        store = record.parameter_hooks.store
        if len(fullest) >= _PILE and store.file is None:
            code = getattr(list(fullest.values())[-1], "__code__", None)
            own = (code.co_filename, code.co_firstlineno) if code else ("", None)
            store = Store(*hook_registration(self.context.lines.namer.user_code) or own)
        record.parameter_hooks = ParameterHooks(count - self._first_hooks if len(fullest) >= _PILE else 0, store)

    def fill(self, window: Window) -> None:
        record = self.context.record
        record.environment.anomaly_mode |= torch.is_anomaly_enabled() and record.status == "running"
        window.add(keys.TRAINABLE_PARAMETERS, self._trainable)
