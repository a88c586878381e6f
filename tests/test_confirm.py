"""The confirm stage, and what follows a search: retraining, a new budget, exports, the report."""

import json
import shutil
import struct
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors
import torch
from PIL import Image
from processes import SMALL_OPTIONS
from tensorboardX.proto.event_pb2 import Event
from test_data import encoded
from torch import nn
from toys import SMALL, Tangle, chain, draw, scoring_sets, supernet_of

import raynas
from raynas.cli import main
from raynas.cluster.workers import Workers
from raynas.data.augmentation import as_input
from raynas.data.splits import TEST, TRAIN, VALIDATION
from raynas.engine.scorer import Scorer
from raynas.engine.standalone import Judge, train_alone
from raynas.engine.trainer import Trainer, TrainingSettings
from raynas.exports import formats
from raynas.inputs.spaces import build_supernet
from raynas.networks.shufflenetv2 import ShuffleBlock
from raynas.pipeline.stages.confirm import Confirmation
from raynas.results.verdicts import verdicts
from raynas.scores import Score
from raynas.tasks.classification import Classification

CLASSES = ["<script>alert(1)</script>", "=1+1", "$x^$", '"><img src=x>', *"456789"]
CONFIRM = {"trainings": 4, "random": 1, "epochs": 2, "parallel": 2}
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def photos(digits, tmp_path_factory):
    images = [encoded(image[..., 0]) for image in digits.images.pixels]
    table = pa.table({"image": images, "label": np.take(CLASSES, digits.images.labels)})
    pq.write_table(table, file := tmp_path_factory.mktemp("data") / "digits.parquet")
    return file


def search(data, out, **changes):
    return raynas.search(chain, data, out=out, **SMALL | {"confirm": CONFIRM} | changes)


@pytest.fixture(scope="module")
def confirmed(cluster, photos, tmp_path_factory):
    return search(photos, tmp_path_factory.mktemp("confirmed"), training={"epochs": 2})


@pytest.fixture
def copied(confirmed, tmp_path):
    return shutil.copytree(confirmed.run.folder.location, tmp_path / "run")


def accuracy_of(module, images):
    predictions = module(as_input(torch.tensor(images.pixels))).argmax(1).numpy()
    return (predictions == images.labels).mean()


def command(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["raynas", *map(str, arguments)])
    with pytest.raises(SystemExit, match=r"^0$"):
        main()
    return capsys.readouterr().out


def finalists(result):
    return sorted(map(str, result.confirmations.drop_columns("file").to_pylist()))


def test_finalists_are_trained_alone_and_the_best_joins_the_front(confirmed):
    rows, winner = confirmed.confirmations.to_pylist(), confirmed.winner
    assert sorted(row["role"] for row in rows) == [
        "guided",
        "guided",
        "largest",
        "random",
        "supernet",
    ]
    assert winner.accuracy == max(row["accuracy"] for row in rows if not row["stopped"])
    assert (confirmed.best.accuracy, confirmed.best.weights) == (winner.accuracy, "confirmed")
    assert accuracy_of(winner.module(), confirmed.dataset.split(VALIDATION)) == winner.accuracy
    assert (
        accuracy_of(confirmed.best.module(), confirmed.dataset.split(TEST))
        == confirmed.test_accuracy
    )
    paths = [confirmed.supernet.space.path(json.loads(row["architecture"])) for row in rows]
    inherited = [score.merit for score in confirmed.scorer().score(paths)]
    assert [row["supernet_accuracy"] for row in rows] == inherited


def test_an_interrupted_stage_resumes_on_another_pool_and_tests_once_at_the_end(
    confirmed, photos, tmp_path, monkeypatch
):
    store, stored = Confirmation._store, []

    def interrupting(self, path, *rest):
        stored.append(path)
        store(self, path, *rest)
        if len(stored) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Confirmation, "_store", interrupting)
    split = type(confirmed.dataset).split
    monkeypatch.setattr(
        type(confirmed.dataset),
        "split",
        lambda self, kind: (kind == TEST and stored.append("test")) or split(self, kind),
    )
    with pytest.raises(KeyboardInterrupt):
        search(photos, tmp_path, training={"epochs": 2})
    resumed = raynas.resume(tmp_path, cluster={"evaluators": 1}, progress=False)
    assert len(stored) == len(set(stored)) == 6 and stored[-1] == "test"
    assert (finalists(resumed), resumed.front) == (finalists(confirmed), confirmed.front)


