"""Whole searches inside pretrained models, and distillation from any teacher."""

import copy
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from families import SmallResNet, UNet, distilbert, sentences
from ray import tune
from test_dims import Mixed
from torch import nn
from torch.nn import functional
from toys import SMALL, chain, rows_of
from typer.testing import CliRunner

import raynas
from raynas import RaynasError, api
from raynas.cli import app
from raynas.cluster.actors import Abilities
from raynas.data.augmentation import as_input
from raynas.data.splits import TRAIN, VALIDATION
from raynas.engine.device import to_arrays
from raynas.engine.fine_tuning import Course, FineTune
from raynas.engine.trainer import Trainer, TrainingSettings
from raynas.engine.work import Bench, Weights
from raynas.inputs.loading import new_inputs
from raynas.pipeline.methods import method_of
from raynas.pipeline.plan import fit_to_time, make_plan
from raynas.pipeline.stages.stage import Search
from raynas.results.verdicts import verdicts
from raynas.tune import PDNASSearch

pytestmark = pytest.mark.usefixtures("cluster")
QUICK = {
    "limits": {"macs": "60%"},
    "elastic": {"original_epochs": 1, "budgets": 2},
    "training": {"epochs": 2},
    "shrinking": {"stages": 2, "paths": 12},
    "search": {"evaluations": 12, "population": 6},
    "cluster": SMALL["cluster"],
    "progress": False,
}


@pytest.fixture(scope="module")
def model(digits):
    torch.manual_seed(0)
    settings = TrainingSettings(epochs=8, optimiser="adamw", learning_rate=0.01, precision="fp32")
    trainer = Trainer(SmallResNet(), digits.split(TRAIN), settings, 0, torch.device("cpu"))
    trainer.fit()
    return trainer.network.eval()


@pytest.fixture(scope="module")
def space(model):
    return raynas.elastic(model, torch.rand(2, 1, 8, 8))


@pytest.fixture(scope="module")
def searched(cluster, space, tmp_path_factory):
    return raynas.search(space, "digits", out=tmp_path_factory.mktemp("run"), **QUICK)


def accuracy(network, split):
    return (network(as_input(torch.tensor(split.pixels))).argmax(1).numpy() == split.labels).mean()


def test_the_front_is_fine_tuned_within_its_budgets_and_of_the_model_s_classes(searched, digits):
    original = searched.run.manifest.original
    limit = 0.6 * original.costs["macs"]
    assert searched.settings.limits.macs == pytest.approx(limit) and original.score > 0.9
    first, second = (row.costs["macs"] for row in searched.finalists)
    assert limit >= first > limit / 2 >= second
    for network in searched.front:
        module = network.module()
        assert network.weights == "fine-tuned" and network.score > 0.8
        assert type(getattr(module, "network", module)) is SmallResNet
        assert network.params == sum(weight.numel() for weight in module.parameters())
        assert accuracy(module, digits.split(VALIDATION)) == pytest.approx(network.score, abs=0.005)
    assert "of the original's MACs" in verdicts(searched)[1]
    page = Path(searched.run.folder.location, "report.html").read_text()
    assert "<td>head.width<td>the model returns them" in page


def test_the_next_budget_s_network_is_fine_tuned_for_more_epochs(searched):
    settings, supernet, row = searched.settings, searched.supernet, searched.finalists[1]
    bench = Bench(searched.problem(), settings.scoring, torch.device("cpu"), searched.dataset.split)
    weights = Weights(0, lambda: to_arrays(supernet.state_dict()))
    losses = []
    for epochs in (2, 2 * 2**0.5):
        path = supernet.space.path(row.architecture)
        course = {path: Course(epochs, None, None)}
        [(score, _)] = FineTune(settings.training, settings.seed + 1, weights, course).run(
            bench, [path]
        )
        losses.append(score.loss)
    assert abs(row.score.loss - losses[1]) < abs(row.score.loss - losses[0]) / 2


