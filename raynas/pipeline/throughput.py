"""How much training a run's time allows, by which `auto` sizes its networks."""

import math
import time
from typing import Any

import numpy as np
import torch
from torch import nn

from raynas.cluster import layout
from raynas.data.images import Images
from raynas.engine.device import seeded_torch
from raynas.engine.recipes import FINE_TUNING, FROM_SCRATCH
from raynas.engine.trainer import Trainer, TrainingSettings
from raynas.request.settings import Settings
from raynas.supernet.inputs import Example
from raynas.supernet.probe import count_macs, torch_threads
from raynas.zoo import timm_models
from raynas.zoo.backbones import BACKBONES
from raynas.zoo.convnets import plain_convnet

STARTING = 30  # seconds that pass before a run's first step, at least
_STILL_TO_START = 2.2  # that time over what has passed by now; both are mostly imports
_USUAL_TIME = 600  # for which networks are sized if none is given
_PACES = {"cpu": 7e9, "cuda": 1e12}  # MACs times images in a second, on a usual core or GPU
_BATCH, _SECONDS = 16, 0.6  # of the timing


def trainable_work(settings: Settings, can_grow: bool, pretrained: bool, began: float) -> float:
    """Return about how many MACs times images one trainer gets through within the run's time.

    CPUs differ fivefold, so this machine's is timed. A run without a time takes a usual pace, so
    that it is repeatable.
    """
    cluster = layout.resolve(settings.cluster, FROM_SCRATCH["batch"], can_grow=can_grow)
    threads, seconds = cluster.threads or 1, settings.time or _USUAL_TIME
    pace = _PACES[cluster.device] * (math.sqrt(threads) if cluster.device == "cpu" else 1)
    starting: float = STARTING
    if settings.time and cluster.device == "cpu" and not can_grow:
        with torch_threads(threads), seeded_torch(0, "throughput"):
            pace = _timed_pace(pretrained)
        starting = max(STARTING, _STILL_TO_START * (time.monotonic() - began))
    return pace * max(seconds - starting, seconds / 4)


def _timed_pace(pretrained: bool) -> float:
    network: nn.Module
    recipe: dict[str, Any]
    if pretrained:
        side, recipe = 128, FINE_TUNING[0]
        network = timm_models.build(timm_models.PREFIX + BACKBONES[0].name, 3, 2, (side, side))
    else:
        side, recipe = (
            32,
            FROM_SCRATCH | {"optimiser": "adamw"},
        )  # Muon would weigh too much here
        network = plain_convnet(3, 2, (side, side), "basic", 32, 1, 1)
    macs = sum(count_macs(network, Example.of_images((3, side, side)))[0].values())
    pixels = np.random.default_rng(0).integers(256, size=(_BATCH, side, side, 3), dtype=np.uint8)
    settings = TrainingSettings.model_validate(recipe | {"batch": _BATCH, "micro_batch": _BATCH})
    images = Images(pixels, np.arange(_BATCH) % 2)
    trainer = Trainer(network, images, settings, 0, torch.device("cpu"))
    return macs * _BATCH / trainer.step_seconds(_SECONDS)
