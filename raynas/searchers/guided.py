"""NSGA-II's offspring, screened by a model of the results so far: for when trials are dear."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain, islice
from math import floor, log

import moocore
import numpy as np
from threadpoolctl import ThreadpoolController

from raynas.searchers.branches import Branches
from raynas.searchers.features import Features
from raynas.searchers.nsga2 import Evolution
from raynas.searchers.surrogate import Hint, Surrogate, Tuning, learn_tunings
from raynas.seeds import stream
from raynas.space.diagram import UNREACHED
from raynas.space.limits import Feasible
from raynas.space.space import SpacePath

# How many standard deviations above its mean a path is hoped to be.
OPTIMISM = 0.3
RESTLESSNESS = 0.01  # more for each result that brings no gain
FRONT_OPTIMISM = 2.0  # with several objectives, where a front has far corners to find
RANGE_OPTIMISM = 1.5  # more in ranges, where greed would nudge the best path for ever
INFORMED_OPTIMISM = 4.5  # more while a given kernel is in use

FIRST_TUNING, TUNING_GROWTH = 24, 1.2  # the kernel is learned anew whenever results grow so much
MODELLED, TUNED_ON = 256, 96  # the most results in the model, and in learning its kernel
POPULATION, OFFSPRING, EDITS, STRANGERS = 16, 32, 160, 48
MOST_REFUSALS = 20_000  # in a row, before limits that only `excess` knows count as exhausted

_blas = cache(ThreadpoolController)


class GuidedSearch:
    """Each proposal follows from the seed, `asked`, `refused` and the results, which are its state.

    Args:
        excess: How far a path is over limits that the space's cost table does not know of.
        hint: An opinion of paths from elsewhere, trusted as far as the results bear it out.
        starts: Paths to try first. They may leave out the last choices.
        kernel: Which choices matter, if that is known. No trial then probes the whole space, and
            the first ones boldly change those choices.
    """

    def __init__(
        self,
        feasible: Feasible,
        objectives: int,
        seed: int,
        excess: Callable[[SpacePath], float] | None = None,
        hint: Hint | None = None,
        starts: Sequence[SpacePath] = (),
        kernel: np.ndarray | None = None,
    ) -> None:
        self.feasible, self.space, self.seed = feasible, feasible.space, seed
        self._excess, self._hint = excess, hint
        self._features, self._branches = Features(self.space), Branches(self.space)
        self.asked: dict[SpacePath, None] = {}
        self.refused: dict[SpacePath, None] = {}
        self.told: list[SpacePath] = []
        self.objectives = np.empty((0, objectives))
        self._informed = kernel is not None
        tuning = Tuning.default(self._features) if kernel is None else Tuning(kernel)
        self._tunings = 0, [tuning] * objectives

        # Paths of a single option show at once what each option is worth.
        rng = stream(seed, "design")
        uniform = rng.permutation(self._features.uniform_paths())[:16]
        strangers = feasible.sample(max(5 - len(uniform), 2), rng)
        begun = [
            (*start, *[UNREACHED] * (len(self.space.choices) - len(start))) for start in starts
        ]
        firsts = self.space.complete(np.vstack([self.space.rows(begun), uniform, strangers]), rng)
        self._design = feasible.new_among(firsts[: len(begun)] if self._informed else firsts, ())

    def ask(self, count: int) -> list[SpacePath]:
        """`count` new paths within the limits; fewer only when there are no more."""
        paths: list[SpacePath] = []
        with _blas().limit(limits=1):  # on matrices this small, threads only get in the way
            while len(paths) < count and (path := self._next()) is not None:
                self.asked[path] = None
                paths.append(path)
        return paths

    def tell(self, paths: Sequence[SpacePath], objectives: np.ndarray) -> None:
        """Learn from [paths, objectives], all minimised. A row that is not finite is a failure."""
        self.asked |= dict.fromkeys(paths)
        self.told += paths
        self.objectives = np.vstack([self.objectives, objectives])

    @property
    def _taken(self) -> ChainMap[SpacePath, None]:
        return ChainMap(self.asked, self.refused)

    def _next(self) -> SpacePath | None:
        rng = stream(self.seed, "proposal", len(self.asked))
        if len(self.asked) < len(self._design) or np.isfinite(self.objectives).all(1).sum() < 2:
            ranking = [p for p in self._design if p not in self._taken] or self._unmodelled(rng)
        else:
            ranking = self._screened(rng)
        return self._first_allowed(ranking, rng)

    def _unmodelled(self, rng: np.random.Generator) -> list[SpacePath]:
        """While no result is in: by the hint, or else an edit or two of a uniform path, which says
        more than a stranger.
        """
        if self._hint:
            edits = self._edits(self.space.rows(self._design), rng)
            drawn = np.vstack([edits, self.feasible.sample(EDITS, rng)])
            if not (new := self.feasible.new_among(drawn, self._taken)):
                return []
            opinions = self._hint(self.space.rows(new)).reshape(len(new), -1).sum(1)
            return [new[row] for row in np.argsort(-opinions, kind="stable")]
        if not len(uniform := self._features.uniform_paths()):
            return []
        paths = self.space.complete(uniform[[len(self.asked) % len(uniform)] * 8], rng)
        for _ in range(rng.integers(1, 3)):
            paths = self.space.mutate(paths, rng)
        return self.feasible.new_among(paths, self._taken)

    def _first_allowed(
        self, ranking: list[SpacePath], rng: np.random.Generator
    ) -> SpacePath | None:
        """When the ranking runs out, go on with strangers and edits of the least excessive path."""
        nearest: tuple[float, SpacePath] | None = None

        def fallbacks() -> Iterator[SpacePath]:
            while strangers := self.feasible.unseen(8, rng, self._taken):
                yield from strangers
                assert nearest
                edits = self.space.mutate(self.space.rows([nearest[1]] * 32), rng)
                yield from self.feasible.new_among(edits, self._taken)

        for path in islice(chain(ranking, fallbacks()), MOST_REFUSALS):
            if not self._excess or (excess := self._excess(path)) <= 0:
                return path
            self.refused[path] = None
            nearest = min(nearest or (excess, path), (excess, path))
        return None

    def _screened(self, rng: np.random.Generator) -> list[SpacePath]:
        """Candidates, the most promising first."""
        paths, objectives, leaders, stalled = self._digest(len(self.told), MODELLED)
        told = set(self.told)
        pending = self.space.rows(
            [path for path in self.asked if path not in told][-MODELLED // 4 :]
        )
        tunings = self._current_tunings()
        bold = self._informed and not self._tunings[0]
        model = Surrogate(self._features, paths, objectives, tunings, self._hint, pending, bold)
        alone = objectives.shape[1] == 1
        optimism = OPTIMISM + RESTLESSNESS * min(stalled, 200) if alone else FRONT_OPTIMISM
        optimism += RANGE_OPTIMISM * self.space.ordered.mean() + INFORMED_OPTIMISM * bold
        in_merits = alone or len(self.asked) % 2 == 0
        weights = rng.dirichlet(np.full(objectives.shape[1], 0.5))  # mostly near one end or other

        evolution = Evolution(self.space, objectives.shape[1], POPULATION, rng)
        evolution.tell(paths[:POPULATION], objectives[:POPULATION])
        edited = self._edits(paths[: max(leaders, 4)], rng)
        batch = np.vstack(
            [
                evolution.offspring(OFFSPRING),
                edited,
                self.space.mutate(edited, rng),
                self.feasible.sample(STRANGERS, rng),
            ]
        )
        branch, batch = self._detour(paths, rng) or (None, batch)
        promise: dict[SpacePath, float] = {}
        ranking: list[SpacePath] = []
        for _ in range(3):  # then climb the model, from the best candidates so far
            if branch is not None:
                batch = batch[self._branches.taken(batch)[:, branch]]
            new = self.feasible.new_among(batch, self._taken.new_child(promise))  # type: ignore[arg-type]
            if not new:
                break
            promise |= zip(
                new,
                model.margins(model.hopes(self.space.rows(new), optimism), weights, in_merits),
                strict=True,
            )
            ranking = sorted(promise, key=promise.__getitem__, reverse=True)
            batch = self._edits(self.space.rows(ranking[:2]), rng)
        return ranking

    def _detour(
        self, ranked: np.ndarray, rng: np.random.Generator
    ) -> tuple[int, np.ndarray] | None:
        """On every other turn, a branch that is owed a trial, if any is, and candidates for it."""
        if not self._branches or self._informed or len(self.asked) % 2:
            return None
        drawn = self.feasible.new_among(self.feasible.sample(EDITS, rng), self._taken)
        strangers = self.space.rows(drawn)
        branch = self._branches.neglected(self.space.rows(list(self.asked)), strangers)
        if branch is None:
            return None
        known = np.vstack([ranked, strangers])
        leaders = known[self._branches.taken(known)[:, branch]][:2]
        return branch, np.vstack([self._edits(leaders, rng), strangers])

    def _edits(self, paths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.space.mutate(paths[np.arange(EDITS) % len(paths)], rng)

    def _digest(self, count: int, most: int) -> tuple[np.ndarray, np.ndarray, int, int]:
        """At most `most` of the first `count` results, best first: the best, the newest, a spread.

        Also how many of them are on the front, and how many results came after the last of those.
        """
        objectives = self.objectives[:count].copy()
        failed = ~np.isfinite(objectives).all(1)
        worst = objectives[~failed].max(0)
        objectives[failed] = worst + 0.1 * (np.ptp(objectives[~failed], axis=0) + np.abs(worst))
        alone = objectives.shape[1] == 1
        depth = objectives[:, 0] if alone else moocore.pareto_rank(objectives)
        rows = np.argsort(depth, kind="stable")
        front = rows[depth[rows] == depth.min()]
        gains = front[np.unique(objectives[front], axis=0, return_index=True)[1]]  # not the ties
        if count > most:
            spread = np.linspace(0, count - 1, most // 4).astype(int)
            kept = np.concatenate([rows[: most // 2], np.arange(count - most // 4, count), spread])
            rows = rows[np.isin(rows, kept)]
        paths = self.space.rows([self.told[row] for row in rows])
        return paths, objectives[rows], min(len(front), most // 2), count - 1 - int(gains.max())

    def _current_tunings(self) -> list[Tuning]:
        steps = floor(log(len(self.told) / FIRST_TUNING, TUNING_GROWTH))
        count = int(FIRST_TUNING * TUNING_GROWTH**steps)
        if (
            steps >= 0
            and count != self._tunings[0]
            and np.isfinite(self.objectives[:count]).all(1).any()
        ):
            self._tunings = count, learn_tunings(self._features, *self._digest(count, TUNED_ON)[:2])
        return self._tunings[1]
