"""Torch-Pruning and ModelOpt's FastNAS and AutoNAS on the originals, at equal CPU time.

python benchmarks/pruning_peers.py DATA_FOLDER CACHE_FOLDER

A run makes networks for three budgets in a fixed CPU time. What the teacher and the search
leave is split evenly for fine-tuning. Each network adds a line to CACHE_FOLDER/peers.jsonl.
"""

import argparse
import copy
import itertools
import json
import random
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import modelopt.torch.nas as mtn
import modelopt.torch.prune as mtp
import numpy as np
import torch
import torch.nn.functional as F
import torch_pruning as tp
import torchvision
from modelopt.torch.nas.autonas import EvolveSearcher, IterativeSearcher
from modelopt.torch.nas.patch import prep_for_eval
from modelopt.torch.nas.utils import sort_parameters
from originals import (
    MODELS,
    SECONDS,
    SIDES,
    accuracy,
    batches,
    count_macs,
    fine_tune,
    load_splits,
    normalise,
    original,
    predict,
    prefers_bf16,
    resize,
    use_one_core,
)
from torch import nn

SHARES = (1 / 2, 1 / 4, 1 / 8)
# ResNet-18 at half the side has a quarter of the MACs, but for its classifier.
TOLERANCE = 1.001
# AutoNAS's parts of a run: the supernet, and each of the three searches.
SUPERNET_PART, SEARCH_PART = 1 / 6, 1 / 30
# Torch-Pruning's best (scope, importance) on validation data.
MODES = {
    "resnet18.a1_in1k": ("global", "taylor"),
    "mobilenetv3_large_100.ra_in1k": ("isomorphic", "taylor"),
}


@dataclass
class Work:
    """What a peer starts from. It returns one network for each (MAC limit, resolution)."""

    name: str
    model: nn.Module
    train: tuple
    budgets: list
    teacher: object
    seconds: float
    seed: int


def example_at(resolution):
    return torch.zeros(1, 3, resolution, resolution)


class NearestPruner(tp.pruner.BasePruner):
    """Rounds to the nearest multiple. Rounding down halves or skips the narrowest layers."""

    def _round_to(self, n_pruned, current_channels, round_to):
        kept = round_to * max(1, round((current_channels - n_pruned) / round_to))
        return max(current_channels - kept, 0)


def root_name(model, group):
    return next(name for name, each in model.named_modules() if each is group[0].dep.target.module)


def channel_scores(work, importance, resolution):
    """Return the importance of each group's channels, by the name of the group's root."""
    model = copy.deepcopy(work.model)
    measure = tp.importance.GroupMagnitudeImportance()
    if importance == "taylor":
        measure = tp.importance.GroupTaylorImportance()
        for _, inputs, labels in itertools.islice(batches(work.train, 32, work.seed), 4):
            F.cross_entropy(model(resize(inputs, resolution)), labels).backward()
    graph = tp.DependencyGraph().build_dependency(model, example_at(32))
    groups = graph.get_all_groups(ignored_layers=[model.get_classifier()])
    return {root_name(model, group): measure(group) for group in groups}


def cut(model, scores, scope, ratio):
    model = copy.deepcopy(model)
    NearestPruner(
        model,
        example_at(32),
        lambda group: scores[root_name(model, group)],
        pruning_ratio=ratio,
        global_pruning=scope != "local",
        isomorphic=scope == "isomorphic",
        ignored_layers=[model.get_classifier()],
        round_to=8,
    ).step()
    return model


def cut_to_fit(model, scores, scope, limit, resolution):
    low, high = 0.0, 1.0
    for _ in range(7):
        ratio = (low + high) / 2
        pruned = cut(model, scores, scope, ratio)
        if count_macs(pruned, resolution) <= limit:
            best, high = pruned, ratio
        else:
            low = ratio
    return best


