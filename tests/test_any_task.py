"""Whole searches for tasks other than classifying images."""

import importlib
import inspect
import json
from pathlib import Path

import numpy as np
import onnxruntime
import outside
import pyarrow.parquet as pq
import pytest
import torch
import torchmetrics
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, TensorDataset
from toys import SMALL, cells, rows_of
from typer.testing import CliRunner

import raynas
from raynas import RaynasError
from raynas.cli import app
from raynas.cluster.workers import Workers
from raynas.data.augmentation import as_input
from raynas.data.splits import TEST
from raynas.results.verdicts import verdicts

QUICK = SMALL | {
    "shrinking": {"stages": 1, "paths": 8},
    "search": {"evaluations": 8, "population": 4},
    "confirm": {"trainings": 2, "random": 0, "epochs": 4},
}
MAE = raynas.Task(functional.l1_loss, torchmetrics.MeanAbsoluteError())


class Jittered(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row] + 0.01 * torch.randn(4) + np.random.normal(0, 0.01), self.y[row]


def table_data(noise=0.1):
    x = torch.randn(900, 4, generator=torch.Generator().manual_seed(0))
    y = (
        3 * x[:, 0].abs()
        + x[:, 1]
        + 5
        + noise * torch.randn(900, generator=torch.Generator().manual_seed(1))
    )
    return {
        "train": DataLoader(Jittered(x[:600], y[:600]), 32, shuffle=True),
        "validation": TensorDataset(x[600:750], y[600:750]),
        "test": (x[750:], y[750:]),
    }


REGRESSION = QUICK | {"task": MAE, "training": {"epochs": 8, "learning_rate": 0.02}}


@pytest.fixture(scope="module")
def regressed(cluster, tmp_path_factory):
    return raynas.search(
        outside.tabular, table_data(), out=tmp_path_factory.mktemp("run"), **REGRESSION
    )


def test_a_metric_to_minimise_orders_the_front_and_is_each_module_s_own(regressed):
    data, scores = table_data(), [network.score for network in regressed.front]
    assert scores == sorted(scores) and scores[0] < 0.6 and regressed.settings.training.batch == 32
    x, y = data["validation"].tensors
    for network in regressed.front:
        assert network.score == pytest.approx(
            (network.module()(x)[:, 0] - y).abs().mean().item(), rel=1e-4
        )
    x, y = data["test"]
    assert regressed.test_score == pytest.approx(
        (regressed.best.module()(x)[:, 0] - y).abs().mean().item(), rel=1e-4
    )
    assert type(regressed.best.module()) is nn.Sequential and not hasattr(
        regressed.best, "accuracy"
    )
    folder = Path(regressed.run.folder.location)
    front = pq.read_table(folder / "front.parquet")
    assert front["score"].to_pylist() == scores and "accuracy" not in front.column_names
    assert f"mean absolute error of {scores[0]:.4g}" in verdicts(regressed)[0]
    assert "lower is better" in (folder / "report.html").read_text()
    assert "guessing" not in " ".join(verdicts(regressed))


def test_a_run_with_random_transforms_resumes_bit_for_bit(regressed, tmp_path, monkeypatch):
    train, calls = Workers.train, []

    def interrupting(self, *arguments):
        calls.append(self)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return train(self, *arguments)

    monkeypatch.setattr(Workers, "train", interrupting)
    monkeypatch.setattr("raynas.pipeline.stages.stage._CALL_SECONDS", 0.02)
    with pytest.raises(KeyboardInterrupt):
        raynas.search(outside.tabular, table_data(), out=tmp_path, **REGRESSION)
    for given, message in [
        ({"task": MAE}, "pass them again"),
        ({"data": table_data()}, "pass it again, as task="),
        ({"data": table_data(noise=2), "task": MAE}, "are not those that"),
        ({"data": table_data(), "task": outside.pinball_task()}, "judged by mean absolute error"),
    ]:
        with pytest.raises(RaynasError, match=message):
            raynas.resume(tmp_path, **given)
    resumed = raynas.resume(tmp_path, data=table_data(), task=MAE, progress=False)
    assert (rows_of(resumed), resumed.front) == (rows_of(regressed), regressed.front)


def test_a_run_of_any_task_retrains_and_takes_a_new_budget_and_a_tune_study(regressed, tmp_path):
    retrained = raynas.retrain(regressed, out=tmp_path / "a", progress=False)
    assert retrained.best.score < 0.5 and retrained.best.architecture == regressed.best.architecture
    changes = {"limits": {"macs": 700}, "confirm": {"trainings": 0}, "progress": False}
    smaller = raynas.search_from(regressed, out=tmp_path / "b", **changes)
    assert smaller.best.macs <= 700 and smaller.best.score < 2
    trainable = raynas.tune.train_paths(
        outside.tabular, table_data(), task=MAE, training={"epochs": 2}
    )
    trial = raynas.tune.score_paths(regressed)({"architecture": smaller.best.architecture})
    assert trial.train()["score"] == pytest.approx(smaller.best.score, rel=1e-3)
    trial = trainable({"architecture": regressed.best.architecture})
    first, second = trial.train(), trial.train()
    assert second["score"] < first["score"] and "accuracy" not in first


