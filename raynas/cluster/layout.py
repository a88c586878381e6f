"""How many actors a run gets, and on what."""

import math
from typing import Literal

import ray
import torch
from pydantic import NonNegativeInt, PositiveInt

from raynas.errors import RaynasError
from raynas.schema import Section

_MOST_THREADS = 8
_LEAST_IMAGES = 16  # in one trainer's share of a batch; batch norm needs them


class ClusterSettings(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`cpu`, `cuda`, or `auto` for the GPUs if there are any."""
    threads: PositiveInt | None = None
    """The CPU cores of each actor. Default: 1 beside a GPU, else an even share of at most 8."""
    trainers: PositiveInt | None = None
    """Supernet actors, which train together and score. Default: one a GPU or share of cores."""
    evaluators: NonNegativeInt | None = None
    """Actors that only score. Default: as many as fit beside the trainers."""

    def resources(self) -> dict[str, int]:
        assert self.threads
        return {"num_cpus": self.threads, "num_gpus": int(self.device == "cuda")}

    def capacity(self) -> int:
        """The actors that the cluster's nodes can hold."""
        assert self.threads
        slots = [
            min(
                node.get("CPU", 0) // self.threads,
                node.get("GPU", 0) if self.device == "cuda" else math.inf,
            )
            for node in _nodes()
        ]
        return int(sum(slots))


def resolve(settings: ClusterSettings, batch: int) -> ClusterSettings:
    """Fill in everything that a result depends on. The number of evaluators stays open."""
    device = settings.device
    if device == "auto":
        # Ray counts this machine's GPUs even where torch cannot use them.
        usable = len(_nodes()) > 1 or torch.cuda.is_available()
        device = "cuda" if usable and any(node.get("GPU") for node in _nodes()) else "cpu"
    cores = max(int(node.get("CPU", 0)) for node in _nodes())
    wanted = math.ceil(((settings.trainers or 1) + (settings.evaluators or 0)) / len(_nodes()))
    share = 1 if device == "cuda" else cores // max(math.ceil(cores / _MOST_THREADS), wanted)
    settings = settings.model_copy(
        update={"device": device, "threads": settings.threads or max(share, 1)}
    )

    spare = settings.capacity() - (settings.evaluators or 0)
    trainers = settings.trainers or max(min(spare, batch // _LEAST_IMAGES), 1)
    if trainers > settings.capacity():
        each = f"{settings.threads} cores" + (" and a GPU" if device == "cuda" else "")
        raise RaynasError(
            f"cluster.trainers={trainers} with {each} each do not fit: there is room for "
            f"{settings.capacity()}; change cluster.trainers, cluster.threads or cluster.device"
        )
    if batch < 2 * trainers:
        raise RaynasError(
            f"a batch of {batch} leaves cluster.trainers={trainers} under 2 images each"
        )
    return settings.model_copy(update={"trainers": trainers})


def _nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]
