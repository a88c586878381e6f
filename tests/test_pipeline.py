"""Whole searches through the Python interface, on real Ray."""

import errno
import json
import os
import shutil
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn
from toys import SMALL, cells, chain, counted_cost, rows_of, scoring_sets

import raynas
from raynas.cluster.failures import Regroup
from raynas.cluster.pool import Pool
from raynas.cluster.workers import Workers
from raynas.data.augmentation import as_input
from raynas.data.splits import TEST
from raynas.engine.scorer import Scorer
from raynas.pipeline.display import Display
from raynas.pipeline.stages.supernet import stage_bounds
from raynas.request.files import read_settings
from raynas.request.settings import parse_settings
from raynas.results.record import read_scores
from raynas.store.run import Run


def search(space, out, **changes):
    return raynas.search(space, "digits", out=out, **SMALL | changes)


@pytest.fixture
def work(monkeypatch):
    """The paths that reach the actors. `stop_after` so many scored, the driver gets a Ctrl-C."""

    class Work:
        def __init__(self):
            self.trained, self.scored, self.stop_after = [], [], None

    work, train, score = Work(), Workers.train, Pool.submit

    def spy_train(self, paths, together):
        work.trained += paths
        return train(self, paths, together)

    def spy_score(self, kind, paths):
        if paths and len(work.scored) == work.stop_after:
            raise KeyboardInterrupt
        work.scored += paths
        return score(self, kind, paths)

    monkeypatch.setattr(Workers, "train", spy_train)
    monkeypatch.setattr(Pool, "submit", spy_score)
    return work


def test_the_paper_s_imagenet_schedule():
    recipe = read_settings(Path(__file__).parents[1] / "examples/imagenet-shufflenetv2.yaml")
    assert stage_bounds(parse_settings(recipe, {"data": "digits"}), 1024) == [
        20,
        40,
        60,
        80,
        100,
        120,
    ]


def test_a_run_records_every_stage_and_its_front(finished):
    rows = finished.evaluations.to_pylist()
    assert Counter(row["step"] for row in rows) == {25: 16, 88: 16, 152: 40}
    assert len({(row["step"], row["architecture"]) for row in rows}) == len(rows)
    points = {(row["accuracy"], row["macs"]) for row in rows if row["step"] == 152}
    front = {p for p in points if not any(q != p and q[0] >= p[0] and q[1] <= p[1] for q in points)}
    assert {n.macs for n in finished.front} <= {macs for _, macs in front}
    assert finished.front[-1].macs == min(macs for _, macs in front)
    assert finished.best.accuracy == pytest.approx(max(front)[0], abs=0.01)  # bf16 against fp32
    assert finished.best.accuracy > 0.8

    stored = pq.read_table(f"{finished.run.folder.location}/front.parquet").to_pylist()
    for row, network in zip(stored, finished.front, strict=True):
        assert json.loads(row.pop("architecture")) == network.architecture
        assert all(getattr(network, name) == value for name, value in row.items())
        assert {"accuracy", "score", "loss", "weights", "standard_error", "macs", "params"} <= set(
            row
        )


def test_what_was_tuned_is_stored(finished):
    settings = raynas.load(finished.run.folder.location).settings
    assert "auto" not in (settings.training.precision, settings.scoring.precision)
    assert (settings.cluster.device, settings.scoring.block, settings.data.size) == (
        "cpu",
        1024,
        (8, 8),
    )


def test_recorded_scores_can_be_computed_anywhere(finished):
    paths = [finished.supernet.space.path(network.architecture) for network in finished.front]
    scores = finished.scorer().score(paths)
    recorded = read_scores(finished.run, finished.supernet.space)[152]
    assert scores == [recorded[path] for path in paths]


