"""Searches inside pretrained models, beside Torch-Pruning and ModelOpt.

python benchmarks/pretrained.py DATA_FOLDER CACHE_FOLDER --parts search table

`pruning_peers.py` writes the peers' rows into the same cache. Run both on one core each, as with
`taskset`, and download the models first. Finished parts are read from the cache.
"""

import argparse
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from metering import cached, timed
from originals import MODELS, SIDES, load_splits, original, use_one_core
from PIL import Image
from scipy.stats import kendalltau
from torch.nn import functional
from torch.utils.data import DataLoader

import raynas
from raynas.data.augmentation import as_input
from raynas.engine.device import to_arrays
from raynas.engine.work import Bench, Weights
from raynas.space.ladder import Ladder
from raynas.space.limits import Limits
from raynas.space.space import as_paths

SHARES = (1 / 2, 1 / 4, 1 / 8, 1 / 16)
# The first finalist's epochs, and each stage's paths, that fit the peers' CPU time on a Zen 3 core.
EFFORT = {
    ("flowers", MODELS[0]): (1.1, 32),
    ("flowers", MODELS[1]): (1.5, 64),
    ("cifar10", MODELS[0]): (1.8, 64),
    ("cifar10", MODELS[1]): (1.95, 64),
}
STAGES = 4
GAIN, TAU, TEXT_LOSS = 1, 0.6, 1  # the targets; the first and the last are points of accuracy
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def image_folder(data, args):
    """Return a folder of the training and validation images. No run can see the test images."""
    splits, folder = load_splits(data, args.folder, args.cache), args.cache / data
    for split, name in [] if folder.exists() else [("train", "train"), ("validation", "val")]:
        for index, (image, label) in enumerate(zip(*splits[split], strict=True)):
            (folder / name / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / name / str(label) / f"{index}.png")
    return folder


def elastic_original(data, model, args):
    example = torch.rand(2, 3, SIDES[data], SIDES[data])
    return raynas.elastic(original(model, data, args.folder, args.cache), example)


@torch.no_grad()
def on_the_test_split(network, data, args):
    """Return the accuracy in percent, and the loss."""
    images, labels = map(torch.tensor, load_splits(data, args.folder, args.cache)["test"])
    logits = torch.cat([network.eval()(as_input(chunk)) for chunk in images.split(50)])
    accuracy = 100 * (logits.argmax(1) == labels).float().mean().item()
    return accuracy, functional.cross_entropy(logits, labels).item()


def run_folder(data, model, method, args):
    return args.cache / f"{data}-{model}-{method}-{args.seed}"


def search(data, model, method, args):
    """`spos` is the same run without shrinking. It spends the time on more paths in the search."""
    out, folder, results = run_folder(data, model, method, args), image_folder(data, args), []
    shutil.rmtree(out, ignore_errors=True)
    original(model, data, args.folder, args.cache)  # no contender pays for its fine-tuning
    epochs, paths = EFFORT[data, model]
    settings = {
        "method": method,
        "seed": args.seed,
        "limits": {"macs": "50%"},
        "elastic": {"original_epochs": 0},
        "training": {"flip": True, "epochs": round(epochs)},
        "shrinking": {"stages": STAGES, "paths": paths},
        "scoring": {"calibration_images": 32, "validation_images": 64},
        "search": {
            "evaluations": paths * (1 if method == "pdnas" else STAGES + 1),
            "population": 16,
        },
        "confirm": {"epochs": epochs},
    }

    def part():
        source = {"source": folder, "test": 0, "copies": False}
        space = elastic_original(data, model, args)
        results.append(raynas.search(space, source, out=out, **settings))
        return [{}]

    [spent], [result] = timed(part), results
    rows = []
    print({work: round(seconds) for work, seconds in result.run.manifest.seconds.items()})
    for share, row in zip(
        SHARES, sorted(result.finalists, key=lambda x: -x.costs["macs"]), strict=True
    ):
        network = result.supernet.extract(result.supernet.space.path(row.architecture))
        network.load_state_dict(
            {n: torch.tensor(x) for n, x in result.run.arrays(row.file).items()}
        )
        rows.append(
            {"data": data, "model": model, "peer": method, "seed": args.seed, "share": share}
            | {"resolution": int(row.architecture["resolution"]), "macs": row.costs["macs"]}
            | {
                "validation": 100 * row.score.merit,
                "test": on_the_test_split(network, data, args)[0],
            }
            | spent
        )
    return rows


