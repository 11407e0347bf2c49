"""Draw docs/speed.png from the result files: python -m benchmarks.chart"""

import math
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from capsroute.bench.report import PASS_TITLES

from . import results_file
from .ratios import speedup
from .tables import figures_of
from .workloads import SUITES

COLOURS = {"forward": "#2a6fbb", "backward": "#e08a1e"}
COLUMNS = 2


def draw(axes: Axes, content: dict[str, Any]) -> None:
    measured = figures_of(content)
    results = {n.partition(":")[0]: measured[n] for n in SUITES["shapes"] if n in measured}
    for shift, (which, title) in zip((-0.2, 0.2), PASS_TITLES.items(), strict=True):
        places = [row + shift for row in range(len(results))]
        ratios = [speedup(result[which]) for result in results.values()]
        bars = axes.barh(places, ratios, 0.38, color=COLOURS[which], label=title)
        axes.bar_label(bars, fmt="%.1f×", padding=3, fontsize=8)
    names = [f"{name}\n{result['shape']}" for name, result in results.items()]
    axes.set_yticks(range(len(results)), names, fontsize=8)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(content["hardware"], fontsize=10)
    axes.set_xlabel("Speed-up over the fastest plain PyTorch, compiled or eager")


def main() -> None:
    contents = list(results_file.timed().values())
    rows = math.ceil(len(contents) / COLUMNS)
    figure = Figure((6.5 * COLUMNS, 4.3 * rows), dpi=110, layout="constrained")
    for place, content in enumerate(contents, 1):
        draw(axes := figure.add_subplot(rows, COLUMNS, place), content)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    figure.savefig(results_file.ROOT / "docs" / "speed.png")


if __name__ == "__main__":
    main()
