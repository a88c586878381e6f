"""PDNAS's Figures 1, 4 and 5 and its Table 4, on supernets of ours. `quality.py` runs these."""

from itertools import product

import numpy as np
from scipy.stats import kendalltau
from workloads import print_table

from raynas.discriminator.discriminator import Discriminator, DiscriminatorSettings
from raynas.discriminator.labels import label_paths
from raynas.searchers.nsga2 import NSGA2Search
from raynas.searchers.protocol import SearchProblem
from raynas.space.shrunk import Shrunk

POPULATION = 50


def evolve(feasible, shrunk, scores, rng, generations):
    """The scores of the paths that NSGA-II asks for, in order."""
    searcher, found = NSGA2Search(SearchProblem(feasible, rng, shrunk, population=POPULATION)), {}
    for _ in range(generations):
        found |= (new := scores(searcher.ask(POPULATION)))
        searcher.tell(list(new), -np.array([[score.merit] for score in new.values()]))
    return found


def during_training(runs, column):
    """Figure 1. The paper does not define its two measures. Here the absolute ranking is Kendall's
    tau, and the relative one is the share of paths on their true side of the median.
    """
    rows = []
    for step in sorted(runs[0].stages):
        measures = []
        for run in runs:
            scored = np.array([score.merit for score in run.stages[step].values()])
            true = getattr(run.table, column)[[run.table.rows[path] for path in run.stages[step]]]
            sides = [values > np.median(values) for values in (scored, true)]
            measures.append((kendalltau(scored, true)[0], np.mean(sides[0] == sides[1])))
        tau, same = np.mean(measures, 0)
        rows.append({"Step": step, "Absolute": f"{tau:.2f}", "Relative": f"{same:.0%}"})
    print_table(rows)


def within_the_space(methods, column):
    """Figure 5: tau over paths from the whole space for SPOS, and from the shrunk one for PDNAS."""
    row = {}
    for method, runs in methods.items():
        taus = []
        for run in runs:
            inside = np.arange(len(run.table.paths))
            if method == "PDNAS":
                inside = inside[run.shrinker.scores(run.table.paths) > 0]
            rows = np.random.default_rng(0).choice(inside, 150, replace=False)
            scored = [score.merit for score in run.scores(rows)]
            taus.append(kendalltau(scored, getattr(run.table, column)[rows])[0])
        row[method] = ", ".join(f"{tau:.2f}" for tau in taus)
    print_table([row])


def discriminators(run, repeats=10):
    """Table 4: fitted on 90% of the scored paths, and judged on 1,000 others."""
    paths = run.space.rows(run.table.paths)
    accuracy, _, loss = np.array([score[:3] for score in run.scores(range(len(paths)))]).T
    good, rows = label_paths(accuracy, loss, np.zeros(len(paths)), 0.5, 1), []
    for neighbours, weight in product((0, 2), (0, 1)):
        settings = DiscriminatorSettings(ranking_weight=weight, neighbours=neighbours)
        rows.append({"Ranking loss": "yes" if weight else "no"})
        rows[-1]["Augmentation"] = "yes" if neighbours else "no"
        for count in (200, 500, 1000):
            right = []
            for rng in map(np.random.default_rng, range(repeats)):
                known, held = np.split(
                    rng.permutation(len(paths))[: count * 9 // 10 + 1000], [-1000]
                )
                (model := Discriminator(run.space, settings, rng)).fit(paths[known], good[known])
                right.append(np.mean((model.scores(paths[held]) > 0) == good[held]))
            rows[-1][f"{count} paths"] = f"{np.mean(right):.1%}"
    print_table(rows)


def generations(run, searches=30):
    """Figure 4: generations until a path of the supernet's best 0.1%, with and without its last
    discriminator.
    """
    scored = dict(zip(run.table.paths, run.scores(range(len(run.table.paths))), strict=True))
    goal, row = np.quantile([score.merit for score in scored.values()], 0.999), {}

    def scores(paths):
        return {path: scored[path] for path in paths}

    for label, shrunk in {"Without": Shrunk(), "With": Shrunk(run.shrinker.scores, 0.1)}.items():
        needed = []
        for rng in map(np.random.default_rng, range(searches)):
            found = evolve(run.feasible, shrunk, scores, rng, 20).values()
            first = next((i for i, s in enumerate(found) if s.merit >= goal), len(found))
            needed.append(first // POPULATION + 1)
        row[f"{label} the discriminator"] = f"{np.mean(needed):.1f} generations"
    print_table([row])