def test_path_module_export_and_reload_give_matching_logits_and_costs(finished):
    scoring = finished.settings.scoring.model_copy(update={"precision": "fp32"})
    calibration, validation = scoring_sets(finished.dataset, 100)
    scorer = Scorer(finished.supernet, calibration, validation, scoring, torch.device("cpu"))
    images = as_input(torch.tensor(validation.pixels))
    for index in (0, len(finished.front) - 1):
        network, file = finished.front[index], raynas.export(finished, index)
        expected = scorer.outputs(finished.supernet.space.path(network.architecture))
        for module in (network.module(), torch.export.load(file).module()):
            torch.testing.assert_close(module(images), expected, atol=1e-3, rtol=1e-3)
            torch.testing.assert_close(module(images[:1]), expected[:1], atol=1e-3, rtol=1e-3)
            assert counted_cost(module, images[:1]) == {
                "macs": network.macs,
                "params": network.params,
            }
        archive = zipfile.ZipFile(file)
        assert not any(b"data.pkl" in archive.read(name) for name in archive.namelist())


def test_the_test_accuracy_is_the_best_module_s(finished, digits):
    test = digits.images[np.array(finished.splits["split"]) == "test"]
    np.testing.assert_equal(test.pixels, digits.split(TEST).pixels)
    predictions = finished.best.module()(as_input(torch.tensor(test.pixels))).argmax(1)
    assert (predictions.numpy() == test.labels).mean() == finished.test_accuracy


def test_the_pool_size_does_not_change_the_result(finished, tmp_path):
    pooled = search(chain, tmp_path, cluster={"threads": 1, "trainers": 1, "evaluators": 2})
    assert rows_of(pooled) == rows_of(finished)


def test_a_resumed_run_spends_exactly_the_rest_of_its_budget(finished, tmp_path, work):
    work.stop_after = 16 + 16 + 20  # both stages, and two generations of four
    with pytest.raises(KeyboardInterrupt):
        search(chain, tmp_path)
    with pytest.raises(raynas.RaynasError, match="has not finished"):
        raynas.load(tmp_path)
    with pytest.raises(raynas.RaynasError, match="space is not the one"):
        raynas.resume(tmp_path, cells)
    work.__init__()
    resumed = raynas.resume(tmp_path, progress=False)
    assert (len(work.trained), len(work.scored)) == (0, 20)
    assert rows_of(resumed) == rows_of(finished)
    assert raynas.resume(tmp_path).front == finished.front


def test_workers_that_start_anew_in_every_stage_change_nothing(cluster, tmp_path, monkeypatch):
    """The discriminator outlives them, and is then ahead of the stage that is run again."""
    confirm, struck = {"trainings": 3, "random": 0, "epochs": 1, "stop_early": False}, set()
    calm, worked = search(chain, tmp_path / "a", confirm=confirm), Display.worked

    def once_in_each(self, work, amount, *rest):
        if amount and (place := (self.status["stage"], work)) not in struck:
            struck.add(place)
            raise Regroup("a trainer is gone")
        worked(self, work, amount, *rest)

    monkeypatch.setattr(Display, "worked", once_in_each)
    result = search(chain, tmp_path / "b", confirm=confirm)
    assert len(struck) == 7 and calm.run.manifest.stages[-1]["shrank"]
    assert (rows_of(result), result.front) == (rows_of(calm), calm.front)
    assert result.confirmations.drop_columns("file") == calm.confirmations.drop_columns("file")


def test_shrinking_steers_training_and_spos_does_not(cluster, tmp_path, work):
    def dead_share(method):
        work.__init__()
        changes = {
            "objectives": ["accuracy"],
            "shrinking": {"stages": 1, "paths": 27, "warmup": 0.5},
        }
        result = search(
            cells, tmp_path / method, method=method, **changes | {"search": {"evaluations": 100}}
        )
        assert Counter(result.evaluations["step"].to_pylist())[152] == 27
        assert len(result.front) == 1
        # 0->1 is dead when 1->2 is zero, so 27 paths compute 21 functions, each paid for once.
        assert len(work.scored) == 21 * (1 if method == "spos" else 2)
        return np.mean([1 not in path for path in work.trained[76:]])  # no convolution at all

    assert dead_share("pdnas-paper") < 0.12 < 0.2 < dead_share("spos")


