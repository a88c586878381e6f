"""A stand-alone network: its batch-norm statistics and outputs in fp32, and a trial training."""

import copy
import math
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from raynas.data.images import Images
from raynas.data.streamed import Streamed
from raynas.engine.calibration import Calibration
from raynas.engine.device import Arrays, as_input, to_arrays
from raynas.engine.kernels import kernel_routes, routed
from raynas.engine.metrics import METRICS, Score, classification
from raynas.engine.scorer import ScoringSettings
from raynas.engine.trainer import Diverged, Trainer, TrainingSettings
from raynas.networks.blocks import without_classifier
from raynas.supernet.supernet import to_channels_last

_DOUBT = 1  # standard errors by which a training must be below the bar to be stopped

Splits = tuple[Images, Images, Images]  # for training, calibration and validation


def calibrate(network: nn.Module, images: Images, device: torch.device) -> dict[str, Tensor]:
    """Give the network the statistics of these images, as one batch, and return them."""
    twin = copy.deepcopy(network).eval().to(device)
    with torch.inference_mode(), routed(kernel_routes(twin)), Calibration(twin).measuring():
        twin(as_input(torch.tensor(np.asarray(images.pixels), device=device)))
    state = twin.state_dict()
    statistics = {n: state[n] for n in state if n.endswith(("running_mean", "running_var"))}
    network.load_state_dict(statistics, strict=False)
    return statistics


def predict(
    network: nn.Module, images: Images, block: int, device: torch.device, embeddings: bool = False
) -> Tensor:
    """On the CPU. Streamed images are decoded a block at a time."""
    twin = copy.deepcopy(network).eval().to(device)
    if isinstance(images.pixels, Streamed):
        images.pixels.prepare()
    if embeddings:
        with torch.no_grad():
            logits = twin(as_input(torch.tensor(np.asarray(images.pixels[:2]), device=device)))
        without_classifier(twin, logits.shape[1])
    to_channels_last(twin)
    Calibration(twin)  # folds the norms
    blocks = (np.asarray(images.pixels[i : i + block]) for i in range(0, len(images), block))
    with torch.inference_mode(), routed(kernel_routes(twin)):
        return torch.cat([twin(as_input(torch.tensor(x, device=device))).cpu() for x in blocks])


@dataclass(frozen=True)
class Trial:
    """One short stand-alone training."""

    score: Score  # on the whole validation split
    early: float  # its accuracy after a third of the steps
    stopped: bool  # there, because it was below the bar or had diverged
    weights: Arrays  # with the statistics


def train_alone(
    network: nn.Module,
    images: Splits,
    settings: TrainingSettings,
    bar: float,
    seed: int,
    scoring: ScoringSettings,
    device: torch.device,
) -> tuple[Trial, Tensor]:
    """Also gives the validation logits."""
    training, calibration, validation = images
    assert scoring.block
    trainer, results = Trainer(network, training, settings, seed, device), []
    for steps in (math.ceil(trainer.steps / 3), trainer.steps):
        diverged = False
        try:
            trainer.fit_until(steps)
        except Diverged:
            diverged = True
        calibrate(network, calibration, device)
        logits = predict(network, validation, scoring.block, device, scoring.matches)
        results.append(
            score := METRICS.get(scoring.metric, classification)(
                logits, torch.tensor(validation.labels)
            )
        )
        weak = score.accuracy + _DOUBT * score.standard_error < bar
        if stopped := diverged or (weak and trainer.step < trainer.steps):
            break
    return Trial(score, results[0].accuracy, stopped, to_arrays(network.state_dict())), logits


def time_alone(
    network: nn.Module,
    images: Splits,
    settings: TrainingSettings,
    scoring: ScoringSettings,
    seconds: float,
    device: torch.device,
) -> tuple[float, float]:
    """How long `train_alone` takes for a step, and for the rest of each of its two turns."""
    training, calibration, validation = images
    assert scoring.block
    began = time.monotonic()
    trainer = Trainer(network, training, settings, 0, device)
    setting_up = time.monotonic() - began
    step, some = trainer.step_seconds(seconds), validation[: 4 * scoring.block]
    began = time.monotonic()
    calibrate(network, calibration, device)
    calibrated = time.monotonic()
    predict(network, some, scoring.block, device)
    predicting = (time.monotonic() - calibrated) * len(validation) / len(some)
    return step, setting_up / 2 + calibrated - began + predicting
