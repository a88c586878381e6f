"""Training the front of a search inside one model, by successive halving at each budget."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

from raynas.engine.fine_tuning import Course, FineTune
from raynas.engine.trainer import TrainingSettings
from raynas.pipeline.display import CONFIRMING
from raynas.pipeline.plan import Plan
from raynas.pipeline.rehearsal import Pace
from raynas.pipeline.stages.finish import searched_front
from raynas.pipeline.stages.rivals import Field, fields
from raynas.pipeline.stages.stage import Search, Stage
from raynas.request.durations import AIM
from raynas.request.settings import Settings
from raynas.results.front import front_of
from raynas.searchers.judging import soundest
from raynas.space.ladder import Ladder
from raynas.space.space import SpacePath
from raynas.store.rows import Finalist
from raynas.store.run import put_arrays

_LATER_BUDGET = 0.3  # its time beside that of the first, where that has a baseline to beat
_TRAINED_BUDGET = 1.2  # and the time of a first budget that the trained original fills
_RACING = 0.5  # the share of a budget's time that its rungs take, if a last training follows
_OVERRUN = 0.1  # the share of the time that is planned for finalists even if none is left


class FineTuneFront(Stage):
    def run(self, search: Search) -> None:
        if search.settings.confirm.trainings:
            search.begin("fine-tuning the front", "confirming")
            Halving(search, fields(search)).complete()

    def decide(self, draft: Plan) -> dict[str, Any]:
        return {"confirm.epochs": draft.settings.confirm.epochs or draft.settings.training.epochs}

    def estimate(self, plan: Plan, pace: Pace) -> dict[str, float]:
        """With a budget of time, the plan gives it whatever the other stages leave."""
        settings, ladder = plan.settings, plan.inputs.feasible
        assert isinstance(ladder, Ladder)
        if settings.time or not (count := min(settings.confirm.trainings, len(ladder.budgets))):
            return {}
        step, scoring = pace.alone
        whole = _training(settings).steps(plan.inputs.examples) * step
        if not settings.has_baseline:
            return {"confirming": math.ceil(count / pace.actors) * (whole + scoring)}
        first = _TRAINED_BUDGET if plan.original_fits else 1
        trainings = 3 * count + (0 if plan.original_fits else settings.elastic.rivals)
        work = whole * (first + _LATER_BUDGET * (count - 1)) + trainings * scoring
        return {"confirming": work / min(pace.actors, count)}


def unless_fine_tuned(search: Search) -> list[SpacePath]:
    """Return the paths that reach the front with inherited weights."""
    return [] if search.settings.confirm.trainings else searched_front(search)


def _training(settings: Settings) -> TrainingSettings:
    """Return how finalists are trained. Those that are cut only a little keep to the original's."""
    training = settings.original_training if settings.has_baseline else settings.training
    return training.model_copy(update={"epochs": settings.confirm.epochs})


