"""The report's figures, each as an SVG image in a data URL."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

import matplotlib
import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from raynas.pipeline.result import Network

Rows = Sequence[Mapping[str, Any]]

_STYLE = {
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.size": 9,
    "text.parse_math": False,  # a user's name may hold dollar signs
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_BLUE, _ORANGE, _GREY = "#2563a8", "#d9730d", "#b4b9c2"
_MARKERS = {"supernet": "D", "largest": "s", "guided": "o", "random": "^"}
_LABELS = {"macs": "MACs", "params": "Parameters", "latency": "Latency, ms"}
_MOST_DOTS = 1500


def chart(draw: Callable[..., None]) -> Callable[..., str]:
    """From a function that draws on its first argument."""

    @wraps(draw)
    def render(*arguments: Any) -> str:
        with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
            figure = Figure((5.2, 3.2), layout="constrained")
            draw(figure.add_subplot(), *arguments)
            figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
        return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"

    return render


@chart
def front(axes: Axes, networks: Sequence[Network], scored: pa.Table, cost: str) -> None:
    dots = scored.take(np.arange(0, len(scored), len(scored) // _MOST_DOTS + 1))
    axes.plot(dots[cost], dots["accuracy"], ".", color=_GREY, markersize=3, label="other paths")
    costs = np.array([(vars(network) | network.objectives)[cost] for network in networks])
    accuracy, errors = np.array([(n.accuracy, n.standard_error) for n in networks]).T
    for kind in dict.fromkeys(network.weights for network in networks):
        own = np.array([network.weights == kind for network in networks])
        colour, label = _BLUE if kind == "inherited" else _ORANGE, f"front, {kind} weights"
        axes.errorbar(costs[own], accuracy[own], errors[own], fmt="o", c=colour, ms=4, label=label)
    for index, place in enumerate(zip(costs, accuracy, strict=True)):
        axes.annotate(str(index), place, (-4, 4), textcoords="offset points", ha="right")
    low = min(np.quantile(dots["accuracy"], 0.1), (accuracy - errors).min())
    axes.set(xlabel=_LABELS.get(cost, cost), ylabel="Validation accuracy")
    high = max(np.max(dots["accuracy"]), (accuracy + errors).max())
    margin = 0.06 * (high - low) + 0.002
    axes.set_ylim(low - margin, high + margin)
    if cost in ("macs", "params"):
        axes.xaxis.set_major_formatter(EngFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="lower right")


@chart
def baselines(axes: Axes, rows: Rows, names: Sequence[str]) -> None:
    """The winner is the first."""
    for place, row in enumerate(rows):
        colour = _GREY if row["stopped"] else _BLUE if place else _ORANGE
        axes.errorbar(row["accuracy"], -place, xerr=row["standard_error"], fmt="o", color=colour)
    axes.axvline(rows[0]["accuracy"], color=_ORANGE, linewidth=0.6)
    axes.set_yticks(-np.arange(len(rows)), names)
    axes.set(xlabel="Validation accuracy, trained alone", ylim=(0.5 - len(rows), 0.5))
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))


@chart
def agreement(axes: Axes, rows: Rows, roles: Mapping[str, str]) -> None:
    for role, marker in _MARKERS.items():
        if own := [row for row in rows if row["role"] == role and not row["stopped"]]:
            x, y, error = (
                [row[n] for row in own] for n in ("supernet_accuracy", "accuracy", "standard_error")
            )
            colour = _BLUE if role in ("guided", "random") else _ORANGE
            axes.errorbar(x, y, error, fmt=marker, color=colour, elinewidth=0.6, label=roles[role])
    axes.set(xlabel="Accuracy on the supernet", ylabel="Accuracy, trained alone")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5))
        axis.set_major_formatter(PercentFormatter(1))
    axes.figure.legend(loc="outside upper center", ncols=2)


@chart
def histograms(axes: Axes, stages: Mapping[str, np.ndarray]) -> None:
    """The paper's Figure 3, for every stage. The lowest bin takes all that lie below it."""
    everything = np.concatenate(list(stages.values()))
    low = np.quantile(everything, 0.02)
    edges = np.linspace(low, max(everything.max(), low + 0.01), 41)
    for place, accuracy in enumerate(stages.values()):
        counts, _ = np.histogram(np.maximum(accuracy, low), edges)
        heights = 0.9 * counts / counts.max() - place
        axes.stairs(heights, edges, baseline=-place, fill=True, color=_BLUE)
    axes.set_yticks(0.3 - np.arange(len(stages)), list(stages))
    axes.set(xlabel="Accuracy on the supernet")
    axes.xaxis.set_major_formatter(PercentFormatter(1))


@chart
def progress(axes: Axes, accuracy: np.ndarray, population: int) -> None:
    """The paper's Figure 4."""
    generations = np.split(accuracy, range(population, len(accuracy), population))
    numbers = np.arange(1, len(generations) + 1)
    best = np.maximum.accumulate([generation.max() for generation in generations])
    axes.plot(numbers, best, "o-", color=_ORANGE, markersize=4, label="best so far")
    axes.plot(numbers, list(map(np.median, generations)), "o-", c=_BLUE, ms=4, label="median")
    axes.set(xlabel="Generation", ylabel="Accuracy on the supernet")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend()


@chart
def loss(axes: Axes, losses: pa.Table, stage_steps: Sequence[float]) -> None:
    parts = np.array_split(np.column_stack([losses["step"], losses["loss"]]), min(len(losses), 200))
    axes.plot(*np.array([part.mean(0) for part in parts]).T, color=_BLUE)
    for step in stage_steps:
        axes.axvline(step, color=_GREY, linewidth=0.6)
    axes.set(xlabel="Step", ylabel="Training loss")


@chart
def time_spent(axes: Axes, seconds: Mapping[str, float]) -> None:
    bars = axes.barh(list(seconds)[::-1], list(seconds.values())[::-1], color=_BLUE)
    axes.bar_label(bars, fmt=lambda value: f"{value / sum(seconds.values()):.0%}", padding=3)
    axes.set(xlabel="Seconds")
    axes.margins(x=0.1)
