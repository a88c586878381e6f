"""Getting paths scored and recorded, with each score paid for once."""

from collections.abc import Callable, Sequence

from raynas.engine.racing import Race
from raynas.engine.work import ScorePaths
from raynas.pipeline.display import SCORING
from raynas.pipeline.stages.stage import Search
from raynas.scores import Score
from raynas.space.space import SpacePath


class Scoring:
    """Scores with the search's present weights. Paths that compute the same share one score."""

    def __init__(self, search: Search, with_objectives: bool = False) -> None:
        self._search, self._pool = search, search.workers.pool
        self._work = ScorePaths(search.workers.weights, with_objectives=with_objectives)
        self._canonical: Callable[[SpacePath], SpacePath] = search.space.canonical
        if search.settings.user_objectives:  # these may tell apart paths that compute the same
            self._canonical = tuple
        self.known = search.record.scores[search.step]
        self._paid = {self._canonical(path): score for path, score in self.known.items()}
        self.awaited: dict[SpacePath, list[SpacePath]] = {}  # by canonical path

    def use(self, race: Race | None, paths: Sequence[SpacePath]) -> None:
        """Score in this race from now on. Without one, paths that a race cut short are redone."""
        self._work = ScorePaths(self._work.weights, race)
        if race is None:
            for path in paths:
                for scores, key in ((self.known, path), (self._paid, self._canonical(path))):
                    if key in scores and scores[key].is_partial:
                        del scores[key]

    def evaluate(self, paths: Sequence[SpacePath]) -> list[Score]:
        self.submit(paths)
        while self.awaited:
            self.collect()
        return [self.known[path] for path in paths]

    def submit(self, paths: Sequence[SpacePath]) -> list[SpacePath]:
        """Queue the paths that are not known, and return those that were paid for already."""
        free, new = {}, []
        for path in sorted(set(paths) - self.known.keys()):
            canonical = self._canonical(path)
            if canonical in self._paid:
                free[path] = self._paid[canonical]
            elif canonical in self.awaited:
                self.awaited[canonical].append(path)
            else:
                self.awaited[canonical] = [path]
                new.append(path)
        self._pool.submit(self._work, new)
        return self._note(free)

    def collect(self) -> list[SpacePath]:
        """Return the paths whose scores have arrived."""
        paid = {self._canonical(p): score for p, score in self._pool.collect(self._work).items()}
        self._paid |= paid
        return self._note({path: s for key, s in paid.items() for path in self.awaited.pop(key)})

    def _note(self, scores: dict[SpacePath, Score]) -> list[SpacePath]:
        search = self._search
        if scores:
            search.record.add(search.step, scores)
            search.discriminator.collect(search.step, scores)
        search.progress(SCORING, len(scores))
        return list(scores)
