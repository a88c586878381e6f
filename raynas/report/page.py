"""A run's `report.html`."""

import json

import pyarrow as pa
import yaml

from raynas.discriminator.shrinker import why_not_shrunk
from raynas.pipeline.inputs import stored_prior
from raynas.pipeline.result import Result
from raynas.pipeline.verdicts import ROLES, verdicts
from raynas.report import charts
from raynas.report.drawings import drawn
from raynas.report.heat_maps import heat_maps
from raynas.report.rendering import render
from raynas.searchers.judging import winner_of

_COLOURS = 13


def write_page(result: Result) -> str:
    manifest, settings = result.run.manifest, result.settings
    options = sorted({o for n in result.front for o in n.architecture.values()})
    return render(
        result.run.folder,
        "page.html",
        result=result,
        manifest=manifest,
        verdicts=verdicts(result),
        roles=ROLES,
        retrained=result.retrainings[0],
        figures=_search_figures(result) | _confirm_figures(result),
        finalists=[
            row | {"architecture": json.loads(row["architecture"])}
            for row in result.confirmations.to_pylist()
        ],
        priors={
            title: (prior.about, heat_maps(prior))
            for title, name in {"The prior": manifest.prior, "Learned": manifest.learned}.items()
            if (prior := stored_prior(result.run, name))
        },
        drawn=drawn,
        why_not_shrunk=why_not_shrunk,
        hues={option: 360 * (5 * i % _COLOURS) // _COLOURS for i, option in enumerate(options)},
        limits=settings.limits.model_dump(exclude_none=True),
        settings=yaml.safe_dump(manifest.settings, sort_keys=False, allow_unicode=True),
    )


def _search_figures(result: Result) -> dict[str, str]:
    run, settings, evaluations = result.run, result.settings, result.evaluations
    manifest, figures = run.manifest, {}
    if manifest.losses:
        losses = pa.concat_tables(map(run.table, manifest.losses))
        figures["loss"] = charts.loss(losses, [stage["step"] for stage in manifest.stages])
    if manifest.seconds:
        figures["time"] = charts.time_spent(manifest.seconds)
    if settings.architecture:
        return figures
    steps, accuracy = (evaluations[name].to_numpy() for name in ("step", "accuracy"))
    final, cost = steps == manifest.step, [*settings.objective_names, "macs"][1]
    stages = {
        "search" if step == manifest.step else f"step {step:,}": accuracy[steps == step]
        for step in sorted(set(steps))
    }
    if not settings.is_one_shot:
        return figures | {"front": charts.front(result.front, result.confirmations, cost)}
    return figures | {
        "front": charts.front(result.front, evaluations.filter(final), cost),
        "histograms": charts.histograms(stages),
        "progress": charts.progress(accuracy[final], settings.search.population),
    }


def _confirm_figures(result: Result) -> dict[str, str]:
    if not (eligible := result.eligible()):
        return {}
    rows, winner = result.confirmations.to_pylist(), winner_of(eligible)
    others = [row for row in rows if row["architecture"] != winner["architecture"]]
    shown = [winner, *(row for row in others if row["role"] in ("supernet", "largest", "random"))]
    names = [
        "the best finalist"
        if row is winner
        else ROLES[row["role"]] + "\n(stopped early)" * row["stopped"]
        for row in shown
    ]
    figures = {"baselines": charts.baselines(shown, names)}
    if result.settings.is_one_shot:
        figures["agreement"] = charts.agreement(rows, ROLES)
    return figures
