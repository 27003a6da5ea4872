"""Classifies large photos with a pretrained ResNet, takes the advice, and measures the gain.

It needs transformers and Pillow, and downloads the model.
"""

import tempfile
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from PIL import Image
from small import QUIET
from torch.utils.data import DataLoader, Dataset
from transformers import AutoModelForImageClassification

from lightning_gpu_health import GpuHealth

SIZE = (128, 128)


class Photos(Dataset):
    def __init__(self, paths, draft):
        self.paths, self.draft = paths, draft

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            if self.draft:
                image.draft("RGB", SIZE)
            small = image.resize(SIZE)
        return torch.from_numpy(np.array(small)).permute(2, 0, 1) / 127.5 - 1


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")

    def predict_step(self, batch, batch_idx):
        return self.model(batch).logits.argmax(dim=1)


def predict(model, photos):
    health = GpuHealth()
    pl.Trainer(callbacks=[health], logger=False, **QUIET).predict(model, DataLoader(photos))
    return health.reports["predict"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path, model = Path(folder, "photo.jpg"), Classifier()
        Image.effect_mandelbrot((4000, 3000), (-2, -1, 1, 1), 20).convert("RGB").save(path)
        before, after = (predict(model, Photos([path] * 60, draft)) for draft in (False, True))
    print(f"With draft(): {after.samples_per_second / before.samples_per_second:.1f} times the throughput.")
