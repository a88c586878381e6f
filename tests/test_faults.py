"""Options, objectives and files that fail: each is named, and the run goes on where it can."""

import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from processes import Command
from torch import nn
from toys import SMALL, chain, rows_of, supernet_of

import raynas
from raynas import Choice, RaynasError, api
from raynas.data.splits import TRAIN
from raynas.engine.trainer import Trainer, TrainingSettings
from raynas.request.settings import parse_settings
from raynas.store.run import Run

QUICK = SMALL | {"training": {"epochs": 3}, "search": {"evaluations": 12, "population": 6}}


class Faulty(nn.Module):
    """It behaves on the blank image that a space is first tried with."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        if len(x) <= 2 or (self.fault.startswith("scoring") and self.training):
            return x
        if self.fault.endswith("raises"):
            raise IndexError("out of range")
        if self.fault == "hangs":
            time.sleep(600)
        return (x - x).sqrt() + x if self.fault == "NaN gradient" else x * torch.nan


def with_option(fault):
    def space(channels, classes):
        network = chain(channels, classes, depth=2)
        return network.insert(2, Choice(fine=nn.Identity(), also=nn.Tanh(), bad=Faulty(fault)))

    return space


def trainer_of(network, digits, **settings):
    return Trainer(
        network, digits.split(TRAIN), TrainingSettings(**settings), 0, torch.device("cpu")
    )


def test_an_option_that_gives_nan_is_named_and_the_search_goes_on(cluster, tmp_path, capsys):
    changes = {"progress": True, "confirm": {"trainings": 2, "random": 1, "epochs": 1}}
    result = raynas.search(with_option("NaN"), "digits", out=tmp_path, **QUICK | changes)
    said = capsys.readouterr().err
    assert "option 'bad' of choice '2' gives NaN" in said and "learning_rate" not in said
    assert result.best.accuracy > 0.7
    assert all(network.architecture["2"] != "bad" for network in result.front)


@pytest.mark.parametrize("fault", ["NaN", "NaN gradient"])
@pytest.mark.parametrize("optimiser", ["sgd", "adam"])
def test_a_step_with_nan_moves_no_weight_and_many_stop_the_training(digits, fault, optimiser):
    trainer = trainer_of(supernet_of(with_option(fault)), digits, optimiser=optimiser, clip=None)
    before = [weight.clone() for weight in trainer.network.parameters()]
    trainer.train([(0, 2, 0)] * 3)
    assert all(map(torch.equal, before, trainer.network.parameters()))
    assert trainer.notes() == ["option 'bad' of choice '2' gives NaN, so its steps are skipped"]
    with pytest.raises(RaynasError, match="option 'bad' of choice '2' gives NaN, and so do nearly"):
        trainer.train([(0, 2, 0)] * 30)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raises", "raised IndexError"),
        ("scoring raises", "raised IndexError"),
        ("hangs", "did not return within 3 s"),
    ],
)
def test_an_option_that_raises_or_hangs_is_named(cluster, tmp_path, fault, message):
    cluster = {"cluster": SMALL["cluster"] | {"hang_seconds": 3}}
    with pytest.raises(RaynasError, match=f"^option 'bad' of choice '2' {message}"):
        raynas.search(with_option(fault), "digits", out=tmp_path, **QUICK | cluster)


def test_an_objective_that_is_nan_on_some_paths_leaves_only_those_out(cluster, tmp_path, capsys):
    def undefined_for_skips(architecture, macs):
        return float("nan") if architecture["1"] == "skip" else macs

    changes = {"objectives": [undefined_for_skips], "progress": True}
    result = raynas.search(chain, "digits", out=tmp_path, **QUICK | changes)
    assert "the objective undefined_for_skips gives NaN" in capsys.readouterr().err
    assert all(network.architecture["1"] != "skip" for network in result.front)
    Run.open(tmp_path).commit(statistics=None)
    resumed = raynas.resume(tmp_path, objectives=changes["objectives"], progress=False)
    assert resumed.front == result.front


class WithExtras(nn.Module):
    """Like torchvision's GoogLeNet, it returns more than its logits in training."""

    def __init__(self, channels, classes):
        super().__init__()
        self.body, self.side = chain(channels, classes), nn.Linear(64, classes)

    def forward(self, x):
        return (self.body(x), self.side(x.flatten(1)), x) if self.training else self.body(x)


@pytest.mark.parametrize("auxiliary", [0, 0.4])
def test_a_tuple_in_training_is_logits_and_auxiliary_logits(digits, auxiliary):
    supernet = supernet_of(WithExtras)
    before = supernet.network.side.weight.clone()
    assert trainer_of(supernet, digits, auxiliary=auxiliary).train([(0,) * 4] * 30) < 2
    assert torch.equal(supernet.network.side.weight, before) == (not auxiliary)


@pytest.mark.parametrize("lost", ["checkpoint", "both checkpoints", "evaluations"])
def test_a_run_with_a_truncated_file_resumes_to_the_same_result(finished, tmp_path, lost):
    shutil.copytree(finished.run.folder.location, tmp_path, dirs_exist_ok=True)
    manifest = finished.run.manifest
    if lost == "checkpoint":
        Run.open(tmp_path).commit(statistics=None)
    os.truncate(
        tmp_path / (manifest.evaluations[-1] if lost == "evaluations" else manifest.checkpoint), 100
    )
    if lost == "both checkpoints":
        Path(tmp_path, manifest.spare_checkpoint).unlink()
        with pytest.raises(RaynasError, match=r"is damaged.*raynas resume"):
            raynas.export(tmp_path)
    resumed = raynas.resume(tmp_path, progress=False)
    assert (rows_of(resumed), resumed.front) == (rows_of(finished), finished.front)


def test_a_time_without_finalists_is_not_taken_for_epochs():
    request = {"data": "digits", "method": "darts", "time": "20m", "confirm.trainings": 0}
    assert api._checked(parse_settings(request)).time == 1200


def test_only_the_cores_that_the_process_may_use_are_counted():
    script = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import ray, torch, raynas
from raynas.engine.device import dedicate_process
dedicate_process(2)
with raynas.connect():
    print(ray.cluster_resources()["CPU"], torch.get_num_threads())
"""
    assert "1.0 1\n" in Command(program=("-c", script)).finish()
