#!/usr/bin/env python3
"""Draws docs/quality.svg from the table under "Quality" in docs/performance.md. Needs matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parent.parent / "docs"
MODELS = ["SmolLM2-360M", "SmolLM2-1.7B"]


def main() -> None:
    section = (DOCS / "performance.md").read_text().split("## Quality")[1].split("![")[0]
    rows = [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith(("| mkml", "| llama"))]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "mkml", "font.size": 9})
    figure, panels = plt.subplots(1, 2, figsize=(8.5, 3.4), sharey=True, layout="constrained")
    for index, (model, panel) in enumerate(zip(MODELS, panels, strict=True)):
        for program, colour, marker in [("llama.cpp", "#8a8f98", "s"), ("mkml", "#1f5f8b", "o")]:
            own = [row for row in rows if row[0].startswith(program)]
            points = [(float(row[2 + 2 * index].replace(",", "")), float(row[1 + 2 * index])) for row in own]
            panel.scatter(*zip(*points, strict=True), color=colour, marker=marker, label=program)
            for row, point in zip(own, points, strict=True):
                offset = (6, -9) if program == "mkml" else (6, 2)
                panel.annotate(row[0].split()[1].strip(","), point, offset, textcoords="offset points", color=colour)
        panel.set(title=model, xlabel="MB", yscale="log")
        panel.margins(0.13)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("KL divergence (lower is better)")
    panels[1].legend(frameon=False)
    figure.savefig(DOCS / "quality.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
