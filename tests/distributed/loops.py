"""Two Gloo ranks in a plain loop, or sharded under a Trainer. Rank 1 has a slow line."""

import json
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import pytorch_lightning as pl
import torch
from lightning_fabric import Fabric

from lightning_gpu_health import GpuHealth, watch
from tests.support.training import Model, loader, trainer


def work(rank):
    time.sleep(0.01)
    time.sleep(0.03 * rank)  # cause


def plain(fabric):
    results = []
    for watched in (False, True):
        torch.manual_seed(0)
        net = Model().net
        net, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.1))
        data = fabric.setup_dataloaders(loader(140, shuffle=True))
        with watch(net) if watched else nullcontext() as health:
            for batch in health.iterate(data) if watched else data:
                work(fabric.global_rank) if watched else None
                fabric.backward(net(batch).square().mean())
                optimizer.step()
                optimizer.zero_grad()
        results.append([[one.tolist() for one in net.parameters()], torch.rand(1).item()])
    Path(f"same{fabric.global_rank}").write_text(json.dumps(results[0] == results[1]))


class Sharded(Model):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def work(self):
        work(self.global_rank)


class Predicts(Model):
    def predict_step(self, batch, batch_idx):
        return self.net(batch) + torch.rand(1)

    def on_predict_epoch_end(self):
        Path(f"{self.name}{self.global_rank}").write_text(repr(self.trainer.predict_loop.predictions))


class Evaluates(Model):
    def validation_step(self, batch, batch_idx):
        self.log("score", self.net(batch).sum() + torch.rand(()), sync_dist=True)

    test_step = validation_step

    def on_validation_end(self):
        state = float(self.trainer.callback_metrics["score"]), torch.rand(1).item()
        Path(f"{self.name}{self.global_rank}").write_text(repr(state))

    on_test_end = on_validation_end


if __name__ == "__main__":
    if sys.argv[1] == "plain":
        Fabric(accelerator="cpu", devices=2, strategy="ddp_fork").launch(plain)
    elif (stage := sys.argv[1]) in ("predict", "validate", "test"):
        health = GpuHealth()
        kind, settings = (
            (Predicts, {"return_predictions": False}) if stage == "predict" else (Evaluates, {"verbose": False})
        )
        for name, callbacks in (("bare", []), ("watched", [health])):
            model = kind()
            model.name = name
            getattr(trainer(*callbacks, devices=2, strategy="ddp_fork"), stage)(model, loader(20), **settings)
        print(len(health.reports[stage].ranks))
    else:
        sizes = (2, 1) if sys.argv[1] == "sharded" else (1, 2)
        strategy = pl.strategies.ModelParallelStrategy(*sizes)
        trainer(GpuHealth(), devices=2, strategy=strategy).fit(Sharded(), loader(70 * sizes[0]))
