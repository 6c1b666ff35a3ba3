#!/usr/bin/env python3
"""Draws docs/latency.svg from the first table under "On the CPU" in docs/performance.md. Needs matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parent.parent / "docs"
# A peer's bar is its faster format.
BARS = [
    ("mkml q4", [1], "#1f5f8b"),
    ("mkml s0", [2], "#5fa3d0"),
    ("OpenVINO GenAI", [3, 4], "#6b7079"),
]


def main() -> None:
    section = (DOCS / "performance.md").read_text().split("## On the CPU")[1]
    table = next(block for block in section.split("\n\n") if block.startswith("|"))
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "mkml", "font.size": 9})
    figure, panels = plt.subplots(2, 2, figsize=(7.5, 2.8), sharey=True, layout="constrained")
    names = [name for name, _, _ in BARS]
    for row, panel in zip(rows, panels.flat, strict=True):
        seconds = [min(float(row[column]) for column in columns) for _, columns, _ in BARS]
        panel.bar_label(panel.barh(names, seconds, color=[colour for _, _, colour in BARS]), fmt="%.1f", padding=3)
        panel.set_title(f"SmolLM2-{row[0]}", loc="left", fontsize=9)
        panel.set_xticks([])
        panel.margins(x=0.12)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0, 0].invert_yaxis()
    figure.supxlabel("Seconds on two Zen 5 cores (lower is better)", fontsize=9)
    figure.savefig(DOCS / "latency.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