@pytest.mark.parametrize(
    ("bar", "rate", "steps"), [(0, 0.05, 57), (0.999, 0.05, 19), (0, 1e30, 19)]
)
def test_a_weak_or_diverging_training_stops_after_a_third(digits, bar, rate, steps):
    network = build_supernet(chain, {}, digits.shape, 10, 0).extract((0, 2, 2, 2))
    trainer = Trainer(
        network, digits.split(TRAIN), TrainingSettings(epochs=3, learning_rate=rate), 0, CPU
    )
    judge = Judge(Classification(), digits.split(TRAIN)[:99], 64, CPU)
    trial, _ = train_alone(trainer, judge, digits.split(VALIDATION), bar)
    assert trial.weights["network.0.1.num_batches_tracked"] == steps
    assert trial.stopped == (steps == 19) == (trial.score.merit == trial.early)


def test_calibration_in_parts_sees_every_example_even_if_they_are_sorted_by_class(digits):
    network = build_supernet(chain, {}, digits.shape, 10, 0).extract((0, 1, 2, 0))
    images = digits.split(TRAIN)[:256]
    images, sizes = images[images.labels.argsort()], []
    whole = Judge(Classification(), images, 64, CPU).calibrate(network)
    network.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    in_parts = Judge(Classification(), images, 64, CPU, parts=4).calibrate(network)
    assert sizes == [64] * 4
    for name, statistic in whole.items():
        np.testing.assert_allclose(in_parts[name], statistic, rtol=0.01, atol=0.002)


def test_a_new_budget_trains_nothing_and_leaves_its_origin_alone(
    confirmed, copied, tmp_path, monkeypatch, capsys
):
    before = {file: file.read_bytes() for file in copied.rglob("*.*")}
    monkeypatch.setattr(Workers, "train", None)
    options = "--limit=macs=40k", "--confirm=0", *SMALL_OPTIONS[-3:]
    command(monkeypatch, capsys, "search", "--from", copied, "--out", tmp_path / "b", *options)
    assert {file: file.read_bytes() for file in copied.rglob("*.*")} == before
    shutil.rmtree(copied)
    result = raynas.load(tmp_path / "b")
    assert (
        max(result.evaluations["macs"].to_pylist())
        <= 40_000
        < max(confirmed.evaluations["macs"].to_pylist())
    )
    assert result.splits == confirmed.splits
    path = result.supernet.space.path(result.best.architecture)
    assert confirmed.scorer().score([path]) == result.scorer().score([path])


def test_retraining_is_data_parallel_resumable_and_then_exported(
    confirmed, copied, monkeypatch, capsys
):
    train, steps = Workers.train, []

    def interrupting(self, paths, together):
        if sum(steps) > 3 and 0 not in steps:
            steps.append(0)
            raise KeyboardInterrupt
        steps.append(len(paths))
        assert len(self.trainers) == 2
        return train(self, paths, together)

    monkeypatch.setattr(Workers, "train", interrupting)
    monkeypatch.setattr("raynas.pipeline.stages.stage._CALL_SECONDS", 0.01)
    cluster = {"trainers": 2, "threads": 1, "evaluators": 0}
    with pytest.raises(KeyboardInterrupt):
        raynas.retrain(copied, cluster=cluster, training={"epochs": 8}, progress=False)
    options = [f"--set=cluster.{name}={value}" for name, value in cluster.items()]
    assert "retrained" in command(monkeypatch, capsys, "retrain", copied, "--epochs=8", *options)
    assert sum(steps) == 8 * 19
    [folder] = (copied / "retrained").iterdir()
    retrained = raynas.load(folder)
    assert retrained.best.architecture == confirmed.winner.architecture
    assert retrained.splits == confirmed.splits
    assert retrained.test_accuracy > max(confirmed.test_accuracy, 0.9)
    file = command(monkeypatch, capsys, "export", copied, "--format=safetensors").strip()
    test = confirmed.dataset.split(TEST)
    assert accuracy_of(raynas.load_network(file, chain), test) == retrained.test_accuracy
    assert f"Retraining {folder.name}" in (copied / "report.html").read_text()