def test_it_shrinks_before_any_step_and_ranks_by_divergence(searched):
    manifest = searched.run.manifest
    first = searched.settings.first_step(len(searched.dataset.split(TRAIN)))
    assert manifest.stages[0]["step"] == first and all(x["shrank"] for x in manifest.stages)
    final = [row for row in searched.evaluations.to_pylist() if row["step"] == manifest.step]
    best = min(final, key=lambda row: row["divergence"])
    assert best["architecture"] in [row.key for row in searched.finalists]


@pytest.mark.parametrize("format", ["pt2", "safetensors", "onnx"])
def test_it_exports(searched, space, format, tmp_path):
    file = raynas.export(searched, out=tmp_path / f"small.{format}")  # which compares the outputs
    assert Path(file).stat().st_size > 4 * searched.best.params
    if format == "safetensors":
        x = torch.rand(2, 1, 8, 8)
        assert torch.equal(raynas.load_network(file, space)(x), searched.best.module()(x))


def test_it_resumes_bit_for_bit_from_each_phase(searched, space, tmp_path, monkeypatch):
    first = searched.settings.first_step(len(searched.dataset.split(TRAIN)))
    stops, progress = [1, first, first + 2], Search.progress  # before sorting, too

    def interrupting(self, *arguments):
        if stops and self.step >= stops[0]:
            stops.pop(0)
            raise KeyboardInterrupt
        progress(self, *arguments)

    monkeypatch.setattr(Search, "progress", interrupting)
    with pytest.raises(KeyboardInterrupt):
        raynas.search(space, "digits", out=tmp_path, **QUICK)
    while stops:
        with pytest.raises(KeyboardInterrupt):
            raynas.resume(tmp_path, space, progress=False)
    resumed = raynas.resume(tmp_path, space, progress=False)
    assert (rows_of(resumed), resumed.front) == (rows_of(searched), searched.front)


def test_two_trainers_and_an_evaluator_meet_a_latency_limit(space, tmp_path, steady_latency):
    cluster = {"threads": 1, "trainers": 2, "evaluators": 1, "min_evaluators": 1}
    changes = {"cluster": cluster, "limits": {"latency": "90%"}, "objectives": ["params"]}
    result = raynas.search(space, "digits", out=tmp_path, **QUICK | changes)
    limit = result.settings.limits.latency
    assert all(network.latency <= limit and network.measured_latency for network in result.front)
    assert result.best.score > 0.8


def test_a_new_budget_and_a_retraining_go_on_from_the_trained_weights(searched, tmp_path):
    lower = raynas.search_from(searched, limits={"macs": "40%"}, out=tmp_path / "a", progress=False)
    assert lower.best.macs <= 0.4 * searched.run.manifest.original.costs["macs"]
    assert lower.best.weights == "fine-tuned" and lower.best.score > 0.8
    again = raynas.retrain(searched, out=tmp_path / "b", training={"epochs": 1}, progress=False)
    assert again.best.score > 0.85 and again.best.architecture == searched.best.architecture


def test_tune_scores_and_fine_tunes_paths_within_a_share(searched, space, tmp_path):
    limit = 0.5 * searched.run.manifest.original.costs["macs"]
    training = raynas.tune.train_paths(space, "digits", training={"epochs": 1})
    for trainable, metric in (
        (raynas.tune.score_paths(searched), "divergence"),
        (training, "loss"),
    ):
        searcher = PDNASSearch(trainable.space, metric=metric, mode="min", limits={"macs": "50%"})
        config = tune.TuneConfig(
            search_alg=searcher, num_samples=3, reuse_actors=True, max_concurrent_trials=1
        )
        run = tune.RunConfig(storage_path=str(tmp_path), verbose=0)
        trials = [
            x.metrics for x in tune.Tuner(trainable, tune_config=config, run_config=run).fit()
        ]
        assert all(x["macs"] <= limit and x[metric] > 0 for x in trials)
        assert max(x["score"] for x in trials) > 0.15  # guessing gives 0.1


