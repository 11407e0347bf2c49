"""What comes after training: `evaluate`, `predict`, `report`, `export` and `--init`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import digits
import numpy as np
import pytest
import torch
from digits import complaint, output, train
from torch.testing import assert_close

from capsroute.cli import main
from capsroute.data import sources
from capsroute.training import evaluation, load_run

Image = pytest.importorskip("PIL.Image")
pytestmark = pytest.mark.usefixtures("in_a_folder_with_colours")
BLUE, COLOURED = "$blå [bold]$", "--data set --model cnn --epochs 12 --out run"


def test_colour_run_predicts_and_evaluates_by_name(capsys):
    assert train(COLOURED) == 0
    Image.new("RGB", (900, 500), (0, 0, 190)).save("large.jpg")
    Image.new("RGBA", (3, 3), (210, 0, 0, 255)).convert("P").save("small.png")
    found = output(capsys, "predict run large.jpg small.png")
    assert [item["label"] for item in found] == [BLUE, "10"]
    assert main(["predict", "run", "large.jpg"]) == 0
    assert BLUE in capsys.readouterr().out
    shutil.copytree("set", "fewer", ignore=shutil.ignore_patterns("2", "train"))
    for data in ("fewer", "fewer/test"):
        found = output(capsys, f"evaluate run --data {data}")
        assert (found["images"], found["per_class"]) == (4, {"2": None, "10": 1, BLUE: 1})
    assert "gone.png: No such file" in complaint(capsys, main(["predict", "run", "gone.png"]))


def test_predict_walks_folders_and_goes_on_after_a_bad_picture(capsys):
    assert train(COLOURED) == 0
    os.truncate("set/test/10/a.png", 40)
    Path("empty").mkdir()
    capsys.readouterr()
    assert main(["predict", "run", "set/test", "empty", "--json"]) == 2
    out, err = capsys.readouterr()
    found = json.loads(out)
    assert [item.get("label") for item in found] == [BLUE, BLUE, None, "10", "2", "2", None]
    assert [set(found[k]) for k in (2, 6)] == [{"image", "error"}] * 2
    assert err.splitlines()[1:] == [f"capsroute: {found[k]['error']}" for k in (2, 6)]
    assert "notes.txt" in err.splitlines()[0]


@pytest.mark.parametrize(
    "command", ["evaluate run", "predict run set/test/2", "report run", "info"]
)
def test_json_comes_alone(capsys, command):
    os.remove("set/test/notes.txt")
    assert train(COLOURED) == 0
    capsys.readouterr()
    assert main([*command.split(), "--json"]) == 0
    out, err = capsys.readouterr()
    assert (bool(json.loads(out)), err) == (True, "")


def test_odd_names_stay_text(capfd):
    odd = os.fsdecode(b"\x1b[31mred\xff")
    for split in ("train", "test"):
        os.rename(f"set/{split}/10", f"set/{split}/{odd}")
    assert train(COLOURED) == 0
    for command in ("evaluate run", "report run", "predict run set/test"):
        assert main(command.split()) == 0
    assert main(["predict", "run", odd]) == 2
    out, err = capfd.readouterr()
    assert "\x1b" not in out + err
    assert all(r"\x1b[31mred\udcff" in text for text in (out, err))
    assert odd in load_run("run").classes


def test_labels_follow_one_rule(capsys):
    arrays = digits.arrays(60)
    digits.save(
        "named.npz",
        **arrays | {key: (arrays[key] + 1).astype(str) for key in ("y_train", "y_test")},
    )
    assert train("--data named.npz --model cnn --out run") == 0
    capsys.readouterr()
    digits.save(**arrays | {"y_test": np.arange(13) % 10})
    assert "has the class 0, which is not one of the run's" in complaint(
        capsys, main(["evaluate", "run", "--data", "digits.npz"])
    )
    digits.save(**arrays | {"y_test": arrays["y_test"] + 1})
    assert output(capsys, "evaluate run --data digits.npz") == output(capsys, "evaluate run")


def test_a_test_set_needs_no_training_set(capsys):
    assert train("--out run --model cnn") == 0
    digits.save("alone.npz", x_train=None, y_train=None)
    assert output(capsys, "evaluate run --data alone.npz") == output(capsys, "evaluate run")


def test_a_run_is_never_tested_on_its_own_training_images(capsys):
    assert train("--data set/train --model cnn --out run") == 0
    shutil.copytree("set/train", "copy")
    for options in ("", "--data copy"):
        assert output(capsys, f"evaluate run {options}")["images"] == 3
    shutil.copy("copy/2/a.png", "set/train/2/c.png")
    assert "has changed since the run began" in complaint(capsys, main(["evaluate", "run"]))


def test_evaluate_and_report_agree_with_the_model(capsys):
    assert train("--out caps") == train("--out cnn --model cnn --validation 2") == 0
    found = output(capsys, "evaluate caps --rotations --device cpu")
    images, labels = sources.load("digits.npz").test
    right = load_run("caps").model(images / 255).lengths.argmax(1) == labels
    assert found["accuracy"] == found["by_angle"]["0"] == right.sum().item() / 13
    for label in labels.tolist():
        assert found["per_class"][str(label)] == right[labels == label].double().mean().item()
    assert list(found["by_angle"]) == list(map(str, evaluation.ANGLES))
    report = output(capsys, "report caps cnn --device cpu")
    assert report["by_angle"]["caps"] == found["by_angle"]
    names = "learning rotations confusion-1 reconstructions-1 dimensions-1 couplings-1 confusion-2"
    assert report["figures"] == [f"caps/figures/{name}.png" for name in names.split()]
    for path in report["figures"]:
        with Image.open(path) as figure:
            assert np.asarray(figure.convert("L")).std() > 10


def test_the_confusion_of_very_many_classes_shows_the_worst():
    from capsroute.training import figures

    labels = torch.arange(200_000)
    predicted = labels.clone()
    predicted[77_777] = 123_456
    (axes,) = figures.confusion_matrix(predicted, labels, list(map(str, range(200_000)))).axes
    assert [tick.get_text() for tick in axes.get_xticklabels()][-2:] == ["77777", "123456"]
    assert axes.images[0].get_array()[18].tolist() == [0] * 19 + [1]


RUN_EXPORT = """
import json, sys, torch
sys.modules["capsroute"] = None
images = torch.load("images.pt")
if sys.argv[1].endswith(".onnx"):
    import onnxruntime
    session = onnxruntime.InferenceSession(sys.argv[1])
    metadata = session.get_modelmeta().custom_metadata_map
    model = lambda x: session.run(["lengths"], {"images": x.numpy()})[0]