def torch_pruning(work):
    scope, importance = MODES[work.name]
    resolutions = {resolution for _, resolution in work.budgets}
    scores = {each: channel_scores(work, importance, each) for each in resolutions}
    return [
        cut_to_fit(work.model, scores[resolution], scope, limit, resolution)
        for limit, resolution in work.budgets
    ]


def resized(work):
    return [copy.deepcopy(work.model) for _ in work.budgets]


def for_modelopt(work):
    """Copy the original. In timm's MobileNetV3 ModelOpt finds only the gates' inner widths."""
    if not work.name.startswith("mobilenetv3_large"):
        return copy.deepcopy(work.model).to(memory_format=torch.contiguous_format)
    twin = torchvision.models.mobilenet_v3_large(
        num_classes=work.model.num_classes, dropout=0.0, norm_layer=nn.BatchNorm2d
    )
    for ours, theirs in zip(
        twin.state_dict().values(), work.model.state_dict().values(), strict=True
    ):
        ours.copy_(theirs.reshape(ours.shape))
    inputs = normalise(work.train[0][:2])
    torch.testing.assert_close(twin.eval()(inputs), work.model(inputs), atol=1e-3, rtol=1e-3)
    return twin


def width_rules(eighths):
    ratios = tuple(each / 8 for each in eighths)
    features = {"features_ratio": ratios, "feature_divisor": 8}
    return {
        "nn.Conv2d": {"channels_ratio": ratios, "kernel_size": (), "channel_divisor": 8},
        "nn.BatchNorm2d": features,
        "nn.Linear": features,
    }


def closeness_to(model, work, resolution):
    """Return a score function: minus the divergence from `model` as it is now.

    Batch norms use the statistics of the scored batch, so one pass both calibrates and scores.
    """
    count = 64 if resolution <= 64 else 32
    inputs = resize(normalise(work.train[0][:count]), resolution)

    @torch.no_grad()
    def log_probabilities(network):
        with mtn.no_modelopt_patches(), torch.autocast("cpu", enabled=prefers_bf16(work.model)):
            logits = network.train()(inputs).float()
            network.eval()
        return F.log_softmax(logits / 2, 1)

    targets = log_probabilities(copy.deepcopy(model))

    def score(network):
        outputs = log_probabilities(network)
        return -float(F.kl_div(outputs, targets, reduction="batchmean", log_target=True))

    return score


@mtn.no_modelopt_patches()
def fastnas(work):
    """The checkpoint lets the three searches share one set of sensitivities."""
    model = for_modelopt(work)
    score = closeness_to(model, work, work.budgets[1][1])
    with tempfile.TemporaryDirectory() as folder:
        config = {"score_func": score, "checkpoint": f"{folder}/search.pth", "verbose": False}
        return [
            mtp.prune(
                copy.deepcopy(model),
                [("fastnas", width_rules(range(1, 9)))],
                {"flops": 2 * limit},
                example_at(resolution),
                config,
            )[0]
            for limit, resolution in work.budgets
        ]


class TimedEvolution(EvolveSearcher):
    """AutoNAS's evolution, stopped by the clock and started from networks that fit.

    In a few seconds, its random samples seldom land just under a budget.
    """

    def __init__(self, starts, seconds):
        super().__init__()
        self.starts, self.deadline = starts, time.process_time() + seconds

    def before_search(self):
        # The parent's lower bound on the cost could rule out the starts.
        IterativeSearcher.before_search(self)
        self.candidates = [{"config": config} for config in self.starts]

    def sample(self):
        if not self.starts:
            return super().sample()
        mtn.select(self.model, self.starts[-1])
        return {"config": self.starts.pop()}

    def early_stop(self):
        return not self.starts and time.process_time() > self.deadline


def widest_uniform(supernet, depth, limit, resolution):
    for level in np.linspace(1, 0, 15):

        def width(choices, level=level):
            return choices[round(level * (len(choices) - 1))]

        config = mtn.sample(supernet, {"*": width, "*.depth": depth})
        if count_macs(supernet, resolution) <= 0.99 * limit:
            break
    return config


