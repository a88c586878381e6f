"""Runs several Ray nodes on this machine, on loopback, until Ctrl-C."""

import argparse
import signal
from contextlib import suppress

from raynas.cluster.local import local_cluster

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--nodes", type=int, default=3, help="workers, beside a head without CPUs")
parser.add_argument("--cpus", type=int, default=1, help="on each worker")
args = parser.parse_args()

with local_cluster(args.nodes, args.cpus) as cluster, suppress(KeyboardInterrupt):
    print(f"raynas search --data digits --out runs/local --address {cluster.address}", flush=True)
    while True:
        signal.pause()
