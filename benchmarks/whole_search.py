"""A whole search through the command line, beside a script that does the same work with a peer.

    python benchmarks/whole_search.py --data DIR

Both start cold, read the same Parquet file, take the same training steps and score as many paths on
as many images, with all cores. The peer has no discriminator, evolution, checkpoints or Ray to pay
for, and no augmentation.
"""

import subprocess
import sys
import time
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import peer_engines
import pyarrow.parquet as pq
import torch
import workloads

from raynas.data.dataset import load_dataset
from raynas.data.sources import DataSettings
from raynas.data.splits import TRAIN
from raynas.engine.device import dedicate_process
from raynas.engine.scorer import ScoringSettings
from raynas.engine.trainer import TrainingSettings
from raynas.seeds import stream
from raynas.tasks.classification import Classification

TARGETS = {"cpu": 2.5, "cuda": 3}


def with_peer(args, workload):
    dedicate_process(torch.get_num_threads())
    device, supernet = torch.device(args.device), workload.supernet()
    dataset = load_dataset(DataSettings(source=str(args.peer_on), size=workload.side), 0)
    network, select, prepare, autocast = peer_engines.set_up(workload.peers[0], supernet, device)
    train, scoring = dataset.split(TRAIN), ScoringSettings()
    calibration, validation = Classification().scoring_sets(
        dataset, scoring.calibration_images, scoring.validation_images, stream(0, "scoring images")
    )
    steps = TrainingSettings(epochs=args.epochs, batch=workload.batch).steps(len(train))
    ready = prepare(train.pixels), torch.tensor(train.labels, device=device)
    batches = cycle(zip(*(x.split(workload.batch)[:-1] for x in ready), strict=True))
    optimiser = peer_engines.sgd(network)
    peer_engines.train_in_place(
        network, select, optimiser, workload.paths(steps, 0), batches, autocast
    )
    images = prepare(calibration.pixels), prepare(validation.pixels)
    labels = torch.tensor(validation.labels, device=device)
    peer_engines.score_in_place(network, select, workload.paths(args.paths, 1), *images, labels)


def seconds(*arguments):
    began = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def main():
    parser = workloads.arguments(__doc__, ["nasbench201"])
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--paths", type=int, default=80)
    parser.add_argument("--set", nargs="*", default=[], help="further settings for raynas")
    parser.add_argument("--peer-on", type=Path, help="run only the peer, on this file")
    args = parser.parse_args()
    if args.peer_on:
        return with_peer(args, workloads.chosen(args)[0][1])
    rows = []
    for name, workload in workloads.chosen(args):
        with TemporaryDirectory() as folder:
            file = Path(folder, "images.parquet")
            pq.write_table(pq.read_table(args.data / "cifar10_train.parquet")[: args.images], file)
            settings = {
                "data.size": workload.side,
                "training.batch": workload.batch,
                "shrinking.stages": 2,
                "shrinking.paths": args.paths // 4,
                "search.evaluations": args.paths // 2,
                "search.population": args.paths // 8,
                "cluster.device": args.device,
                "confirm.trainings": 0,
                **{f"scale.{key}": value for key, value in workload.scale.items()},
            }
            ours = seconds(
                *("-m", "raynas", "search", "--data", file, "--space", workload.space),
                *("--epochs", args.epochs, "--out", Path(folder, "run")),
                *(f"--set={key}={value}" for key, value in settings.items()),
                *(f"--set={setting}" for setting in args.set),
            )
            theirs = seconds(*sys.argv, "--spaces", name, "--peer-on", file)
        rows.append(
            {
                "Space": name,
                "Peer": workload.peers[0],
                "Its seconds": round(theirs),
                "raynas's": round(ours),
                "Ratio": round(theirs / ours, 1),
            }
        )
    workloads.print_table(rows)
    raise SystemExit(min(row["Ratio"] for row in rows) < TARGETS[args.device])


if __name__ == "__main__":
    main()
