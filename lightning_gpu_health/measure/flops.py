"""How much of the card's peak the model uses, by the module's own count of operations."""

from __future__ import annotations

import torch

from lightning_gpu_health.measure.probe import Context, Probe
from lightning_gpu_health.record import keys
from lightning_gpu_health.record.window import Window


class FlopsProbe(Probe):
    @classmethod
    def name_in(cls, context: Context) -> str | None:
        return "flops" if context.device.cuda_device is not None else None

    def __init__(self, context: Context) -> None:
        self.context = context
        self._has_tf32 = torch.cuda.get_device_capability(context.device.cuda_device)[0] >= 8 and not torch.version.hip
        context.record.environment.gpu_memory_mb = (
            torch.cuda.get_device_properties(context.device.cuda_device).total_memory / 1e6
        )

    def fill(self, window: Window) -> None:
        if flops := self.context.loop.flops():
            window.add(keys.SECONDS_AT_PEAK, window.steps * flops[0] / flops[1])

    def update(self) -> None:
        matmul, model = torch.backends.cuda.matmul, self.context.loop.model
        # Reading the old setting raises once the new one has been used.
        is_on = matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
        layers = (one for one in (model.modules() if model else ()) if isinstance(one, torch.nn.Linear))
        environment = self.context.record.environment
        environment.tf32_unused = (
            self._has_tf32
            and not is_on
            and environment.precision.startswith("32")
            and any(layer.weight.dtype is torch.float32 and min(layer.weight.shape) >= 8 for layer in layers)
        )
