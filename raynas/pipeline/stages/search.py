"""Searching a trained supernet (PDNAS, Eq. 12)."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from raynas.errors import RaynasError, suggest
from raynas.pipeline.display import SCORING
from raynas.pipeline.plan import Plan
from raynas.pipeline.rehearsal import Pace
from raynas.pipeline.stages.scoring import Scoring
from raynas.pipeline.stages.stage import Search, Stage
from raynas.request.imports import imported
from raynas.request.settings import UNNAMED
from raynas.results.front import minimised
from raynas.searchers.nsga2 import NSGA2Search
from raynas.searchers.protocol import Searcher, SearchProblem
from raynas.searchers.random_search import RandomSearch
from raynas.seeds import stream
from raynas.space.limits import Feasible
from raynas.space.shrunk import Shrunk
from raynas.space.space import SpacePath, as_paths

SEARCHERS = {"nsga2": NSGA2Search, "random": RandomSearch}
_MOST_IDLE_TURNS = 100  # in a row, in which a searcher asks for nothing new


class SearchSupernet(Stage):
    def run(self, search: Search) -> None:
        search.begin("search", "search")
        scoring, settings = Scoring(search, with_objectives=True), search.settings
        searcher = _searcher(search.plan, search.feasible, search.shrunk)
        asked: set[SpacePath] = set()
        idle = 0

        def ask(count: int) -> list[SpacePath]:
            nonlocal idle
            count = min(count, settings.search.evaluations - len(asked))
            if count <= 0 or idle >= _MOST_IDLE_TURNS:
                return []
            paths = _checked(search.plan, searcher.ask(count))[:count]
            idle = idle + 1 if asked.issuperset(paths) else 0
            asked.update(paths)
            return paths

        def tell(paths: Sequence[SpacePath]) -> None:
            if paths:
                rows = search.record.rows(search.step, paths)
                searcher.tell(paths, minimised(rows, settings))

        if settings.search.asynchronous:
            asked.update(scoring.known)
            tell(list(scoring.known))
            _breed_as_scores_arrive(search, scoring, ask, tell)
        else:  # a resumed run asks for the same paths, and finds them known
            while paths := ask(settings.search.population):
                scoring.evaluate(paths)
                tell(paths)
        search.save()
        search.display.note([*search.workers.scorer_notes(), *_failures(search)])
        search.display.reach(SCORING, search.record.evaluations, search.record.evaluations)

    def check(self, draft: Plan) -> None:
        _checked(draft, _searcher(draft, draft.inputs.feasible, Shrunk()).ask(2))

    def paths(self, plan: Plan) -> int:
        return min(plan.settings.search.evaluations, plan.inputs.feasible.count)

    def estimate(self, plan: Plan, pace: Pace) -> dict[str, float]:
        return {"scoring": self.paths(plan) * pace.path}


def _searcher(plan: Plan, feasible: Feasible, shrunk: Shrunk) -> Searcher:
    settings, name = plan.settings, plan.settings.search.algorithm
    make = SEARCHERS.get(name) or plan.inputs.passed.searcher
    if not callable(make):
        if name == UNNAMED:
            raise RaynasError("the run's searcher has no import path; pass it again, as searcher=")
        if ":" not in name:
            raise RaynasError(f"there is no search.algorithm {name!r}; {suggest(name, SEARCHERS)}")
        make = imported(name, "searcher")
    counts = len(settings.objectives), settings.search.population
    rng = stream(settings.seed, "search")
    return make(SearchProblem(feasible, rng, shrunk, *counts))


def _checked(plan: Plan, proposed: Any) -> list[SpacePath]:
    """Return a searcher's proposals as paths, and raise unless all are feasible."""
    feasible, space = plan.inputs.feasible, plan.inputs.feasible.space
    rows = space.rows(proposed)
    if ((rows < -1) | (rows >= space.sizes)).any():
        raise RaynasError("the searcher proposed an option that the space does not have")
    paths = space.diagram.walk(np.maximum(rows, 0))[0]
    if (space.costs(paths) > feasible.bounds).any():
        raise RaynasError("the searcher proposed a path over the limits; use feasible.new_among")
    return as_paths(paths)


def _breed_as_scores_arrive(
    search: Search,
    scoring: Scoring,
    ask: Callable[[int], list[SpacePath]],
    tell: Callable[[Sequence[SpacePath]], None],
) -> None:
    while True:
        room = max(2 * search.workers.pool.width, search.settings.search.population)
        paths = ask(room - len(scoring.awaited))
        tell([path for path in paths if path in scoring.known] + scoring.submit(paths))
        if scoring.awaited:
            tell(scoring.collect())
        elif not paths:
            return


def _failures(search: Search) -> Iterator[str]:
    """Yield a sentence for each cause of paths being left off the front."""
    scores = search.record.scores[search.step]
    causes = ["the network", *(f"the objective {name}" for name in search.settings.user_objectives)]
    for index, cause in enumerate(causes):
        values = {path: (score.loss, *score.objectives)[index] for path, score in scores.items()}
        if failed := [path for path, value in values.items() if not math.isfinite(value)]:
            yield (
                f"{cause} gives NaN or infinity on {len(failed)} of {len(scores)} paths, which are "
                f"left off the front; one is {search.space.architecture(min(failed))}"
            )