def test_the_given_weights_stand_if_fine_tuning_spoils_them(model, space, digits, tmp_path):
    spoiling = {"epochs": 1, "learning_rate": 3.0, "schedule": "constant"}
    changes = {"training": spoiling, "method": "spos"}
    result = raynas.search(space, "digits", out=tmp_path, **QUICK | changes)
    expected = accuracy(model, digits.split(VALIDATION))
    assert result.run.manifest.original.score == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(
    ("examples", "given", "epochs"),
    [
        (5000, {}, (3, 3)),
        (320, {}, (10, 20)),
        (320, {"training.batch": 16}, (5, 10)),
        (320, {"training.epochs": 2, "elastic.original_epochs": 0}, (0, 2)),
    ],
)
def test_a_small_set_gets_more_epochs_unless_they_are_given(space, examples, given, epochs):
    x, y = torch.rand(examples, 1, 8, 8), torch.arange(examples) % 10
    data = {"train": (x, y), "validation": (torch.rand(20, 1, 8, 8), y[:20])}
    settings = new_inputs(*api.parse_request(space, data, given)).settings
    assert (settings.elastic.original_epochs, settings.training.epochs) == epochs


@pytest.mark.parametrize("method", ["pdnas", "spos"])
@pytest.mark.parametrize(("given", "count"), [({}, 4), ({"confirm.trainings": 0}, 0)])
def test_each_method_fine_tunes_the_front_unless_told_not_to(space, method, given, count):
    inputs = new_inputs(*api.parse_request(space, "digits", given | {"method": method}))
    assert inputs.settings.confirm.trainings == count


@pytest.mark.parametrize(("seconds", "least", "most"), [(100, 1, 2.5), (1000, 3, 3)])
def test_a_time_is_filled_and_the_original_takes_a_part_of_it(space, seconds, least, most):
    inputs = new_inputs(
        *api.parse_request(space, "digits", {"time": seconds, "cluster.device": "cpu"})
    )
    times = {"step": 0.1, "path": 0.1, "alone": (0.1, 1), "original": (0.3, 1), "teaching": 1}
    pace = SimpleNamespace(**times, start=5, trainers=1, actors=1)
    stages, abilities = method_of(inputs.settings).stages, Abilities("fp32", "fp32", 64, 64)
    planned = partial(make_plan, stages=stages, inputs=inputs, abilities=abilities)
    plan = fit_to_time(inputs.settings, planned, pace)
    assert least <= plan.settings.elastic.original_epochs <= most
    assert 0.9 < sum(plan.seconds(pace).values()) / seconds <= 1
    assert plan.seconds(pace)["confirming"] > seconds / 6


def test_a_timm_model_by_name_from_the_command_line(tmp_path, monkeypatch):
    published = timm.create_model("test_resnet")
    safetensors.torch.save_file(published.state_dict(), file := tmp_path / "model.safetensors")
    monkeypatch.setattr("raynas.zoo.timm_models.download", lambda *_: file)
    settings = [
        "data.size=16",
        "elastic.original_epochs=0",
        "elastic.budgets=1",
        "search.evaluations=4",
    ]
    settings += [
        "shrinking.stages=1",
        "shrinking.paths=4",
        "cluster.trainers=1",
        "cluster.threads=1",
    ]
    command = [
        "search",
        "--data",
        "digits",
        "--space",
        "timm:test_resnet.r160_in1k",
        "--epochs",
        "1",
    ]
    command += ["--limit", "macs=50%", "--out", str(tmp_path / "run")]
    printed = CliRunner().invoke(
        app, command + [f"--set={x}" for x in settings], catch_exceptions=False
    )
    assert "Stays whole: fc.width, because the model returns them" in printed.output
    assert "blocks skipped" in printed.output and "of the original's MACs" in printed.output

    monkeypatch.undo()  # a finished run needs no download
    result = raynas.load(tmp_path / "run")
    original = result.run.original()
    own, given = original["network.layer4.0.conv2.weight"], published.layer4[0].conv2.weight
    assert np.array_equal(np.sort(own, None), np.sort(given.detach().numpy(), None))
    assert original["normalize.std"].item() == pytest.approx(published.pretrained_cfg["std"][0])
    exported = raynas.load_network(raynas.export(result, format="safetensors"))
    assert exported(torch.rand(1, 1, 16, 16)).shape == (1, 10)