class Halving:
    """Each rung trains a budget's rivals for equal times, and keeps the better half.

    The baseline stays until the last rung, so that the winner can be compared with it. Every
    training is a row of the run, which is `stopped` unless it is a network's last. So a resumed run
    finds the rungs that it has done.
    """

    def __init__(self, search: Search, fields: list[Field]) -> None:
        self._search, self._settings, self._record = search, search.settings, search.record
        self._roles = {path: role for field in fields for path, role in field.items()}
        self._bands = {path: band for band, field in enumerate(fields) for path in field}
        self._fields = [list(field) for field in fields if field]
        self._latest: dict[SpacePath, Finalist] = {}
        self._stored: dict[SpacePath, list[Finalist]] = defaultdict(list)
        for row in self._record.tables.finalists(search.run):
            self._stored[search.space.path(row.architecture)].append(row)
        self._courses = 0

        original = search.run.original()
        assert original
        self._weights = search.workers.weights
        if self._settings.has_baseline or _training(self._settings).freeze_norms:
            self._weights = search.workers.share(0, original)

    def complete(self) -> None:
        settings, display = self._settings, self._search.display
        rungs = [self._rungs(field) for field in self._fields]
        plan = [
            [self._portion(field[0]) * self._racing(field) / count] * count if count else []
            for field, count in zip(self._fields, rungs, strict=True)
        ]
        last = {band: self._portion(x[0]) - sum(plan[band]) for band, x in enumerate(self._fields)}
        display.reach(CONFIRMING, 0, total := sum(map(len, self._fields)) * 2)
        for rung in range(max(rungs)):
            racing = [band for band, count in enumerate(rungs) if rung < count]
            shares = {
                x: plan[b][rung] / len(self._fields[b]) for b in racing for x in self._fields[b]
            }
            later = sum(last.values()) + sum(sum(own[rung + 1 :]) for own in plan)
            self._train(shares, later, is_last=False)
            for band in racing:
                self._fields[band] = self._better_half(self._fields[band])
        winners = {field[0]: last[band] for band, field in enumerate(self._fields)}
        if settings.elastic.refit:  # a network that has left the front needs no more
            rows = [self._latest[path] for path in winners if self._latest[path].file]
            front = front_of(rows, settings, self._search.run.manifest.timings)
            winners = {path: x for path, x in winners.items() if self._latest[path] in front}
        self._train(winners, 0, is_last=True)
        display.reach(CONFIRMING, total, total)

    def _rungs(self, field: list[SpacePath]) -> int:
        """A final fit gives no score, so even a lone path needs a rung before it."""
        return max(math.ceil(math.log2(len(field))), self._settings.elastic.refit)

    def _racing(self, field: list[SpacePath]) -> float:
        return 0 if field == [self._search.space.widest] else _RACING

    def _portion(self, path: SpacePath) -> float:
        """Return the time of its budget, where 1 stands for `confirm.epochs` at the first."""
        if not self._settings.has_baseline:
            return 1
        if path == self._search.space.widest:
            return _TRAINED_BUDGET
        return _LATER_BUDGET if self._bands[path] else 1

    def _better_half(self, field: list[SpacePath]) -> list[SpacePath]:
        count, left = math.ceil(len(field) / 2), list(field)
        kept = [path for path in field if self._roles[path] == "baseline" and count > 1]
        while len(kept) < count:
            left = [path for path in left if path not in kept]
            kept.append(left[soundest([self._latest[path].score for path in left])])
        return kept

    def _train(self, shares: dict[SpacePath, float], later: float, is_last: bool) -> None:
        """Train the paths side by side. `later` is the sum of the shares of all that follows."""
        search, settings, ladder = self._search, self._settings, self._search.feasible
        assert isinstance(ladder, Ladder)
        self._courses += 1
        for path in [path for path in shares if self._stored[path]]:
            self._latest[path] = self._stored[path].pop(0)
            del shares[path]
        training, seconds = _training(settings), self._seconds(shares, later, is_last)
        courses = {
            path: Course(
                training.epochs * share * ladder.stretches[self._bands[path]],
                seconds.get(path),
                self._earlier(path),
            )
            for path, share in shares.items()
        }
        refit = is_last and settings.elastic.refit
        seed = settings.seed + self._courses
        work = FineTune(training, seed, self._weights, courses, refit, bool(settings.teacher))
        for arrived in search.workers.pool.map(work, sorted(shares, key=lambda x: -shares[x])):
            for path, (score, weights) in arrived.items():
                before = self._latest.get(path)
                file = weights and put_arrays(search.run.folder, "networks", weights)
                if before and before.file and (score is None or not file):  # refitted, or diverged
                    row = replace(before, file=file or before.file, stopped=not is_last)
                else:
                    assert score
                    scored = self._record.scores[search.step].get(path)
                    row = Finalist(
                        *(search.space.architecture(path), score, search.space.cost(path)),
                        role=self._roles[path],
                        supernet_merit=scored and scored.merit,
                        early_merit=before.early_merit if before else score.merit,
                        stopped=not (is_last and file),
                        file=file or None,
                    )
                self._latest[path] = row
                self._record.add_finalist(row)
            search.progress(CONFIRMING, len(arrived))

    def _earlier(self, path: SpacePath) -> Any:
        row = self._latest.get(path)
        if not (row and row.file):
            return None
        return self._search.workers.share(0, self._search.run.arrays(row.file)).fetch

    def _seconds(
        self, shares: dict[SpacePath, float], later: float, is_last: bool
    ) -> dict[SpacePath, float]:
        """Return each path's part of the time that is left, if the run has a budget of time."""
        search, time, now = self._search, self._settings.time, sum(shares.values())
        if not (time and now):
            return {}
        self._record.spend_on("confirming")
        left = AIM * time - sum(self._record.seconds.values()) - search.plan.closing
        whole = max(left, _OVERRUN * time * (now + later) / len(self._roles)) * now / (now + later)
        # With several actors the round lasts as long as the busiest, which the others may too.
        loads, places = [0.0] * max(search.workers.pool.ready, 1), {}
        for path in sorted(shares, key=lambda path: -shares[path]):
            places[path] = loads.index(min(loads))
            loads[places[path]] += shares[path]
        alone = len(shares) <= len(loads) and is_last
        return {
            path: whole * share / (loads[places[path]] if alone else max(loads))
            for path, share in shares.items()
            if share
        }
