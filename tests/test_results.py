"""What a run calls its best network, and whether what it says of that network is true."""

import errno
import importlib
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from processes import Command
from torch import nn
from toys import SMALL, chain, draw, predict, score_of, scoring_sets, supernet_of

import raynas
from raynas import Choice, RaynasError
from raynas.data.augmentation import Augmentation, as_input
from raynas.data.batches import ImageBatches
from raynas.data.images import Images
from raynas.data.splits import TEST, VALIDATION
from raynas.engine.scorer import Scorer, ScoringSettings
from raynas.inputs.spaces import build_network, build_supernet
from raynas.networks.blocks import classifier, conv_norm_relu, without_classifier
from raynas.results.verdicts import verdicts
from raynas.store.migration import migrated_scale
from raynas.store.run import Run
from raynas.tasks.classification import Classification
from raynas.tasks.identification import Identification

CPU = torch.device("cpu")
QUICK = SMALL | {"method": "spos", "training": {"epochs": 3}, "search": {"evaluations": 8}}
SPACE = """
import raynas
from torch import nn
def network(channels, classes):
    options = raynas.Choice(a=nn.Linear(32, 32), b=nn.Identity())
    stem = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU())
    return nn.Sequential(stem, options, nn.Linear(32, classes))
"""


def hits(module, images):
    return module(as_input(torch.tensor(images.pixels))).argmax(1).numpy() == images.labels


@pytest.fixture(scope="module")
def searched(cluster, tmp_path_factory):
    """It scores paths on 20 images, so its best score there is far too high."""
    changes = {"scoring": {"validation_images": 20}, "training": {"epochs": 3, "cutout": 0}}
    return raynas.search(chain, "digits", out=tmp_path_factory.mktemp("run"), **QUICK | changes)


@pytest.fixture
def run(searched, tmp_path):
    return shutil.copytree(searched.run.folder.location, tmp_path / "run")


def test_the_front_s_scores_are_those_of_its_modules_on_the_whole_split(searched, digits):
    for network in searched.front:
        assert network.accuracy == hits(network.module(), digits.split(VALIDATION)).mean()


def test_every_command_means_the_one_best_network(searched, run, digits):
    weak = raynas.retrain(run, training={"epochs": 1, "learning_rate": 1e-4}, progress=False)
    assert weak.best.accuracy < searched.best.accuracy
    assert raynas.export(run).endswith("network-0.pt2")
    assert (weak.settings.training.cutout, weak.settings.training.ramp) == (0, 0.03)
    assert weak.settings.cluster == searched.settings.cluster  # of 1 thread, where 4 would fit

    strong, result = raynas.retrain(run, training={"epochs": 8}, progress=False), raynas.load(run)
    assert result.best == result.winner == strong.best != result.front[0]
    file = raynas.export(run, format="safetensors")
    assert hits(raynas.load_network(file, chain), digits.split(TEST)).mean() == result.test_accuracy
    assert f"The best is retraining {strong.run.folder.name}" in verdicts(result)[0]

    (run / "retrained/.DS_Store").touch()
    (run / "retrained/notes.txt").touch()
    folder = Path(strong.run.folder.location)
    (folder / strong.run.manifest.checkpoint).write_bytes(b"torn")
    for manifest in Path(weak.run.folder.location, "manifests").iterdir():
        manifest.write_text('{"for')
    assert raynas.export(run).endswith("network-0.pt2")
    assert Path(raynas.write_report(run)).read_text().count("is left out") == 2


def test_a_retraining_over_the_limit_is_not_the_run_s_best(run):
    settings = Run.open(run).manifest.settings
    Run.open(run).commit(settings=settings | {"limits": {"macs": raynas.load(run).best.macs}})
    deep = dict.fromkeys("12345", "k5")
    retrained = raynas.retrain(run, deep, scale={"depth": 5}, progress=False)
    assert retrained.best.accuracy > raynas.load(run).best.accuracy


