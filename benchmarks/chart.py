"""Draws the files that `benchmarks.race --save` wrote.

python -m benchmarks.chart PICTURE FILE...
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def draw(axes, race):
    names = sorted(race["deaths"], key=race["deaths"].get, reverse=True)
    times = [race["deaths"][name] for name in names]
    colours = ["#c2410c" if name.startswith("killswitch") else "#94a3b8" for name in names]
    axes.bar_label(axes.barh(names, times, color=colours), [f"{time:.3f} s" for time in times], padding=3)
    axes.set(
        title=f"{race['servers']} servers", xlim=(0, max(times) * 1.2), xlabel="seconds to the last death"
    )
    axes.spines[["top", "right"]].set_visible(False)


def main(picture, *files):
    figure = Figure(figsize=(5 * len(files), 3), layout="constrained")
    for axes, file in zip(figure.subplots(1, len(files), squeeze=False)[0], files, strict=True):
        draw(axes, json.loads(Path(file).read_text()))
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
