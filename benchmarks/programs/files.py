"""Data on disk, in the formats that the programs read, so that none of them downloads any.

The text is Python's manual, and the molecules are the NCI sample that comes with RDKit. The rest is generated.
"""

import struct
import wave
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from PIL import Image

random = np.random.default_rng(0)


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def mnist(root, images=60000):
    for name, count in (("train", images), ("t10k", 10000)):
        pixels, labels = random.integers(0, 256, count * 784, np.uint8), random.integers(0, 10, count, np.uint8)
        write(f"{root}/MNIST/raw/{name}-images-idx3-ubyte", struct.pack(">4i", 2051, count, 28, 28) + pixels.tobytes())
        write(f"{root}/MNIST/raw/{name}-labels-idx1-ubyte", struct.pack(">2i", 2049, count) + labels.tobytes())


def photos(root, count):
    for index in range(count):
        path = Path(root, f"class{index % 10}", f"{index}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (60, 80, 3), np.uint8)).resize((500, 375)).save(path, quality=90)


def manual():
    return "\n".join(topics.values())


def passages():
    texts = [" ".join(part.split()) for part in manual().split("\n\n") if len(part.split()) > 30]
    write("docs.tsv", "".join(f"{index}\t{text}\n" for index, text in enumerate(texts)))
    write("queries.tsv", "".join(f"{index}\t{' '.join(text.split()[:8])}\n" for index, text in enumerate(texts)))
    write("pairs.tsv", "".join(f"{index}\t{index}\t{index - 1}\n" for index in range(1, len(texts))))


def molecules():
    from rdkit import Chem, RDConfig
    from rdkit.Chem.Crippen import MolLogP

    names = Path(RDConfig.RDDataDir, "NCI", "first_5K.smi").read_text().split()[::2]
    rows = (f"{name},{MolLogP(molecule)}\n" for name in names if (molecule := Chem.MolFromSmiles(name)))
    write("molecules.csv", "smiles,logp\n" + "".join(rows))


def recordings(seconds, rate=48000):
    """A clean signal, and the same through a distorting amplifier."""
    clean = random.uniform(-0.4, 0.4, seconds * rate)
    for name, samples in (("clean.wav", clean), ("distorted.wav", 0.5 * np.tanh(4 * clean))):
        with wave.open(name, "wb") as file:
            file.setparams((1, 2, rate, 0, "NONE", ""))
            file.writeframes((32767 * samples).astype("<i2").tobytes())
