"""How many actors a run gets, and on what."""

import math
from typing import Literal, Self

import ray
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from raynas.engine.faults import HANG_SECONDS
from raynas.errors import RaynasError
from raynas.schema import Section

_MOST_THREADS = 8
_LEAST_IMAGES = 16  # in one trainer's share of a batch; batch norm needs them


class ClusterSettings(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`cpu`, `cuda`, or `auto` for the GPUs if there are any at the start."""
    threads: PositiveInt | None = None
    """Each actor's cores. Default: an even share of at most 8; 1 for a GPU unless streaming."""
    trainers: PositiveInt | None = None
    """Supernet actors, which train together and score. Default: one a GPU or share of cores."""
    min_trainers: PositiveInt | None = None
    """Makes `trainers` a maximum: training goes on with as few as this while nodes are missing."""
    evaluators: NonNegativeInt | None = None
    """The most actors that only score; the autoscaler is asked for them. Default: all that fit."""
    min_evaluators: NonNegativeInt = 0
    """The evaluators that are kept even when there is nothing to score."""
    evaluators_per_gpu: PositiveInt = 1
    """The evaluators that share one GPU."""
    idle_seconds: NonNegativeFloat = 60
    """The time without scoring after which evaluators are let go, so that their nodes can go."""
    hang_seconds: PositiveFloat = HANG_SECONDS
    """An option or a layer that runs for so long on one batch has hung, and stops the run."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        for name in ("trainers", "evaluators"):
            fewest, most = getattr(self, f"min_{name}"), getattr(self, name)
            if None not in (fewest, most) and fewest > most:
                raise ValueError(f"min_{name}={fewest} is above {name}={most}")
        return self

    def resources(self, sharing: int = 1) -> dict[str, float]:
        """Return the Ray resources of one actor, when `sharing` actors use one GPU."""
        assert self.threads
        gpus = math.floor(1e4 / sharing) / 1e4  # Ray counts in ten-thousandths
        return {"num_cpus": self.threads, "num_gpus": gpus if self.device == "cuda" else 0}

    def slot(self) -> str:
        return f"{self.threads} CPU" + (" and 1 GPU" if self.device == "cuda" else "")

    def capacity(self, sharing: int = 1) -> int:
        """Return how many actors the cluster's nodes can hold."""
        assert self.threads
        on_gpus = self.device == "cuda"
        slots = (
            min(
                node.get("CPU", 0) // self.threads,
                node.get("GPU", 0) * sharing if on_gpus else math.inf,
            )
            for node in _nodes()
        )
        return int(sum(slots))

    def ranks(self) -> int:
        """Return how many trainers to run with now."""
        assert self.trainers
        return max(min(self.capacity(), self.trainers), self.min_trainers or self.trainers)

    def most_evaluators(self, ranks: int) -> int:
        if self.evaluators is not None:
            return self.evaluators
        sharing = self.evaluators_per_gpu if self.device == "cuda" else 1
        return min((self.capacity() - ranks) * sharing, self.capacity(sharing) - ranks)


def resolve(
    settings: ClusterSettings, batch: int, *, can_grow: bool, streamed: bool = False
) -> ClusterSettings:
    """Return the settings with all that a result depends on. The evaluators stay open."""
    device, nodes = settings.device, _nodes()
    if device == "auto":
        # Ray counts this machine's GPUs even where torch cannot use them.
        usable = len(nodes) > 1 or torch.cuda.is_available()
        device = "cuda" if usable and any(node.get("GPU") for node in nodes) else "cpu"
    cores = max(int(node.get("CPU", 0)) for node in nodes)
    fewest = settings.min_trainers or settings.trainers or 1
    per_node = math.ceil((fewest + (settings.evaluators or 0)) / len(nodes))
    share = cores // max(math.ceil(cores / _MOST_THREADS), per_node)
    if device == "cuda":  # its cores only decode images
        shares = [node.get("CPU", 0) // node["GPU"] for node in nodes if node.get("GPU")]
        share = int(min(shares, default=_MOST_THREADS)) if streamed else 1
    settings = settings.model_copy(
        update={"device": device, "threads": settings.threads or max(share, 1)}
    )

    room = settings.capacity()
    if room < fewest and not can_grow:
        raise RaynasError(
            f"{fewest} trainers with {settings.slot()} each do not fit: there is room for {room}; "
            "change cluster.trainers, cluster.threads or cluster.device"
        )
    spare = room - (settings.min_evaluators if can_grow else settings.evaluators or 0)
    trainers = settings.trainers or max(min(spare, batch // _LEAST_IMAGES), fewest)
    if batch < 2 * trainers:
        raise RaynasError(
            f"a batch of {batch} leaves cluster.trainers={trainers} under 2 images each"
        )
    return settings.model_copy(update={"trainers": trainers})


def for_tasks(settings: ClusterSettings, tasks: int, *, can_grow: bool) -> ClusterSettings:
    """Return the settings for independent tasks, which each take a GPU or a share of the cores."""
    fitting = resolve(settings.model_copy(update={"trainers": 1}), 2, can_grow=can_grow)
    assert fitting.threads
    share = max(min(fitting.threads * fitting.capacity() // tasks, fitting.threads), 1)
    return fitting.model_copy(update={"threads": settings.threads or share})


def _nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]