def test_any_architecture_retrains_at_another_scale_and_size(cluster, tmp_path):
    architecture = {f"cell.{edge}": "nor_conv_3x3" for edge in ("0->1", "0->2", "1->2")}
    architecture |= {f"cell.{source}->3": "skip_connect" for source in range(3)}
    changes = {"scale": {"width": 6}, "data": {"size": 10}, "training": {"epochs": 1}}
    stored = Path(__file__).with_name("stored") / "format-1"
    result = raynas.retrain(stored, architecture, out=tmp_path, cluster=SMALL["cluster"], **changes)
    assert result.best.module()(torch.rand(1, 1, 10, 10)).shape == (1, 10)
    assert result.best.module().network.stem[0].out_channels == 6
    assert result.splits == raynas.load(stored).splits
    assert not (stored / "report.html").exists()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run, out: raynas.search_from(run, out=out, seed=1), "seed cannot change"),
        (lambda run, out: raynas.search_from(run, out=out, data={"size": 9}), "data.size cannot"),
        (lambda run, out: raynas.search_from(run, out=out, limits={"macs": 1}), "smallest path"),
        (lambda run, out: raynas.retrain(run, {"1": "k7"}, out=out), "no option 'k7'"),
        (lambda run, out: raynas.retrain(run, {"1": "k3"}, out=out), "no option for 2, 3, 4"),
        (lambda run, out: raynas.retrain(run, 99, out=out), "no network 99"),
        (lambda run, out: raynas.retrain(run, data={"test": 0}, out=out), "keeps the run's splits"),
        (lambda run, out: raynas.export(run, format="tflite", out=out / "a"), "no format"),
        (lambda run, out: raynas.export(run, format="onnx", out=out / "a.pt2"), "not a name for"),
        (lambda run, out: raynas.load_network(f"{run}/front.parquet"), "not a safetensors export"),
    ],
)
def test_bad_requests_are_refused_before_anything_is_written(confirmed, tmp_path, call, message):
    with pytest.raises(raynas.RaynasError, match=message):
        call(confirmed.run.folder.location, tmp_path)
    assert not list(tmp_path.iterdir())


def reloaded(file):
    """A function of images, and what the file says of itself."""
    if file.endswith(".pt2"):
        about = {"raynas.json": ""}
        return torch.export.load(file, extra_files=about).module(), about
    if file.endswith(".safetensors"):
        return raynas.load_network(file, chain), safetensors.safe_open(file, "pt").metadata()
    session = onnxruntime.InferenceSession(file)
    assert session.get_inputs()[0].shape == ["batch", 1, 8, 8]
    assert b"toys.py" not in Path(file).read_bytes()

    def run(images):
        return torch.tensor(session.run(["logits"], {"images": images.contiguous().numpy()})[0])

    return run, session.get_modelmeta().custom_metadata_map


@pytest.fixture(scope="module")
def unconfirmed(cluster, photos, tmp_path_factory):
    changes = {"training": {"epochs": 2}, "confirm": {"trainings": 0}}
    return search(photos, tmp_path_factory.mktemp("unconfirmed"), **changes)


@pytest.mark.parametrize("format", formats.FORMATS)
def test_supernet_path_export_reload_and_onnx_give_matching_logits(unconfirmed, format):
    scoring = unconfirmed.settings.scoring.model_copy(update={"precision": "fp32"})
    calibration, validation = scoring_sets(unconfirmed.dataset, 100)
    folder, architecture = unconfirmed.run.folder.location, unconfirmed.front[0].architecture
    scorer = Scorer(unconfirmed.supernet, calibration, validation, scoring, CPU)
    expected = scorer.outputs(unconfirmed.supernet.space.path(architecture))
    file = raynas.export(folder, 0, format=format)
    assert file == f"{folder}/exports/network-0.{format}"
    (run, about), images = reloaded(file), as_input(torch.tensor(validation.pixels))
    for count in (1, len(images)):
        torch.testing.assert_close(run(images[:count]), expected[:count], atol=1e-3, rtol=1e-3)
    about = json.loads(about["raynas.json"])
    assert (about["classes"], about["architecture"]) == (sorted(CLASSES), architecture)
    assert about["preprocessing"].items() >= {"mode": "L", "size": [8, 8], "divide_by": 255}.items()