def test_a_task_and_a_searcher_from_outside_are_short_and_run_on_two_trainers(cluster, tmp_path):
    assert len(inspect.getsourcelines(outside.pinball_task)[0]) < 30
    assert len(inspect.getsourcelines(outside.HillClimbing)[0]) < 40
    changes = {
        "task": outside.pinball_task(),
        "search": {"algorithm": outside.HillClimbing, "evaluations": 12, "population": 4},
        "cluster": {"threads": 1, "trainers": 2, "evaluators": 1},
        "limits": {"macs": 3000},
    }
    result = raynas.search(
        outside.tabular, table_data(noise=1), out=tmp_path, **REGRESSION | changes
    )
    x, y = table_data(noise=1)["test"]
    assert (y <= result.best.module()(x)[:, 0]).float().mean() == pytest.approx(0.9, abs=0.08)
    assert result.settings.search.algorithm == f"{outside.__file__}:HillClimbing"
    rows = [
        row for row in result.evaluations.to_pylist() if row["step"] == result.run.manifest.step
    ]
    best = json.loads(min(rows[:4], key=lambda row: row["score"])["architecture"])
    assert sum(json.loads(rows[4]["architecture"])[name] != best[name] for name in best) == 1


def test_targets_that_have_nothing_to_do_with_the_inputs_are_called_guessing(cluster, tmp_path):
    changes = {"method": "random", "confirm": {"trainings": 1, "epochs": 3}}
    result = raynas.search(
        outside.tabular, table_data(noise=100), out=tmp_path, **REGRESSION | changes
    )
    assert "no better than guessing" in verdicts(result)[1]


def text_data():
    """The class is whether token 1 occurs. Batches are dicts, padded to their longest text."""

    def collate(texts):
        tokens = pad_sequence(texts, batch_first=True)
        return {
            "input_ids": tokens,
            "attention_mask": (tokens > 0).long(),
            "labels": (tokens == 1).any(1).long(),
        }

    rng = np.random.default_rng(0)
    texts = [torch.tensor(rng.integers(1, 9, rng.integers(3, 10))) for _ in range(500)]
    parts = {"train": texts[:400], "validation": texts[400:]}
    return {name: DataLoader(part, 32, collate_fn=collate) for name, part in parts.items()}


def test_a_hugging_face_model_on_dict_batches_is_searched_and_exported(cluster, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "dim": 16, "hidden_dim": 32, "n_heads": 2, "n_layers": 2}
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))
    for layer in model.distilbert.transformer.layer:
        layer.ffn = raynas.Choice(full=layer.ffn, linear=nn.Linear(16, 16))
    task = raynas.Task(functional.cross_entropy, torchmetrics.Accuracy("multiclass", num_classes=2))
    training = {
        "epochs": 8,
        "learning_rate": 0.005,
        "groups": [{"match": "*.position_*", "learning_rate": 0}],
    }
    changes = {"method": "spos", "training": training, "confirm": {"trainings": 0}}
    result = raynas.search(model, text_data(), task=task, out=tmp_path, **QUICK | changes)
    module = result.best.module()
    assert result.best.accuracy > 0.9 and result.test_score is None and type(module) is type(model)
    assert torch.equal(
        *(m.distilbert.embeddings.position_embeddings.weight for m in (module, model))
    )

    tokens = torch.tensor([[2, 1, 3, 0], [4, 4, 0, 0], [5, 6, 7, 8]]).repeat(1, 3)
    inputs = {"input_ids": tokens, "attention_mask": (tokens > 0).long()}
    expected, run = module(**inputs).logits, raynas.load(tmp_path, model)
    program = torch.export.load(raynas.export(run)).module()
    torch.testing.assert_close(program(**inputs).logits, expected)
    reloaded = raynas.load_network(raynas.export(run, format="safetensors"), model)
    torch.testing.assert_close(reloaded(**inputs).logits, expected)
    session = onnxruntime.InferenceSession(raynas.export(run, format="onnx"))
    [logits] = session.run(["logits"], {name: x.numpy() for name, x in inputs.items()})
    torch.testing.assert_close(torch.tensor(logits), expected, atol=1e-4, rtol=1e-4)


