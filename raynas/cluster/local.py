"""Several Ray nodes on one machine, as private as the embedded one: for trying out a cluster."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray.cluster_utils import Cluster

from raynas.cluster.start import privately


@contextmanager
def local_cluster(nodes: int, cpus: int = 1, **head: Any) -> Iterator[Cluster]:
    """A head without CPUs and so many workers. `head` goes to Ray's `Cluster.add_node`."""
    with privately():
        cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **head})
        try:
            for _ in range(nodes):
                cluster.add_node(num_cpus=cpus)
            yield cluster
        finally:
            cluster.shutdown()
