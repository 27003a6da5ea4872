"""Other people's training programs. Each function writes the data, and starts one through its own entry points.

`fixed` applies the first fix that our summary gave on two cores.
"""

import json
import os
import runpy
import sys
from importlib import resources
from pathlib import Path

import files
import torch


def example(path, *arguments, edits=()):
    """Runs a copy of one of Lightning's examples."""
    text, copy = Path(os.environ["LIGHTNING_EXAMPLES"], path).read_text(), Path("examples", path).resolve()
    for old, new in edits:
        if old not in text:
            sys.exit(f"{path} does not hold {old!r}. Use the examples of Lightning 2.6.5.")
        text = text.replace(old, new)
    files.write(copy, text)
    sys.argv[1:] = arguments
    runpy.run_path(str(copy), run_name="__main__")


def autoencoder(fixed=False):
    files.mnist("data")  # where Lightning tries whether it can be had
    files.mnist("examples/Datasets")
    once = ("        self.batch_size =", "        self.mnist_train = list(self.mnist_train)\n        self.batch_size =")
    example("pytorch/basics/autoencoder.py", "--trainer.max_epochs=2", edits=[once] * fixed)


def gan():
    files.mnist("data")
    example("pytorch/domain_templates/generative_adversarial_net.py", edits=[('accelerator="gpu"', "max_steps=800")])


def imagenet():
    files.photos("photos/train", 1280)
    files.photos("photos/val", 64)
    model = ["--model.data_path=photos", "--model.arch=shufflenet_v2_x0_5", "--model.batch_size=16"]
    example(
        "pytorch/domain_templates/imagenet.py", "fit", *model, "--trainer.max_epochs=1", "--trainer.accelerator=cpu"
    )


def transformer():
    files.write("data/wikitext-2.txt", 4 * files.manual())
    example("pytorch/basics/transformer.py", edits=[("max_epochs=20", "max_steps=100")])


def fabric_classifier(fixed=False):
    files.mnist("Datasets", 16000)
    edits = [
        ("import argparse", "import argparse, tool"),
        ("enumerate(train_loader)", "enumerate(tool.batches(train_loader, model))"),
    ]
    edits += [("        train_dataset,\n", "        list(train_dataset),\n")] * fixed
    example("fabric/image_classifier/train_fabric.py", "--epochs=1", edits=edits)


def chemprop(*options):
    from chemprop.cli.main import main

    files.molecules()
    sys.argv[1:] = ["train", "--data-path", "molecules.csv", "--epochs", "3", "--output-dir", "out", *options]
    main()


def chemprop_uncached(fixed=False):
    chemprop(*[] if fixed else ["--no-cache"])


def lightning_ir():
    import lightning_ir as ir
    from lightning_ir.data.external_datasets.ir_datasets_utils import register_new_dataset
    from lightning_ir.models import DprConfig

    files.passages()
    register_new_dataset("manual", docs="docs.tsv", queries="queries.tsv", docpairs="pairs.tsv")
    config = DprConfig(doc_length=64)
    model = ir.BiEncoderModule("sentence-transformers/all-MiniLM-L6-v2", config, loss_functions=[ir.RankNet()])
    model.set_optimizer(torch.optim.AdamW, lr=1e-5)
    data = ir.LightningIRDataModule(train_dataset=ir.TupleDataset("manual"), train_batch_size=4)
    ir.LightningIRTrainer(max_steps=55).fit(model, data)


def neural_amp_modeler():
    from nam.train.full import main

    files.recordings(30)
    common = {"x_path": "clean.wav", "y_path": "distorted.wav", "delay": 0, "require_input_pre_silence": None}
    data = {
        "common": common,
        "train": {"ny": 8192, "stop_seconds": -2},
        "validation": {"ny": None, "start_seconds": -2},
    }
    model = json.loads(resources.files("nam.train._resources").joinpath("config_model_packed.json").read_text())
    loader = {"batch_size": 2, "shuffle": True, "drop_last": True}
    learning = {"train_dataloader": loader, "val_dataloader": {}, "trainer": {"max_epochs": 1}}
    main(data, model, learning, Path(), no_show=True, make_plots=False)


def pytorch_forecasting(fixed=False):
    import pandas as pd
    from lightning.pytorch import Trainer
    from pytorch_forecasting import NBeats, TimeSeriesDataSet
    from pytorch_forecasting.data.examples import generate_ar_data

    generate_ar_data(timesteps=400, n_series=100).to_csv("series.csv")
    lengths = {"max_encoder_length": 60, "max_prediction_length": 20}
    data = TimeSeriesDataSet(
        pd.read_csv("series.csv"), "time_idx", "value", ["series"], time_varying_unknown_reals=["value"], **lengths
    )
    if fixed:
        torch.set_num_threads(1)
    loader = data.to_dataloader(batch_size=128, num_workers=int(fixed))
    Trainer(max_steps=150).fit(NBeats.from_dataset(data, widths=[32, 512]), loader)


_ALL = (
    autoencoder,
    gan,
    imagenet,
    transformer,
    fabric_classifier,
    chemprop,
    chemprop_uncached,
    lightning_ir,
    neural_amp_modeler,
    pytorch_forecasting,
)
PROGRAMS = {program.__name__: program for program in _ALL}
