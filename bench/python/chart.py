"""Draws docs/performance.svg, and rewrites the table in docs/performance.md, from bench/figures.json."""

import argparse
import json
import math
import sys
from dataclasses import dataclass
from html import escape
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
TABLE_START, TABLE_END = "<!-- cargo xtask bench chart -->", "<!-- end of the table -->"

# Each figure's key, title and unit.
FIGURES = [
    ("start_to_first_pod_s", "Start to first pod", "s"),
    ("idle_mib", "Idle memory", "MiB"),
    ("idle_cpu_percent", "Idle CPU", "%"),
    ("reaction_p50_ms", "Deployment to pod on a node, p50", "ms"),
    ("reaction_p95_ms", "Deployment to pod on a node, p95", "ms"),
    ("burst_s", "5,000 pods created and placed, time", "s"),
    ("burst_cpu_s", "5,000 pods created and placed, CPU", "s"),
    ("loaded_mib", "Memory with those pods", "MiB"),
    ("list_pods_ms", "Listing them", "ms"),
    ("cascade_delete_s", "Deleting them by cascade, time", "s"),
    ("cascade_delete_cpu_s", "Deleting them by cascade, CPU", "s"),
    ("crash_restart_s", "Working again after every daemon is killed", "s"),
    ("leader_failover_s", "Leader failover", "s"),
    ("writes_cpu_s", "CPU for 8,000 writes", "s"),
    ("fanout_cpu_s", "CPU for 60,000 watch deliveries", "s"),
]

WIDTH, TOP, ROW_HEIGHT, PLOT_LEFT, PLOT_RIGHT = 860, 58, 27, 320, 780
# The chart brings its own background, since an image cannot tell the colour of the page around it.
STYLE = """
  text { font: 13px system-ui, sans-serif; fill: #1f2328; }
  .strong { font-weight: bold; }
  .faint { fill: #59636e; }
  .paper { fill: #ffffff; stroke: #d1d9e0; }
  .grid { stroke: #d1d9e0; }
  .bar { fill: #54aeff; }
"""


@dataclass
class Row:
    title: str
    unit: str
    theirs: float
    ours: float

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    args = parser.parse_args()
    source, page = REPOSITORY / "bench/figures.json", REPOSITORY / "docs/performance.md"
    figures = json.loads(source.read_text())
    theirs, ours = figures["kubernetes"], figures["flyball"]
    if missing := [key for key, *_ in FIGURES if not (theirs.get(key) and ours.get(key))]:
        sys.exit(f"{source} needs figures of both sides, and lacks {', '.join(missing)}")
    rows = [Row(title, unit, theirs[key], ours[key]) for key, title, unit in FIGURES]

    before, _, rest = page.read_text().partition(TABLE_START)
    _, found, after = rest.partition(TABLE_END)
    if not found:
        sys.exit(f"{page} lacks the lines {TABLE_START} and {TABLE_END}")
    drawn = {
        page: f"{before}{TABLE_START}\n\n{table(rows)}\n\n{TABLE_END}{after}",
        page.with_suffix(".svg"): chart(rows),
    }
    for file, contents in drawn.items():
        if not args.check:
            file.write_text(contents)
        elif file.read_text() != contents:
            sys.exit(f"{file} does not show the figures of {source}")


def table(rows: list[Row]) -> str:
    lines = ["| Figure | Kubernetes | Flyball | Ratio |", "|---|--:|--:|--:|"]
    for row in rows:
        amounts = " | ".join(amount(figure, row.unit) for figure in (row.theirs, row.ours))
        lines.append(f"| {row.title} | {amounts} | {times(row.ratio)} |")
    return "\n".join(lines)


def chart(rows: list[Row]) -> str:
    """Bars from 1×, on a logarithmic axis."""
    axis_end = max(row.ratio for row in rows) * 1.1
    bottom = TOP + ROW_HEIGHT * len(rows)

    def x(ratio: float) -> float:
        return round(PLOT_LEFT + (PLOT_RIGHT - PLOT_LEFT) * math.log(max(ratio, 1), axis_end), 1)

    parts = [
        f'<rect class="paper" x="0.5" y="0.5" width="{WIDTH - 1}" height="{bottom + 39}" rx="8"/>',
        text(20, 30, "How many times lighter or faster Flyball is than Kubernetes 1.34", "strong"),
        text(WIDTH - 20, 30, "The scale is logarithmic", "faint", "end"),
    ]
    ticks = [step * 10**power for power in range(math.ceil(math.log10(axis_end))) for step in (1, 3)]
    for tick in (tick for tick in ticks if tick <= axis_end):
        parts.append(f'<path class="grid" d="M{x(tick)} {TOP - 6}V{bottom + 4}"/>')
        parts.append(text(x(tick), bottom + 22, f"{tick:,}×", "faint", "middle"))
    for index, row in enumerate(rows):
        y = TOP + ROW_HEIGHT * index + ROW_HEIGHT // 2
        parts += [
            text(PLOT_LEFT - 12, y + 4, row.title, anchor="end"),
            bar(PLOT_LEFT, x(row.ratio), y),
            text(WIDTH - 20, y + 4, times(row.ratio), "strong", "end"),
        ]
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {bottom + 40}">'
    return "\n".join([svg, f"<style>{STYLE}</style>", *parts, "</svg>\n"])


def bar(left: float, right: float, y: int) -> str:
    return f'<rect class="bar" x="{left}" y="{y - 7}" width="{right - left:.1f}" height="14" rx="2"/>'


def text(x: float, y: int, words: str, style: str = "plain", anchor: str = "start") -> str:
    return f'<text class="{style}" x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def amount(figure: float, unit: str) -> str:
    if unit == "s" and figure < 1:
        return amount(figure * 1000, "ms")
    decimals = max(0, 2 - math.floor(math.log10(figure)))
    return f"{figure:,.{decimals}f}" + (unit if unit == "%" else f" {unit}")


def times(ratio: float) -> str:
    """Rounded down, so that no ratio is overstated."""
    return f"{math.floor(ratio):,}×" if ratio >= 100 else f"{math.floor(ratio * 10) / 10}×"


if __name__ == "__main__":
    main()
