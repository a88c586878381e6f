"""One model on one database under one protocol, on one device."""

import math
import time
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from raynas.biometrics.measures import Similarity, cosine, measure
from raynas.data.images import Images
from raynas.data.objects import Indexed
from raynas.data.streamed import Streamed
from raynas.engine.device import Arrays, dedicate_process, seeded_torch
from raynas.engine.scorer import default_block
from raynas.engine.standalone import Judge
from raynas.engine.trainer import Trainer
from raynas.seeds import stream
from raynas.study.contenders import BASELINES, RowPlan
from raynas.study.settings import Method
from raynas.supernet.inputs import Example
from raynas.tasks.identification import Identification, embedded

ESTIMATES = ("arr", "eer", "eer_best_match", "tar")
_CALIBRATION_IMAGES, _CALIBRATION_PIXELS = 500, 2**23  # at most, since they are one batch


def evaluate_row(
    plan: RowPlan,
    weights: Arrays | None,
    images: Images,
    rows: tuple[np.ndarray, np.ndarray],
    method: Method,
    device: str,
    threads: int,
) -> dict[str, Any]:
    """Return the measures. `rows` are the templates' and the probes', which training never sees."""
    dedicate_process(threads)
    began = time.monotonic()
    templates, probes = (_resized(images[some], plan.size) for some in rows)
    if plan.baseline:
        grey = [
            torch.tensor(np.mean(x.pixels, 3, np.float16).round()).byte()
            for x in (probes, templates)
        ]
        similarity = BASELINES[plan.baseline](grey[0].to(device), grey[1].to(device), method.shift)
    else:
        similarity = _trained(plan, weights, templates, probes, method, torch.device(device))
    measures = measure(similarity, probes.labels, templates.labels, method.far, method.seed)
    row: dict[str, Any] = {}
    for name in ESTIMATES:
        value, low, high = asdict(getattr(measures, name)).values()
        row |= {name: value, f"{name}_low": low, f"{name}_high": high}
    return row | {
        "far": method.far,
        "identities": len(measures.cmc),
        "templates": len(templates),
        "probes": len(probes),
        "size": "x".join(map(str, plan.size)),
        "seconds": time.monotonic() - began,
        "cmc": measures.cmc.tolist(),
        "roc_far": measures.roc.far.tolist(),
        "roc_tar": measures.roc.tar.tolist(),
    }


def _trained(
    plan: RowPlan,
    weights: Arrays | None,
    templates: Images,
    probes: Images,
    method: Method,
    device: torch.device,
) -> Similarity:
    assert plan.build
    with seeded_torch(method.seed, "weights"):
        network: Any = plan.build(weights or False)
    count = min(_CALIBRATION_IMAGES, _CALIBRATION_PIXELS // math.prod(plan.size))
    calibration = templates.sample(max(count, 2), stream(method.seed, "statistics"))
    if not weights:
        network.normalize.fit(calibration.pixels)
    task = Identification(plan.identities)
    Trainer(
        network, templates, method.training_settings(bool(weights)), method.seed, device, task
    ).fit()
    block = default_block(Example.of_images((3, *plan.size)), device.type)
    judge = Judge(task, calibration, block, device)
    judge.calibrate(network)
    predict = judge.predictor(network)
    return cosine(embedded(predict, probes)[0], embedded(predict, templates)[0])


def _resized(images: Images, size: tuple[int, int]) -> Images:
    if (shape := images.pixels.shape)[1:3] == size:
        return images
    lazy = Streamed(Indexed(images.pixels), np.arange(len(images)), size, None, shape[3])
    return Images(lazy.decoded(), images.labels)
