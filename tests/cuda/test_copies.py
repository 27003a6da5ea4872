"""The batch on its way to the device. The stand-in copies 12 GB/s from pinned memory, and 6 from pageable."""

import pytest
import torch

from tests.cuda.runs import Fit, Model, loader
from tests.support.training import real_time

pytestmark = real_time


def large(pinned):
    batch = torch.empty(8192, 4096)  # 128 MiB
    return batch.pin_memory() if pinned else batch


def test_pageable_memory():
    fit = Fit(Model(0.03), loader(50, batch=large(False)))
    assert fit.warned == ["h2d_bound"]
    assert fit.advises("set pin_memory=True")


def test_memory_that_the_data_set_pins_itself():
    fit = Fit(Model(0.02), loader(batch=large(True)))
    assert (fit.warned, fit["h2d_bound"].evidence["pinned"]) == (["h2d_bound"], True)
    assert not fit.advises("pin_memory")


def test_a_cast_on_the_host_unpins_the_batch():
    fit = Fit(
        Model(0.01), loader(50, batch=torch.empty(4096, 4096).pin_memory(), pin_memory=True), precision="bf16-true"
    )
    found = fit["h2d_bound"]
    assert (fit.warned, found.evidence["pinned"]) == (["h2d_bound"], False)
    assert found.lost_fraction == pytest.approx(1 - fit.truth, abs=0.15)
    assert "torch.bfloat16" in found.fix and "unpins" in found.fix


class OwnBatch:
    def __init__(self):
        self.pixels = large(False)

    def to(self, device, **settings):
        return self.pixels.to(device, **settings)


def test_a_batch_class_that_the_loader_cannot_pin():
    fit = Fit(Model(0.03), loader(50, batch=OwnBatch(), pin_memory=True))
    assert (fit.warned, fit["h2d_bound"].evidence["pinned"]) == (["h2d_bound"], False)
    assert fit.advises("a pin_memory() method")


def test_a_hook_that_replaces_the_pinned_batch():
    pageable = large(False)

    class Replaces(Model):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return pageable

    fit = Fit(Replaces(0.03), loader(50, pin_memory=True))
    assert fit.warned == ["h2d_bound"]
    assert fit.advises("on_before_batch_transfer")
