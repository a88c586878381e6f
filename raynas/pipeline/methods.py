"""Each method, as a list of stages."""

from collections.abc import Callable
from typing import NamedTuple

from raynas.cluster.actors import Trainee
from raynas.inputs.loading import Inputs
from raynas.pipeline.stages.confirm import Confirm, guided_finalists, random_finalists
from raynas.pipeline.stages.darts import TrainRelaxation, decoded_finalists, relaxation_of
from raynas.pipeline.stages.finish import Finish
from raynas.pipeline.stages.halving import FineTuneFront, unless_fine_tuned
from raynas.pipeline.stages.pretrained import ChooseRecipe, FineTuneOriginal, ShrinkAgain
from raynas.pipeline.stages.search import SearchSupernet
from raynas.pipeline.stages.stage import Search, Stage
from raynas.pipeline.stages.supernet import TrainAndShrink, TrainSupernet
from raynas.request.settings import Settings
from raynas.space.space import SpacePath


class Method(NamedTuple):
    """`trainee` builds what the trainers train together, which is the supernet by default."""

    stages: tuple[Stage, ...]
    trainee: Callable[[Inputs], Trainee] = lambda inputs: Trainee(inputs.problem.supernet)


class TrainArchitecture(TrainSupernet):
    def run(self, search: Search) -> None:
        search.begin("training", "training")
        search.train(0, _own_architecture(search) * self.steps(search.plan))


def _own_architecture(search: Search) -> list[SpacePath]:
    return [search.space.path(search.settings.architecture or {})]


_ON_A_SUPERNET = SearchSupernet(), Confirm(guided_finalists), Finish()
_DARTS = Method(
    (TrainRelaxation(), Confirm(decoded_finalists, required=True), Finish()), relaxation_of
)

METHODS = {
    "pdnas": Method((TrainAndShrink(), *_ON_A_SUPERNET)),
    "pdnas-paper": Method((TrainAndShrink(), *_ON_A_SUPERNET)),
    "spos": Method((TrainSupernet(), *_ON_A_SUPERNET)),
    "random": Method((Confirm(random_finalists, required=True, fewest_rounds=1), Finish())),
    **dict.fromkeys(["darts", "pc-darts", "map-darts", "map-pc-darts"], _DARTS),
}
NEW_BUDGET = Method(_ON_A_SUPERNET)
_INSIDE_A_MODEL = SearchSupernet(), FineTuneFront(), Finish(unless_fine_tuned)
PRETRAINED = {
    "pdnas": Method((ChooseRecipe(), FineTuneOriginal(), TrainAndShrink(), *_INSIDE_A_MODEL)),
    "spos": Method((ChooseRecipe(), FineTuneOriginal(), TrainSupernet(), *_INSIDE_A_MODEL)),
}
NEW_PRETRAINED_BUDGET = Method((ShrinkAgain(), *_INSIDE_A_MODEL))
RETRAINING = Method((TrainArchitecture(), Finish(_own_architecture)))


def method_of(settings: Settings) -> Method:
    if settings.architecture:
        return RETRAINING
    if settings.is_elastic:
        return NEW_PRETRAINED_BUDGET if settings.origin else PRETRAINED[settings.method]
    return NEW_BUDGET if settings.origin else METHODS[settings.method]
