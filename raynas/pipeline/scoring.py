"""Getting paths scored and recorded, and a searcher's loop on top of that."""

import math
from collections.abc import Callable, Sequence

from raynas.cluster.pool import Pool
from raynas.cluster.remote_discriminator import RemoteDiscriminator
from raynas.engine.metrics import Score
from raynas.engine.racing import is_partial
from raynas.pipeline.record import Record, minimised, score_columns
from raynas.pipeline.settings import Settings
from raynas.searchers.nsga2 import NSGA2Search
from raynas.searchers.random_search import RandomSearch
from raynas.seeds import stream
from raynas.space.limits import Feasible
from raynas.space.shrunk import Shrunk
from raynas.space.space import SpacePath


def failed_paths(record: Record, step: int) -> list[str]:
    """Return a sentence for each cause of paths being left off the front."""
    scores, notes = record.scores[step], []
    for index, name in enumerate(["the network", *(f"the objective {n}" for n in record.own)]):
        values = ((path, (score.loss, *score.own)[index:]) for path, score in scores.items())
        if failed := [path for path, rest in values if rest and not math.isfinite(rest[0])]:
            notes.append(
                f"{name} gives NaN or infinity on {len(failed)} of {len(scores)} paths, which are "
                f"left off the front; one is {record.space.architecture(min(failed))}"
            )
    return notes


class Scoring:
    """Scores with the weights after `step`. Of paths that compute the same, one is paid for."""

    def __init__(
        self,
        step: int,
        record: Record,
        pool: Pool,
        discriminator: RemoteDiscriminator,
        progress: Callable[[int], None],
    ) -> None:
        self._step, self._record, self._pool = step, record, pool
        self._discriminator, self._progress = discriminator, progress
        # A user's objective may tell apart paths that compute the same.
        self._function: Callable[[SpacePath], SpacePath] = (
            tuple if record.own else record.space.canonical
        )
        self.known = record.scores[step]
        self._paid = {self._function(path): score for path, score in self.known.items()}
        self._awaiting: dict[SpacePath, list[SpacePath]] = {}  # by function

    def evaluate(self, paths: Sequence[SpacePath]) -> list[Score]:
        self._submit(paths)
        while self._awaiting:
            self._collect()
        return [self.known[path] for path in paths]

    def forget_partial(self, paths: Sequence[SpacePath]) -> None:
        """So that those which a race cut short are scored again."""
        for path in paths:
            for scores, key in ((self.known, path), (self._paid, self._function(path))):
                if key in scores and is_partial(scores[key]):
                    del scores[key]

    def search(self, feasible: Feasible, shrunk: Shrunk, settings: Settings) -> None:
        """PDNAS, Eq. 12."""
        search, objectives = settings.search, settings.objective_names
        rng = stream(settings.seed, "search")
        searcher = RandomSearch(feasible, rng, shrunk)
        if search.algorithm == "nsga2":
            searcher = NSGA2Search(
                feasible, rng, shrunk, objectives=len(objectives), population=search.population
            )

        def ask(count: int) -> list[SpacePath]:
            count = min(count, search.evaluations - len(searcher.asked))
            return searcher.ask(count) if count > 0 else []

        def tell(paths: Sequence[SpacePath]) -> None:
            if paths:
                scores = [self.known[path] for path in paths]
                columns = score_columns(feasible.space, paths, scores, self._record.own)
                searcher.tell(paths, minimised(columns, objectives))

        if not search.asynchronous:  # a resumed run asks for the same paths, and finds them known
            while paths := ask(search.population):
                self.evaluate(paths)
                tell(paths)
            return
        searcher.asked |= dict.fromkeys(self.known)
        tell(list(self.known))
        while True:
            room = max(2 * self._pool.width, search.population) - len(self._awaiting)
            tell(self._submit(paths := ask(room)))
            if self._awaiting:
                tell(self._collect())
            elif not paths:
                return

    def _submit(self, paths: Sequence[SpacePath]) -> list[SpacePath]:
        """Returns those that turn out to be paid for already."""
        free, new = {}, []
        for path in sorted(path for path in set(paths) if path not in self.known):
            if (function := self._function(path)) in self._paid:
                free[path] = self._paid[function]
            elif function in self._awaiting:
                self._awaiting[function].append(path)
            else:
                self._awaiting[function] = [path]
                new.append(path)
        self._pool.submit(new)
        return self._note(free)

    def _collect(self) -> list[SpacePath]:
        paid = {self._function(path): score for path, score in self._pool.collect().items()}
        self._paid |= paid
        return self._note({path: s for f, s in paid.items() for path in self._awaiting.pop(f)})

    def _note(self, scores: dict[SpacePath, Score]) -> list[SpacePath]:
        if scores:
            self._record.add(self._step, scores)
            self._discriminator.collect(self._step, scores)
        self._progress(len(scores))
        return list(scores)
