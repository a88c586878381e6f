"""A run's `report.html`."""

import math

import numpy as np
import pyarrow as pa
import yaml

from raynas.discriminator.shrinker import why_not_shrunk
from raynas.inputs.stored import stored_prior
from raynas.report import charts
from raynas.report.drawings import drawn
from raynas.report.heat_maps import heat_maps
from raynas.report.rendering import render
from raynas.request.settings import objective_name
from raynas.results.result import Result
from raynas.results.verdicts import ROLES, verdicts
from raynas.searchers.judging import leader_of

_COLOURS = 13


def write_page(result: Result) -> str:
    manifest, settings = result.run.manifest, result.settings
    options = sorted({o for n in result.front for o in n.architecture.values()})
    return render(
        result.run.folder,
        "page.html",
        result=result,
        manifest=manifest,
        metric=result.metric,
        verdicts=verdicts(result),
        roles=ROLES,
        retrained=result.retrainings[0],
        figures=_search_figures(result) | _confirm_figures(result),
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
    steps, scores = (evaluations[name].to_numpy() for name in ("step", "score"))
    final, metric = (steps == manifest.step) & np.isfinite(scores), result.metric
    cost = objective_name([*settings.objectives, "macs"][1])
    if not final.any():
        return figures | {"front": charts.front(metric, result.front, result.confirmations, cost)}
    stages = {
        "search" if step == manifest.step else f"step {step:,}": scores[
            (steps == step) & np.isfinite(scores)
        ]
        for step in sorted(set(steps[np.isfinite(scores)]))
    }
    return figures | {
        "front": charts.front(metric, result.front, evaluations.filter(final), cost),
        "histograms": charts.histograms(metric, stages),
        "progress": charts.progress(metric, scores[final], settings.search.population),
    }


def _confirm_figures(result: Result) -> dict[str, str]:
    if result.settings.is_elastic or not (eligible := result.eligible()):
        return {}
    leader = leader_of(eligible)
    baselines = [r for r in result.finalists if r.role in ("supernet", "largest", "random")]
    shown = [leader, *(r for r in baselines if r is not leader and math.isfinite(r.score.merit))]
    names = ["the best finalist"]
    names += [ROLES[row.role] + ("\n(stopped early)" if row.stopped else "") for row in shown[1:]]
    figures = {"baselines": charts.baselines(result.metric, shown, names)}
    if leader.supernet_merit is not None:
        figures["agreement"] = charts.agreement(result.metric, eligible, ROLES)
    return figures
