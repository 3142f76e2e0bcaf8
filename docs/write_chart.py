"""Draws speed.svg from the first table of benchmarks.md. It needs matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

PAGE = Path(__file__).with_name("benchmarks.md")
BASELINE_COLORS = {"Paddle's best mode": "#2b6cb0", "ONNX Runtime": "#dd6b20"}


def read_first_table() -> list[dict[str, str]]:
    table = next(part for part in PAGE.read_text(encoding="utf-8").split("\n\n") if part[0] == "|")
    header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def main() -> None:
    rows = [row for row in read_first_table() if row["sot"]]
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for index, (baseline, color) in enumerate(BASELINE_COLORS.items()):
        speed_ups = np.array(
            [float(row[f"Against {baseline}"].rstrip("x") or "nan") for row in rows]
        )
        positions = np.arange(len(rows)) + 0.4 * index - 0.2
        bars = axes.barh(
            positions, speed_ups - 1, 0.4, left=1, color=color, label=f"against {baseline}"
        )
        axes.bar_label(bars, [f" {speed_up:g}x" for speed_up in speed_ups], fontsize=8)
    axes.set_yticks(range(len(rows)), [row["Workload"] for row in rows])
    axes.set(xscale="log", xlim=(0.6, 120), xlabel="Speed-up of sot in inference, on one core")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    plt.rcParams["svg.fonttype"] = "none"
    figure.savefig(PAGE.with_name("speed.svg"), metadata={"Date": None})


if __name__ == "__main__":
    main()
