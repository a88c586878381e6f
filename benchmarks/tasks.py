"""The searches of the segmentation, audio and text examples, beside plain PyTorch training.

    python benchmarks/tasks.py --data DIR --out runs/tasks

Each task has one search with the example's own settings, and a retraining of the front's best. The
baseline is the space's largest network, trained by a plain loop with the retraining's loaders,
loss, optimiser, schedule and epochs. It tries two learning rates, and keeps the better on the
validation split. Every network is chosen before its test score is computed.

The seconds of a search and of a retraining include Ray's processes, and the baseline's include
both rates. Finished parts are kept under --out, and an interrupted part starts again.
"""

import argparse
import json
import math
import shutil
import sys
from importlib import import_module
from pathlib import Path

import torch
from metering import cached, timed
from torch import nn
from torchmetrics.classification import BinaryJaccardIndex, MulticlassAccuracy

import raynas

EXAMPLES = Path(__file__).parents[1] / "examples"
# For each example: the name of its space, its path within --data, and its metric.
TASKS = {
    "segmentation": ("UNet", "nuclei.parquet", BinaryJaccardIndex()),
    "audio": ("network", "spoken_digits.parquet", MulticlassAccuracy(10, average="micro")),
    "text": ("Classifier", ".", MulticlassAccuracy(77, average="micro")),
}
RATE_FACTORS = (1, 1 / 3)  # of the example's learning rate


def output_and_target(network, batch):
    if isinstance(batch, dict):
        return network(batch["tokens"], batch["mask"]), batch["labels"]
    inputs, target = batch
    return network(inputs), target


@torch.no_grad()
def score(network, loader, metric):
    network.eval()
    metric.reset()
    for batch in loader:
        metric.update(*output_and_target(network, batch))
    return metric.compute().item()


def train_plainly(network, loader, loss, training, rate):
    """Train by AdamW, with a linear ramp and a cosine decay of the learning rate."""
    matrices = [weight for weight in network.parameters() if weight.ndim > 1]
    vectors = [weight for weight in network.parameters() if weight.ndim <= 1]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
    optimiser = torch.optim.AdamW(groups, rate, weight_decay=training.weight_decay, fused=True)
    steps = training.epochs * len(loader)

    def factor(step):
        ramp = min(1, (step + 1) / (training.ramp * steps))
        return ramp * (1 + math.cos(math.pi * step / steps)) / 2

    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, factor)
    network.train()
    for _ in range(training.epochs):
        for batch in loader:
            optimiser.zero_grad()
            loss(*output_and_target(network, batch)).backward()
            nn.utils.clip_grad_norm_(network.parameters(), training.clip)
            optimiser.step()
            schedule.step()


class Comparison:
    """One task's three parts. Each method returns its rows of the table."""

    def __init__(self, name, args):
        space, file, self.metric = TASKS[name]
        self.example = import_module(name)
        self.space = getattr(self.example, space)
        self.data = self.example.load_data(args.data / file)
        self.seed = args.seed
        self.folder = args.out / f"{name}-seed{args.seed}"

    def search(self):
        result = raynas.search(
            self.space,
            self.data,
            task=self.example.TASK,
            out=self.folder / "search",
            seed=self.seed,
            **self.example.SETTINGS,
        )
        best = result.front[0]
        close = [found for found in result.front if best.score - found.score <= best.standard_error]
        smallest = min(close, key=lambda found: found.macs)
        smallest_test = score(smallest.module(), self.data["test"], self.metric)
        return [
            row_of("front's best", best, result.test_score),
            row_of("smallest within 1 SE", smallest, smallest_test),
        ]

    def retraining(self):
        result = raynas.retrain(
            self.folder / "search",
            data=self.data,
            task=self.example.TASK,
            out=self.folder / "retraining",
        )
        return [row_of("best, retrained", result.best, result.test_score)]

    def baseline(self):
        searched = raynas.load(self.folder / "search")
        training = raynas.load(self.folder / "retraining").settings.training
        space, example_input = searched.supernet.space, searched.supernet.example
        largest = space.path(json.loads(searched.run.manifest.largest))
        networks, scores = {}, {}
        for factor in RATE_FACTORS:
            rate = factor * training.learning_rate
            torch.manual_seed(self.seed)
            network = raynas.Supernet(self.space(), example_input).extract(largest)
            train_plainly(network, self.data["train"], self.example.TASK.loss, training, rate)
            networks[rate] = network
            scores[rate] = score(network, self.data["validation"], self.metric)
            print(f"At a rate of {rate:.2g}: {scores[rate]:.4f} on validation", file=sys.stderr)
        rate = max(scores, key=scores.get)
        row = {
            "network": "largest, plain loop",
            "weights": f"{training.epochs} epochs at {rate:.2g}",
            "validation": scores[rate],
            "test": score(networks[rate], self.data["test"], self.metric),
            "macs": space.cost(largest)["macs"],
        }
        return [row]


def row_of(title, network, test_score):
    return {
        "network": title,
        "weights": network.weights,
        "validation": network.score,
        "test": test_score,
        "macs": network.macs,
    }


def measured(folder, part):
    def compute():
        shutil.rmtree(folder / part.__name__, ignore_errors=True)
        return timed(part)

    return cached(folder / f"{part.__name__}.json", compute)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="the folder of Parquet files")
    parser.add_argument("--out", type=Path, default=Path("runs/tasks"))
    parser.add_argument("--seed", type=int, default=2, help="0 and 1 were used in tuning")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    args = parser.parse_args()
    sys.path.insert(0, str(EXAMPLES))

    lines = [
        "| Task | Metric | Network | Weights | Validation | Test | MACs | CPU s | Wall s |",
        "|---|---|---|---|---|---|---|---|---|",
    ]
    for name in args.tasks:
        comparison = Comparison(name, args)
        metric = comparison.example.TASK.metric.name
        for part in (comparison.search, comparison.retraining, comparison.baseline):
            lines.extend(
                f"| {name} | {metric} | {row['network']} | {row['weights']} "
                f"| {row['validation']:.4f} | {row['test']:.4f} | {row['macs']:,} "
                f"| {row['cpu']:.0f} | {row['wall']:.0f} |"
                for row in measured(comparison.folder, part)
            )
    print("\n".join(lines))


if __name__ == "__main__":
    main()
