"""Paths scored a second, without racing: raynas, its peers, and what each technique adds.

    python benchmarks/scoring.py --data DIR

All have the same weights, images, threads and allocator settings, each in a new process. raynas
scores all paths. The others share no work between paths, so their rate is taken on the first
--sample of them. With --racing, the paths are also labelled by a race, on trained weights.
"""

import numpy as np
import peer_engines
import torch
import workloads
from workloads import clock, in_new_process

from raynas.discriminator.labels import label_paths
from raynas.engine.racing import run_race
from raynas.engine.scorer import Scorer, ScoringSettings

STEPS = {
    "channels-last": None,
    "bf16": None,
    "folding and kernels": {"cache_mb": 0},
    "shared prefixes": {},
}
GPU_STEPS = {
    "shared prefixes": {"cache_mb": 30_000},
    "graphs": {"cache_mb": 30_000, "graphs": True},
    "fused": {"cache_mb": 30_000, "fuse": True},
}
AGREEMENT = 0.97


def target(name, device, racing=False):
    if device == "cpu":
        return 6 if racing else 4
    return (6 if "mobilenet" in name else 10) * (1.5 if racing else 1)


def by_peer(device, contender, workload, weights, paths, images):
    """The accuracies, and the paths a second."""
    network, select, prepare, autocast = peer_engines.set_up(
        contender, workload.supernet(weights), device
    )
    batches = [prepare(part.pixels) for part in images]
    labels = torch.tensor(images[1].labels, device=device)
    with autocast:
        peer_engines.score_in_place(network, select, paths[:1], *batches, labels)
        workloads.touch_heap()
        began = clock(device)
        accuracies = peer_engines.score_in_place(network, select, paths, *batches, labels)
    return accuracies, len(paths) / (clock(device) - began)


def by_raynas(device, settings, workload, weights, paths, images, racing=False):
    """The scores, and the paths a second."""
    supernet = workload.supernet(weights)
    if settings.get("cache_mb") == 0:
        workloads.touch_heap()
    began = clock(device)
    scorer = Scorer(supernet, *images, ScoringSettings(**settings), device)
    if racing:
        functions = list(map(supernet.space.canonical, paths))
        scores = run_race(paths, functions, np.zeros(len(paths)), 0.5, scorer.score)
    else:
        scores = scorer.score(paths)
    print(*scorer.speedups.notes, sep="\n", end="")
    return scores, len(paths) / (clock(device) - began)


def labels_of(scores):
    accuracy, _, loss = np.array([score[:3] for score in scores]).T
    return label_paths(accuracy, loss, np.zeros(len(scores)), 0.5, 1)


def main():
    parser = workloads.arguments(__doc__)
    parser.add_argument("--paths", type=int, default=1000)
    parser.add_argument("--sample", type=int, default=24)
    parser.add_argument("--racing", nargs="*", default=["nasbench201", "nasbench-macro"])
    parser.add_argument("--steps", nargs="+", choices=STEPS | GPU_STEPS)
    args = parser.parse_args()
    steps = STEPS | (GPU_STEPS if args.device == "cuda" else {})
    steps = {step: (GPU_STEPS | steps)[step] for step in args.steps or steps}
    totals, techniques, races, met = [], [], [], True
    for name, workload in workloads.chosen(args):
        weights = workloads.trained_weights(name, workload, args) if name in args.racing else None
        paths, images = workload.paths(args.paths, args.seed), workload.scoring_images(args.data)
        few, every = ((workload, weights, some, images) for some in (paths[: args.sample], paths))
        peers = {peer: in_new_process(by_peer, args, peer, *few)[0] for peer in workload.peers}
        peer, (theirs, base) = max(peers.items(), key=lambda entry: entry[1][1])
        results = {}
        for step, settings in steps.items():
            shares = settings is not None and settings.get("cache_mb") != 0
            function, first = (by_peer, step) if settings is None else (by_raynas, settings)
            results[step] = in_new_process(function, args, first, *(every if shares else few))
        rates = {step: rate for step, ((_, rate), _) in results.items()}
        best = max((step for step in steps if step in GPU_STEPS), key=rates.__getitem__)
        (scores, rate), memory = results[best]
        gap = max(abs(score.merit - a) for score, a in zip(scores, theirs, strict=False))
        totals.append(
            {
                "Space": name,
                "Faster peer": peer,
                "Its paths/s": f"{base:.3g}",
                "raynas's": f"{rate:.3g}",
                "Ratio": f"{rate / base:.1f}x",
                "Largest difference": f"{gap:.1%}" if weights else "",
            }
        )
        if args.device == "cuda":
            most = workloads.images_a_second_at_most(torch.device("cuda"), workload, paths[:8])
            totals[-1]["Peak GB"] = f"{memory:.1f}"
            totals[-1]["Floor from bytes, unshared"] = f"{most / sum(map(len, images)):.3g}"
        techniques.append({"Space": name} | {s: f"{r / base:.1f}x" for s, r in rates.items()})
        met &= rate / base >= target(name, args.device)
        if weights:
            (raced, rate), _ = in_new_process(by_raynas, args, steps[best], *every, True)
            same = (labels_of(raced) == labels_of(scores)).mean()
            seen = np.mean([len(score.running) / len(scores[0].running) for score in raced])
            races.append(
                {
                    "Space": name,
                    "Paths/s, racing": f"{rate:.3g}",
                    "Ratio": f"{rate / base:.1f}x",
                    "Validation images used": f"{seen:.0%}",
                    "Labels unchanged": f"{same:.1%}",
                }
            )
            met &= rate / base >= target(name, args.device, True) and same >= AGREEMENT
    for table in filter(None, (totals, techniques, races)):
        workloads.print_table(table)
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
