"""The space `auto`, from a request to a front that is ready to use."""

import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from toys import SMALL
from typer.testing import CliRunner

import raynas
from raynas import RaynasError, api
from raynas.cli import app
from raynas.cluster.start import Connection
from raynas.data.dataset import Outline
from raynas.data.splits import TRAIN, VALIDATION
from raynas.engine.fine_tuning import FineTune
from raynas.engine.trainer import Trainer
from raynas.engine.work import Bench
from raynas.inputs.candidates import Sizing
from raynas.inputs.loading import new_inputs
from raynas.pipeline import auto
from raynas.pipeline.display import Display
from raynas.pipeline.stages.halving import Halving
from raynas.pipeline.stages.stage import Search
from raynas.pipeline.throughput import trainable_work
from raynas.request.settings import parse_settings
from raynas.results.front import front_of
from raynas.results.verdicts import verdicts
from raynas.scores import Score
from raynas.store.rows import Row, Tables
from raynas.supernet.inputs import Example
from raynas.supernet.probe import count_macs
from raynas.zoo import timm_models
from raynas.zoo.backbones import BACKBONES, SMALLEST

pytestmark = pytest.mark.usefixtures("cluster")
QUICK = {
    "elastic": {"original_epochs": 3, "budgets": 2},
    "training": {"epochs": 2},
    "shrinking": {"stages": 1, "paths": 12},
    "search": {"evaluations": 12, "population": 6},
    "cluster": SMALL["cluster"],
    "progress": False,
}


def colours(count=240, size=(20, 20)):
    """Three classes of noisy images, each of one colour."""
    labels = np.arange(count) % 3
    pixels = np.random.default_rng(0).integers(40, 140, (count, *size, 3))
    return (pixels + 80 * np.eye(3, dtype=int)[labels, None, None]).astype(np.uint8), labels


def history(result):
    return Tables(result.metric).finalists(result.run)


