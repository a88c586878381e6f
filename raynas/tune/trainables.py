"""Ready trainables for raynas spaces. Both read `config["architecture"]` and can be reused."""

from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch
from ray import cloudpickle, tune
from safetensors.numpy import load

from raynas import api
from raynas.cluster.shipping import serialise
from raynas.data.images import Images
from raynas.data.splits import TRAIN
from raynas.engine.alone import predict
from raynas.engine.device import dedicate_process
from raynas.engine.metrics import METRICS
from raynas.engine.scorer import Scorer, default_block
from raynas.engine.trainer import Trainer
from raynas.errors import RaynasError
from raynas.pipeline.inputs import Passed, new_inputs, separate_data, unchanged_supernet
from raynas.pipeline.result import Result, require_supernet
from raynas.pipeline.settings import Settings, parse_settings
from raynas.pipeline.spaces import SpaceLike
from raynas.store.run import array_bytes
from raynas.supernet.supernet import Supernet
from raynas.tune.config_space import ARCHITECTURE, Config


def score_paths(run: api.Location | Result) -> Any:
    """A trainable that scores a path with a finished run's supernet, as the run's own search did.

    It reports `accuracy`, `standard_error`, `loss`, `macs` and `params` once. Its `space` attribute
    is for the searcher. Pass `reuse_actors=True` to `TuneConfig`, or each trial starts a process.
    """
    result = run if isinstance(run, Result) else api.load(run)
    require_supernet(result.run)
    settings = result.settings
    unchanged_supernet(result.run, settings, result.passed)
    images = settings.scoring.images(result.dataset, settings.seed)
    return _bound(ScorePath, result.supernet, settings, images)


def train_paths(space: SpaceLike, data: Any, **settings: Any) -> Any:
    """A trainable that trains a path stand-alone, from fresh weights.

    It reports what `score_paths` does after every epoch. The arguments are those of
    `raynas.search`, and `config["training"]` may override the `training` settings.
    """
    data, images = separate_data(data)
    parsed = parse_settings(settings, {"data": data})
    inputs = new_inputs(parsed, Passed(space, images))
    dataset, supernet = inputs.dataset, inputs.supernet
    parsed = parsed.for_data(dataset)
    calibration, validation = parsed.scoring.images(dataset, parsed.seed)
    supernet.normalize.fit(calibration.pixels)
    return _bound(TrainPath, supernet, parsed, (dataset.split(TRAIN), validation))


def _bound(
    trainable: type, supernet: Supernet, settings: Settings, images: tuple[Images, Images]
) -> Any:
    bound = tune.with_parameters(trainable, job=(serialise(supernet), settings, images))
    bound.space = supernet.space
    return bound


class _PathTrainable(tune.Trainable):
    def setup(self, config: Config, job: Any = None) -> None:
        dedicate_process(torch.get_num_threads())  # Ray has set them to the trial's CPUs
        self._supernet: Supernet = cloudpickle.loads(job[0])
        self._settings: Settings = job[1]
        self._images: tuple[Images, Images] = job[2]
        self._device = torch.device("cuda" if ray.get_gpu_ids() else "cpu")
        self.reset_config(config)

    def reset_config(self, new_config: Config) -> bool:
        if ARCHITECTURE not in new_config:
            raise RaynasError(
                "the config has no architecture; give the searcher space=trainable.space"
            )
        self._path = self._supernet.space.path(new_config[ARCHITECTURE])
        return True

    def _report(self, score: Any, done: bool) -> dict[str, Any]:
        return {**score.reported(), **self._supernet.space.cost(self._path), "done": done}


class ScorePath(_PathTrainable):
    def setup(self, config: Config, job: Any = None) -> None:
        super().setup(config, job)
        self._scorer = Scorer(self._supernet, *self._images, self._settings.scoring, self._device)

    def step(self) -> dict[str, Any]:
        return self._report(self._scorer.score([self._path])[0], done=True)

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """There is nothing to save, but Tune asks at the end of every trial."""

    def load_checkpoint(self, checkpoint: Any) -> None:
        pass


class TrainPath(_PathTrainable):
    def reset_config(self, new_config: Config) -> bool:
        super().reset_config(new_config)
        settings = self._settings.changed({"training": new_config.get("training", {})})
        network = self._supernet.extract(self._path)
        self._trainer = Trainer(
            network, self._images[0], settings.training, settings.seed, self._device
        )
        return True

    def step(self) -> dict[str, Any]:
        trainer, validation = self._trainer, self._images[1]
        trainer.fit(epochs=1)
        block = default_block(self._supernet.shape, self._device.type)
        scoring = self._settings.scoring
        outputs = predict(trainer.network, validation, block, self._device, scoring.matches)
        score = METRICS[scoring.metric](outputs, torch.tensor(validation.labels))
        return self._report(score, done=trainer.step == trainer.steps)

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        state = self._trainer.state() | {"step": np.array(self._trainer.step)}
        Path(checkpoint_dir, "state.safetensors").write_bytes(array_bytes(state))

    def load_checkpoint(self, checkpoint: Any) -> None:
        state = load(Path(checkpoint, "state.safetensors").read_bytes())
        self._trainer.load(int(state.pop("step")), state)
