"""How good the found networks truly are, by the tables of NAS-Bench-201 and NAS-Bench-Macro.

    python benchmarks/quality.py --data DIR            # narrow supernets, for a CPU
    python benchmarks/quality.py --data DIR --full     # the benchmarks' own, for 250 epochs

A confirmation is a look-up of the validation column, which also picks the winner. Defaults were
chosen on the validation column and seeds from 100. Runs are kept under --out, and used again.
"""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import paper_figures
import pyarrow.parquet as pq
from scipy.stats import kendalltau
from supernets import MACRO, NB201, Trained, table_of
from tables import read
from workloads import print_table

from raynas.discriminator.shrinker import Shrinker
from raynas.engine.device import dedicate_process
from raynas.request.settings import parse_settings
from raynas.scores import Score
from raynas.searchers.finals import Finals
from raynas.searchers.judging import leader_of, trust_in_supernet
from raynas.searchers.opinion import Opinion
from raynas.searchers.protocol import SearchProblem
from raynas.searchers.random_search import RandomSearch
from raynas.seeds import stream
from raynas.space.limits import Feasible
from raynas.space.shrunk import Shrunk
from raynas.store.rows import Finalist

UNIFORM, BEST = 150, 100  # paths on which tau is measured: of all, and of the true best tenth
missed = []


@dataclass(frozen=True)
class LookedUp(Finalist):
    """A finalist whose score is that of this `row` of the table."""

    row: int


def spread(values, target=None, digits=2):
    """The mean, with the least and the most. A miss is marked, and fails the script."""
    text = f"{np.mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
    if target is not None and np.mean(values) < target:
        missed.append(text)
        return f"{text}, misses {target:g}"
    return text


def confirm(table, feasible, scores, votes, seed, count):
    """Each confirmation's result."""
    finals, results = Finals(feasible, Opinion(feasible, scores, votes, seed), seed), []
    while len(results) < count and (paths := finals.ask(1)):
        accuracy = table.valid[row := table.rows[paths[0]]] / 100
        finals.tell(paths, -np.array([[accuracy]]))
        error = np.sqrt(accuracy * (1 - accuracy) / table.images)
        results.append(
            LookedUp(
                table.space.architecture(paths[0]),
                Score(accuracy, error, 0),
                costs={},
                role=finals.role(paths[0]),
                supernet_merit=None,
                early_merit=accuracy,
                stopped=False,
                file=None,
                row=row,
            )
        )
    return results


def winner(results):
    return leader_of(results).row


def misled(results, believed):
    """`believed` gives the supernet's accuracy for rows of the table."""
    rated = zip(results, believed([result.row for result in results]), strict=True)
    return trust_in_supernet([replace(r, supernet_merit=a) for r, a in rated]) == "misled"


def confirmed(run, count=10, seed=None):
    seed = run.seed if seed is None else seed
    return confirm(run.table, run.feasible, run.final, run.shrinker.votes, seed, count)


def best_of_top(run, count):
    """The supernet's `count` best paths, then the validation column's pick among them."""
    top = sorted(run.final, key=lambda path: (-run.final[path].merit, run.final[path].loss))
    return max((run.table.rows[path] for path in top[:count]), key=run.table.valid.__getitem__)


def by_flops(table, truth, limit, count):
    """The same for a ranking by FLOPs, as the mean over ways to break its ties."""
    rows, rng = np.flatnonzero(table.mflops <= (limit or np.inf)), np.random.default_rng(0)
    tops = (
        rows[np.lexsort((rng.random(len(rows)), -table.mflops[rows]))[:count]] for _ in range(99)
    )
    return f"{np.mean([truth[top[table.valid[top].argmax()]] for top in tops]):.2f}"


def picks(args):
    table, rows = table_of(args.data, NB201), []
    truth = getattr(table, args.column)
    for label, runs, count, target in [
        ("SPOS", spos(args), 1, None),
        ("PDNAS as published", trained(args, NB201, "paper", method="pdnas-paper"), 1, 93.56),
        ("Default, supernet only", trained(args, NB201, "default"), 1, 93.9),
        ("Default, 10 confirmations", trained(args, NB201, "default"), 10, 94.2),
    ]:
        found = [winner(confirmed(run)) if count > 1 else best_of_top(run, 1) for run in runs]
        flops = by_flops(table, truth, None, count)
        rows.append({"": label, "True accuracy": spread(truth[found], target), "By FLOPs": flops})
    print_table(rows)


