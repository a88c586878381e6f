"""Supernet training, images a second: raynas, its peers, and what each technique adds.

    python benchmarks/training.py --data DIR

All take the same uniform paths with the same optimiser, each in a new process. The peers' batches
are ready on the device, and raynas draws and augments its own. Steps are timed after a warm-up.
"""

from itertools import cycle

import peer_engines
import torch
import workloads
from workloads import clock, in_new_process

from raynas.data.splits import TRAIN
from raynas.engine.trainer import Trainer, TrainingSettings

STEPS = {"channels-last": None, "bf16": None, "kernels": {}}
GPU_STEPS = {"graphs": {"graphs": True}, "fused": {"graphs": True, "fuse": True}}


def target(workload, device):
    return 2 if device == "cpu" else 6 if workload.side == 32 else 3


def measure(device, contender, settings, workload, warm_up, paths, images):
    supernet = workload.supernet()
    if settings is None:
        network, select, prepare, autocast = peer_engines.set_up(contender, supernet, device)
        labels, optimiser = torch.tensor(images.labels, device=device), peer_engines.sgd(network)
        ready = (x.split(workload.batch) for x in (prepare(images.pixels), labels))
        batches = cycle(zip(*ready, strict=True))

        def train(paths):
            peer_engines.train_in_place(network, select, optimiser, paths, batches, autocast)
    else:
        settings = TrainingSettings(batch=workload.batch, flip=True, epochs=10**4, **settings)
        train = Trainer(supernet, images, settings, 0, device).train
    workloads.touch_heap()
    train(warm_up)
    began = clock(device)
    train(paths)
    return len(paths) * workload.batch / (clock(device) - began)


def main():
    parser = workloads.arguments(__doc__)
    parser.add_argument("--images", type=int, default=1024, help="timed; 4 times as many if small")
    parser.add_argument("--steps", nargs="+", choices=STEPS | GPU_STEPS)
    args = parser.parse_args()
    steps = STEPS | (GPU_STEPS if args.device == "cuda" else {})
    steps = {step: (STEPS | GPU_STEPS)[step] for step in args.steps or steps}
    rows, met = [], True
    for name, workload in workloads.chosen(args):
        count = args.images * (4 if "nasbench" in name else 1) // workload.batch
        space = workload.supernet().space
        # Every option once, so that nothing is captured or compiled on the clock.
        warm_up = [tuple(o % space.sizes) for o in range(space.sizes.max())]
        warm_up = warm_up if args.device == "cuda" else warm_up[:3]
        job = workload, warm_up, workload.paths(count, args.seed)
        images = workload.images(args.data, TRAIN, 4 * workload.batch)
        results = {
            step: in_new_process(measure, args, step, steps.get(step), *job, images)
            for step in [*workload.peers, *steps]
        }
        peer = max(workload.peers, key=results.__getitem__)
        base = results[peer][0]
        rate, memory = max(results[step] for step in steps if steps[step] is not None)
        rows.append(
            {
                "Space": name,
                "Batch": workload.batch,
                "Faster peer": peer,
                "Its images/s": f"{base:.0f}",
                "raynas's": f"{rate:.0f}",
                **{step: f"{results[step][0] / base:.1f}x" for step in steps},
            }
        )
        if args.device == "cuda":  # the backward pass moves twice the forward one's bytes
            most = workloads.images_a_second_at_most(torch.device("cuda"), workload, job[2][:8])
            rows[-1] |= {"Floor from bytes": f"{most / 3:.0f}", "Peak GB": f"{memory:.1f}"}
        met &= rate / base >= target(workload, args.device)
    workloads.print_table(rows)
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
