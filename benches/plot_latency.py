#!/usr/bin/env python3
"""Draws docs/latency.svg from the table under "On the CPU" in docs/performance.md. Needs matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parent.parent / "docs"


def main() -> None:
    section = (DOCS / "performance.md").read_text().split("## On the CPU")[1].split("###")[0]
    rows = [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "mkml", "font.size": 9})
    figure, panel = plt.subplots(figsize=(7.5, 3.6), layout="constrained")
    for column, program, colour in [(1, "mkml", "#1f5f8b"), (2, "llama.cpp", "#8a8f98")]:
        places = [index + 0.4 * (column - 1.5) for index in range(len(rows))]
        bars = panel.barh(places, [float(row[column]) for row in rows], 0.38, color=colour, label=program)
        panel.bar_label(bars, fmt="%.1f", padding=3, color=colour)
    panel.set_yticks(range(len(rows)), [row[0] for row in rows])
    panel.invert_yaxis()
    panel.set_xlabel("Seconds for SmolLM2 on two Xeon cores (lower is better)")
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False, loc="lower right")
    figure.savefig(DOCS / "latency.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