def test_a_transformer_with_loaders_is_searched_and_exports(tmp_path):
    batch = sentences(300)
    rows = [{n: x[i] for n, x in batch.items()} for i in range(300)]
    rows = [row | {"labels": row["input_ids"][0] % 2} for row in rows]
    data = {"train": rows[:240], "validation": rows[240:]}
    changes = {"training": {"epochs": 6, "learning_rate": 2e-3}, "elastic": {"original_epochs": 8}}
    space = raynas.elastic(distilbert(), sentences())
    result = raynas.search(space, data, out=tmp_path, **QUICK | changes)
    assert result.best.score > 0.8 and type(result.best.module()) is type(distilbert())
    for format in ("pt2", "onnx", "safetensors"):
        assert Path(raynas.export(result, format=format)).exists()


def test_a_u_net_with_a_task_of_the_user_s_distils_maps(tmp_path):
    x = functional.interpolate(torch.randn(160, 1, 4, 4), 16, mode="bilinear")
    masks = (x > 0).float()
    data = {"train": (x[:128], masks[:128]), "validation": (x[128:], masks[128:])}
    task = raynas.Task(functional.binary_cross_entropy_with_logits)
    space, changes = (
        raynas.elastic(UNet(1, 1), x),
        {"elastic": {"original_epochs": 10, "budgets": 1}},
    )
    result = raynas.search(space, data, task=task, out=tmp_path, **QUICK | changes)
    assert ((result.best.module()(x[128:]) > 0) == masks[128:]).float().mean() > 0.85


def test_any_space_learns_from_any_teacher(model, tmp_path):
    """This teacher calls each digit by the next one's name, and has all of the weight."""
    teacher = copy.deepcopy(model)
    for weight in teacher.head.parameters():
        weight.data = weight.data.roll(1, 0)
    settings = SMALL | {"training": {"epochs": 4, "distillation": 1}, "teacher": teacher}
    result = raynas.search(Mixed, "digits", out=tmp_path, **settings)
    split = result.dataset.split(VALIDATION)
    network = result.supernet.extract(result.supernet.space.widest).train()
    guesses = network(as_input(torch.tensor(split.pixels))).argmax(1).numpy()
    assert (guesses == (split.labels + 1) % 10).mean() > 0.6
    result.run.commit(statistics=None)
    with pytest.raises(RaynasError, match="pass it again, as teacher="):
        raynas.resume(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"space": "timm:resnet81"}, "timm has no model 'resnet81'; did you mean"),
        ({"space": "timm:hf-hub:someone/model"}, "timm has no model"),
        ({"space": chain}, "elastic settings are for a space from raynas.elastic"),
        ({"method": "random"}, "searched by pdnas or spos"),
        ({"limits": {"macs": "0.1%"}}, "below this space's smallest path"),
        ({"teacher": SmallResNet(1, 7)}, r"teacher gives outputs of shape \(7,\)"),
        ({"teacher": SmallResNet(3)}, "teacher fails on an input of 1x8x8"),
        ({"teacher": nn.Conv2d}, "calling the teacher's function raised TypeError"),
    ],
)
def test_bad_requests_are_refused_before_anything_is_written(space, changes, message, tmp_path):
    with pytest.raises(RaynasError, match=message):
        raynas.search(**{"space": space, "data": "digits"} | QUICK | changes, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
