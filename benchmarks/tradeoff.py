"""The README's chart: the accuracy topic's scores against the packed topic's times."""

from __future__ import annotations

import csv
from pathlib import Path

from matplotlib.figure import Figure

WIDTHS = ("W8A8", "W4A6", "W4A4")
PEER_FILE = "ONNX Runtime int8"
"""Both runtimes run that file."""
PEERS = {PEER_FILE: "s", "OpenVINO int8": "^"}
SCORES = {"ResNet-18": "the same class as float, %", "LapSRN": "dB lost"}


def draw(folder: Path) -> None:
    """From the folder's results, if those have both topics."""
    path = folder / "benchmarks.csv"
    rows = csv.DictReader(path.read_text().splitlines() if path.exists() else [])
    medians = {(row["case"], row["contender"]): float(row["median"]) for row in rows}
    cases = [case for model, score in SCORES.items() for case in (model, f"{model}: {score}")]
    if any((case, PEER_FILE) not in medians for case in cases):
        return
    figure = Figure(figsize=(8, 3), layout="constrained")
    for axes, (model, score) in zip(figure.subplots(1, len(SCORES)), SCORES.items()):
        rates = {who: 1 / medians[model, who] for who in (*WIDTHS, *PEERS)}
        scores = {who: medians[f"{model}: {score}", who] for who in (*WIDTHS, PEER_FILE)}
        axes.plot(*zip(*((rates[w], scores[w]) for w in WIDTHS)), "o", label="mxops, packed")
        for width in WIDTHS:
            place = rates[width], scores[width]
            axes.annotate(width, place, (5, 3), textcoords="offset points")
        for peer, marker in PEERS.items():
            axes.plot(rates[peer], scores[PEER_FILE], marker, color="0.4", label=peer)
        axes.set(title=model, xlabel="Images per second", ylabel=score)
        axes.set_xlim(0, 1.25 * max(rates.values()))
        axes.margins(y=0.15)
        axes.yaxis.set_inverted("lost" in score)
    figure.axes[0].legend(frameon=False, loc="lower left")
    figure.savefig(folder / "tradeoff.png")
