"""Paths scored a second: raynas against xautodl, NNI and an eager fp32 loop, on the CPU.

    python benchmarks/scoring.py --data DIR

All score the same distinct uniform paths with the same weights, on 500 calibration and 500
validation images of CIFAR-10. Each runs in a new process, with the same threads and allocator
settings. The briefly trained weights are kept under --out.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import peer_scorers
import torch
from safetensors.torch import load_file, save_file
from scipy.stats import kendalltau

from raynas.data.dataset import DataSettings, load_dataset
from raynas.data.splits import TRAIN
from raynas.engine.device import as_input, dedicate_process
from raynas.engine.scorer import Scorer, ScoringSettings
from raynas.engine.trainer import Trainer, TrainingSettings
from raynas.pipeline.spaces import build_supernet
from raynas.space.limits import Feasible
from raynas.space.space import as_paths

PEERS = {"nasbench201": ["xautodl", "nni"], "nasbench-macro": ["eager"]}
SETTINGS = ScoringSettings(calibration_images=500, validation_images=500)
SPEEDUP, TAU = 3, 0.95
CPU = torch.device("cpu")


def supernet_of(name):
    return build_supernet(name, {}, (3, 32, 32), 10, seed=0)


def train(name, images, epochs, file):
    supernet = supernet_of(name)
    supernet.normalize.fit(images.pixels[:500])
    trainer = Trainer(supernet, images, TrainingSettings(epochs=epochs, flip=True), 0, CPU)
    trainer.train(
        as_paths(Feasible(supernet.space).sample(trainer.steps, np.random.default_rng(0)))
    )
    save_file({name: x.contiguous() for name, x in supernet.state_dict().items()}, file)


def measure(contender, name, file, paths, calibration, validation, threads):
    """The accuracies, and the seconds that they took."""
    dedicate_process(threads)
    supernet = supernet_of(name)
    supernet.load_state_dict(load_file(file))
    if contender == "raynas":
        began = time.perf_counter()
        scores = Scorer(supernet, calibration, validation, SETTINGS, CPU).score(paths)
        return [score.accuracy for score in scores], time.perf_counter() - began
    network, select = getattr(peer_scorers, contender)(supernet)
    batches = [
        supernet.normalize(as_input(torch.tensor(images.pixels))).contiguous()
        for images in (calibration, validation)
    ]
    labels = torch.tensor(validation.labels)
    began = time.perf_counter()
    accuracies = peer_scorers.score_in_place(network, select, paths, *batches, labels)
    return accuracies, time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/scoring"))
    parser.add_argument("--paths", type=int, default=60)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    dedicate_process(args.threads)
    dataset = load_dataset(DataSettings(source=str(args.data / "cifar10_train.parquet")), 0)
    images = SETTINGS.images(dataset, args.seed)

    print("| Space | Peer | Its paths/s | raynas's | Ratio | Tau | Largest difference |")
    print("|---|---|---|---|---|---|---|")
    met = True
    for name, peers in PEERS.items():
        file = args.out / f"{name}-{args.epochs}.safetensors"
        if not file.exists():
            train(name, dataset.split(TRAIN), args.epochs, file)
        rng = np.random.default_rng(args.seed)
        paths = Feasible(supernet_of(name).space).unseen(args.paths, rng, ())
        results = {}
        for contender in ["raynas", *peers]:
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                job = pool.submit(measure, contender, name, file, paths, *images, args.threads)
                results[contender] = job.result()
        ours, our_seconds = results.pop("raynas")
        for peer, (theirs, seconds) in results.items():
            ratio, tau = seconds / our_seconds, kendalltau(ours, theirs)[0]
            print(
                f"| {name} | {peer} | {len(paths) / seconds:.2f} | {len(paths) / our_seconds:.2f} "
                f"| {ratio:.1f}x | {tau:.3f} | {np.abs(np.subtract(ours, theirs)).max():.1%} |",
                flush=True,
            )
            met &= ratio >= SPEEDUP and tau >= TAU
    print(f"\nTarget of {SPEEDUP}x with a tau of {TAU}: {'met' if met else 'missed'}")
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
