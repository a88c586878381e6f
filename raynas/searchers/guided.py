"""NSGA-II's offspring, screened by a model of the results so far: for expensive trials."""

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
from raynas.searchers.surrogate import Hint, Hyperparameters, Surrogate, fit_hyperparameters
from raynas.seeds import stream
from raynas.space.diagram import UNREACHED
from raynas.space.limits import Feasible
from raynas.space.space import SpacePath

# The upper confidence bound (UCB) of a path lies beta standard deviations above its mean.
UCB_BETA = 0.3
FRONT_UCB_BETA = 2.0  # with several objectives, where a front has far corners to find
STALL_BONUS = 0.01  # added to beta for each result that brings no gain
RANGE_BONUS = 1.5  # added in ranges, where a greedy search would take tiny steps for ever
GIVEN_KERNEL_BONUS = 4.5  # added while a given kernel is in use

FIRST_FIT = 24  # the results at which the kernel hyperparameters are first fitted
REFIT_GROWTH = 1.2  # they are refitted whenever the results grow by this factor
MOST_MODELLED = 256  # results in the model
MOST_FITTED = 96  # results in a fit of its hyperparameters
POPULATION = 16
OFFSPRING = 32
EDITS = 160
RANDOM_SAMPLES = 48
MOST_REFUSALS = 20_000  # in a row, before limits that only `excess` knows count as exhausted

_blas = cache(ThreadpoolController)