else:
    model = torch.export.load(sys.argv[1], extra_files=(metadata := {"classes": ""})).module()
lengths = [model(x).tolist() for x in (images, images[:1])]
print(json.dumps([json.loads(metadata["classes"]), *lengths]))
"""


@pytest.mark.parametrize("file", ["model.onnx", "model.pt2"])
@pytest.mark.parametrize("model", ["capsnet", "cnn"])
def test_an_export_runs_without_capsroute(model, file, capfd):
    pytest.importorskip("onnxruntime")
    assert train(f"--data set --model {model} --dropout 0.5 --epochs 4 --out run") == 0
    capfd.readouterr()
    assert main(["export", "run", file]) == 0
    assert capfd.readouterr().err == ""
    run = load_run("run")
    torch.save(images := torch.rand(5, 3, 17, 19), "images.pt")
    classes, *lengths = json.loads(
        subprocess.check_output([sys.executable, "-c", RUN_EXPORT, file])
    )
    assert classes == run.classes
    expected = run.model(images).lengths
    assert_close([torch.tensor(y) for y in lengths], [expected, expected[:1]], rtol=1e-4, atol=1e-7)
    needed = sum(x.nbytes for name, x in run.model.named_parameters() if "decoder" not in name)
    assert os.path.getsize(file) < needed + 500_000
    assert (
        os.path.dirname(evaluation.__file__).removesuffix("training").encode()
        not in Path(file).read_bytes()
    )


def test_an_export_that_cannot_be_made_says_why(capsys, monkeypatch):
    assert train("--model cnn --out run") == 0
    capsys.readouterr()
    assert "must end in .onnx or .pt2" in complaint(capsys, main(["export", "run", "model.pt"]))
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "pip install onnx onnxscript" in complaint(capsys, main(["export", "run", "m.onnx"]))


def test_init_starts_as_the_other_run_ended():
    assert train("--model cnn --out first") == 0
    digits.save("dim.npz", **{key: x // 2 for key, x in digits.arrays().items() if "x" in key})
    assert train("--data dim.npz --init first --lr 1e-12 --seed 1 --out second") == 0
    images = torch.rand(3, 1, 17, 17)
    assert_close(*(load_run(run).model(images) for run in ("first", "second")))


def test_init_for_other_classes_keeps_what_fits_and_names_the_rest(capsys):
    assert train("--out first") == 0
    capsys.readouterr()
    assert train("--data set --init first --lr 1e-12 --seed 1 --out second") == 0
    assert (
        "no tensors that fit class_capsules.weight, decoder.layers.0.weight,"
        in capsys.readouterr().err
    )
    first, second = (load_run(run).model for run in ("first", "second"))
    assert (second.image_shape, second.class_capsules.weight.shape[1]) == ((1, 17, 17), 3)
    assert_close(first.primary.state_dict(), second.primary.state_dict())
    for option in ("--model cnn", "--image-size 20"):
        assert f"leave out {option.split()[0]}" in complaint(
            capsys, train(f"--init first {option}")
        )