def objectives(args):
    """Ten confirmations after a search for accuracy alone, and after one for the default front."""
    table, rows = table_of(args.data, NB201), []
    truth, seeds = getattr(table, args.column), range(args.seeds[0], args.seeds[0] + args.searches)
    largest = by_flops(table, truth, None, 10)
    for label, changes in {"front": {"objectives": ["accuracy", "macs"]}, "default": {}}.items():
        runs = trained(args, NB201, label, **changes)
        found = [winner(confirmed(runs[seed % len(runs)], 10, seed)) for seed in seeds]
        rows.append(
            {
                "Objectives": ", ".join(changes.get("objectives", ["accuracy"])),
                "Its pick": spread(truth[[best_of_top(run, 1) for run in runs]]),
                "10 confirmations": spread(truth[found], float(largest)),
                "The 10 largest": largest,
            }
        )
        print_table(rows[-1:])


def limits(args):
    rows = []
    for name, limit, target in [(NB201, 40, 91.02), (NB201, 80, 93.61), (MACRO, 50, 91.97)]:
        table = table_of(args.data, name)
        truth = getattr(table, args.column)
        best = truth[table.mflops <= limit].max()
        ours = [winner(confirmed(run)) for run in trained(args, name, "default", limit=limit)]
        uniform = spos(args) if name == NB201 else []
        others = [Trained(args, name, "spos", run.seed, limit, origin=run) for run in uniform]
        rows.append(
            {
                "10 confirmations": f"{name}, {limit}M",
                "Best feasible": f"{best:.2f}",
                "Default": spread(truth[ours], target),
                "SPOS": spread(truth[[best_of_top(run, 10) for run in others]]) if others else "",
                "By FLOPs": by_flops(table, truth, limit, 10),
            }
        )
    print_table(rows)


def published(args, column, seed):
    """The default shrinking and search on a published supernet's scores, which have no noise."""
    table, settings = table_of(args.data, NB201), parse_settings({"data": "digits", "seed": seed})
    known = pq.read_table(args.data / "nasbench201_supernet_scores.parquet").to_pydict()
    by_name = dict(zip(known["arch"], known[column], strict=True))
    accuracy = np.array([by_name[name] for name in read(args.data, NB201)[1]["arch"]]) / 100
    feasible, rng = Feasible(table.space), stream(seed, "published")
    shrinker, shrunk = Shrinker(table.space, settings.changed({"objectives": []}).rule), Shrunk()

    def scores(paths):
        return {p: Score(a := accuracy[table.rows[p]], 0, 0, (a,) * 8) for p in paths}

    for stage in range(settings.shrinking.stages):
        shrinker.shrink(stage, scores(RandomSearch(SearchProblem(feasible, rng, shrunk)).ask(100)))
        shrunk = Shrunk(shrinker.scores, settings.shrinking.epsilon)
    final = paper_figures.evolve(feasible, shrunk, scores, rng, generations=8)
    return confirm(table, feasible, final, shrinker.votes, seed, 20), accuracy.__getitem__


def cut_short(run, seed):
    return confirmed(run, 20, seed), lambda rows: [score.merit for score in run.scores(rows)]


def misleading(args):
    table, rows = table_of(args.data, NB201), []
    truth, seeds = getattr(table, args.column), range(args.seeds[0], args.seeds[0] + args.searches)
    brief = trained(args, NB201, "tenth", share=0.1)
    for label, searches in {
        "Published, one-shot": [published(args, "oneshot_acc", seed) for seed in seeds],
        "Published, few-shot": [published(args, "fewshot_acc", seed) for seed in seeds],
        "Ours, a tenth of the schedule": [cut_short(brief[s % len(brief)], s) for s in seeds],
    }.items():
        found = np.array([[winner(results[:n]) for n in (1, 10, 20)] for results, _ in searches])
        rows.append(
            {
                "Supernet": label,
                "Its pick": spread(truth[found[:, 0]]),
                "10 confirmations": spread(truth[found[:, 1]], 93.7),
                "20": spread(truth[found[:, 2]], 94.0),
                "Called misleading": f"{np.mean([misled(r[:10], b) for r, b in searches]):.0%}",
                "By FLOPs, 10 and 20": ", ".join(by_flops(table, truth, None, n) for n in (10, 20)),
            }
        )
    print_table(rows)


