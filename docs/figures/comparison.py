"""Draw the measured errors of Table 1. Sphinx runs this from its own folder."""

import re
from pathlib import Path

from matplotlib import pyplot

lines = Path("comparison_table_one.txt").read_text("utf-8").splitlines()
rows = [re.split(r"\s{2,}", line) for line in lines[3:-1]]
laws = list(dict.fromkeys(row[0] for row in rows))
colours = {"MR": "#0072B2", "PLS": "#D55E00", "WCQR": "#009E73", "oracle": "0.6"}

figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
for panel, n in zip(panels, ("100", "400"), strict=True):
    for offset, (method, colour) in enumerate(colours.items()):
        errors = [float(row[3].split()[0]) for row in rows if row[1:3] == [n, method]]
        places = [law + (offset - 1.5) / 5 for law in range(len(laws))]
        panel.bar(places, errors, 0.18, color=colour, label=method)
    panel.set(title=f"n = {n}", ylabel="RMSE", xticks=range(len(laws)), xticklabels=laws)
    panel.spines[["top", "right"]].set_visible(False)
panels[0].legend(frameon=False)
