"""Whether mirror images belong to the data, judged by a network that was trained without them."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from raynas.data.images import Images
from raynas.engine.standalone import Judge
from raynas.searchers.judging import clearly_above

# Mirroring does harm if it raises the loss by so many standard errors and by such a share of the
# mean loss: on all images, or in one class.
_OVERALL, _IN_A_CLASS = (2.5, 0.2), (4, 1)


def mirrors_are_alike(network: nn.Module, judge: Judge, images: Images) -> bool:
    """Return whether unseen images have about the same loss when mirrored, in every class.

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

    def is_harmful(own: np.ndarray, errors: float, share: float) -> bool:
        noise = errors * rises.std() / np.sqrt(len(own))
        return bool(own.mean() > max(noise, share * plain.mean().item()))

    in_a_class = (is_harmful(rises[classes == label], *_IN_A_CLASS) for label in np.unique(classes))
    return not (is_harmful(rises, *_OVERALL) or any(in_a_class))