def ranking_row(args, label, runs, targets=(None,) * 3):
    table, rng = runs[0].table, np.random.default_rng(0)
    truth = getattr(table, args.column)
    feasible = np.flatnonzero(table.mflops <= (runs[0].limit or np.inf))
    best = feasible[np.argsort(-truth[feasible], kind="stable")]
    samples = rng.choice(feasible, UNIFORM, False), rng.choice(best[: len(best) // 10], BEST, False)
    row = {"": label}
    for heading, rows, target in zip(("Tau", "Among the best 10%"), samples, targets, strict=False):
        taus = [kendalltau([s.merit for s in run.scores(rows)], truth[rows])[0] for run in runs]
        row[heading] = spread(taus, target)
        row[f"{heading}, by FLOPs"] = f"{kendalltau(table.mflops[rows], truth[rows])[0]:.2f}"
    kept = np.array([run.shrinker.scores([table.paths[i] for i in best]) > 0 for run in runs])
    row["Paths kept, %"] = spread(100 * kept.mean(1), digits=0)
    row["Of the best 1%"] = spread(100 * kept[:, : len(best) // 100].mean(1), targets[2], 0)
    row["Its pick"] = spread(truth[[best_of_top(run, 1) for run in runs]])
    return row


def ranking(args):
    print_table(
        [
            ranking_row(args, "NAS-Bench-201, SPOS", spos(args)),
            ranking_row(args, "As published", trained(args, NB201, "paper", method="pdnas-paper")),
            ranking_row(args, "Default", trained(args, NB201, "default"), (0.8, 0.3, 75)),
            ranking_row(
                args, "Macro, 50M", trained(args, MACRO, "default", limit=50), (0.8, None, None)
            ),
        ]
    )


def recipes(args):
    """Without shrinking. A fair step takes as many paths as there are options, so it gets fewer."""
    rows = []
    for name, options in ((NB201, 5), (MACRO, 3)):
        for sampling, share in (("uniform", 1), ("size", 1), ("fair", 1 / options)):
            changes = {"method": "spos", "training.sampling": sampling, "share": share}
            runs = (
                spos(args, name)
                if sampling == "uniform"
                else trained(args, name, sampling, **changes)
            )
            row = ranking_row(args, f"{name}, {sampling}", runs)
            rows.append({key: row[key] for key in ("", "Tau", "Among the best 10%", "Its pick")})
    print_table(rows)


def longer(args):
    """The default on five times the schedule."""
    runs = trained(args, NB201, "longer", share=5)
    truth = getattr(runs[0].table, args.column)
    row = ranking_row(args, "Default, five times as long", runs, (0.8, 0.3, 75))
    confirmations = spread(truth[[winner(confirmed(run)) for run in runs]], 94.2)
    print_table([row | {"10 confirmations": confirmations}])


def figures(args):
    runs = trained(args, NB201, "paper", method="pdnas-paper")
    paper_figures.during_training(spos(args), args.column)
    paper_figures.within_the_space({"SPOS": spos(args), "PDNAS": runs}, args.column)
    chain = Trained(args, MACRO, "paper", args.seeds[0], method="pdnas-paper")
    paper_figures.discriminators(chain)
    paper_figures.generations(chain)


def trained(args, name, label, **changes):
    return [Trained(args, name, label, seed, **changes) for seed in args.seeds]


def spos(args, name=NB201):
    """With epsilon at 1 nothing shrinks, and the stages record how the ranking develops."""
    return trained(args, name, "spos", method="pdnas-paper", **{"shrinking.epsilon": 1})


def main():
    functions = picks, objectives, limits, misleading, ranking, figures, recipes, longer
    parts = {function.__name__: function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"of {', '.join(parts)}; default: all but the last two"
    )
    parser.add_argument("--data", type=lambda name: Path(name).resolve(), required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/quality"))
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--searches", type=int, default=30)
    parser.add_argument("--column", choices=["valid", "test"], default="test")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    dedicate_process(args.threads)
    for part in args.parts or list(parts)[:-2]:
        parts[part](args)
    raise SystemExit(bool(missed))


if __name__ == "__main__":
    main()