def test_a_space_whose_code_changed_is_refused(cluster, tmp_path, monkeypatch):
    def rewrite(code):
        file.write_text(code)
        monkeypatch.delitem(sys.modules, "edited", raising=False)
        importlib.invalidate_caches()

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    file, run = tmp_path / "edited.py", tmp_path / "run"
    rewrite(SPACE)
    raynas.search(f"{file}:network", "digits", out=run, **QUICK)
    exported = raynas.export(run, format="safetensors")
    for activation in ("GELU", "LeakyReLU"):
        rewrite(SPACE.replace("ReLU", activation))
        for call in (
            lambda: raynas.export(run),
            lambda: raynas.load(run).best.module(),
            lambda: raynas.load(run).scorer(),
            lambda: raynas.retrain(run, progress=False),
            lambda: raynas.search_from(run, out=tmp_path / "new"),
            lambda: raynas.load_network(exported, f"{file}:network"),
        ):
            with pytest.raises(RaynasError, match="has changed since"):
                call()
    Run.open(run).commit(statistics=None)
    with pytest.raises(RaynasError, match="has changed since"):
        raynas.resume(run)
    rewrite(SPACE + "# Only a comment is new.")
    assert raynas.resume(run, progress=False).best.module()


def test_skewed_classes_are_trained_and_judged_for_balanced_accuracy(cluster, tmp_path, capsys):
    labels = np.repeat([0, 1], [2000, 100])
    noise = np.random.default_rng(0).normal(0.5, 0.1, (len(labels), 8, 8))
    images = (noise + 0.025 * labels[:, None, None]).clip(0, 1)  # at best, 84% of each is right
    result = raynas.search(chain, (images, labels), out=tmp_path, **QUICK | {"progress": True})
    test = result.dataset.split(TEST)
    recalls = [hits(result.best.module(), test[test.labels == kind]).mean() for kind in (0, 1)]
    assert result.test_accuracy == pytest.approx(np.mean(recalls)) and recalls[1] > 0.3
    assert "balanced accuracy" in capsys.readouterr().err
    assert "balanced accuracy" in verdicts(result)[0]
    file = raynas.export(result, format="safetensors")
    about = json.loads(safetensors.safe_open(file, "pt").metadata()["raynas.json"])
    assert about["metric"] == "balanced_accuracy"


def test_balanced_accuracy_by_hand():
    logits = torch.tensor([[1.0, 0]] * 4 + [[0, 1.0]] * 2)
    score = score_of(Classification(balanced=True), logits, torch.tensor([0, 0, 0, 1, 1, 0]))
    assert score.merit == pytest.approx((3 / 4 + 1 / 2) / 2)
    assert score.standard_error == pytest.approx((3 / 16 / 4 + 1 / 4 / 2) ** 0.5 / 2)


def test_a_balanced_epoch_has_each_class_equally_often():
    images = Images(np.zeros((60, 1, 1, 1), np.uint8), np.repeat([0, 2, 3], [50, 8, 2]))
    batches = ImageBatches(images, 20, Augmentation(balance=True), 0, CPU)
    labels = torch.cat([batches.get(step)[1] for step in range(3)])
    assert labels.bincount().tolist() == [20, 0, 20, 20]


@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.64, 0.36)])
def test_a_result_that_is_no_better_than_guessing_is_called_that(cluster, tmp_path, shares):
    rng = np.random.default_rng(0)
    data = rng.random((600, 8, 8)), rng.choice(2, 600, p=shares)
    confirm = {"confirm": {"trainings": 2, "random": 0, "epochs": 1}}
    text = " ".join(verdicts(raynas.search(chain, data, out=tmp_path, **QUICK | confirm)))
    assert "no better than guessing" in text and "held up" not in text


def test_a_good_result_is_not_called_guessing(searched):
    assert "guessing" not in " ".join(verdicts(searched))


def two_heads(channels, classes):
    deep = nn.Sequential(classifier(8, 16), nn.ReLU(), nn.Linear(16, classes))
    return nn.Sequential(conv_norm_relu(channels, 8, 3), Choice(a=classifier(8, classes), b=deep))


