"""Whether mirror images belong to the data, judged by a network that was trained without them."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from raynas.data.images import Images
from raynas.engine.standalone import Judge
from raynas.searchers.judging import clearly_above

_OVERALL, _IN_A_CLASS = 2.5, 4  # standard errors by which mirroring may raise the loss


def mirrors_are_alike(network: nn.Module, judge: Judge, images: Images) -> bool:
    """Return whether unseen images and their mirror images have the same loss, in every class.

    A network that is no better than guessing shows nothing, and so the answer is no.
    """
    predict, task = judge.predictor(network), judge.task
    mirrored = replace(images, pixels=np.flip(images.pixels, 2).copy())
    blocks, mirrored_blocks = list(predict(images)), list(predict(mirrored))
    if not clearly_above(*task.judge(iter(blocks), len(images))):
        return False
    plain, flipped = (
        torch.stack(
            [task.loss(x[None], y[None]) for pair in own for x, y in zip(*pair, strict=True)]
        )
        for own in (blocks, mirrored_blocks)
    )
    rises = (flipped - plain).cpu().numpy()
    classes = images.labels if images.labels.ndim == 1 else np.zeros(len(images), int)
    counts, deviation = np.bincount(classes), rises.std()
    by_class = np.bincount(classes, rises) <= _IN_A_CLASS * deviation * np.sqrt(counts)
    return bool(by_class.all() and rises.sum() <= _OVERALL * deviation * np.sqrt(len(rises)))
