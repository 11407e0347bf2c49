"""A run's model as one file that runs without capsroute."""

import io
import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from .. import files
from ..errors import UserError, extra
from ..models import Classifier
from .runs import Run


class _Lengths(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model.classify(images)


def _program(model: Classifier) -> torch.export.ExportedProgram:
    # Export stores every parameter, used or not.
    model.decoder = nn.Identity()
    example, batch = torch.zeros(2, *model.image_shape), torch.export.Dim("batch")
    program = torch.export.export(_Lengths(model).eval(), (example,), dynamic_shapes=({0: batch},))
    # They hold this machine's paths.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    return program


def _as_pt2(model: Classifier, classes: str) -> bytes:
    torch.export.save(_program(model), content := io.BytesIO(), extra_files={"classes": classes})
    return content.getvalue()


def _as_onnx(model: Classifier, classes: str) -> bytes:
    extra("onnxscript", "onnx", "a .onnx file")
    # It reports on torchvision's absence, and on its own deprecated parts.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            _program(model),
            input_names=["images"],
            output_names=["lengths"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props["classes"] = classes
    return program.model_proto.SerializeToString()


def export(run: Run, path: Path) -> None:
    """This uses up the run's model."""
    if not (convert := {".onnx": _as_onnx, ".pt2": _as_pt2}.get(path.suffix.lower())):
        raise UserError(f"{path} must end in .onnx or .pt2")
    if (
        convert is _as_onnx
        and sum(x.nbytes for n, x in run.model.named_parameters() if "decoder" not in n) > 2e9
    ):
        raise UserError("a .onnx file holds at most 2 GB, which this model passes; export a .pt2")
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_whole(path, convert(run.model, json.dumps(run.classes)))
