"""MAP-DARTS on NAS-Bench-201, and the speed of a DARTS step.

    python benchmarks/map_darts.py priors|tune|search|speed --data DIR

Probes are rows of the table, scored by their 12-epoch validation accuracy. `search` runs
`raynas.search` on CIFAR-10 and keeps its runs under --out; --full takes the paper's schedule.
"""

import darts_engines
import numpy as np
import workloads
from supernets import NB201, table_of
from tables import table_paths
from workloads import in_new_process, print_table

from raynas.api import search_or_resume
from raynas.data.splits import TRAIN
from raynas.seeds import stream
from raynas.space.priors import Prior, PriorSettings
from raynas.space.probable import Probable
from raynas.space.space import as_paths
from raynas.tune import PDNASSearch

EARLY = "cifar10_valid_acc_12ep"
# Warm-up and total epochs, the side of the images and the scale.
NARROW = {"short": (1, 2), "full": (2, 7)}, 16, {"depth": 1}
FULL = {"short": (5, 10), "full": (15, 50)}, 32, {}


def probed(args, seed, count=100, column=EARLY, **rule):
    """A prior, and the row of the best probe."""
    table = table_of(args.data, NB201)
    scores = table_paths(args.data, NB201, table.space)[1][column]
    rows = stream(seed, "probes").permutation(len(scores))[:count]
    paths = [table.paths[row] for row in rows]
    prior = Prior.of(table.space, paths, scores[rows], PriorSettings(**rule))
    return prior, rows[scores[rows].argmax()]


def prior_file(args, seed, **options):
    args.out.mkdir(parents=True, exist_ok=True)
    file = args.out / f"prior {options.get('column', EARLY)} {seed}.json"
    file.write_bytes(probed(args, seed, **options)[0].as_bytes())
    return str(file)


def priors(args):
    """The paper's Figure 2."""
    table, rows = table_of(args.data, NB201), []

    def mean_of_draws(seed, **options):
        prior = Probable(table.space, probed(args, seed, **options)[0])
        drawn = as_paths(prior.sample(200, stream(seed, "draws")))
        return table.test[[table.rows[path] for path in drawn]].mean()

    for name, options in {
        "All cells, unweighted": {"count": None, "weighted": False, "threshold": 0},
        "All cells, weighted and sparse": {"count": None},
        "100 probes, weighted and sparse": {},
    }.items():
        rows.append({"Prior from": name})
        for top in (1, 0.25):
            for marginals in (False, True):
                rule = options | {"top": top, "marginals": marginals}
                mean = np.mean([mean_of_draws(seed, **rule) for seed in args.seeds or range(10)])
                rows[-1][f"Top {top:.0%}" + ", marginals" * marginals] = f"{mean:.1f}"
    print(f"Random cells: {table.test.mean():.1f}")
    print_table(rows)
    return mean >= 91


def tune(args):
    """The Tune searcher on CIFAR-10, with a prior from probes on another data set."""
    table, rows = table_of(args.data, NB201), []
    for name, column in {"None": None, "CIFAR-100": "cifar100_valid_acc_12ep"}.items():
        curves = []
        for seed in args.seeds or range(30):
            prior = column and prior_file(args, seed, column=column)
            searcher, tried = PDNASSearch(table.space, "valid", "max", prior=prior, seed=seed), []
            for trial in map(str, range(20)):
                tried.append(table.rows[table.space.path(searcher.suggest(trial)["architecture"])])
                searcher.on_trial_complete(trial, {"valid": table.valid[tried[-1]]})
            curves.append([table.test[max(tried[:n], key=table.valid.item)] for n in (3, 10, 20)])
        means = dict(zip((3, 10, 20), np.mean(curves, 0), strict=True))
        rows.append({"Prior": name} | {f"After {n} trials": f"{x:.2f}" for n, x in means.items()})
    print_table(rows)
    return True


def search(args):
    """The paper's Table 3."""
    table, seeds = table_of(args.data, NB201), args.seeds or (3, 4, 5)
    schedules, side, scale = FULL if args.full else NARROW
    found = {"The best probe": [probed(args, seed)[1] for seed in seeds]}
    alone = (Probable(table.space, probed(args, seed)[0]).best(1)[0][0] for seed in seeds)
    found["The prior alone"] = [table.rows[path] for path in alone]
    for seed in seeds:
        for method in args.methods:
            for name, (warmup, epochs) in schedules.items():
                result = search_or_resume(
                    NB201,
                    {"source": str(args.data / "cifar10_train.parquet"), "size": side},
                    out=args.out / ("full" * args.full) / f"{method} {name} {seed}",
                    method=method,
                    prior=prior_file(args, seed) if method.startswith("map-") else None,
                    scale=scale,
                    seed=seed,
                    training={"epochs": epochs, "flip": True},
                    darts={"warmup": warmup / epochs},
                    confirm={"trainings": 0, "epochs": 1},
                    cluster={"threads": args.threads, "trainers": 1, "evaluators": 0},
                    progress=False,
                )
                row = table.rows[table.space.path(result.decoded[0][0])]
                found.setdefault(f"{method}, {name}", []).append(row)
    print_table(
        [
            {
                "Choice": name,
                "Test accuracy": f"{table.test[rows].mean():.2f}",
                "By seed": ", ".join(f"{x:.2f}" for x in table.test[rows]),
            }
            for name, rows in found.items()
        ]
    )
    means = {name: table.test[rows].mean() for name, rows in found.items()}
    rivals = (
        means.get(name, 0) for name in ("The best probe", "The prior alone", "pc-darts, full")
    )
    return means.get("map-pc-darts, full", 0) >= max(93.9, *rivals)


def speed(args):
    images = workloads.CPU_WORKLOADS[NB201].images(args.data, TRAIN, 256)
    rows, met = [], True
    for space, steps in {NB201: 4, "darts": 2}.items():
        steps *= 10 if args.device == "cuda" else 1
        seconds = {
            name: in_new_process(darts_engines.seconds_a_step, args, name, space, images, steps)[0]
            for name in ("xautodl", "nni", 1, 4)
        }
        memory = [
            in_new_process(darts_engines.activation_mb, args, space, k, images)[0] for k in (1, 4)
        ]
        ratio = min(seconds["xautodl"], seconds["nni"]) / seconds[1]
        names = "xautodl, s", "NNI, s", "raynas, s", "Its PC-DARTS, s"
        rows.append(
            {"Space": space}
            | {name: f"{x:.2f}" for name, x in zip(names, seconds.values(), strict=True)}
            | {"Ratio": f"{ratio:.1f}x", "DARTS, MB": f"{memory[0]:.0f}"}
            | {"PC-DARTS's share": f"{memory[1] / memory[0]:.0%}"}
        )
        met &= ratio >= 2 and memory[1] <= 0.4 * memory[0]
    print_table(rows)
    return met


def main():
    parts = {part.__name__: part for part in (priors, tune, search, speed)}
    parser = workloads.arguments(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--methods", nargs="+", default=["map-pc-darts", "pc-darts"])
    parser.add_argument("--full", action="store_true")
    parser.set_defaults(out="runs/map-darts")
    args = parser.parse_args()
    raise SystemExit(not parts[args.part](args))


if __name__ == "__main__":
    main()