def test_every_head_of_a_choice_is_matched_on_its_embeddings(digits):
    supernet = build_supernet(two_heads, {}, digits.shape, 10, 0)
    task, (calibration, validation) = Identification(10), scoring_sets(digits)
    scorer = Scorer(supernet, calibration, validation, ScoringSettings(), CPU, task)
    for path, width in {(0,): 8, (1,): 16}.items():
        assert scorer.outputs(path).shape[1] == width
        assert predict(supernet.extract(path), validation, 64, task).shape[1] == width
    unclear = nn.Sequential(nn.Linear(8, 10), Choice(a=nn.Identity(), b=nn.Linear(10, 10)))
    with pytest.raises(RaynasError, match="no one embedding"):
        without_classifier(unclear, 10)


@pytest.mark.parametrize("whole", [False, True], ids=["its stem alone", "in evaluation mode"])
def test_a_frozen_stem_keeps_its_statistics(cluster, tmp_path, whole):
    module = chain(1, 10)
    module[0].requires_grad_(False).eval()[1].running_mean.fill_(0.25)
    confirm = {"confirm": {"trainings": 1, "random": 0, "epochs": 3}}
    result = raynas.search(
        module.eval() if whole else module, "digits", out=tmp_path, **QUICK | confirm
    )
    assert {network.weights for network in result.front} >= {"inherited"}
    for network in result.front:
        torch.testing.assert_close(network.module().network[0].state_dict(), module[0].state_dict())
    assert result.best.accuracy > 0.7


def test_a_full_disk_leaves_no_part_of_an_export(searched, run, tmp_path, monkeypatch):
    def fsync(descriptor):
        os.ftruncate(descriptor, 10)
        raise OSError(errno.ENOSPC, "No space left on device")

    earlier = Path(raynas.export(run, format="safetensors"))
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    monkeypatch.setattr(os, "fsync", fsync)
    for out in (None, tmp_path / "new.safetensors"):
        with pytest.raises(RaynasError, match="No space left"):
            raynas.export(run, format="safetensors", out=out)
    assert earlier in before == {file: file.read_bytes() for file in tmp_path.rglob("*.*")}


def test_a_network_that_cannot_be_traced_gets_one_line():
    script = """
import torch
from raynas import RaynasError
from raynas.exports.formats import as_program
class Branching(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.relu().sum() > 0 else x
try:
    as_program(Branching(2, 2), {"shape": [2]}, None)
except RaynasError as error:
    print(error)
"""
    [line] = Command(program=("-c", script)).finish().splitlines()
    assert line.startswith("torch.export cannot trace")


@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        ({"act": "off", "free": "no", "late": "on"}, ("off", 16, True, "no", "on")),
        ({"act": "10", "width": "8", "bias": "off", "free": "0.5"}, ("10", 8, False, 0.5, "")),
        (migrated_scale({"act": "off", "late": "on"}), (False, 16, True, None, "on")),
    ],
)
def test_text_in_the_scale_takes_the_type_of_its_parameter(scale, expected):
    def space(channels, classes, act="relu", width=16, bias=True, free=None, late: "str" = ""):
        seen.append((act, width, bias, free, late))
        return nn.Identity()

    seen = []
    build_network(space, scale, (1, 8, 8), 10)
    assert repr(seen) == repr([expected])


def test_only_the_paths_that_meet_the_limits_are_counted(cluster, capsys, monkeypatch):
    monkeypatch.setattr("raynas.pipeline.rehearsal._SECONDS", 0.01)
    space = supernet_of(chain).space
    within = (space.costs(draw(space, 81))[:, 0] <= 40_000).sum()
    raynas.dry_run(chain, "digits", limits={"macs": 40_000}, **SMALL | {"progress": True})
    said = capsys.readouterr().err
    assert 1 < within < 16 and f"{within} of them meet the limits" in said
    assert f"{3 * within} paths to score" in said and "Classes: 0 (178), 1 (182)" in said
