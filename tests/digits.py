"""Tiny data sets, and running commands on them. Tiny images make a tiny model."""

import functools
import json
import shutil
import struct
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from capsroute.cli import main
from capsroute.data import sources
from capsroute.training import loop
from capsroute.training.description import Description
from capsroute.training.ranks import Ranks
from capsroute.training.recipe import Recipe

QUICK = ["--data", "digits.npz", "--epochs", "1", "--batch-size", "8", "--device", "cpu"]
COLOURS = {"10": (200, 0, 0), "2": (0, 200, 0), "$blå [bold]$": (0, 0, 200)}


@functools.cache
def sample():
    return sources.load("sample")


def arrays(train=21, test=13):
    """Digits cropped to the smallest size that a CapsNet takes, named as Keras names them."""
    images, labels = sample().train
    x, y = images[: train + test, 0, 5:22, 5:22].numpy(), labels[: train + test].numpy()
    return dict(x_train=x[:train], y_train=y[:train], x_test=x[train:], y_test=y[train:])


def save(path="digits.npz", **changes):
    np.savez(path, **{key: x for key, x in (arrays() | changes).items() if x is not None})


def save_colours():
    """A folder `set` with two plain pictures of each class in each split, among stray files."""
    from PIL import Image

    for split in ("train", "test"):
        for name, colour in COLOURS.items():
            (folder := Path("set", split, name)).mkdir(parents=True)
            for file in ("a.png", "b.JPG"):
                Image.new("RGB", (19, 17), colour).save(folder / file)
            for stray in (".DS_Store", "._a.png", "Thumbs.db", "../notes.txt", "../.DS_Store"):
                (folder / stray).write_bytes(b"stray")
    Path("set/train/.ipynb_checkpoints").mkdir()
    shutil.copytree("set/test/2", "set/train/2/@eaDir")


def idx(values):
    values = np.asarray(values).astype(np.uint8)
    return struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape) + values.tobytes()


def train(options=""):
    return main(["train", *QUICK, *options.split()])


def trainer(device="cpu", **options):
    recipe = Recipe("digits.npz", **{"epochs": 1, "batch_size": 8, **options})
    dataset = sources.load(recipe.data)
    torch.manual_seed(0)
    model = Description.of(recipe, dataset).new_model()
    return loop.Trainer(model, dataset, recipe, Ranks(torch.device(device)))


def output(capsys, command):
    """What a command that succeeds prints under --json."""
    capsys.readouterr()
    assert main([*command.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def complaint(capsys, status):
    """The one line of a command that has failed."""
    assert status == 2
    *notes, line = capsys.readouterr().err.splitlines()
    assert all("left out" in note for note in notes)
    return line


def metrics(run):
    """A run's metrics, without the times."""
    lines = Path(run, "metrics.jsonl").read_text().splitlines()
    return [{k: v for k, v in json.loads(line).items() if k != "seconds"} for line in lines]


def assert_same_run(run, other):
    assert metrics(run) == metrics(other)
    weights = (load_file(Path(folder, "model.safetensors")) for folder in (run, other))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
