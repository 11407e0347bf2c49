"""Our calls, layers and models under torch.export, torch.fx, ONNX and the FLOP counter."""

import io
import pickle
import subprocess
import sys

import pytest
import torch
from harness import operators_run
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import capsroute
from capsroute import CapsNet, CapsuleLinear, Decoder, MarginLoss, PrimaryCaps, dynamic_routing
from capsroute.models import MODELS

pytestmark = pytest.mark.usefixtures("seeded")

WITHOUT_CAPSROUTE = """
import sys, torch
sys.modules["capsroute"] = None
images, expected = torch.load("case.pt")
torch.testing.assert_close(torch.export.load("model.pt2").module()(images), expected)
"""


@pytest.mark.parametrize(
    ("name", "strict"), [("capsnet", False), ("capsnet", True), ("cnn", False)]
)
def test_a_saved_export_runs_without_capsroute(name, strict, tmp_path):
    model, images = MODELS[name]((1, 20, 20)).eval(), torch.rand(17, 1, 20, 20)
    batch = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (images[:3],), dynamic_shapes=batch, strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((images, tuple(model(images))), tmp_path / "case.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_CAPSROUTE], cwd=tmp_path, check=True)


class Lengths(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return self.model(images).lengths


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_an_export_keeps_the_names_of_the_results(name, strict):
    model, images = MODELS[name]((1, 18, 18)).eval(), torch.rand(2, 1, 18, 18)
    expected = model(images).lengths
    wrapped = torch.export.export(Lengths(model), (images,), strict=strict)
    assert_close(wrapped.module()(images), expected)
    alone = torch.export.export(model, (images,), strict=strict)
    assert_close(alone.module()(images).lengths, expected)


def test_a_symbolic_trace_can_be_exported_and_saved(tmp_path):
    model, images = CapsNet((1, 18, 18)), torch.rand(2, 1, 18, 18)
    inputs = images, torch.tensor([1, 2])
    program = torch.export.export(torch.fx.symbolic_trace(model), inputs)
    torch.export.save(program, tmp_path / "model.pt2")
    assert_close(torch.export.load(tmp_path / "model.pt2").module()(*inputs), (*model(*inputs),))


class Interests(nn.Module):
    """Each public call, reached as a recommender's code would reach it."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(1, 3, 4, 4))
        self.layer = CapsuleLinear(3, 4, 2, 4, bias=True)
        rule = dict(agreement="cosine", scale=2.0, accumulate=False, squash=False)
        self.ruled = CapsuleLinear(3, 4, 2, 4, **rule)

    def forward(self, history, mask, logits):
        x = capsroute.squash(history)
        v = dynamic_routing(x[:, :, None], outputs=3, logits=logits, mask=mask)
        w, c = capsroute.capsule_linear(x, self.weight, 2, mask=mask, return_couplings=True)
        y = self.layer(v + w, logits=c[:, :3, :2])
        return self.ruled(w, query=y)


def interests():
    return Interests(), (torch.randn(2, 5, 4), torch.rand(2, 5) < 0.7, torch.randn(2, 5, 3))


MODULES = {
    "calls": interests,
    "PrimaryCaps": lambda: (PrimaryCaps(16, 2, 8), (torch.randn(2, 16, 11, 11),)),
    "CapsuleLinear": lambda: (nn.Sequential(CapsuleLinear(5, 4, 3, 2)), (torch.randn(2, 5, 4),)),
    "Decoder": lambda: (Decoder(), (torch.rand(2, 10, 16), torch.tensor([1, 2]))),
    "MarginLoss": lambda: (MarginLoss(), (torch.rand(2, 10, 16), torch.tensor([1, 2]))),
    "CapsNet": lambda: (CapsNet((1, 18, 19)), (torch.rand(2, 1, 18, 19), torch.tensor([1, 2]))),
}
every_module = pytest.mark.parametrize("name", MODULES)


@every_module
def test_a_symbolic_trace_keeps_the_kernels_and_can_be_pickled(name):
    module, inputs = MODULES[name]()
    traced = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(module)))
    with operators_run() as counts:
        results = traced(*inputs)
    with operators_run() as expected_counts:
        expected = module(*inputs)
    assert_close(results, expected, rtol=0, atol=0)
    assert counts == expected_counts


def test_a_symbolic_trace_of_a_layer_alone_takes_its_keywords():
    layer, x, mask = CapsuleLinear(5, 4, 3, 2), torch.randn(2, 5, 4), torch.rand(2, 5) < 0.7
    traced = torch.fx.symbolic_trace(layer)
    assert torch.equal(traced(x), layer(x))
    assert torch.equal(traced(x, mask=mask), layer(x, mask=mask))


@every_module
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_the_older_onnx_exporter(name):
    onnxruntime = pytest.importorskip("onnxruntime")
    module, inputs = MODULES[name]()
    file = io.BytesIO()
    torch.onnx.export(module.eval(), inputs, file, dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue())
    given = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
    expected = module(*inputs)
    expected = list(expected) if isinstance(expected, tuple) else [expected]
    assert_close([torch.from_numpy(y) for y in session.run(None, given)], expected)


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("learning", [False, True])
def test_flops_are_those_of_the_plain_model(batch, learning):
    convolutions = 20 * 20 * 256 * 81 + 6 * 6 * 256 * 256 * 81
    votes, decoder = 1152 * 10 * 16 * 8, 160 * 512 + 512 * 1024 + 1024 * 784
    model = CapsNet()
    with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(learning):
        model(torch.rand(batch, 1, 28, 28))
    assert counter.get_total_flops() / batch == 2 * (convolutions + votes + decoder)