@pytest.fixture(scope="module")
def scratch(cluster, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return raynas.search("auto", "digits", limits={"macs": "1M"}, out=out, **QUICK)


def test_tiny_images_get_a_plain_resnet_that_fills_the_limit_and_smaller_networks(scratch):
    settings, manifest = scratch.settings, scratch.run.manifest
    assert (settings.space, settings.pretrained, manifest.licence) == ("convnet", False, None)
    assert 0.7e6 < manifest.original.costs["macs"] <= 1e6
    assert settings.training.flip is False  # a mirrored digit is no digit
    assert [network.weights for network in scratch.front] == ["fine-tuned"] * 2
    assert scratch.front[1].macs <= scratch.front[0].macs / 2 and scratch.test_score > 0.9
    assert "gained nothing over the baseline, a plain ResNet" in verdicts(scratch)[1]


def test_the_final_fit_sees_the_validation_images_and_no_others(scratch, tmp_path, monkeypatch):
    seen, train = [], FineTune._train

    def here(pool, work, paths):
        """Runs the work in this process, where it can be watched."""
        bench = Bench(
            scratch.problem(), scratch.settings.scoring, torch.device("cpu"), scratch.dataset.split
        )
        trainer_of = bench.trainer_of
        bench.trainer_of = lambda *x: seen.append((work.refit, x[-1])) or trainer_of(*x)
        yield {path: train(work, bench, path, work.courses[path]) for path in paths}

    complete = Halving.complete

    def watched(self):
        monkeypatch.setattr("raynas.cluster.pool.Pool.map", here)
        complete(self)

    monkeypatch.setattr(Halving, "complete", watched)
    lower = raynas.search_from(scratch, limits={"macs": "600k"}, out=tmp_path, progress=False)
    assert lower.best.macs <= 6e5 and {refit for refit, _ in seen} == {False, True}
    for refit, examples in seen:
        kinds = [TRAIN, VALIDATION][: 1 + refit]
        expected = np.concatenate([scratch.dataset.split(kind).pixels for kind in kinds])
        assert np.array_equal(examples.pixels, expected)


def test_it_resumes_within_the_halving_with_the_same_front(scratch, tmp_path, monkeypatch):
    stops, progress = [1, 3], Search.progress

    def interrupting(self, *arguments):
        if stops and len(self.run.manifest.confirmations) >= stops[0]:
            stops.pop(0)
            raise KeyboardInterrupt
        progress(self, *arguments)

    monkeypatch.setattr(Search, "progress", interrupting)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            api.search_or_resume("auto", "digits", limits={"macs": "1M"}, out=tmp_path, **QUICK)
    resumed = raynas.resume(tmp_path, progress=False)
    assert resumed.front == scratch.front and resumed.test_score == scratch.test_score
    assert len(history(resumed)) == len(history(scratch))


def test_photographs_get_the_best_of_a_shortlist_and_a_baseline_that_trains_as_long(
    hub, tmp_path, monkeypatch
):
    monkeypatch.setattr("raynas.inputs.candidates.BACKBONES", hub)
    monkeypatch.setattr("raynas.inputs.candidates._HEADROOM", 2)
    result = raynas.search("auto", colours(), limits={"macs": "1.9M"}, out=tmp_path, **QUICK)
    manifest = result.run.manifest
    first, second = manifest.shortlist
    assert first.error <= second.error and first.name.split()[0] in result.settings.space
    assert max(first.macs, second.macs, result.best.macs) <= 1.9e6 < manifest.original.costs["macs"]
    assert len(result.settings.elastic.recipes) == 1 and result.test_score > 0.9

    [baseline] = [row for row in result.finalists if row.role == "baseline"]
    assert baseline.costs["macs"] == first.macs and "the baseline" in verdicts(result)[1]
    validated = [row.key for row in history(result) if row.stopped]
    assert validated.count(baseline.key) == max(map(validated.count, validated))
    assert all(not network.row.stopped for network in result.front)

    file = raynas.export(result, format="safetensors")
    assert "apache-2.0" in manifest.licence and manifest.licence.encode() in Path(file).read_bytes()
    assert "apache-2.0" in (tmp_path / "report.html").read_text()
    images = torch.rand(2, 3, 20, 20)  # which the network enlarges by itself
    assert torch.equal(raynas.load_network(file)(images), result.best.module()(images))


def test_with_ample_time_three_designs_are_tried(tmp_path, monkeypatch):
    monkeypatch.setattr("raynas.pipeline.auto._DESIGN_EPOCHS", 0)
    monkeypatch.setattr("raynas.pipeline.auto._DESIGN_SHARE", 0.002)
    monkeypatch.setattr(Halving, "_seconds", lambda _, shares, *x: dict.fromkeys(shares, 1))
    changes = {"training": {}, "elastic": {"original_epochs": 1, "budgets": 1}, "time": "10m"}
    changes |= {"pretrained": False, "limits": {"macs": "1M"}}
    result = raynas.search("auto", colours(), out=tmp_path, **QUICK | changes)
    shortlist = result.run.manifest.shortlist
    assert len({x.name for x in shortlist}) == 3 and all(x.error < 1.1 for x in shortlist)
    assert result.test_score > 0.9 and result.best.macs == shortlist[0].macs


@pytest.fixture
def chosen(hub, monkeypatch):
    """Gives what `auto` chooses, if the time allows so many MACs times images."""

    def choose(work, **more):
        monkeypatch.setattr(auto, "trainable_work", lambda *_, **__: work)
        request = api.parse_request("auto", colours(), {"time": "10m"} | more)
        return auto.chosen_inputs(*request, Connection(None), Display(False))

    return choose


def test_a_slow_machine_gets_a_smaller_network_and_a_brief_search(chosen):
    fast, slow = chosen(1e13), chosen(1.1e10, **{"elastic.rivals": 3})
    assert slow.shortlist[0].macs <= 2.5e6 < fast.shortlist[0].macs
    searches = fast.settings, slow.settings
    facts = [(x.shrinking.stages, len(x.elastic.recipes), x.elastic.rivals) for x in searches]
    assert facts == [(3, 2, 4), (1, 1, 3)]


def test_a_run_of_few_epochs_tries_no_mirrors_unless_it_is_asked_to(chosen, monkeypatch):
    assert chosen(1.1e10).settings.training.flip == "auto"
    monkeypatch.setattr(auto, "_MIRRORED_EPOCHS", 100)
    assert chosen(1.1e10).settings.training.flip is False
    assert chosen(1.1e10, training={"flip": "auto"}).settings.training.flip == "auto"


def test_only_a_teacher_of_the_user_s_is_distilled_from(chosen):
    teacher = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(1200, 3))
    runs = chosen(1e13), chosen(1e13, teacher=teacher)
    assert [x.settings.training.distillation for x in runs] == [0, 0.5]


