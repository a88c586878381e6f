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
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from raynas.results.result import Network
from raynas.scores import MetricInfo
from raynas.store.rows import Finalist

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
    """Return a function that makes an image, from one that draws on its first argument."""

    @wraps(draw)
    def render(*arguments: Any) -> str:
        with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
            figure = Figure((5.2, 3.2), layout="constrained")
            draw(figure.add_subplot(), *arguments)
            figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
        return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"

    return render


def _show_scores(axis: Axis, metric: MetricInfo, where: str) -> None:
    axis.set_label_text(f"{metric.title[0].upper()}{metric.title[1:]} {where}")
    axis.set_major_locator(MaxNLocator(5))
    if metric.fraction:
        axis.set_major_formatter(PercentFormatter(1))


@chart
def front(
    axes: Axes, metric: MetricInfo, networks: Sequence[Network], scored: pa.Table, cost: str
) -> None:
    dots = scored.take(np.arange(0, len(scored), len(scored) // _MOST_DOTS + 1))
    axes.plot(dots[cost], dots["score"], ".", color=_GREY, markersize=3, label="other paths")
    costs = np.array([(vars(network) | network.objectives)[cost] for network in networks])
    scores, errors = np.array([(n.score, n.standard_error) for n in networks]).T
    for kind in dict.fromkeys(network.weights for network in networks):
        own = np.array([network.weights == kind for network in networks])
        colour = _BLUE if kind == "inherited" else _ORANGE
        label = f"front, {kind} weights"
        axes.errorbar(costs[own], scores[own], errors[own], fmt="o", c=colour, ms=4, label=label)
    for index, place in enumerate(zip(costs, scores, strict=True)):
        axes.annotate(str(index), place, (-4, 4), textcoords="offset points", ha="right")
    others = np.ma.masked_invalid(dots["score"].to_numpy()).compressed()
    shown = np.quantile(others, [0.1, 1] if metric.mode == "max" else [0, 0.9])  # not the worst
    low = min(shown[0], (scores - errors).min())
    high = max(shown[1], (scores + errors).max())
    margin = 0.06 * (high - low) + 0.002 * (abs(high) or 1)
    axes.set(xlabel=_LABELS.get(cost, cost), ylim=(low - margin, high + margin))
    if cost in ("macs", "params"):
        axes.xaxis.set_major_formatter(EngFormatter())
    _show_scores(axes.yaxis, metric, "in validation")
    axes.legend(loc="lower right" if metric.mode == "max" else "upper right")


@chart
def baselines(
    axes: Axes, metric: MetricInfo, rows: Sequence[Finalist], names: Sequence[str]
) -> None:
    """The first row is the best finalist's."""
    for place, row in enumerate(rows):
        colour = _GREY if row.stopped else _BLUE if place else _ORANGE
        value = metric.sign * row.score.merit
        axes.errorbar(value, -place, xerr=row.score.standard_error, fmt="o", color=colour)
    axes.axvline(metric.sign * rows[0].score.merit, color=_ORANGE, linewidth=0.6)
    axes.set_yticks(-np.arange(len(rows)), names)
    axes.set(ylim=(0.5 - len(rows), 0.5))
    _show_scores(axes.xaxis, metric, "when trained alone")


@chart
def agreement(
    axes: Axes, metric: MetricInfo, rows: Sequence[Finalist], roles: Mapping[str, str]
) -> None:
    for role, marker in _MARKERS.items():
        points = [(r.supernet_merit, *r.score[:2]) for r in rows if r.role == role]
        if points:
            x, y, error = np.array(points).T
            colour = _BLUE if role in ("guided", "random") else _ORANGE
            style = {"fmt": marker, "color": colour, "label": roles[role]}
            axes.errorbar(metric.sign * x, metric.sign * y, error, elinewidth=0.6, **style)  # type: ignore[arg-type]
    _show_scores(axes.xaxis, metric, "on the supernet")
    _show_scores(axes.yaxis, metric, "when trained alone")
    axes.figure.legend(loc="outside upper center", ncols=2)


@chart
def histograms(axes: Axes, metric: MetricInfo, stages: Mapping[str, np.ndarray]) -> None:
    """The paper's Figure 3, for every stage. The worst bin takes all that lie beyond it."""
    everything = np.concatenate(list(stages.values()))
    low, high = np.quantile(everything, [0.02, 1] if metric.mode == "max" else [0, 0.98])
    edges = np.linspace(low, max(high, low + 0.01 * (abs(low) or 1)), 41)
    for place, scores in enumerate(stages.values()):
        counts, _ = np.histogram(scores.clip(low, high), edges)
        heights = 0.9 * counts / counts.max() - place
        axes.stairs(heights, edges, baseline=-place, fill=True, color=_BLUE)
    axes.set_yticks(0.3 - np.arange(len(stages)), list(stages))
    _show_scores(axes.xaxis, metric, "on the supernet")


@chart
def progress(axes: Axes, metric: MetricInfo, scores: np.ndarray, population: int) -> None:
    """The paper's Figure 4."""
    generations = np.split(scores, range(population, len(scores), population))
    numbers = np.arange(1, len(generations) + 1)
    merits = [(metric.sign * generation).max() for generation in generations]
    best = metric.sign * np.maximum.accumulate(merits)
    axes.plot(numbers, best, "o-", color=_ORANGE, markersize=4, label="best so far")
    axes.plot(numbers, list(map(np.median, generations)), "o-", c=_BLUE, ms=4, label="median")
    axes.set(xlabel="Generation", xlim=(0.5, len(generations) + 0.5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _show_scores(axes.yaxis, metric, "on the supernet")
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