@pytest.mark.parametrize(
    "space",
    [
        lambda: (supernet := supernet_of(Tangle)).extract(*draw(supernet.space, 1)),
        lambda: nn.Sequential(
            nn.Conv2d(1, 8, 1), ShuffleBlock(8, 8, "x", 1, False, nn.Hardswish, True)
        ),
    ],
)
def test_other_kinds_of_network_become_onnx(space):
    module = space().eval()
    _, run = formats.as_onnx(module, {"shape": (1, 8, 8), "outputs": "logits"}, None)
    images = torch.rand(5, 1, 8, 8)
    torch.testing.assert_close(run(images)[0], module(images), atol=1e-4, rtol=1e-3)


def test_an_export_with_other_logits_is_not_written(confirmed, tmp_path, monkeypatch):
    monkeypatch.setitem(formats.FORMATS, "pt2", lambda module, *_: (b"", lambda x: module(x) + 0.1))
    with pytest.raises(raynas.RaynasError, match="other outputs"):
        raynas.export(confirmed, out=tmp_path / "a.pt2")
    assert not list(tmp_path.iterdir())


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


def check_page(html, result):
    page = Page(html)
    images = {tag["id"]: tag["src"] for name, tag in page.tags if name == "img"}
    assert images.keys() == {
        "front",
        "baselines",
        "agreement",
        "histograms",
        "progress",
        "loss",
        "time",
    }
    assert all(source.startswith("data:image/svg+xml") for source in images.values())
    assert not [name for name, tag in page.tags if name in ("script", "link") or "href" in tag]
    assert all(text in page.text for text in CLASSES + verdicts(result))
    drawings = [tag for _, tag in page.tags if tag.get("class") == "chain"]
    assert len(drawings) == len(result.front) + len(result.confirmations)


def test_the_report_is_whole_and_names_stay_text(confirmed, copied, monkeypatch, capsys):
    check_page((copied / "report.html").read_text(), confirmed)
    (copied / "report.html").unlink()
    check_page(Path(command(monkeypatch, capsys, "report", copied).strip()).read_text(), confirmed)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shows_the_report(confirmed, copied, tmp_path):
    def browse(*options):
        quiet = "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"
        arguments = "--headless", "--no-sandbox", f"--user-data-dir={tmp_path}/profile", *quiet
        page = (copied / "report.html").as_uri()
        return subprocess.check_output(
            ["chromium", *arguments, *options, page], text=True, timeout=90
        )

    check_page(browse("--dump-dom"), confirmed)
    browse(f"--screenshot={tmp_path}/page.png", "--window-size=1100,900")
    pixels = np.asarray(Image.open(tmp_path / "page.png").convert("RGB"))
    assert (pixels == (0xD9, 0x73, 0x0D)).all(2).sum() > 30  # the winner's colour, in the charts


def test_verdicts_say_what_is_noise_and_when_the_supernet_misled(confirmed, monkeypatch):
    def lines(**accuracies):
        changed = [
            replace(
                row,
                score=Score(accuracies[row.role], 0.01, 0),
                stopped=False,
                supernet_merit=0.5,
                file="a",
            )
            for row in confirmed.finalists
            if row.role in accuracies
        ]
        with monkeypatch.context() as patch:
            patch.setattr(confirmed, "finalists", changed)
            return " ".join(verdicts(confirmed))

    text = lines(guided=0.9, largest=0.89, random=0.8, supernet=0.85)
    assert "largest feasible path, 1.0 ± 1.4 points, is within noise" in text
    assert "clearly ahead of a random path of its size, by 10.0 points" in text
    assert "not to be trusted" in text
    assert "nothing better than the largest" in lines(largest=0.9, supernet=0.9 - 1e-9)


def test_curves_go_to_tensorboard(confirmed):
    points = []
    for file in sorted(
        Path(confirmed.run.folder.location, "tensorboard").glob("events.out.tfevents.*")
    ):
        content = file.read_bytes()
        while content:  # a length, its checksum, an event, its checksum
            [length] = struct.unpack("<Q", content[:8])
            event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
            points += [(value.tag, event.step, value.simple_value) for value in event.summary.value]
    losses = [(step, value) for tag, step, value in points if tag == "training/loss"]
    assert losses == sorted(losses) and losses[-1][0] == 38 and losses[-1][1] < losses[0][1]
    accuracies = [value for tag, _, value in points if tag == "confirm/accuracy"]
    assert accuracies == pytest.approx(confirmed.confirmations["accuracy"].to_pylist())
