"""The examples in the README and the API pages run, and their assertions hold."""

import re

import pytest
import torch
from harness import ROOT


@pytest.mark.parametrize(
    "page", ["README.md", "docs/api.md", "docs/moving-over.md", "docs/model.md", "docs/maps.md"]
)
def test_examples(page):
    path = ROOT / page
    examples = re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    torch.manual_seed(0)
    exec(compile("\n".join(examples), page, "exec"), {})


def test_links_and_paths_lead_somewhere():
    broken = []
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = page.read_text(encoding="utf-8")
        paths = re.findall(r"`((?:capsroute|csrc|tests|benchmarks)/[\w/.]*)`", text)
        broken += [path for path in paths if not (ROOT / path).exists()]
        for path, anchor in re.findall(r"\]\(([\w/.-]*)(?:#([\w-]+))?\)", text):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
