"""A CNN on JPEG files, with the tuner on and charts in an offline W&B run. Needs lmdb, pillow and wandb.

Give it a folder with one subfolder of images per class, or let it make some images.
"""

import argparse
import tempfile
from pathlib import Path

import pytorch_lightning as pl
from lmdb_images import BATCH, Cnn, Jpegs, build_database, images_in, made_up_images
from pytorch_lightning.loggers import WandbLogger
from small import QUIET
from torch.utils.data import DataLoader, RandomSampler

from lightning_gpu_health import GpuHealth


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as path:
        data = Jpegs(path, build_database(path, images_in(args.folder) if args.folder else made_up_images()))
        if not data.labels:
            parser.error(f"no images in {args.folder}")
        loader = DataLoader(data, BATCH, sampler=RandomSampler(data, num_samples=args.steps * BATCH), pin_memory=True)
        logger = WandbLogger(project="gpu-health-example", offline=True)
        callbacks = [GpuHealth(tune_workers=True)]
        trainer = pl.Trainer(max_epochs=1, logger=logger, log_every_n_steps=20, callbacks=callbacks, **QUIET)
        trainer.fit(Cnn(max(data.labels) + 1, leak=False), loader)
        logger.experiment.finish()


if __name__ == "__main__":
    main()