def draw_subnet(supernet, inputs):
    mtn.sample(supernet)


# ModelOpt's own hooks would also calibrate batch norms on 50 batches at every call of eval().
@mtn.no_modelopt_patches()
def autonas(work):
    model = for_modelopt(work)
    # It finds no depths in torchvision's MobileNetV3, which then needs narrower layers.
    narrowest = 1 if work.name.startswith("mobilenetv3") else 2
    rules = width_rules(range(narrowest, 9)) | {"nn.Sequential": {"min_depth": 1}}
    supernet = mtn.convert(copy.deepcopy(model), [("autonas", rules)])
    sort_parameters(supernet)
    with supernet.register_forward_pre_hook(draw_subnet):
        fine_tune(
            supernet,
            work.train,
            seconds=SUPERNET_PART * work.seconds,
            teacher=work.teacher,
            resolution=work.budgets[1][1],
            seed=work.seed,
        )
    networks = []
    for limit, resolution in work.budgets:
        network = copy.deepcopy(supernet)
        starts = [widest_uniform(network, depth, limit, resolution) for depth in (min, max)]
        config = {
            "score_func": closeness_to(model, work, resolution),
            "population_size": 6,
            "candidate_size": 2,
            "mutation_prob": 0.2,
            "verbose": False,
        }
        searcher = TimedEvolution(starts, SEARCH_PART * work.seconds)
        searcher.search(network, {"flops": 2 * limit}, example_at(resolution), config)
        networks.append(mtn.export(network))
    return networks


def timing_supernet(model):
    model = copy.deepcopy(model).to(memory_format=torch.contiguous_format)
    return mtn.convert(model, [("autonas", width_rules(range(2, 9)) | {"nn.Sequential": None})])


@mtn.no_modelopt_patches()
def autonas_paths(model, example, count, seed):
    """Sample AutoNAS subnets of full depth and kernels, with widths in eighths from 2/8 up.

    Return (configurations, descriptions). A description is
    {"convs": {name: (out_channels, kernel)}, "depth": {stage: blocks}}.
    """
    supernet, rng = timing_supernet(model).eval(), random.Random(seed)
    configs, descriptions = [], []
    for _ in range(count):
        configs.append(mtn.sample(supernet, rng.choice))
        supernet(example)
        convs = {
            name: (each.out_channels, each.kernel_size[0])
            for name, each in supernet.named_modules()
            if isinstance(each, nn.Conv2d)
        }
        stages = supernet.named_children()
        depth = {name: len(each) for name, each in stages if isinstance(each, nn.Sequential)}
        descriptions.append({"convs": convs, "depth": depth})
    return configs, descriptions


def autonas_rates(model, configs, images, labels, batch, calibration, validation, tuned):
    """Return (training images, paths scored) per CPU second, each after one untimed path.

    `images` are uint8 [n, h, w, 3] or normalised floats [n, 3, h, w]. `batch`, `calibration` and
    `validation` count images. `tuned` adds channels-last, the fused optimiser and any bf16.
    """
    layout = torch.channels_last if tuned else torch.contiguous_format
    images, labels = torch.as_tensor(images), torch.as_tensor(labels)
    images = normalise(images.numpy()) if images.dtype == torch.uint8 else images
    images = images.contiguous(memory_format=layout)
    supernet = timing_supernet(model).to(memory_format=layout)
    optimiser = torch.optim.AdamW(supernet.parameters(), 1e-4, fused=True if tuned else None)
    steps = itertools.cycle(range(0, len(images) - batch + 1, batch))

    # With ModelOpt's hooks on, a training pass would draw a subnet of its own.
    @mtn.no_modelopt_patches()
    def train():
        first = next(steps)
        with torch.autocast("cpu", enabled=tuned and prefers_bf16(model)):
            logits = supernet.train()(images[first : first + batch])
        F.cross_entropy(logits.float(), labels[first : first + batch]).backward()
        optimiser.step()
        optimiser.zero_grad()

    def forward(network, inputs):
        return torch.cat([network(chunk) for chunk in inputs.split(batch)])

    @torch.no_grad()
    @torch.autocast("cpu", enabled=tuned and prefers_bf16(model))
    def score():
        prep_for_eval(supernet, lambda network: forward(network, images[:calibration]))
        guesses = forward(supernet, images[-validation:]).argmax(1)
        return float((guesses == labels[-validation:]).float().mean())

    def paths_per_second(work):
        mtn.select(supernet, configs[0])
        work()
        start = time.process_time()
        for config in configs:
            mtn.select(supernet, config)
            work()
        return len(configs) / (time.process_time() - start)

    return batch * paths_per_second(train), paths_per_second(score)


