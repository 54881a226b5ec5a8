"""Draw the README's chart from the result of `models.py --json`: python benchmarks/chart.py times.json speed.svg"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from problems import HEADLINE


def main(source: str, destination: str) -> None:
    times = json.loads(Path(source).read_text())
    onednn, eigen = times.pop("TF oneDNN"), times.pop("TF Eigen")
    times["TensorFlow"] = {case: min(onednn[case], eigen[case]) for case in onednn}
    names = sorted(times, key=lambda name: times[name][f"{HEADLINE[0]}-1"])

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure, panels = plt.subplots(2, len(HEADLINE) // 2, figsize=(11, 4.4), sharey=True, layout="constrained")
    for panel, model in zip(panels.flat, HEADLINE, strict=True):
        colours = ["#0b6bcb" if name == "tvm_bn" else "#b4bcc4" for name in names]
        lengths = np.nan_to_num([1e3 * times[name][f"{model}-1"] for name in names], posinf=0)
        bars = panel.barh(names, lengths, color=colours)
        panel.bar_label(bars, [f"{each:.1f}" if each else "fails" for each in lengths], padding=3)
        panel.set(title=model, xticks=[], xmargin=0.2, frame_on=False)
        panel.tick_params(length=0)
    panels[0, 0].invert_yaxis()
    figure.supxlabel("Milliseconds for one example in float32 (shorter is faster)", fontsize="medium")
    figure.savefig(destination, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
