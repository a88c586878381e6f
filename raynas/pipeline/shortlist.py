"""Quick trials that rank the uncut networks which `auto` could start from."""

import time
from typing import Any

import numpy as np
import ray
import torch
from torch import nn

from raynas.cluster import layout
from raynas.cluster.failures import Lost, fetch
from raynas.cluster.shipping import ship
from raynas.data.dataset import Dataset
from raynas.data.images import Images
from raynas.data.splits import TRAIN, VALIDATION
from raynas.engine.device import dedicate_process, seeded_torch
from raynas.engine.linear_probe import features_of, held_out_error
from raynas.engine.recipes import FROM_SCRATCH
from raynas.engine.standalone import Judge
from raynas.engine.trainer import Trainer, TrainingSettings
from raynas.errors import RaynasError
from raynas.inputs.candidates import Start
from raynas.request.settings import Settings
from raynas.seeds import stream
from raynas.supernet.probe import torch_threads
from raynas.supernet.supernet import Normalize, Rescale
from raynas.tasks.task import Task
from raynas.zoo import timm_models
from raynas.zoo.convnets import plain_convnet

_IMAGES = 256, 1000  # in a trial: two for each second of the run, within these bounds
_OF_A_CLASS = 8  # images, at least; of many classes, only some are taken
_ATTEMPTS = 3  # at a trial whose worker is lost


class Trial:
    """Gives a network's error: that of a linear probe, or its loss after `seconds` of training."""

    def __init__(self, settings: Settings, data: Dataset, task: Task, seconds: float) -> None:
        self._task, self._seconds = task, seconds
        self._outputs, self._seed = len(data.classes), settings.seed
        train, rng = data.split(TRAIN), stream(settings.seed, "shortlist")
        count = int(np.clip(2 * (settings.time or np.inf), *_IMAGES))
        has_few_of_each = data.kind == "classes" and _OF_A_CLASS * self._outputs > count
        self._some = (train.sample_classes if has_few_of_each else train.sample)(count, rng)
        self._splits = (train, data.split(VALIDATION).sample(count, rng)) if seconds else None

    def errors(self, starts: list[Start], settings: Settings, can_grow: bool) -> list[float]:
        """Run the trials side by side, wherever evaluators would run.

        On this machine's CPUs the driver runs them, which is quicker than starting a process.
        """
        cluster = layout.resolve(settings.cluster, FROM_SCRATCH["batch"], can_grow=can_grow)
        networks = map(self._network, starts)  # built here, so that no worker needs the model hub
        if not can_grow and cluster.device == "cpu":
            with torch_threads(cluster.threads or 1):
                return [self.error(network, torch.device("cpu")) for network in networks]
        cluster = layout.for_tasks(settings.cluster, len(starts), can_grow=can_grow)
        remote: Any = ray.remote(_in_a_worker).options(**cluster.resources(), max_retries=_ATTEMPTS)
        trial = ship(self)
        try:
            return fetch([remote.remote(trial, ship(network), cluster) for network in networks])
        except Lost as cause:
            raise RaynasError(f"the shortlist's trials lost their workers: {cause}") from cause

    def error(self, network: nn.Sequential, device: torch.device) -> float:
        if self._splits:
            return self._loss(network, device, *self._splits)
        return held_out_error(*features_of(network, self._some, device))

    def _network(self, start: Start) -> nn.Sequential:
        normalize = Normalize(channels := self._some.pixels.shape[-1])
        with seeded_torch(self._seed, "weights"):
            if self._splits:
                model = plain_convnet(channels, self._outputs, start.size, **start.scale)
                normalize.fit(self._some.pixels)
                return nn.Sequential(normalize, model)
            backbone = timm_models.load_pretrained(start.space, channels, self._outputs, start.size)
        published = timm_models.configuration(start.space)
        normalize.take(published.mean, published.std)
        return nn.Sequential(nn.Upsample(start.size, mode="bilinear"), normalize, backbone)

    def _loss(
        self, network: nn.Sequential, device: torch.device, train: Images, validation: Images
    ) -> float:
        if self._task.outputs == "values":
            network.append(rescale := Rescale(self._outputs))
            rescale.fit(train.labels)
        settings = TrainingSettings(**self._task.recipe | FROM_SCRATCH)
        trainer = Trainer(network, train, settings, self._seed, device, self._task)
        trainer.fit_before(time.monotonic() + self._seconds)
        judge = Judge(self._task.to(device), self._some, settings.batch, device, parts=4)
        judge.calibrate(network)
        return judge.evaluate(network, validation).score.loss


def _in_a_worker(trial: Trial, network: nn.Sequential, cluster: layout.ClusterSettings) -> float:
    dedicate_process(cluster.threads or 1)
    return trial.error(network, torch.device(cluster.device))
