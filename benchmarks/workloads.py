"""What the engine's benchmarks run on each kind of device, and how they are timed."""

import argparse
import os
import re
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from raynas.data.dataset import load_dataset
from raynas.data.images import Images
from raynas.data.sources import DataSettings
from raynas.data.splits import TRAIN, VALIDATION
from raynas.engine.device import dedicate_process
from raynas.engine.trainer import Trainer, TrainingSettings
from raynas.inputs.spaces import build_supernet
from raynas.space.limits import Feasible
from raynas.space.space import as_paths


@dataclass(frozen=True)
class Workload:
    space: str
    side: int
    batch: int  # the recipe's, for one device
    calibration: int
    validation: int
    peers: tuple[str, ...] = ("eager",)
    scale: dict = field(default_factory=dict)

    def supernet(self, weights=None):
        supernet = build_supernet(self.space, self.scale, (3, self.side, self.side), 10, seed=0)
        if weights:
            supernet.load_state_dict(load_file(weights))
        return supernet

    def paths(self, count, seed):
        return Feasible(self.supernet().space).unseen(count, np.random.default_rng(seed), ())

    def images(self, data, split, count):
        images = cifar(data).split(split).sample(count, np.random.default_rng(0))
        factor = self.side // 32
        return Images(images.pixels.repeat(factor, 1).repeat(factor, 2), images.labels)

    def scoring_images(self, data):
        return (
            self.images(data, TRAIN, self.calibration),
            self.images(data, VALIDATION, self.validation),
        )


CPU_WORKLOADS = {
    "nasbench201": Workload("nasbench201", 32, 64, 500, 1000, ("xautodl", "nni")),
    "nasbench-macro": Workload("nasbench-macro", 32, 64, 500, 1000),
    **{
        name: Workload(name, 32, 128, 64, 128)
        for name in ("shufflenetv2", "shufflenetv2+", "mobilenetv2", "mobilenetv2+")
    },
    "mobilenetv2-wide": Workload("mobilenetv2", 32, 128, 64, 128, scale={"widths": "wide"}),
}
GPU_WORKLOADS = {
    name: replace(w, calibration=1000, validation=1000, side=32 if "nasbench" in name else 224)
    for name, w in CPU_WORKLOADS.items()
}


def arguments(description, spaces=tuple(CPU_WORKLOADS)):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/scoring"))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--spaces", nargs="+", choices=CPU_WORKLOADS, default=spaces)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    return parser


def chosen(args):
    workloads = GPU_WORKLOADS if args.device == "cuda" else CPU_WORKLOADS
    return [(name, workloads[name]) for name in args.spaces]


@cache
def cifar(data):
    return load_dataset(DataSettings(source=str(data / "cifar10_train.parquet")), 0)


def trained_weights(name, workload, args, epochs=2):
    """A file of briefly trained weights, kept under --out."""
    file = args.out / f"{name}-{epochs}.safetensors"
    if not file.exists():
        dedicate_process(args.threads)
        supernet = workload.supernet()
        images = workload.images(args.data, TRAIN, 50_000 if workload.side == 32 else 4096)
        supernet.normalize.fit(images.pixels[:500])
        settings = TrainingSettings(epochs=epochs, flip=True, batch=workload.batch)
        trainer = Trainer(supernet, images, settings, 0, torch.device(args.device))
        paths = Feasible(supernet.space).sample(trainer.steps, np.random.default_rng(0))
        trainer.train(as_paths(paths))
        args.out.mkdir(parents=True, exist_ok=True)
        save_file({name: x.contiguous() for name, x in supernet.state_dict().items()}, file)
    return file


def in_new_process(function, args, *arguments):
    """What it returns, and the peak memory in GB. All get the same allocator and a cold cache."""
    with TemporaryDirectory() as cold, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cold, TRITON_CACHE_DIR=cold)
        return pool.submit(_run, function, args.threads, args.device, arguments).result()


def _run(function, threads, device, arguments):
    dedicate_process(threads)
    result = function(torch.device(device), *arguments)
    if device == "cuda":
        return result, torch.cuda.max_memory_reserved() / 1e9
    return result, process_kb("VmHWM") / 1e6


def process_kb(field):
    """Not from `getrusage`, whose peak includes the parent's."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def clock(device):
    """On one CPU thread it is the process's own time, which other programs disturb less."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    elif torch.get_num_threads() == 1:
        return time.process_time()
    return time.perf_counter()


def touch_heap():
    """So that a short timing does not pay for page faults that a long run pays only once."""
    for block in [torch.empty(2**28, dtype=torch.uint8) for _ in range(10)]:
        block[::4096] = 1


def images_a_second_at_most(device, workload, paths):
    """If a forward pass only moved each convolution's bf16 input and output, at copying speed."""
    moved, supernet = [], workload.supernet().eval()
    for conv in supernet.modules():
        if isinstance(conv, nn.Conv2d):
            conv.register_forward_hook(lambda _, x, y: moved.append(2 * (x[0].numel() + y.numel())))
    for path in paths:
        supernet.select(path)
        supernet(torch.zeros(1, 3, workload.side, workload.side))
    source, target = torch.zeros(2, 2**28, dtype=torch.uint8, device=device)
    began = clock(device)
    for _ in range(20):
        target.copy_(source)
    return 20 * 2 * source.nbytes / (clock(device) - began) / (sum(moved) / len(paths))


def print_table(rows):
    print(f"| {' | '.join(rows[0])} |\n{'|---' * len(rows[0])}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row.values()))} |")
    print(flush=True)
