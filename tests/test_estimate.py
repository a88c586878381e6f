"""Time estimates, and schedules that fit a budget."""

from dataclasses import replace

import numpy as np
import pytest
from toys import SMALL, chain

import raynas
from raynas import RaynasError
from raynas.engine.trainer import TrainingSettings
from raynas.pipeline import estimate
from raynas.pipeline.estimate import Pace, fitted
from raynas.results.record import Record
from raynas.request.settings import parse_settings

PACE = Pace(10, 0.1, 0.5, 0.1, 1, images=6400, space_size=10**6)


def settings(**changes):
    return parse_settings({"data": "digits"}, changes)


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
    seconds = PACE.seconds(settings(confirm={"stop_early": False}))
    assert seconds["training"] == pytest.approx(60 * 100 * 0.1)
    assert seconds["scoring"] == pytest.approx(800 * 0.5)
    assert seconds["confirming"] == pytest.approx(12 * (10 * 100 * 0.1 + 2))


@pytest.mark.parametrize("minutes", [2, 5, 20, 600])
@pytest.mark.parametrize("method", ["pdnas", "darts"])
def test_a_fitted_schedule_fills_most_of_its_budget(minutes, method):
    plan = fitted(settings(time=60 * minutes, method=method), PACE)
    assert 0.7 < sum(PACE.seconds(plan).values()) / (60 * minutes) <= 1
    assert minutes < 600 or (plan.confirm.trainings, plan.search.evaluations) == (10, 400)


def test_a_budget_that_nothing_fits_names_the_least():
    with pytest.raises(RaynasError, match=r"time=20 s is too short: .* about \d\d s"):
        fitted(settings(time="20s"), PACE)
    with pytest.raises(RaynasError, match="only one of the two"):
        raynas.dry_run(chain, "digits", time="1m", training={"epochs": 3})


def test_a_run_stores_its_fitted_schedule_and_starts_no_finalist_too_late(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.setattr(estimate, "_SECONDS", 0.05)
    monkeypatch.setattr(
        "raynas.pipeline.job.rehearse", lambda *_: Pace(0, 20, 1, 0, 0, 1257, 81, 1)
    )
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
    monkeypatch.setattr(estimate, "_SECONDS", 0.05)
    rehearse, paces = estimate.rehearse, []

    def spy(*arguments):
        paces.append(rehearse(*arguments))
        return paces[-1]

    monkeypatch.setattr("raynas.pipeline.job.rehearse", spy)
    labels = np.arange(300) % 2
    images = np.random.default_rng(0).random((300, 8, 8)) / 2 + labels[:, None, None] / 2
    seconds = raynas.dry_run(chain, (images, labels), **SMALL | {"confirm": {"trainings": 10}})
    assert paces[0].easy
    assert min(seconds.values()) > 0


def test_finalists_side_by_side_take_less_time():
    plan, wide = settings(method="random"), replace(PACE, actors=5)
    assert wide.seconds(plan)["confirming"] == pytest.approx(PACE.seconds(plan)["confirming"] / 5)


def test_a_rehearsal_past_the_schedule_s_end_does_not_climb():
    assert TrainingSettings(schedule="linear").rate(50, 10) == 0
