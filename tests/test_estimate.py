"""Time estimates, and schedules that fit a budget."""

from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
from toys import SMALL, chain

import raynas
from raynas import RaynasError
from raynas.cluster.actors import Abilities
from raynas.engine.trainer import TrainingSettings
from raynas.inputs.loading import Passed, new_inputs
from raynas.pipeline import rehearsal
from raynas.pipeline.methods import method_of
from raynas.pipeline.plan import fit_to_time, make_plan
from raynas.request.settings import parse_settings
from raynas.results.record import Record


def pace(**changes):
    times = {"start": 10, "step": 0.1, "mixed_step": 0.1, "path": 0.5, "alone": (0.1, 1)}
    others = {"teaching": 0, "trainers": 1, "actors": 1, "is_easy": False}
    return SimpleNamespace(**times | others | changes)


def settings(**changes):
    return parse_settings(
        {"data": "digits", "space": "nasbench-macro", "cluster.device": "cpu"}, changes
    )


@cache
def inputs():
    """Of 6,561 paths, and as if of 6,400 training images."""
    return SimpleNamespace(**vars(new_inputs(settings(), Passed())) | {"examples": 6400})


def plan(request):
    return make_plan(
        request, method_of(request).stages, inputs(), Abilities("fp32", "fp32", 64, 64)
    )


fitted = partial(fit_to_time, planned=plan, pace=pace())


@pytest.mark.parametrize(
    ("text", "seconds"), [("20m", 1200), ("1H 30min", 5400), ("1.5 hours", 5400), (90, 90)]
)
def test_times_are_read_as_people_write_them(text, seconds):
    assert settings(time=text).time == seconds


@pytest.mark.parametrize("text", ["20", "20ms", "1:30", "-5m"])
def test_an_ambiguous_time_is_refused(text):
    with pytest.raises(RaynasError, match="not a time such as"):
        settings(time=text)


def test_an_estimate_by_hand():
    seconds = plan(settings(confirm={"stop_early": False})).seconds(pace())
    assert seconds["training"] == pytest.approx(60 * 100 * 0.1)
    assert seconds["scoring"] == pytest.approx(800 * 0.5)
    assert seconds["confirming"] == pytest.approx(12 * (10 * 100 * 0.1 + 2))


@pytest.mark.parametrize("minutes", [2, 5, 20, 600])
@pytest.mark.parametrize("method", ["pdnas", "darts"])
def test_a_fitted_schedule_fills_most_of_its_budget(minutes, method):
    fit = fitted(settings(time=60 * minutes, method=method))
    assert 0.7 < sum(fit.seconds(pace()).values()) / (60 * minutes) <= 1
    counts = fit.settings.confirm.trainings, fit.settings.search.evaluations
    assert minutes < 600 or counts == (10, 400)


def test_a_budget_that_nothing_fits_names_the_least():
    with pytest.raises(RaynasError, match=r"time=20 s is too short: .* about \d\d s"):
        fitted(settings(time="20s"))
    with pytest.raises(RaynasError, match="only one of the two"):
        raynas.dry_run(chain, "digits", time="1m", training={"epochs": 3})


def test_a_run_stores_its_fitted_schedule_and_starts_no_finalist_too_late(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.setattr(rehearsal, "_SECONDS", 0.05)
    monkeypatch.setattr("raynas.pipeline.job.Pace", lambda *_: pace(step=20, path=1, alone=(0, 0)))
    spend = Record.spend_on

    def slowly(self, work):
        self.seconds[work] += 1000 * (work == "confirming" and not self.seconds[work])
        spend(self, work)

    monkeypatch.setattr(Record, "spend_on", slowly)
    changes = {"training": {}, "confirm": {"trainings": 5, "epochs": 1}, "time": "30m"}
    result = raynas.search(chain, "digits", out=tmp_path, **SMALL | changes)
    assert result.settings.training.epochs == 4  # of 19 steps of 20 s
    assert len(result.confirmations) == 1


def test_a_dry_run_foresees_that_an_easy_task_needs_few_finalists(cluster, monkeypatch):
    monkeypatch.setattr(rehearsal, "_SECONDS", 0.05)
    paces = []

    def spy(*arguments):
        paces.append(rehearsal.Pace(*arguments))
        return paces[-1]

    monkeypatch.setattr("raynas.pipeline.job.Pace", spy)
    labels = np.arange(300) % 2
    images = np.random.default_rng(0).random((300, 8, 8)) / 2 + labels[:, None, None] / 2
    seconds = raynas.dry_run(chain, (images, labels), **SMALL | {"confirm": {"trainings": 10}})
    assert paces[0].is_easy
    assert min(seconds.values()) > 0


def test_finalists_side_by_side_take_less_time():
    one, five = (plan(settings(method="random")).seconds(pace(actors=n)) for n in (1, 5))
    assert five["confirming"] == pytest.approx(one["confirming"] / 5)


def test_a_plan_leaves_nothing_open_and_gives_itself_again():
    first = plan(settings(training={"fuse": "auto"}))
    training, scoring, confirm = (
        getattr(first.settings, n) for n in ("training", "scoring", "confirm")
    )
    assert (training.precision, training.fuse, training.micro_batch) == ("fp32", False, 64)
    assert (scoring.precision, scoring.block, confirm.epochs, confirm.parallel) == (
        "fp32",
        64,
        10,
        1,
    )
    assert plan(first.settings) == first


def test_a_rehearsal_past_the_schedule_s_end_does_not_climb():
    assert TrainingSettings(schedule="linear").rate(50, 10) == 0