@pytest.mark.parametrize("pretrained", [False, True])
def test_this_machine_s_pace_is_timed_only_for_a_run_with_a_time(pretrained, monkeypatch):
    monkeypatch.setattr(Trainer, "step_seconds", lambda trainer, _: trainer.fit_until(1) and 1.0)
    untimed, timed = (
        trainable_work(
            parse_settings({"data": "digits", "cluster.threads": 1}, x), False, pretrained, math.inf
        )
        for x in ({}, {"time": 600})
    )
    assert untimed == 7e9 * 570 and timed == pytest.approx(16 * 19.3e6 * 570, rel=0.04)


def test_numbers_are_learned_from_a_pretrained_model_too(hub, tmp_path):
    pixels, labels = colours()
    data, changes = (pixels, 100.0 + 10 * labels), {"elastic": {"original_epochs": 6, "budgets": 1}}
    result = raynas.search("auto", data, task="regression", out=tmp_path, **QUICK | changes)
    assert result.settings.pretrained and result.test_score < 3  # guessing is 6.7 off


def test_a_latency_limit_holds_in_onnxruntime_and_the_export_is_timed(tmp_path):
    changes = {"limits": {"latency": "50ms", "macs": "300k"}, "latency": {"runtime": "onnxruntime"}}
    brief = {"elastic": {"original_epochs": 1, "budgets": 1}}
    sessions, session = [], onnxruntime.InferenceSession
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            onnxruntime, "InferenceSession", lambda *x, **y: sessions.append(1) or session(*x, **y)
        )
        result = raynas.search("auto", "digits", out=tmp_path, **QUICK | changes | brief)
    assert len(sessions) > 16 and 0 < result.best.measured_latency <= 50
    printed = CliRunner().invoke(app, ["export", str(tmp_path), "--format", "onnx"]).output
    assert "ms in onnxruntime on this machine; the limit is 50 ms" in printed


@pytest.mark.parametrize(("smaller", "front"), [(0.8, [20, 10]), (0.92, [20, 10]), (0.99, [10])])
def test_a_larger_network_gives_way_only_to_a_clearly_better_one(smaller, front):
    rows = [
        Row({"width": str(macs)}, Score(merit, 0.02, 1 - merit), {"macs": macs, "params": macs})
        for macs, merit in {10: smaller, 20: 0.9}.items()
    ]
    settings = parse_settings({"data": "digits", "elastic.rivals": 4})
    assert [row.costs["macs"] for row in front_of(rows, settings, {})] == front


def test_the_finalists_share_the_time_that_is_left():
    halving = Halving.__new__(Halving)
    halving._settings, halving._roles = SimpleNamespace(time=100), "abc"
    halving._record = SimpleNamespace(spend_on=lambda _: None, seconds={"training": 34})

    def seconds(actors, later):
        pool = SimpleNamespace(pool=SimpleNamespace(ready=actors))
        halving._search = SimpleNamespace(plan=SimpleNamespace(closing=3), workers=pool)
        return halving._seconds({"a": 2, "b": 1, "c": 1}, later, is_last=not later)

    assert seconds(1, later=4) == {"a": 15, "b": 7.5, "c": 7.5}
    assert seconds(2, later=4) == {"a": 30, "b": 15, "c": 15}
    assert seconds(3, later=0) == {"a": 60, "b": 60, "c": 60}


def sizing(sizes, tones=None, **settings):
    tones = np.full(256, 1 / 256) if tones is None else tones
    outline = Outline(1000, 10, 3, np.array(sizes), tones)
    return Sizing(parse_settings({"data": "digits"}, settings), outline, most_macs=1e9)


@pytest.mark.parametrize(
    ("sizes", "centre", "frame"),
    [
        ([(300, 400), (400, 300), (300, 400)], 1, (300, 300)),
        ([(300, 400), (400, 300), (300, 400)], None, (300, 400)),
        ([(40, 200)], 1, (40, 200)),
    ],
)
def test_images_keep_their_aspect_ratio(sizes, centre, frame):
    own = sizing(sizes, **{"data.centre": centre, "limits.macs": "5M"})
    height, width = next(own.from_scratch()).size
    assert own.frame == frame and width / height == pytest.approx(frame[1] / frame[0], rel=0.03)


def test_each_design_and_model_is_as_large_as_the_limits_allow():
    own = sizing([(500, 500)], limits={"macs": "20M", "params": "3M"})
    assert all(14e6 < start.macs <= 20e6 for start in own.from_scratch())
    names = [start.name for start in own.pretrained()]
    assert names == ["mobilenetv3_small_100 at 128x128", "mobilenetv4_conv_small at 64x64"]


