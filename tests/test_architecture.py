"""Imports run one way, as docs/architecture.md says."""

import re

from harness import ROOT

LEVELS = [
    {"errors"},
    {"files", "ops"},
    {"layers", "check", "machine", "bench"},
    {"data", "models"},
    {"training"},
    {"cli"},
]


def test_no_part_imports_from_its_own_level_or_above():
    level = {part: k for k, parts in enumerate(LEVELS) for part in parts}
    imports = set()
    for path in (ROOT / "capsroute").rglob("*.py"):
        parts = path.relative_to(ROOT / "capsroute").with_suffix("").parts
        from_the_top = rf"from \.{{{len(parts)}}}(?: import )?([a-z]+)"
        if parts[0] in level:
            imports |= {(parts[0], other) for other in re.findall(from_the_top, path.read_text())}
    assert ("cli", "training") in imports
    assert [(part, other) for part, other in imports if level[other] >= level[part]] == []
