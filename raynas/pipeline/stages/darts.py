"""A differentiable search: training the relaxation of a space, and decoding what it learned."""

from functools import partial

from raynas.cluster.actors import Trainee
from raynas.darts.mixing import Mixing
from raynas.darts.relaxation import Relaxation
from raynas.darts.trainer import DartsTrainer, search_steps
from raynas.data.examples import BatchStream
from raynas.data.splits import TRAIN
from raynas.engine.device import seeded_torch, to_tensors
from raynas.errors import RaynasError
from raynas.inputs.loading import Inputs
from raynas.inputs.spaces import build_network
from raynas.inputs.stored import stored_prior
from raynas.pipeline.plan import Plan
from raynas.pipeline.rehearsal import Pace
from raynas.pipeline.stages.stage import Search, Stage
from raynas.searchers.finals import Shortlist
from raynas.space.probable import Probable
from raynas.store.run import put

_LISTED = 10  # of the most probable architectures


class TrainRelaxation(Stage):
    def run(self, search: Search) -> None:
        search.begin("training", "training")
        search.train(0, [None] * self.steps(search.plan))
        if search.run.manifest.learned:
            return
        mixing = _mixing(search.plan.inputs)
        state = search.run.arrays(search.run.manifest.checkpoint)
        mixing.load_state_dict(
            to_tensors({name: state[f"mixing.{name}"] for name in mixing.state_dict()})
        )
        learned = mixing.learned(f"learned by {search.settings.method}")
        best = Probable(search.space, learned, search.settings.limits, zeros=False).best(_LISTED)
        search.record.commit(
            learned=put(search.run.folder, "priors", "json", learned.as_bytes()),
            decoded=[(search.space.architecture(path), p) for path, p in best],
        )

    def steps(self, plan: Plan) -> int:
        return search_steps(plan.settings.training, plan.settings.darts, plan.inputs.examples)

    def estimate(self, plan: Plan, pace: Pace) -> dict[str, float]:
        return {"training": self.steps(plan) * pace.mixed_step}


def relaxation_of(inputs: Inputs) -> Trainee:
    settings, supernet = inputs.settings, inputs.problem.supernet
    if isinstance(inputs.data.split(TRAIN), BatchStream):
        raise RaynasError(
            f"{settings.method} halves the training data, so it needs a map-style Dataset"
        )
    with seeded_torch(settings.seed, "relaxation"):
        mixing, space = _mixing(inputs), inputs.passed.space_of(settings)
        network = build_network(
            space, settings.scale, inputs.shape, len(inputs.classes), relaxed=True
        )
        relaxation = Relaxation(supernet, network, mixing, settings.darts.partial)
    return Trainee(relaxation, partial(DartsTrainer, darts=settings.darts))


def decoded_finalists(search: Search) -> Shortlist:
    """Return the most probable paths (MAP-DARTS, Eq. 2), with the largest after the first.

    As in DARTS, zeros are passed over: their weight only sets an edge's scale, and tends to grow
    until the most probable cell would not see its input.
    """
    settings, learned = search.settings, stored_prior(search.run, search.run.manifest.learned)
    assert learned
    probable = Probable(search.space, learned, settings.limits, zeros=False)
    best, *others = (
        path for path, _ in probable.best(max(4 * settings.confirm.trainings, _LISTED))
    )
    finalists = Shortlist(search.space, settings.limits, settings.seed)
    finalists.add([best], "supernet")
    finalists.add([finalists.largest], "largest")
    finalists.add(others, "decoded")
    return finalists


def _mixing(inputs: Inputs) -> Mixing:
    settings = inputs.settings
    return Mixing(
        inputs.feasible.space,
        transitions=settings.method.startswith("map-"),
        edge_weights=settings.darts.partial > 1,
        prior=inputs.prior,
        smoothing=settings.darts.doubt,
    )