def searches(args):
    for method, model, data in itertools.product(args.methods, args.models, args.data):
        file = Path(f"{run_folder(data, model, method, args)}.json")
        for row in cached(file, lambda: search(data, model, method, args)):  # noqa: B023
            print(row, flush=True)
    return True


def table(args):
    """Print test accuracies. A peer's best resolution is the one that validates best."""
    rows = [json.loads(line) for line in (args.cache / "peers.jsonl").read_text().splitlines()]
    for file in args.cache.glob(f"*-{args.seed}.json"):
        rows += [row for row in json.loads(file.read_text()) if "peer" in row]
    halved, ahead, gains = [], [], []
    for model, data in itertools.product(args.models, args.data):
        print(f"\n{data}, {model}: at", *(f"1/{1 / share:g}" for share in SHARES), "of the MACs")
        here = [row for row in rows if (row["data"], row["model"]) == (data, model)]
        ours = {}
        for method in args.methods:
            own = [row for row in here if row["peer"] == method]
            ours[method] = {row["share"]: row["test"] for row in own}
            print(f"  {method}:", *(f"{r['test']:.1f}" for r in own), f"in {own[0]['cpu']:.0f} s")
        gains += [ours["pdnas"][share] - test for share, test in ours.get("spos", {}).items()]
        for peer in dict.fromkeys(row["peer"] for row in here if row["peer"] not in ours):
            own = [row for row in here if row["peer"] == peer]
            full = [row for row in own if row["resolution"] == SIDES[data]]
            groups = [group for s in SHARES if (group := [r for r in own if r["share"] == s])]
            best = [max(group, key=lambda row: row["validation"]) for group in groups]
            tuned = [f"{r['test']:.1f} (1/{1 / r['share']:g}, {r['resolution']})" for r in best]
            print(f"  {peer}:", *(f"{r['test']:.1f}" for r in full), "| at its best side:", *tuned)
            halved += [ours["pdnas"][row["share"] / 2] >= row["test"] for row in full]
            ahead += [ours["pdnas"][row["share"]] > row["test"] for row in best]
    print(f"\nA peer's accuracy with half its MACs: {sum(halved)} of {len(halved)}")
    print(f"Ahead of a peer at its best resolution: {sum(ahead)} of {len(ahead)}")
    if gains:
        print(f"Shrinking gains {np.mean(gains):.1f} points on average; the target is {GAIN}")
    return all(halved + ahead) and (not gains or np.mean(gains) >= GAIN)


def ranking(args):
    """Print how well a finished run's supernet ranks 20 random paths of a quarter of the MACs."""
    taus = []
    for model, data in itertools.product(args.models, args.data):
        out = run_folder(data, model, "pdnas", args)
        rows = cached(Path(f"{out}.ranking"), lambda: ranked(out, data, model, args))  # noqa: B023
        divergence, accuracy, loss = np.array(rows).T
        taus.append(kendalltau(divergence, loss)[0])
        print(
            f"{data}, {model}: Kendall's tau with the test loss is "
            f"{taus[-1]:.2f} by divergence, and "
            f"{kendalltau(-accuracy, loss)[0]:.2f} by accuracy"
        )
    return min(taus) >= TAU