def test_loaders_without_a_task_are_classified_by_a_differentiable_search(
    cluster, digits, tmp_path
):
    data = {name: digits.split(kind) for kind, name in enumerate(["train", "validation"])}
    data = {
        name: (as_input(torch.tensor(x.pixels)), torch.tensor(x.labels)) for name, x in data.items()
    }
    changes = {
        "method": "darts",
        "training": {"epochs": 1},
        "confirm": {"trainings": 1, "epochs": 5},
    }
    result = raynas.search(cells, data, out=tmp_path, **QUICK | changes)
    x, y = data["validation"]
    assert result.best.accuracy == pytest.approx(
        (result.best.module()(x).argmax(1) == y).float().mean().item()
    )
    assert result.best.accuracy > 0.3 and len(result.classes) == 10


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": None}, "not indices of classes; say what to do"),
        ({"task": "regresion"}, "did you mean 'regression'"),
        ({"task": functional.l1_loss}, r"give raynas\.Task"),
        (
            {"task": raynas.Task(functional.nll_loss)},
            r"loss fails on an output of float32 \[8, 1\]",
        ),
        ({"task": raynas.Task(lambda x, y: (x[:, 0] > y).float())}, "has no gradient"),
        (
            {"task": raynas.Task(nn.L1Loss(), lambda x, y: torch.ones(2), mode="min")},
            "or one for each",
        ),
        ({"training": {"flip": True}}, "use a transform"),
        ({"training": {"groups": [{"match": "encoder.*"}]}}, "matches no parameter"),
        ({"search": {"algorithm": "nsga3"}}, "did you mean 'nsga2'"),
    ],
)
def test_a_bad_request_is_explained_before_anything_starts(tmp_path, changes, message):
    with pytest.raises(RaynasError, match=message):
        raynas.search(outside.tabular, table_data(), out=tmp_path, **REGRESSION | changes)
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    """Bright squares on noise, with tables of their areas and places, and their masks."""
    folder, rng = tmp_path_factory.mktemp("squares"), np.random.default_rng(0)
    sizes, tags = ["file,area"], ["file,tags"]
    for part in ("photos/images", "photos/masks"):
        (folder / part).mkdir(parents=True)
    for number in range(400):
        side, top, left = rng.integers(2, 5), *rng.choice([0, 4], 2)
        mask = np.zeros((8, 8), np.uint8)
        mask[top : top + side, left : left + side] = 255
        Image.fromarray(mask // 2 + rng.integers(90, size=(8, 8), dtype=np.uint8)).save(
            folder / f"photos/images/{number}.png"
        )
        Image.fromarray(mask).save(folder / f"photos/masks/{number}.png")
        sizes.append(f"photos/images/{number}.png,{1000 + 100.5 * side**2}")
        tags.append(
            f"photos/images/{number}.png,{'low' if top else 'high'} {'right' if left else 'left'}"
            + " big" * int(side == 4)
        )
    (folder / "size.csv").write_text("\n".join(sizes))
    (folder / "tags.csv").write_text("\n".join(tags))
    return folder


@pytest.mark.parametrize(
    ("task", "source", "metric", "good"),
    [
        ("regression", "size.csv", "mean_absolute_error", 200),  # the median would be 400 off
        ("multilabel", "tags.csv", "mean_average_precision", 0.9),
        ("segmentation", "photos", "mean_iou", 0.9),
    ],
)
def test_the_command_line_learns_numbers_tags_and_masks(
    cluster, squares, tmp_path, task, source, metric, good
):
    options = [
        f"--set={s}.{n}={x}"
        for s in ("shrinking", "search", "cluster")
        for n, x in QUICK[s].items()
    ]
    options += [
        "--epochs=10",
        "--confirm=1",
        "--set=confirm.random=0",
        "--set=training.batch=16",
        "--set=data.copies=false",
    ]
    options += ["--set=scale.depth=1"] if task == "segmentation" else ["--space=toys:chain"]
    search = ["search", f"--data={squares / source}", f"--out={tmp_path}", *options]
    with pytest.raises(RaynasError, match=f"--task {task}"):
        CliRunner().invoke(app, search[:3], catch_exceptions=False)
    assert (
        CliRunner().invoke(app, [*search, f"--task={task}"], catch_exceptions=False).exit_code == 0
    )
    result = raynas.load(tmp_path)
    assert result.metric.name == metric and result.metric.sign * (result.test_score - good) > 0
    [block] = result.dataset.split(TEST).blocks(100, torch.device("cpu"))
    outputs = torch.export.load(raynas.export(tmp_path)).module()(block.inputs())
    if task == "regression":
        assert (outputs - block.target).abs().mean().item() == pytest.approx(
            result.test_score, rel=1e-3
        )
    else:
        predicted = outputs > 0 if task == "multilabel" else outputs.argmax(1)
        assert (predicted == block.target).float().mean() > 0.85


def test_doubles_and_booleans_are_searched_with_a_test_split_from_an_uninstalled_file(
    cluster, tmp_path, monkeypatch
):
    (tmp_path / "held_out_rows.py").write_text("class Rows(list): ...")
    monkeypatch.syspath_prepend(tmp_path)
    x = torch.randn(120, 4, dtype=torch.float64)
    rows = list(zip(x, x[:, 0] > 0, strict=True))
    data = {"train": rows[:80], "validation": rows[80:100]}
    data["test"] = importlib.import_module("held_out_rows").Rows(rows[100:])
    task = raynas.Task(lambda output, signs: (output[:, 0] - signs.double()).square().mean())
    space = outside.tabular().double()
    result = raynas.search(space, data, task=task, out=tmp_path / "run", **QUICK)
    expected = task.loss(result.best.module()(x[100:]), x[100:, 0] > 0)
    assert result.test_score == pytest.approx(expected.item(), rel=1e-5)
