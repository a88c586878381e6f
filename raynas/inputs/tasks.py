"""Which task a request means, and a first trial of it before anything long begins."""

import copy

import torch

from raynas.data.dataset import Dataset
from raynas.data.protocols import Data, Split
from raynas.data.splits import TRAIN
from raynas.errors import RaynasError
from raynas.request.imports import imported
from raynas.request.settings import UNNAMED, Settings
from raynas.supernet.supernet import Supernet
from raynas.tasks.classification import Classification, is_skewed
from raynas.tasks.identification import Identification
from raynas.tasks.images import Multilabel, Regression, Segmentation
from raynas.tasks.task import Task
from raynas.trees import tensors_in


def user_task(settings: Settings, passed: object) -> Task | None:
    """Return the user's own task, or None if the request names a built-in one."""
    if not settings.task or ":" not in settings.task:
        return None
    if not isinstance(passed, Task) and settings.task == UNNAMED:
        raise RaynasError("the run's task was passed from Python; pass it again, as task=")
    task = passed if isinstance(passed, Task) else imported(settings.task, "task")
    if not isinstance(task, Task):
        raise RaynasError(f"{settings.task} is a {type(task).__name__}, not a raynas.Task")
    return task


def built_in_task(settings: Settings, data: Data) -> Task:
    train, metric = data.split(TRAIN), settings.scoring.metric
    if settings.task == "regression":
        return Regression(torch.tensor(train.labels.std(0)).float().clamp(min=1e-12))
    if settings.task in ("multilabel", "segmentation"):
        return Multilabel() if settings.task == "multilabel" else Segmentation()
    if metric in ("arr", "eer"):
        return Identification(len(data.classes), metric)
    if train.labels.ndim != 1 or train.labels.dtype.kind != "i":
        raise RaynasError(
            f"the targets are {train.labels.dtype} of shape {list(train.labels.shape)}, and not "
            "indices of classes; say what to do with them by task=raynas.Task(loss, metric)"
        )
    return Classification(is_skewed(train.labels) if metric == "auto" else metric != "accuracy")


def check_outputs(supernet: Supernet, data: Data, settings: Settings) -> None:
    """Raise unless the network gives what a built-in task needs of it."""
    needed: tuple[int, ...] = (len(data.classes),)
    if settings.task == "segmentation":
        needed += data.shape[1:] if isinstance(data, Dataset) else supernet.output_shape[1:]
    is_roomy = not isinstance(data, Dataset) and supernet.output_shape[:1] > needed[:1]
    if supernet.output_shape != needed and not (is_roomy and settings.task != "regression"):
        raise RaynasError(
            f"the network gives outputs of shape {supernet.output_shape} for an example, but the "
            f"data has {needed[0]} classes or targets, which need {needed}"
        )


def try_task(supernet: Supernet, task: Task, examples: Split) -> None:
    """Raise if the loss or the metric cannot take the network's output, or nothing could learn."""
    block = next(examples.blocks(8, torch.device("cpu")))
    network = copy.deepcopy(supernet).eval()
    output = network(block.inputs())
    loss = task.training_loss(output, block.target, 0)
    if any(x.requires_grad for x in tensors_in(output)) and not loss.requires_grad:
        raise RaynasError("the task's loss has no gradient; it must be differentiable")
    with torch.no_grad():
        task.try_metric(task.deploy(network)(block.inputs()), block.target)