def ranked(out, data, model, args):
    result = raynas.load(out, elastic_original(data, model, args))
    space, settings = result.supernet.space, result.settings
    ladder = Ladder(space, Limits(macs="25%"), None, 1)
    drawn = ladder.sample(500, np.random.default_rng(args.seed))
    paths = as_paths(drawn[space.costs(drawn)[:, 0] > 0.97 * ladder.bounds[0]])[:20]
    bench = Bench(result.problem(), settings.scoring, torch.device("cpu"), result.dataset.split)
    weights = Weights(0, lambda: to_arrays(result.supernet.state_dict()))
    training, rows = settings.training.model_copy(update={"epochs": settings.confirm.epochs}), []
    for path, score in zip(paths, bench.scorer_with(weights).score(paths), strict=True):
        trainer = bench.trainer_of(path, training, args.seed, weights)
        trainer.fit()
        bench.judge.calibrate(trainer.network)
        rows.append(
            [score.divergence, score.merit, on_the_test_split(trainer.network, data, args)[1]]
        )
    return rows


class ByLength:
    """Batches of texts of about one length, which need little padding."""

    def __init__(self, rows, size):
        self.lengths, self.batch_size = torch.tensor([len(row["input_ids"]) for row in rows]), size

    def __iter__(self):
        batches = (
            (self.lengths + 4 * torch.rand(len(self.lengths))).argsort().split(self.batch_size)
        )
        return (batches[index].tolist() for index in torch.randperm(len(batches)))

    def __len__(self):
        return -(-len(self.lengths) // self.batch_size)


def banking(args):
    from transformers import (
        AutoModelForSequenceClassification,
        AutoTokenizer,
        DataCollatorWithPadding,
    )

    tokenizer = AutoTokenizer.from_pretrained(TEXT_MODEL)
    train, test = (
        pq.read_table(args.folder / f"banking77_{name}.parquet").to_pylist()
        for name in ("train", "test")
    )
    intents, collate = sorted({row["label"] for row in train}), DataCollatorWithPadding(tokenizer)
    train, test = (
        [
            {
                **tokenizer(row["text"], truncation=True, max_length=64),
                "labels": intents.index(row["label"]),
            }
            for row in rows
        ]
        for rows in (train, test)
    )
    train = [train[index] for index in np.random.default_rng(0).permutation(len(train))]
    data = {
        "train": DataLoader(
            train[1000:], batch_sampler=ByLength(train[1000:], 32), collate_fn=collate
        ),
        "validation": DataLoader(train[:1000], 32, collate_fn=collate),
    }
    torch.manual_seed(args.seed)
    model = AutoModelForSequenceClassification.from_pretrained(TEXT_MODEL, num_labels=len(intents))
    example = {name: x for name, x in collate(train[:2]).items() if name != "labels"}
    shutil.rmtree(out := args.cache / f"banking77-{args.seed}", ignore_errors=True)
    settings = {"limits": {"macs": "50%"}, "elastic": {"budgets": 1}, "training": {"epochs": 3}}
    settings |= {"shrinking": {"paths": 32}, "seed": args.seed}
    result = raynas.search(raynas.elastic(model, example), data, out=out, **settings)

    @torch.no_grad()
    def accuracy(network):
        batches = DataLoader(
            sorted(test, key=lambda row: len(row["input_ids"])), 64, collate_fn=collate
        )
        hits = sum((network.eval()(**x).logits.argmax(1) == x["labels"]).sum() for x in batches)
        return 100 * hits.item() / len(test)

    whole, best = result.run.manifest.original, result.best
    return [
        {"network": "original", "macs": whole.costs["macs"], "validation": 100 * whole.score}
        | {"test": accuracy(result.problem().teacher)},
        {"network": "searched", "macs": best.macs, "validation": 100 * best.score}
        | {"test": accuracy(best.module())},
    ]


def text(args):
    file = args.cache / f"banking77-{args.seed}.json"
    whole, searched = cached(file, lambda: timed(lambda: banking(args)))
    print(whole, searched, sep="\n")
    return whole["test"] - searched["test"] <= TEXT_LOSS


PARTS = {"search": searches, "ranking": ranking, "text": text, "table": table}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument(
        "--methods", nargs="+", choices=["pdnas", "spos"], default=["pdnas", "spos"]
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--data", nargs="+", choices=list(SIDES), default=list(SIDES))
    parser.add_argument("--seed", type=int, default=3, help="lower ones were used in tuning")
    args = parser.parse_args()
    use_one_core()
    met = [PARTS[part](args) for part in args.parts]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
