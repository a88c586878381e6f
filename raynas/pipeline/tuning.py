"""The settings that a run decides for itself. Each is decided once, and stored."""

import math
from collections.abc import Sequence
from typing import Any

from raynas.cluster.layout import resolve
from raynas.data.splits import TRAIN
from raynas.engine.acceleration import fusion_pays
from raynas.engine.scorer import default_block
from raynas.pipeline.inputs import Inputs
from raynas.pipeline.settings import Settings
from raynas.pipeline.stages import paths_to_score
from raynas.seeds import stream
from raynas.space.limits import Feasible

_CONFIRM_SHARE, _FEWEST_CONFIRM_STEPS, _FEWEST_ROUNDS = 1 / 6, 200, 3


def for_the_cluster(
    settings: Settings, inputs: Inputs, feasible: Feasible, bounds: Sequence[int], *, can_grow: bool
) -> Settings:
    """Ray must be connected."""
    dataset, training, scoring = inputs.dataset, settings.training, settings.scoring
    images = int((dataset.splits == TRAIN).sum())
    batch = min(training.batch, images // 2 if settings.is_differentiable else images)
    cluster = resolve(settings.cluster, batch, can_grow=can_grow, streamed=dataset.streamed)
    assert cluster.trainers

    changes: dict[str, Any] = {
        "cluster": cluster.model_dump(),
        "data": dataset.settled(),
        "scoring.block": scoring.block or default_block(dataset.shape, cluster.device),
        "confirm.epochs": confirm_epochs(settings, images),
        "confirm.parallel": confirm_parallel(settings, cluster.trainers),
    }

    space = feasible.space
    macs = space.live_macs(feasible.sample(64, stream(settings.seed, "fusion"))).mean()
    scored = scoring.calibration_images + scoring.validation_images
    for name, passes in {
        "training": 3 * bounds[-1] * batch,
        "scoring": paths_to_score(settings, bounds, feasible.count) * scored,
    }.items():
        if getattr(settings, name).fuse == "auto":
            work = passes * macs / cluster.trainers
            changes[f"{name}.fuse"] = fusion_pays(inputs.supernet, work, cluster.device)
    return settings.changed(changes)


def confirm_epochs(settings: Settings, images: int) -> int:
    training = settings.training
    share = min(max(_CONFIRM_SHARE, _FEWEST_CONFIRM_STEPS / training.steps(images)), 1)
    return settings.confirm.epochs or max(round(share * training.epochs), 1)


def confirm_parallel(settings: Settings, trainers: int) -> int:
    confirm = settings.confirm
    if settings.method == "random":  # no result bears on another
        return confirm.parallel or confirm.trainings
    return confirm.parallel or min(trainers, max(math.ceil(confirm.trainings / _FEWEST_ROUNDS), 1))


def is_short_of_memory(planned: Settings, tuned: Settings) -> bool:
    """Whether a trainer has had to take fewer images at once than the actors were started with."""
    share = math.ceil(planned.training.batch / planned.cluster.ranks())
    before, after = (min(s.training.micro_batch or share, share) for s in (planned, tuned))
    return after < before or tuned.scoring.block != planned.scoring.block