def test_a_network_that_the_time_cannot_train_shrinks_by_halves_of_the_limit():
    outline = Outline(1000, 10, 3, np.array([(32, 32)]), np.full(256, 1 / 256))
    settings = parse_settings({"data": "digits", "limits.macs": "20M"})
    sizes = [next(Sizing(settings, outline, x).from_scratch()).macs for x in (30e6, 18e6, 9e6)]
    assert all(0.7 * x < size <= x for size, x in zip(sizes, (20e6, 10e6, 5e6), strict=True))


def test_drawings_are_told_from_photographs_and_dark_scans():
    drawing, scan = np.zeros((2, 256))
    drawing[[0, 255]], scan[[0, 100]] = (0.1, 0.9), (0.9, 0.1)
    verdicts = [sizing([(64, 64)], tones).unsuited() for tones in (drawing, scan, None)]
    assert verdicts == ["black and white drawings", None, None]


@pytest.mark.parametrize("backbone", [*BACKBONES, SMALLEST], ids=lambda backbone: backbone.name)
def test_the_table_of_models_is_true(backbone):
    with torch.device("meta"):
        model = timm.create_model(backbone.name, num_classes=0)
    macs = sum(count_macs(model, Example.of_images((3, 224, 224)))[0].values())
    assert macs == pytest.approx(backbone.macs, rel=0.03)
    assert sum(x.numel() for x in model.parameters()) == pytest.approx(backbone.params, rel=0.03)
    assert model.pretrained_cfg["license"] == "apache-2.0"


def test_missing_weights_are_an_error_that_names_the_way_out(tmp_path, monkeypatch):
    def offline(*_):
        raise ConnectionError("no route to the hub")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(RaynasError, match=r"no route to the hub.*--no-pretrained"):
        raynas.search("auto", colours(), limits={"macs": "5M"}, out=tmp_path / "run", **QUICK)
    assert not (tmp_path / "run").exists()


def test_one_missing_model_is_named_and_left_out(hub, monkeypatch):
    download, said = timm_models.download, []

    def partly(repository, way_out):
        if "resnet" in repository:
            raise RaynasError("no such model")
        return download(repository, way_out)

    monkeypatch.setattr("raynas.inputs.candidates.BACKBONES", hub)
    monkeypatch.setattr(timm_models, "download", partly)
    [start] = auto._downloaded(sizing([(32, 32)]).pretrained(), SimpleNamespace(say=said.append))
    assert "efficientnet" in start.name and "test_resnet.r160_in1k is left off" in said[0]


@pytest.mark.parametrize(
    ("space", "given", "expected"),
    [
        ("timm:test_resnet.r160_in1k", {"learning_rate": 0.02}, {"learning_rate": 0.02}),
        ("timm:test_resnet.r160_in1k", {"weight_decay": 0.2}, {"weight_decay": 0.2}),
        ("timm:test_resnet.r160_in1k", {"optimiser": "sgd"}, {"learning_rate": 0.05}),
        ("convnet", {"optimiser": "adamw"}, {"learning_rate": 1e-3, "momentum": 0.9}),
    ],
)
def test_the_user_s_training_settings_come_before_a_recipe_s(hub, space, given, expected):
    request = api.parse_request(space, {"source": colours(), "size": 16}, {"training": given})
    training = new_inputs(*request).settings.original_training
    assert training.model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"time": "10s"}, "time=10 s is too short"),
        ({"limits": {"macs": "25%"}}, "does not go with a limit that is a share"),
        ({"method": "darts"}, "does not go with method=darts"),
        ({"elastic": {"recipes": [{"rate": 1}]}}, "there is no setting 'rate'"),
        ({"space": "darts", "training": {"flip": "auto"}}, "flip=auto is for a search inside"),
    ],
)
def test_bad_requests_are_refused_before_anything_is_written(changes, message, tmp_path):
    with pytest.raises(RaynasError, match=message):
        raynas.search(**{"space": "auto", "data": "digits"} | changes, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_default_is_auto_unless_another_setting_needs_a_fixed_space():
    requests = {}, {"method": "random"}, {"scale.width": 8}, {"task": "segmentation"}
    spaces = [parse_settings({"data": "digits"}, request).space for request in requests]
    assert spaces == ["auto", "nasbench-macro", "nasbench-macro", "unet"]
