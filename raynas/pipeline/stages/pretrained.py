"""The stages that a search inside one model has before PDNAS's."""

from dataclasses import replace
from typing import Any

from raynas.engine.device import Arrays
from raynas.engine.fine_tuning import Course, FineTune, FitClassifier, PrepareOriginal, TryMirrors
from raynas.errors import RaynasError
from raynas.inputs.spaces import is_published
from raynas.pipeline.plan import Plan
from raynas.pipeline.rehearsal import Pace
from raynas.pipeline.stages.stage import Search, Stage
from raynas.pipeline.stages.supernet import shrink
from raynas.scores import Score
from raynas.searchers.judging import clearly_above, soundest
from raynas.space.limits import format_quantity
from raynas.store.run import Original, put_arrays

_SORTING_STEPS = 20  # of the original, which take about as long as sorting its channels
_FITTING_STEPS = 32  # and as fitting a classifier
_TRIAL_STEPS = 30, 150  # the fewest and the most, of a tenth of the original's


class ChooseRecipe(Stage):
    """Fits a new classifier, and lets short trials settle what the recipe has left open.

    The original goes on from the weights of the best trial.
    """

    def run(self, search: Search) -> None:
        settings, widest = search.settings, search.space.widest
        if search.step or search.run.manifest.is_prepared:
            return
        search.begin("choosing the recipe", "training")
        workers, weights = search.workers, search.workers.weights
        if _has_new_classifier(search.plan):
            [state] = workers.on_trainers(FitClassifier(weights), [widest])
            weights = workers.share(0, state)
        scores, states, recipes = [], [], _recipes(search.plan)
        course = Course(_trial_epochs(search.plan), None, None)
        for recipe in recipes:
            training = settings.changed({"elastic.recipes": [recipe]}).original_training
            work = FineTune(training, settings.seed + 1, weights, {widest: course})
            [(score, trained)] = workers.on_trainers(work, [widest])
            scores.append(score)
            states.append(trained)
        if recipes:
            best = _chosen([score for score in scores if score])
            if (trained := states[best]) is None:
                raise RaynasError("training diverged at once; lower training.learning_rate")
            weights = workers.share(0, _for_the_supernet(trained, weights.fetch()))
            settings = settings.changed({"elastic.recipes": [recipes[best]]})
        if settings.training.flip == "auto":
            [flips] = workers.on_trainers(TryMirrors(weights), [widest])
            settings = settings.changed({"training.flip": flips})
        search.settings, search.plan = settings, replace(search.plan, settings=settings)
        search.record.commit(
            is_prepared=True,
            settings=settings.model_dump(mode="json"),
            checkpoint=put_arrays(search.run.folder, "checkpoints", weights.fetch()),
        )
        if recipes:
            search.display.recipe(settings.original_training)
        search.configure()

    def check(self, draft: Plan) -> None:
        if draft.settings.training.flip == "auto" and draft.settings.task == "segmentation":
            raise RaynasError("training.flip=auto is not for masks; give true or false")

    def estimate(self, plan: Plan, pace: Pace) -> dict[str, float]:
        (step, scoring), trials = pace.original, len(_recipes(plan))
        steps = trials * _trial_epochs(plan) * _steps_in_an_epoch(plan)
        steps += _FITTING_STEPS * _has_new_classifier(plan)
        return {"training": steps * step * pace.trainers + trials * scoring}


def _chosen(scores: list[Score]) -> int:
    """The first recipe stands unless it is clearly beaten, since short trials flatter bold ones."""
    best = soundest(scores)
    return best if clearly_above(scores[best], scores[0]) else 0


def _has_new_classifier(plan: Plan) -> bool:
    return is_published(plan.settings.space) and plan.settings.pretrained


def _recipes(plan: Plan) -> list[dict[str, Any]]:
    """Return the recipes that need a trial."""
    recipes = plan.settings.elastic.recipes or [{}]
    return recipes if len(recipes) > 1 or plan.settings.training.flip == "auto" else []


def _steps_in_an_epoch(plan: Plan) -> int:
    return max(plan.inputs.examples // plan.settings.training.batch, 1)


def _trial_epochs(plan: Plan) -> float:
    steps, (fewest, most) = plan.settings.first_step(plan.inputs.examples), _TRIAL_STEPS
    return min(max(steps // 10, fewest), most) / _steps_in_an_epoch(plan) if steps else 0


def _for_the_supernet(own: Arrays, supernet: Arrays) -> Arrays:
    """Return the widest path's weights under the supernet's names."""
    prefix = "" if own.keys() == supernet.keys() else "network."
    return {prefix + name: array for name, array in own.items()}


class FineTuneOriginal(Stage):
    """Trains the widest path on the user's data, sorts its channels, and makes it the teacher."""

    def run(self, search: Search) -> None:
        if search.run.manifest.original:
            return
        search.begin("training the original", "training")
        space, metric, folder = search.space, search.record.metric, search.run.folder
        search.train(0, [space.widest] * self.steps(search.plan))
        was_trained = search.settings.pretrained and not _has_new_classifier(search.plan)
        work = PrepareOriginal(search.workers.weights, was_trained)
        [(score, weights, damage)] = search.workers.on_trainers(work, [space.widest])
        original = Original(
            file=put_arrays(folder, "originals", weights),
            score=metric.sign * score.merit,
            standard_error=score.standard_error,
            costs=space.cost(space.widest),
            stays_whole=search.plan.inputs.problem.supernet.stays_whole,
            damage=damage,
        )
        search.record.commit(
            original=original, checkpoint=put_arrays(folder, "checkpoints", weights)
        )
        search.display.say(
            f"The original scores {metric.format(original.score)} on the validation split, with "
            f"{format_quantity(original.costs['macs'])} MACs"
        )
        search.configure()

    def steps(self, plan: Plan) -> int:
        return plan.settings.first_step(plan.inputs.examples)

    def estimate(self, plan: Plan, pace: Pace) -> dict[str, float]:
        step, scoring = pace.original
        steps = self.steps(plan)
        return {"training": (steps + _SORTING_STEPS) * step + (2 if steps else 1) * scoring}


class ShrinkAgain(Stage):
    """For new budgets, fits the discriminators to the scores of the supernet's own run."""

    def run(self, search: Search) -> None:
        for step in sorted(search.record.scores):
            if step < search.step:
                shrink(search, step)

    def estimate(self, plan: Plan, pace: Pace) -> dict[str, float]:
        return {}
