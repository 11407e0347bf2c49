"""Write the tables of docs/performance.md from the result files: python -m benchmarks.tables"""

from collections.abc import Callable
from typing import Any

from capsroute.bench.contenders import PASSES
from capsroute.bench.report import duration, memory, waited

from . import capsnet, gpu_parts, large_layer, results_file
from .ratios import Race, finalists, speedup
from .results_file import AMP, DEFAULT_ALLOCATOR
from .workloads import SUITES, VARIANTS

PAGE = results_file.ROOT / "docs" / "performance.md"
START = "<!-- python -m benchmarks.tables writes from here... -->\n"
END = "<!-- ...to here. -->\n"

# The title of a row, its entry, and its pass if the entry has two.
HEADLINES = (
    ("Routing on MNIST's shape, forward", "mnist:plain", "forward"),
    ("The same, with backward", "mnist:plain", "backward"),
    ("`capsule_linear` on MNIST's shape, with backward", "mnist:layer", "backward"),
    ("A CapsNet training step, batch 128", "training", None),
    ("The same, with `--amp`", f"training{AMP}", None),
)

_VARIED = [*SUITES["options"], *SUITES["layouts"]]

Row = dict[str, str]
Figures = dict[str, Any]  # of each entry in a file, by its name


def table(rows: list[Row]) -> str:
    """A table with a column for each key."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    rule = ["---", *["---:"] * (len(columns) - 1)]
    cells = [columns, rule, *([row.get(column, "") for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def figures_of(content: dict[str, Any]) -> Figures:
    return {name: entry["figures"] for name, entry in content["entries"].items()}


def _ratio(race: Race, graphs: bool = True) -> str:
    return f"{speedup(race, graphs):.2f}×"


def _both(passes: dict[str, Race], show: Callable[[Race], str]) -> str:
    return " / ".join(show(passes[which]) for which in PASSES)


def headline_rows(contents: list[dict[str, Any]]) -> list[Row]:
    rows = []
    for title, name, which in HEADLINES:
        for suffix, shown in (("", title), (DEFAULT_ALLOCATOR, "… with the default allocator")):
            row = {}
            for content in contents:
                if figures := figures_of(content).get(name + suffix):
                    race = figures[which] if which else figures
                    ratio = f"{speedup(race):.1f}×" if suffix else f"**{speedup(race):.1f}×**"
                    row[content["hardware"]] = f"{duration(waited(finalists(race)[0]))}, {ratio}"
            if row:
                rows.append({"Work": shown, **row})
    return rows


def workload_row(name: str, passes: dict[str, Race]) -> Row:
    def each(column: str, show: Callable[[Any], str], graphs: bool = True) -> Row:
        """A column for our call, and one for the fastest plain PyTorch."""
        return {
            column.format(side): _both(passes, lambda race, k=k: show(finalists(race, graphs)[k]))
            for k, side in enumerate(("capsroute", "Plain"))
        }

    row = {"Shape": name.partition(":")[0], **each("{}", lambda f: duration(waited(f)))}
    row["Speed-up"] = f"**{_both(passes, _ratio)}**"
    if "ours/graph" in passes["forward"]:
        row["Without graphs"] = _both(passes, lambda race: _ratio(race, graphs=False))
        row["On the GPU alone"] = _both(passes, lambda race: duration(race["ours"]["median"]))
    row["One read"] = duration(passes["forward"]["read"]["median"])
    sides = finalists(passes["backward"], graphs=False)
    row["Peak memory, ours and plain"] = ", ".join(memory(f["peak_bytes"]) for f in sides)
    return row


def option_rows(figures: Figures) -> list[Row]:
    rows = {variant: {"Variant": variant} for variant in VARIANTS}
    for name in _VARIED:
        if name in figures:
            shape, _, variant = name.partition(":")
            rows[variant][shape] = _both(figures[name], _ratio)
    return [row for row in rows.values() if len(row) > 1]


def model_rows(figures: Figures) -> list[Row]:
    cases = [
        ("Training step", "training", "ours"),
        ("… as one CUDA graph", "training", "ours/graph"),
        ("… in a graph, with the established methods", "training", capsnet.ESTABLISHED),
        ("… in a graph, with `--amp`", f"training{AMP}", "ours/graph"),
        ("… compiled", "training", "ours+compile"),
        ("… compiled, with only our routing layer", "training", capsnet.ROUTING_ONLY),
        ("… compiled, with only our convolutions", "training", capsnet.CONVOLUTIONS_ONLY),
        *((f"Inference, batch {B}", f"inference:{B}", "ours") for B in capsnet.INFERENCE_BATCHES),
        ("A `ConvCapsNet` training step", "convcaps", "ours"),
    ]
    rows = []
    for title, name, contender in cases:
        if contender in figures.get(name, {}):
            ours, plain = waited(figures[name][contender]), waited(finalists(figures[name])[1])
            times = {"capsroute": duration(ours), "Plain": duration(plain)}
            rows.append({"CapsNet": title, **times, "Speed-up": f"**{plain / ours:.2f}×**"})
            direct = {rival: f for rival, f in figures[name].items() if "spectral" not in rival}
            if direct != figures[name]:
                rows[-1]["Over plain with `conv2d`"] = f"{waited(finalists(direct)[1]) / ours:.2f}×"
    return rows


def in_both_precisions(
    figures: Figures, entry: str, heading: str, most: int | None = None
) -> list[Row]:
    """The first `most` times of an entry and of its twin under autocast."""
    rows: dict[str, Row] = {}
    for column, ending in (("float32", ""), ("`--amp`", AMP)):
        for name, found in list(figures.get(entry + ending, {}).items())[:most]:
            rows.setdefault(name, {heading: f"`{name}`"})[column] = duration(waited(found))
    return list(rows.values())


def _large_layer(figures: Figures) -> list[str]:
    if not (layer := figures.get("large-layer")):
        return []
    return [
        f"A layer of {list(large_layer.SHAPE)} with E = {large_layer.E}, whose votes would take"
        f" {memory(layer['votes_bytes'])}, runs forward and backward in"
        f" {duration(layer['seconds'])}. Beyond its inputs and gradients it has"
        f" {memory(layer['extra_bytes'])} resident."
    ]


def section(name: str, content: dict[str, Any]) -> list[str]:
    figures = figures_of(content)

    def part(title: str, rows: list[Row], entries: list[str]) -> list[str]:
        """A table, above the origin of its own entries."""
        found = (content["entries"][entry] for entry in entries if entry in figures)
        origins = {"commit `{commit}` with torch {torch}, {date}".format(**e): None for e in found}
        return [f"### {title}", table(rows), f"Measured at {'; '.join(origins)}."] if rows else []

    def workloads(title: str, names: list[str]) -> list[str]:
        return part(title, [workload_row(n, figures[n]) for n in names if n in figures], names)

    profile = f"profile:{gpu_parts.PROFILED[0]}"
    models = ["training", "convcaps", *(f"inference:{size}" for size in capsnet.INFERENCE_BATCHES)]
    return [
        f"## {content['hardware']}",
        f"Every contender's figures are in [{name}](../benchmarks/results/{name}).",
        *workloads("Routing", [*SUITES["shapes"], *SUITES["odd"], *SUITES["small"]]),
        *workloads("The layer", [*SUITES["layers"], *SUITES["more-layers"]]),
        *_large_layer(figures),
        *workloads("Maps", list(SUITES["maps"])),
        *workloads("Squash", list(SUITES["squash"])),
        *part("The model", model_rows(figures), models),
        *part("Each method alone", in_both_precisions(figures, "methods", "Method"), ["methods"]),
        *part(
            "The longest kernels of a step with the new methods",
            in_both_precisions(figures, profile, "Kernel", 12),
            [profile],
        ),
        *part("Speed-up by option, dtype and layout", option_rows(figures), _VARIED),
    ]


def page() -> str:
    """The page with its tables made afresh."""
    contents = results_file.timed()
    blocks = [
        table(headline_rows(list(contents.values()))),
        "![Speed-up over the fastest plain PyTorch, by shape](speed.png)",
        *(block for item in contents.items() for block in section(*item)),
    ]
    before, _, rest = PAGE.read_text().partition(START)
    return (
        before + START + "".join(f"\n{b}\n" for b in blocks) + "\n" + END + rest.partition(END)[2]
    )


if __name__ == "__main__":
    PAGE.write_text(page())
