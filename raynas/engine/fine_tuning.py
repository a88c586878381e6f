"""The work of a search inside one model: on the original, and on the finalists cut from it."""

import copy
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from raynas.data.images import Images
from raynas.data.splits import TRAIN, VALIDATION
from raynas.engine.calibration import absorb_statistics
from raynas.engine.device import Arrays, to_arrays, to_tensors
from raynas.engine.importance import sort_channels
from raynas.engine.linear_probe import features_of, fit_head
from raynas.engine.mirroring import mirrors_are_alike
from raynas.engine.trainer import Diverged, TrainingSettings
from raynas.engine.work import Bench, Weights
from raynas.networks.blocks import last_linear
from raynas.scores import Score
from raynas.seeds import stream
from raynas.space.space import Guesses, SpacePath
from raynas.supernet.pretrained import uncut
from raynas.supernet.supernet import Supernet

_HEAD_EXAMPLES, _FOR_EACH_OUTPUT = 1024, 8  # on which a new classifier is fitted, at least
_MIRRORED, _ABSORBED = 400, 128  # examples


@dataclass(frozen=True)
class FitClassifier:
    """Gives a published model's weights, ready for this data: the last layer is fitted to it."""

    weights: Weights
    is_long: ClassVar[bool] = True

    def run(self, bench: Bench, paths: Sequence[SpacePath]) -> list[Arrays]:
        [widest], supernet = paths, bench.problem.with_weights(self.weights.fetch())
        head, [outputs] = last_linear(supernet), supernet.output_shape
        if head and head.out_features == outputs and head.bias is not None:
            count = max(_HEAD_EXAMPLES, _FOR_EACH_OUTPUT * outputs)
            examples = bench.split(TRAIN).sample(count, stream(0, "classifier"))
            features, targets = features_of(supernet.extract(widest), examples, bench.device)
            rescale = (supernet.rescale or nn.Identity()).to(bench.device)

            def loss(output: Tensor) -> Tensor:
                return bench.judge.task.loss(rescale(output), targets)

            if features.shape[:-1] == (len(targets),):
                fit_head(head.to(bench.device), features, loss)
        _absorb(supernet, widest, bench)
        return [to_arrays(supernet.state_dict())]


@dataclass(frozen=True)
class TryMirrors:
    """Gives whether the model may train on mirror images."""

    weights: Weights
    is_long: ClassVar[bool] = True

    def run(self, bench: Bench, paths: Sequence[SpacePath]) -> list[bool]:
        [widest], supernet = paths, bench.problem.with_weights(self.weights.fetch())
        images = bench.split(VALIDATION).sample(_MIRRORED, rng := stream(0, "mirrors"))
        assert isinstance(images, Images)
        shuffled = images[rng.permutation(len(images))]
        return [mirrors_are_alike(supernet.extract(widest), bench.judge, shuffled)]


@dataclass(frozen=True)
class PrepareOriginal:
    """Gives a model's score, its weights with the channels sorted, and their damage.

    If it `was_trained` before, the new `weights` are taken only if they validate better.
    """

    weights: Weights
    was_trained: bool
    is_long: ClassVar[bool] = True

    def run(self, bench: Bench, paths: Sequence[SpacePath]) -> list[tuple[Score, Arrays, Guesses]]:
        [widest], problem, rivals = paths, bench.problem, []
        supernets = [problem.with_weights(self.weights.fetch())]
        if self.was_trained and self.weights.step:
            supernets.append(copy.deepcopy(problem.supernet))
        for supernet in supernets:
            score = bench.judge.evaluate(supernet.extract(widest), bench.split(VALIDATION)).score
            rivals.append((score, supernet))
        score, supernet = max(rivals, key=lambda rival: (rival[0].merit, -rival[0].loss))
        damage = sort_channels(supernet, bench.judge.task, bench.split(TRAIN), bench.device)
        _absorb(supernet, widest, bench)
        return [(score, to_arrays(supernet.state_dict()), damage)]


class Course(NamedTuple):
    """One stretch of a finalist's training: so many `seconds` if there are any, or else `epochs`.

    Attributes:
        earlier: Gives its own weights, if it has been trained before.
    """

    epochs: float
    seconds: float | None
    earlier: Callable[[], Arrays] | None


@dataclass(frozen=True)
class FineTune:
    """Trains each path alone, from its slice of the `weights`, and gives its score and weights.

    A `refit` trains on the validation split too, and so gives no score. A path that diverges has
    no weights. Unless the user `has_own_teacher`, the teacher is the widest path.
    """

    settings: TrainingSettings
    seed: int
    weights: Weights
    courses: Mapping[SpacePath, Course]
    refit: bool = False
    has_own_teacher: bool = True
    is_long: ClassVar[bool] = True

    def run(
        self, bench: Bench, paths: Sequence[SpacePath]
    ) -> list[tuple[Score | None, Arrays | None]]:
        return [self._train(bench, path, self.courses[path]) for path in paths]

    def _train(
        self, bench: Bench, path: SpacePath, course: Course
    ) -> tuple[Score | None, Arrays | None]:
        began, problem, judge = time.monotonic(), bench.problem, bench.judge
        network, validation = self._network(bench, path, course), bench.split(VALIDATION)
        examples, changes = bench.split(TRAIN), {"epochs": course.epochs}
        if path == problem.supernet.space.widest and not self.has_own_teacher:
            changes["distillation"] = 0  # it would only learn from itself
        if self.refit:
            assert isinstance(examples, Images) and isinstance(validation, Images)
            examples = examples.joined(validation)
        with bench.blaming(path):
            if course.epochs:
                settings = self.settings.model_copy(update=changes)
                trainer = bench.trainer_of(path, settings, self.seed, network, examples)
                try:
                    if course.seconds is None:
                        trainer.fit_until(trainer.steps)
                    else:
                        trainer.fit_before(began + course.seconds)
                except Diverged:
                    return Score(-math.inf, 0, math.inf), None
            if not self.settings.freeze_norms:
                judge.calibrate(network)
            if self.refit:
                return None, to_arrays(network.state_dict())
            evaluation = judge.evaluate(network, validation, bool(problem.objectives))
        if not math.isfinite(evaluation.score.loss):
            return evaluation.score, None
        return bench.with_objectives(path, network, evaluation), to_arrays(network.state_dict())

    def _network(self, bench: Bench, path: SpacePath, course: Course) -> nn.Module:
        supernet = bench.problem.supernet
        if course.earlier:
            network = supernet.extract(path)
            network.load_state_dict(to_tensors(course.earlier()))
            return network
        source, whole = (
            bench.problem.with_weights(self.weights.fetch()),
            uncut(supernet.space, path),
        )
        if not self.settings.freeze_norms or path == whole:
            return supernet.extract(path, source)
        # Calibration then makes up for the cuts alone, and not for the resolution.
        _absorb(source, whole, bench)
        bench.judge.calibrate(network := supernet.extract(path, source))
        return network


def _absorb(supernet: Supernet, path: SpacePath, bench: Bench) -> None:
    """Let the batch norms take the statistics that they meet on this uncut path."""
    examples = bench.judge.calibration.sample(_ABSORBED, stream(0, "absorbing"))
    supernet.to(bench.device).select(path)
    absorb_statistics(supernet, next(examples.blocks(_ABSORBED, bench.device)).inputs())
