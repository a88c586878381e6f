"""An elastic ResNet-18 against ModelOpt's AutoNAS, on the same paths, and its memory.

python benchmarks/elastic_speed.py DATA_FOLDER CACHE_FOLDER

The memory is the peak of the trainer in the searches of `pretrained.py`, so run that first.
"""

import argparse
import copy
import itertools
import json
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from originals import MODELS, SIDES, fine_tune, load_splits, original
from pretrained import elastic_original, image_folder

from raynas import api
from raynas.data.splits import TRAIN
from raynas.engine.device import dedicate_process
from raynas.engine.trainer import Trainer
from raynas.engine.work import Bench
from raynas.inputs.loading import new_inputs

CPU, PATHS, BATCH, CALIBRATION, VALIDATION = torch.device("cpu"), 16, 32, 64, 128
SPEEDS, MEMORY = (3, 6), 1.5  # the targets: training and scoring beside AutoNAS, and the peak


def inputs_of(data, model, args):
    source = {"source": image_folder(data, args), "test": 0, "copies": False}
    sizes = {"calibration_images": CALIBRATION, "validation_images": VALIDATION}
    settings = {"limits": {"macs": "50%"}, "scoring": sizes}
    return new_inputs(*api.parse_request(elastic_original(data, model, args), source, settings))


def rate(work, paths):
    """Return paths for each CPU second, after one that is not timed."""
    work(paths[:1])
    began = time.process_time()
    work(paths)
    return len(paths) / (time.process_time() - began)


def speed(data, args):
    from pruning_peers import autonas_paths, autonas_rates

    dedicate_process(1)
    model, inputs = (
        original(MODELS[0], data, args.folder, args.cache),
        inputs_of(data, MODELS[0], args),
    )
    problem, space = inputs.problem, inputs.feasible.space
    configs, described = autonas_paths(model, torch.zeros(1, 3, SIDES[data], SIDES[data]), PATHS, 0)
    widest = space.architecture(space.widest)
    paths = [
        space.path(
            widest
            | {
                k: str(width)
                for name, (width, _) in x["convs"].items()
                if (k := f"{name}.width") in widest
            }
        )
        for x in described
    ]
    bench = Bench(problem, inputs.settings.scoring, CPU, inputs.data.split)
    trainer = Trainer(
        copy.deepcopy(problem.supernet), bench.split(TRAIN), inputs.settings.training, 0, CPU
    )
    ours = np.array([BATCH * rate(trainer.train, paths), rate(bench.scorer.score, paths)])
    print(f"{data}: raynas trains {ours[0]:.0f} images and scores {ours[1]:.2f} paths a second")
    images, labels = (x[:512] for x in load_splits(data, args.folder, args.cache)["train"])
    met = True
    for tuned, how in {False: "as documented", True: "tuned"}.items():
        theirs = autonas_rates(
            model, configs, images, labels, BATCH, CALIBRATION, VALIDATION, tuned
        )
        print(
            f"  AutoNAS {how}: {theirs[0]:.0f} and {theirs[1]:.2f}; raynas is",
            (ours / theirs).round(1),
        )
        met &= bool((ours / theirs >= SPEEDS).all())
    return met


def fine_tuning(data, model, args):
    torch.set_num_threads(1)
    network = original(model, data, args.folder, args.cache)
    fine_tune(network, load_splits(data, args.folder, args.cache)["train"], steps=8)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument(
        "--parts", nargs="+", choices=["speed", "memory"], default=["speed", "memory"]
    )
    args = parser.parse_args()
    met = [alone(speed, data, args) for data in SIDES if "speed" in args.parts]
    for model, data in itertools.product(MODELS, SIDES) if "memory" in args.parts else ():
        plain = alone(fine_tuning, data, model, args)
        for file in args.cache.glob(f"{data}-{model}-pdnas-*.json"):
            ours = json.loads(file.read_text())[0]["worker_mb"]
            print(f"{file.stem}: {ours} MB, against {plain} MB to fine-tune; {ours / plain:.2f}x")
            met.append(ours <= MEMORY * plain)
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
