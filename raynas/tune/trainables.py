"""Ready trainables for raynas spaces. Both read `config["architecture"]` and can be reused."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch
from ray import cloudpickle, tune
from safetensors.numpy import load

from raynas import api
from raynas.cluster.shipping import serialise
from raynas.data.protocols import Split
from raynas.data.splits import TRAIN
from raynas.engine.device import dedicate_process
from raynas.engine.importance import sort_channels
from raynas.engine.work import Bench, Problem
from raynas.errors import RaynasError
from raynas.inputs.loading import new_inputs
from raynas.inputs.spaces import SpaceLike
from raynas.request.settings import Settings
from raynas.results.result import Result
from raynas.scores import Score
from raynas.store.run import array_bytes
from raynas.tune.config_space import ARCHITECTURE, Config


def score_paths(run: api.Location | Result) -> Any:
    """Return a trainable that scores a path with a finished run's supernet, as its search did.

    It reports `score`, `standard_error`, `loss`, `macs` and `params` once, and `accuracy` too where
    that is the metric. Inside a pretrained model it adds the `divergence` from the teacher. Its
    `space` attribute is for the searcher. Pass `reuse_actors=True` to `TuneConfig`, or each trial
    starts a process.
    """
    result = run if isinstance(run, Result) else api.load(run)
    return _bound(ScorePath, replace(result.problem(), supernet=result.supernet), result.settings)


def train_paths(space: SpaceLike, data: Any, **settings: Any) -> Any:
    """Return a trainable that trains a path alone, from the space's initial weights.

    It reports what `score_paths` does after every epoch. The arguments are those of
    `raynas.search`, and `config["training"]` may override the `training` settings. A pretrained
    model has its channels sorted first, and each path is fine-tuned from its slice.
    """
    inputs = new_inputs(*api.parse_request(space, data, settings))
    problem, train = inputs.problem, inputs.data.split(TRAIN)
    if problem.supernet.pretrained:
        sort_channels(problem.supernet, problem.task, train, torch.device("cpu"))
    return _bound(TrainPath, problem, inputs.settings, train)


def _bound(
    trainable: type, problem: Problem, settings: Settings, train: Split | None = None
) -> Any:
    bound = tune.with_parameters(trainable, job=serialise((problem, settings, train)))
    bound.space = problem.supernet.space
    return bound


class _PathTrainable(tune.Trainable):
    _settings: Settings

    def setup(self, config: Config, job: bytes = b"") -> None:
        dedicate_process(torch.get_num_threads())  # Ray has set them to the trial's CPUs
        problem, self._settings, train = cloudpickle.loads(job)
        device = torch.device("cuda" if ray.get_gpu_ids() else "cpu")
        self._bench = Bench(problem, self._settings.scoring, device, lambda _: train)
        self.reset_config(config)

    def reset_config(self, new_config: Config) -> bool:
        if ARCHITECTURE not in new_config:
            raise RaynasError(
                "the config has no architecture; give the searcher space=trainable.space"
            )
        self._path = self._bench.problem.supernet.space.path(new_config[ARCHITECTURE])
        return True

    def _report(self, score: Score, done: bool) -> dict[str, Any]:
        metric, space = self._bench.problem.task.metric, self._bench.problem.supernet.space
        names = ["score", "accuracy"] if metric.is_accuracy else ["score"]
        report = dict.fromkeys(names, metric.sign * score.merit) | space.cost(self._path)
        if score.divergence is not None:
            report["divergence"] = score.divergence
        return report | {"standard_error": score.standard_error, "loss": score.loss, "done": done}


class ScorePath(_PathTrainable):
    def step(self) -> dict[str, Any]:
        return self._report(self._bench.scorer.score([self._path])[0], done=True)

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """There is nothing to save, but Tune asks at the end of every trial."""

    def load_checkpoint(self, checkpoint: Any) -> None:
        pass


class TrainPath(_PathTrainable):
    def reset_config(self, new_config: Config) -> bool:
        super().reset_config(new_config)
        settings = self._settings.changed({"training": new_config.get("training", {})})
        self._trainer = self._bench.trainer_of(self._path, settings.training, settings.seed)
        return True

    def step(self) -> dict[str, Any]:
        trainer, judge = self._trainer, self._bench.judge
        trainer.fit(epochs=1)
        judge.calibrate(trainer.network)
        evaluation = judge.evaluate(trainer.network, self._bench.problem.validation_subset)
        return self._report(evaluation.score, done=trainer.step == trainer.steps)

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        state = self._trainer.state() | {"step": np.array(self._trainer.step)}
        Path(checkpoint_dir, "state.safetensors").write_bytes(array_bytes(state))

    def load_checkpoint(self, checkpoint: Any) -> None:
        state = load(Path(checkpoint, "state.safetensors").read_bytes())
        self._trainer.load(int(state.pop("step")), state)
