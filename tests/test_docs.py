"""The examples in the README and the API pages run, and their assertions hold."""

import re

import pytest
import torch
from harness import ROOT


@pytest.mark.parametrize(
    "page", ["README.md", "docs/api.md", "docs/moving-over.md", "docs/model.md"]
)
def test_examples(page):
    path = ROOT / page
    examples = re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    torch.manual_seed(0)
    exec(compile("\n".join(examples), page, "exec"), {})
