"""A study's `report.html`: its tables with their intervals, and its curves."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, product
from typing import Any

import numpy as np
import scipy
import yaml
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from raynas.report.charts import chart
from raynas.report.rendering import render
from raynas.study.ledger import Ledger
from raynas.study.tables import tables

Rows = Sequence[Mapping[str, Any]]

_DET_TICKS = np.array([1e-5, 1e-3, 0.01, 0.05, 0.2, 0.5, 0.9])
_DASHES = {"-": "solid", "--": "dashed", ":": "dotted", "-.": "double"}  # matplotlib's, and CSS's


def write_study_page(ledger: Ledger) -> str:
    results = ledger.results()
    rows = results.to_pylist()
    models = dict.fromkeys(row["model"] for row in rows)
    styles = dict(zip(models, _styles(), strict=False))
    groups = defaultdict(list)
    for row in rows:
        groups[f"{row['database']}, {row['protocol']} protocol"].append(row | styles[row["model"]])
    return render(
        ledger.folder,
        "study.html",
        tables=list(tables(results)),
        notes={row["model"]: row["approximate"] for row in rows if row["approximate"]},
        groups=[
            (name, own, {"CMC": _cmc(own), "ROC": _roc(own), "DET": _det(own)})
            for name, own in groups.items()
        ],
        settings=yaml.safe_dump(ledger.requests[-1]["method"], sort_keys=False),
    )


def _styles() -> Iterator[dict[str, str]]:
    palette = colormaps["tab10"](range(10), bytes=True)
    colours = [f"#{red:02x}{green:02x}{blue:02x}" for red, green, blue, _ in palette]
    for dash, colour in cycle(product(_DASHES, colours)):
        yield {"colour": colour, "dash": dash, "border": _DASHES[dash]}


def _lines(axes: Axes, rows: Rows, points: Any) -> None:
    for row in rows:
        axes.plot(*points(row), row["dash"], color=row["colour"], linewidth=1.2)
    axes.grid(linewidth=0.3)


@chart
def _cmc(axes: Axes, rows: Rows) -> None:
    _lines(axes, rows, lambda row: (np.arange(len(row["cmc"])) + 1, row["cmc"]))
    axes.set(xlabel="Rank", ylabel="Identification rate", xscale="log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter(PercentFormatter(1))


@chart
def _roc(axes: Axes, rows: Rows) -> None:
    least = 1 / max(row["probes"] * row["templates"] for row in rows)
    _lines(axes, rows, lambda row: (np.maximum(row["roc_far"], least), row["roc_tar"]))
    axes.set(xlabel="False accept rate", ylabel="True accept rate", xscale="log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter(PercentFormatter(1))


@chart
def _det(axes: Axes, rows: Rows) -> None:
    def deviates(row: Any) -> np.ndarray:
        errors = [row["roc_far"], 1 - np.array(row["roc_tar"])]
        return scipy.special.ndtri(np.clip(errors, 1e-9, 1 - 1e-9))

    _lines(axes, rows, deviates)
    ticks = scipy.special.ndtri(_DET_TICKS)
    names = [f"{100 * tick:g}%" for tick in _DET_TICKS]
    axes.set_xticks(ticks, names)
    axes.set_yticks(ticks, names)
    ends = ticks[[0, -1]]
    axes.plot(ends, ends, color="grey", linewidth=0.5)
    axes.set(xlabel="False accept rate", ylabel="False reject rate", xlim=ends, ylim=ends)
