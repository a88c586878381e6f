"""What a training step pays for its ranks: raynas against DistributedDataParallel, over gloo.

    python benchmarks/data_parallel.py

A step's overhead is its time less that of the same ranks training side by side with no exchange.
Each rank has one thread and 16 images of 8x8, so that the exchange is a large share of a step.
"""

import copy
import os
import socket
import time
import warnings
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import distributed, multiprocessing
from torch.nn.parallel import DistributedDataParallel

from raynas.data.images import Images
from raynas.engine.device import dedicate_process
from raynas.engine.trainer import Trainer, TrainingSettings
from raynas.inputs.spaces import build_supernet
from raynas.space.limits import Feasible

SPACES = ("nasbench-macro", "nasbench201")
STEPS, ROUNDS, SPEEDUP = 12, 5, 2


def contenders(supernet, images, ranks):
    """For each, a function that takes a step on every path."""

    def trainer(network, batch=16):
        return Trainer(network, images, TrainingSettings(batch=batch), 0, torch.device("cpu"))

    alone, ours = trainer(copy.deepcopy(supernet)), trainer(copy.deepcopy(supernet), 16 * ranks)
    ours.group = distributed.group.WORLD if ranks > 1 else None
    theirs = trainer(supernet)  # sets the weights' layout, which DDP reads
    theirs.network = DistributedDataParallel(
        supernet, find_unused_parameters=True, broadcast_buffers=False
    )
    return (
        alone.train,
        ours.train,
        lambda paths: theirs._train([supernet.select(path)] for path in paths),
    )


def measure(rank, ranks, folder, results):
    warnings.filterwarnings("ignore", "Grad strides")  # they differ only on axes of length 1
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=ranks)
    dedicate_process(1)
    rng = np.random.default_rng(0)
    images = Images(rng.integers(256, size=(512, 8, 8, 3), dtype=np.uint8), np.arange(512) % 10)
    for name in SPACES:
        supernet = build_supernet(name, {}, (3, 8, 8), 10, seed=0)
        paths = Feasible(supernet.space).unseen(STEPS, rng, ())
        functions, times = contenders(supernet, images, ranks), []
        for function in functions * (1 + ROUNDS):
            distributed.barrier()
            began = time.perf_counter()
            function(paths)
            distributed.barrier()
            times.append((time.perf_counter() - began) / STEPS * 1e3)
        sent = []
        for path in paths:
            supernet.select(path)
            supernet(torch.rand(2, 3, 8, 8)).sum().backward()
            sent.append(sum(p.nbytes for p in supernet.parameters() if p.grad is not None))
            supernet.zero_grad()
        whole = sum(p.nbytes for p in supernet.parameters())
        if rank == 0:
            results.put((name, np.mean(sent), whole, *np.median(np.reshape(times[3:], (-1, 3)), 0)))


def main():
    print("| Space | Ranks | MB: raynas | DDP | Step alone, ms | Overhead: raynas | DDP | Ratio |")
    print("|---|---|---|---|---|---|---|---|")
    met, results = True, multiprocessing.get_context("spawn").SimpleQueue()
    for ranks in (1, 2, 4):
        with TemporaryDirectory() as folder:
            multiprocessing.spawn(measure, (ranks, folder, results), ranks)
        for _ in SPACES:
            name, sent, whole, alone, ours, theirs = results.get()
            ratio = f"{(theirs - alone) / (ours - alone):.1f}x" if ranks > 1 else ""
            print(
                f"| {name} | {ranks} | {sent / 1e6 * (ranks > 1):.1f} | {whole / 1e6:.1f} | "
                f"{alone:.1f} | {ours - alone:.1f} | {theirs - alone:.1f} | {ratio} |",
                flush=True,
            )
            met &= theirs - alone >= SPEEDUP * (ours - alone)
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
