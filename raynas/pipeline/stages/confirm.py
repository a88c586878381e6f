"""The confirm stage: stand-alone trainings of finalists, side by side in rounds."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raynas.engine.standalone import Trial
from raynas.engine.work import TrainAlone
from raynas.pipeline.display import CONFIRMING
from raynas.pipeline.plan import Plan
from raynas.pipeline.rehearsal import Pace
from raynas.pipeline.stages.stage import Search, Stage
from raynas.request.durations import AIM
from raynas.searchers.finals import Finals, Shortlist
from raynas.searchers.judging import is_unbeatable, leader_of
from raynas.searchers.opinion import Opinion
from raynas.seeds import stream
from raynas.space.space import SpacePath
from raynas.store.rows import Finalist, Role
from raynas.store.run import put_arrays

_SHARE, _FEWEST_STEPS = 1 / 6, 200  # of the supernet's epochs, and the least that is worth training
_RUN_TO_THE_END = 0.8  # the share of the later finalists that is not stopped early


def guided_finalists(search: Search) -> Shortlist:
    scores, seed = search.record.scores[search.step], search.settings.seed
    opinion = Opinion(search.feasible, scores, search.discriminator.votes, seed)
    return Finals(search.feasible, opinion, seed)


def random_finalists(search: Search) -> Shortlist:
    settings = search.settings
    finalists = Shortlist(search.space, settings.limits, settings.seed)
    rng = stream(settings.seed, "probes")
    # More than enough, since some differ only in idle edges.
    finalists.add(search.feasible.unseen(4 * settings.confirm.trainings, rng, ()), "probe")
    return finalists


@dataclass(frozen=True)
class Confirm(Stage):
    """Trains the `finalists` alone.

    Attributes:
        required: Whether one path must be trained, because none inherits weights.
        fewest_rounds: Finalists that are chosen by earlier results need several.
    """

    finalists: Callable[[Search], Shortlist]
    required: bool = False
    fewest_rounds: int = 3

    def run(self, search: Search) -> None:
        if search.settings.confirm.trainings:
            search.begin("confirm", "confirming")
            Confirmation(search).complete(self.finalists(search))

    def decide(self, draft: Plan) -> dict[str, Any]:
        training, confirm = draft.settings.training, draft.settings.confirm
        share = min(max(_SHARE, _FEWEST_STEPS / training.steps(draft.inputs.examples)), 1)
        abreast = max(math.ceil(confirm.trainings / self.fewest_rounds), 1)
        if self.fewest_rounds > 1:
            abreast = min(abreast, draft.settings.cluster.trainers or 1)
        decided = {"epochs": confirm.epochs or max(round(share * training.epochs), 1)}
        decided["parallel"] = confirm.parallel or abreast
        if self.required and not confirm.trainings:
            decided |= {"trainings": 1, "random": 0}
        return {"confirm": decided}

    def estimate(self, plan: Plan, pace: Pace) -> dict[str, float]:
        confirm = plan.settings.confirm
        if not confirm.trainings:
            return {}
        short = plan.settings.training.model_copy(update={"epochs": confirm.epochs})
        step, scoring = pace.alone
        whole = short.steps(plan.inputs.examples) * step + 2 * scoring
        later = _RUN_TO_THE_END * whole + (1 - _RUN_TO_THE_END) * (whole + scoring) / 3
        abreast = min(confirm.parallel or 1, pace.actors)
        ends_early = confirm.stop_early and pace.is_easy
        trainings = min(confirm.trainings, 2) if ends_early else confirm.trainings
        rounds = math.ceil(trainings / abreast) + math.ceil(confirm.random / abreast)
        can_stop = confirm.stop_early and abreast < 3
        unstopped = min(math.ceil(2 / abreast), rounds) if can_stop else rounds
        return {"confirming": unstopped * whole + (rounds - unstopped) * later}


class Confirmation:
    """A round depends only on the rounds before it, so a resumed run asks for the same paths."""

    def __init__(self, search: Search) -> None:
        self._search, self._record, self._settings = search, search.record, search.settings
        self._results: dict[SpacePath, Finalist] = {}

    def complete(self, finalists: Shortlist) -> None:
        confirm, search, results = self._settings.confirm, self._search, self._results
        assert confirm.parallel
        search.display.reach(CONFIRMING, 0, confirm.trainings + confirm.random)
        self._record.commit(largest=json.dumps(search.space.architecture(finalists.largest)))
        while paths := finalists.ask(min(confirm.parallel, confirm.trainings - len(results))):
            # The first two are the baselines. Later ones leave time for the random paths.
            if self._is_too_late(paths, confirm.random if len(results) > 1 else 0):
                break
            self._train(paths, list(map(finalists.role, paths)))
            finalists.tell(paths, -np.array([[self._expected(results[path])] for path in paths]))
            leader = leader_of(list(results.values()))
            can_end = confirm.stop_early and len(results) > 1
            if can_end and is_unbeatable(leader.score, self._record.metric):
                break
        peers = finalists.peers(search.space.path(leader.architecture), confirm.random)
        if not self._is_too_late(peers):
            self._train(peers, ["random"] * len(peers))
        search.display.reach(CONFIRMING, len(results), len(results))

    def _is_too_late(self, paths: Sequence[SpacePath], others: int = 0) -> bool:
        """Return whether these and some more would overrun the budget, at the pace so far."""
        new = sum(path not in self._record.finalists for path in paths)
        seconds = self._record.seconds
        if not (self._settings.time and self._results and new):
            return False
        self._record.spend_on("confirming")
        each = seconds["confirming"] / len(self._results)
        return sum(seconds.values()) + (new + others) * each > AIM * self._settings.time

    def _train(self, paths: Sequence[SpacePath], roles: Sequence[Role]) -> None:
        """Train one round of paths side by side, unless the run has recorded them."""
        settings, search, recorded = self._settings, self._search, self._record.finalists
        # The median rule. The first two are the baselines, and always run to the end.
        earlier = [row.early_merit for row in self._results.values()]
        can_stop = settings.confirm.stop_early and len(earlier) > 1
        work = TrainAlone(
            settings.training.model_copy(update={"epochs": settings.confirm.epochs}),
            settings.seed,
            bar=float(np.median(earlier)) if can_stop else -math.inf,
            weights=search.workers.weights if self._record.evaluations else None,
        )
        for arrived in search.workers.pool.map(work, [p for p in paths if p not in recorded]):
            for path, (trial, inherited) in arrived.items():
                self._store(path, roles[paths.index(path)], trial, inherited)
            search.progress(CONFIRMING, 0)
        self._results.update((path, recorded[path]) for path in paths)
        search.progress(CONFIRMING, len(paths))

    def _expected(self, row: Finalist) -> float:
        """Return its final merit. A stopped training is taken to gain what finished ones did."""
        gains = [x.score.merit - x.early_merit for x in self._results.values() if not x.stopped]
        return row.score.merit + (float(np.median(gains)) if row.stopped and gains else 0)

    def _store(self, path: SpacePath, role: Role, trial: Trial, inherited: float | None) -> None:
        space, folder = self._search.space, self._record.run.folder
        file = None if trial.stopped else put_arrays(folder, "networks", trial.weights)
        network = space.architecture(path), trial.score, space.cost(path)
        self._record.add_finalist(
            Finalist(*network, role, inherited, trial.early, trial.stopped, file)
        )