def test_a_race_with_fair_sampling_resumes_to_the_same_labels(cluster, tmp_path, work):
    changes = {
        "scale": {"depth": 8},
        "training": {"epochs": 1, "sampling": "fair"},
        "shrinking": {"stages": 1, "paths": 100, "bands": 1, "warmup": 0.9},
        "scoring": {"calibration_images": 30, "block": 90},
    }
    unbroken = search(chain, tmp_path / "a", **changes)
    assert len(work.trained) == 3 * 19
    labels = unbroken.evaluations.filter(unbroken.evaluations["step"].to_numpy() == 17).to_pylist()
    assert 10 < sum(len(row["trail"]) < 8 for row in labels) < 76
    work.__init__()
    work.stop_after = 100
    with pytest.raises(KeyboardInterrupt):
        search(chain, tmp_path / "b", **changes)
    work.__init__()
    assert rows_of(raynas.resume(tmp_path / "b", progress=False)) == rows_of(unbroken)


def test_limits_hold_in_every_stage_with_a_module_as_the_space(cluster, tmp_path, work):
    module = chain(1, 10)
    objectives, random = ["macs", "params"], {"algorithm": "random", "evaluations": 20}
    result = search(module, tmp_path, limits={"macs": "60k"}, objectives=objectives, search=random)
    assert result.supernet.space.costs(work.trained + work.scored)[:, 0].max() <= 60_000
    with pytest.raises(raynas.RaynasError, match="no import path"):
        raynas.load(tmp_path).best.module()
    torch.testing.assert_close(
        raynas.load(tmp_path, module).best.module().state_dict(), result.best.module().state_dict()
    )


def test_asynchronous_search_spends_its_budget_across_a_resume(cluster, tmp_path, work):
    work.stop_after = 10
    settings = {"asynchronous": True, "evaluations": 40, "population": 10}
    with pytest.raises(KeyboardInterrupt):
        search(chain, tmp_path, method="spos", search=settings)
    work.__init__()
    architectures = raynas.resume(tmp_path, progress=False).evaluations["architecture"].to_pylist()
    assert len(architectures) == len(set(architectures)) == 40 > len(work.scored)


def test_a_full_disk_is_a_clear_error_and_the_run_resumes(finished, tmp_path, monkeypatch):
    def fsync(descriptor):
        if len(list(tmp_path.glob("evaluations/*"))) > 1:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(raynas.RaynasError, match=r"cannot write to .*No space left"):
            search(chain, tmp_path)
    assert rows_of(raynas.resume(tmp_path, progress=False)) == rows_of(finished)


def test_a_space_that_kills_its_workers_ends_in_an_error(cluster, tmp_path, monkeypatch):
    class Fatal(nn.Module):
        def forward(self, x):
            return os._exit(1) if self.training else x

    monkeypatch.setattr("raynas.pipeline.job._MOST_LOSSES", 2)
    with pytest.raises(raynas.RaynasError, match="lost 2 times in a row"):
        search(chain(1, 10).append(Fatal()), tmp_path)


def test_changed_images_are_refused(finished, tmp_path):
    shutil.copytree(finished.run.folder.location, tmp_path, dirs_exist_ok=True)
    Run.open(tmp_path).commit(statistics=None, data_fingerprint="of other images")
    with pytest.raises(raynas.RaynasError, match="not those that"):
        raynas.resume(tmp_path)


def test_the_plan_keeps_to_the_tightest_memory_and_no_actor_starts_again(
    cluster, tmp_path, monkeypatch
):
    start, starts = Workers.start, []

    def tight(self, waiting):
        starts.append(self)
        return start(self, waiting)._replace(micro_batch=16, block=32)

    monkeypatch.setattr(Workers, "start", tight)
    settings = search(chain, tmp_path, method="spos", training={"epochs": 1}).settings
    assert (settings.training.micro_batch, settings.scoring.block, len(starts)) == (16, 32, 1)