class GuidedSearch:
    """Bayesian optimisation over paths, by an upper confidence bound.

    Each proposal follows from the seed, `asked`, `refused` and the results, which are its state.

    Args:
        excess: How far a path is over limits that the space's cost table does not know of.
        hint: Scores of paths from elsewhere, trusted as far as the results bear it out.
        starts: Paths to try first. They may leave out the last choices.
        kernel: Which choices matter, if that is known. No trial then probes the whole space, and
            the first ones explore those choices.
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
        if kernel is None:
            initial = Hyperparameters.default(self._features)
        else:
            initial = Hyperparameters(kernel)
        self._hyperparameters = [initial] * objectives
        self._fitted_at = 0  # the number of results at their last fit

        # Paths of a single option show at once what each option is worth.
        rng = stream(seed, "design")
        uniform = rng.permutation(self._features.uniform_paths())[:16]
        samples = feasible.sample(max(5 - len(uniform), 2), rng)
        width = len(self.space.choices)
        padded = [start + (UNREACHED,) * (width - len(start)) for start in map(tuple, starts)]
        design = self.space.complete(np.vstack([self.space.rows(padded), uniform, samples]), rng)
        if self._informed:
            design = design[: len(starts)]
        self._design = feasible.new_among(design, ())

    def ask(self, count: int) -> list[SpacePath]:
        """Return `count` new paths within the limits, or fewer only when there are no more."""
        paths: list[SpacePath] = []
        with _blas().limit(limits=1):  # on matrices this small, threads only get in the way
            while len(paths) < count:
                path = self._next()
                if path is None:
                    break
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
        succeeded = np.isfinite(self.objectives).all(1).sum()
        if len(self.asked) < len(self._design) or succeeded < 2:
            ranking = [p for p in self._design if p not in self._taken] or self._unmodelled(rng)
        else:
            ranking = self._screened(rng)
        return self._first_allowed(ranking, rng)

    def _unmodelled(self, rng: np.random.Generator) -> list[SpacePath]:
        """Return candidates for when there are too few results to model.

        With a hint they are ranked by it. Otherwise they are an edit or two away from a uniform
        path, which says more than a random sample.
        """
        if self._hint:
            edits = self._edits(self.space.rows(self._design), rng)
            drawn = np.vstack([edits, self.feasible.sample(EDITS, rng)])
            new = self.feasible.new_among(drawn, self._taken)
            if not new:
                return []
            hints = self._hint(self.space.rows(new)).reshape(len(new), -1).sum(1)
            return [new[row] for row in np.argsort(-hints, kind="stable")]
        uniform = self._features.uniform_paths()
        if not len(uniform):
            return []
        turn = len(self.asked) % len(uniform)
        paths = self.space.complete(uniform[[turn] * 8], rng)
        for _ in range(rng.integers(1, 3)):
            paths = self.space.mutate(paths, rng)
        return self.feasible.new_among(paths, self._taken)

    def _first_allowed(
        self, ranking: list[SpacePath], rng: np.random.Generator
    ) -> SpacePath | None:
        """Return the first path of the ranking that `excess` allows, or None if none is found.

        When the ranking runs out, go on with random samples and edits of the least excessive path.
        """
        nearest: tuple[float, SpacePath] | None = None

        def fallbacks() -> Iterator[SpacePath]:
            while samples := self.feasible.unseen(8, rng, self._taken):
                yield from samples
                assert nearest
                edits = self.space.mutate(self.space.rows([nearest[1]] * 32), rng)
                yield from self.feasible.new_among(edits, self._taken)

        for path in islice(chain(ranking, fallbacks()), MOST_REFUSALS):
            excess = self._excess(path) if self._excess else 0
            if excess <= 0:
                return path
            self.refused[path] = None
            if nearest is None or (excess, path) < nearest:
                nearest = (excess, path)
        return None

    def _screened(self, rng: np.random.Generator) -> list[SpacePath]:
        """Return candidates, with the best upper confidence bound first."""
        paths, objectives, leaders, stalled = self._training_set(len(self.told), MOST_MODELLED)
        told = set(self.told)
        running = [path for path in self.asked if path not in told]
        pending = self.space.rows(running[-MOST_MODELLED // 4 :])
        self._refit_if_due()
        explore = self._informed and not self._fitted_at
        model = Surrogate(
            self._features, paths, objectives, self._hyperparameters, self._hint, pending, explore
        )
        beta = self._ucb_beta(stalled, explore)
        in_merits = objectives.shape[1] == 1 or len(self.asked) % 2 == 0
        weights = rng.dirichlet(np.full(objectives.shape[1], 0.5))  # mostly near one end or other

        evolution = Evolution(self.space, objectives.shape[1], POPULATION, rng)
        evolution.tell(paths[:POPULATION], objectives[:POPULATION])
        edited = self._edits(paths[: max(leaders, 4)], rng)
        batch = np.vstack(
            [
                evolution.offspring(OFFSPRING),
                edited,
                self.space.mutate(edited, rng),
                self.feasible.sample(RANDOM_SAMPLES, rng),
            ]
        )
        branch = None
        if neglected := self._neglected_branch(paths, rng):
            branch, batch = neglected
        acquisition: dict[SpacePath, float] = {}
        ranking: list[SpacePath] = []
        for _ in range(3):  # then climb the model, from the best candidates so far
            if branch is not None:
                batch = batch[self._branches.taken(batch)[:, branch]]
            new = self.feasible.new_among(batch, self._taken.new_child(acquisition))  # type: ignore[arg-type]
            if not new:
                break
            bounds = model.upper_bounds(self.space.rows(new), beta)
            acquisition |= zip(new, model.margins(bounds, weights, in_merits), strict=True)
            ranking = sorted(acquisition, key=acquisition.__getitem__, reverse=True)
            batch = self._edits(self.space.rows(ranking[:2]), rng)
        return ranking

    def _ucb_beta(self, stalled: int, explore: bool) -> float:
        """Return the UCB's beta, when the last `stalled` results have brought no gain."""
        if self.objectives.shape[1] == 1:
            beta = UCB_BETA + STALL_BONUS * min(stalled, 200)
        else:
            beta = FRONT_UCB_BETA
        bonus = RANGE_BONUS * self.space.ordered.mean()
        if explore:
            bonus += GIVEN_KERNEL_BONUS
        return beta + bonus

    def _neglected_branch(
        self, ranked: np.ndarray, rng: np.random.Generator
    ) -> tuple[int, np.ndarray] | None:
        """Return a branch that is owed a trial, and candidates for it, on every other turn.

        On the turns between, and when no branch is owed one, return None.
        """
        if not self._branches or self._informed or len(self.asked) % 2:
            return None
        drawn = self.feasible.new_among(self.feasible.sample(EDITS, rng), self._taken)
        samples = self.space.rows(drawn)
        branch = self._branches.neglected(self.space.rows(list(self.asked)), samples)
        if branch is None:
            return None
        known = np.vstack([ranked, samples])
        leaders = known[self._branches.taken(known)[:, branch]][:2]
        return branch, np.vstack([self._edits(leaders, rng), samples])

    def _edits(self, paths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.space.mutate(paths[np.arange(EDITS) % len(paths)], rng)

    def _training_set(self, count: int, most: int) -> tuple[np.ndarray, np.ndarray, int, int]:
        """Return the paths and objectives to model, the front's size, and the length of the stall.

        The paths are at most `most` of the first `count` results, best first: the best, the newest
        and a spread of the rest. The front's size counts those among them, and the stall is the
        number of results that came after the front's last gain.
        """
        objectives = self.objectives[:count].copy()
        failed = ~np.isfinite(objectives).all(1)
        worst = objectives[~failed].max(0)
        objectives[failed] = worst + 0.1 * (np.ptp(objectives[~failed], axis=0) + np.abs(worst))
        depth = objectives[:, 0] if objectives.shape[1] == 1 else moocore.pareto_rank(objectives)
        rows = np.argsort(depth, kind="stable")
        front = rows[depth[rows] == depth.min()]
        gains = front[np.unique(objectives[front], axis=0, return_index=True)[1]]  # not the ties
        if count > most:
            spread = np.linspace(0, count - 1, most // 4).astype(int)
            kept = np.concatenate([rows[: most // 2], np.arange(count - most // 4, count), spread])
            rows = rows[np.isin(rows, kept)]
        paths = self.space.rows([self.told[row] for row in rows])
        leaders = min(len(front), most // 2)
        stalled = count - 1 - int(gains.max())
        return paths, objectives[rows], leaders, stalled

    def _refit_if_due(self) -> None:
        """Fit the hyperparameters again if the results have grown by `REFIT_GROWTH`."""
        steps = floor(log(len(self.told) / FIRST_FIT, REFIT_GROWTH))
        count = int(FIRST_FIT * REFIT_GROWTH**steps)
        if steps < 0 or count == self._fitted_at:
            return
        if np.isfinite(self.objectives[:count]).all(1).any():
            paths, objectives, _, _ = self._training_set(count, MOST_FITTED)
            self._hyperparameters = fit_hyperparameters(self._features, paths, objectives)
            self._fitted_at = count