PEERS = {"torch-pruning": torch_pruning, "resized": resized, "fastnas": fastnas, "autonas": autonas}
RUNS = [
    "torch-pruning:full",
    "torch-pruning:lower",
    "resized:lower",
    "fastnas:full",
    "autonas:full",
    "fastnas:lower",
    "autonas:lower",
]


def resolution_for(model, side, limit, peer, lower):
    """Return the side at which a peer runs, or None if it cannot meet the limit."""
    if not lower:
        return side
    if peer == "resized":
        return next(
            (each for each in range(side, 15, -4) if count_macs(model, each) <= limit), None
        )
    # Take the lower side that still leaves something to prune.
    return side // 2 if count_macs(model, side // 2) > limit else side * 3 // 4


def run(data, name, peer, lower, args):
    model = original(name, data, args.folder, args.cache)
    splits, side = load_splits(data, args.folder, args.cache), SIDES[data]
    budgets, keys = [], []
    for share in SHARES:
        limit = TOLERANCE * share * count_macs(model, side)
        if resolution := resolution_for(model, side, limit, peer, lower):
            budgets.append((limit, resolution))
            key = {"data": data, "model": name, "peer": peer, "seed": args.seed}
            keys.append(key | {"share": share, "resolution": resolution})
    file = args.cache / "peers.jsonl"
    rows = [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []
    missing = [key for key in keys if not any(key.items() <= row.items() for row in rows)]
    if not missing:
        return

    random.seed(args.seed)
    torch.manual_seed(args.seed)
    start = time.process_time()
    logits = predict(model, splits["train"][0])

    def teacher(step, rows, inputs):
        return logits[rows]

    work = Work(name, model, splits["train"], budgets, teacher, SECONDS[name], args.seed)
    networks = PEERS[peer](work)
    shared = (time.process_time() - start) / len(networks)
    for key, network, (limit, resolution) in zip(keys, networks, budgets, strict=True):
        if key not in missing:
            continue
        macs = count_macs(network, resolution)
        assert macs <= limit, f"{key} has {macs} MACs, above {limit:.0f}"
        start = time.process_time()
        fine_tune(
            network,
            splits["train"],
            seconds=work.seconds / len(SHARES) - shared,
            teacher=teacher,
            resolution=resolution,
            seed=args.seed,
        )
        seconds = round(shared + time.process_time() - start, 1)
        scores = {
            each: accuracy(network, splits[each], resolution) for each in ("validation", "test")
        }
        line = json.dumps(key | {"macs": macs} | scores | {"seconds": seconds})
        print(line, f"({shared:.1f} s before fine-tuning)", flush=True)
        with file.open("a") as stream:
            stream.write(line + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--data", nargs="+", choices=list(SIDES), default=list(SIDES))
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    use_one_core()
    for each, name, data in itertools.product(args.runs, args.models, args.data):
        peer, resolutions = each.split(":")
        run(data, name, peer, resolutions == "lower", args)


if __name__ == "__main__":
    main()
