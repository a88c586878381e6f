"""`raynas evaluate`, and a search of a two-session database."""

import csv
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from palms import palm, tongji, write_database
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from toys import SMALL, layer
from typer.testing import CliRunner

import raynas
from raynas import RaynasError, zoo
from raynas.biometrics.measures import cosine, measure
from raynas.cli import app
from raynas.data.augmentation import as_input
from raynas.data.splits import TEST
from raynas.evaluation import resume_study
from raynas.networks.blocks import conv_norm_relu
from raynas.store.folder import Folder
from raynas.study.ledger import Ledger
from raynas.study.settings import StudySettings
from raynas.study.tables import tables

QUICK = {"layout": "tongji", "progress": False, "size": 32, "threads": 1, "training": {"epochs": 2}}


def space(channels, classes):
    return nn.Sequential(
        conv_norm_relu(channels, 8, 5, 2),
        layer(8),
        layer(8),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        nn.Linear(128, classes),
    )


@pytest.fixture(scope="module")
def palms(tmp_path_factory):
    write_database(root := tmp_path_factory.mktemp("data") / "=palms", tongji, range(1, 7), 5)
    return root


def search(palms, out, **changes):
    settings = SMALL | {
        "shrinking": {"stages": 1, "paths": 6},
        "confirm": {"trainings": 2, "random": 0},
    }
    data = {"source": palms, "layout": "tongji", "size": 32}
    return raynas.search(space, data, out=out, **settings | changes)


@pytest.fixture(scope="module")
def searched(cluster, palms, tmp_path_factory):
    return search(palms, tmp_path_factory.mktemp("runs") / "mine", objectives=["eer", "macs"])


def test_a_search_by_eer_exports_embeddings_and_tests_across_sessions(searched):
    dataset, file = searched.dataset, raynas.export(searched, format="safetensors")
    probes, templates = dataset.split(TEST), dataset.images[dataset.splits != TEST]
    with torch.no_grad():
        network = raynas.load_network(file, space)
        embeddings = [network(as_input(torch.tensor(x.pixels))) for x in (probes, templates)]
    assert embeddings[0].shape == (30, 128)
    found = measure(cosine(*embeddings), probes.labels, templates.labels)
    assert searched.test_score == pytest.approx(found.eer.value, abs=0.005)
    assert (
        not hasattr(searched.best, "accuracy")
        and "accuracy" not in searched.evaluations.schema.names
    )
    assert searched.settings.scoring.metric == "eer"


def test_the_later_session_does_not_steer_a_search(searched, palms, tmp_path):
    shutil.copytree(palms, other := tmp_path / "palms")
    for index, file in enumerate(other.glob("session2/*")):
        Image.fromarray(palm(100 + index)).save(file)
    again = search(other, tmp_path / "run", objectives=["eer", "macs"])
    assert again.front == searched.front
    assert again.test_score != searched.test_score


def test_a_study_compares_every_kind_of_model_and_resumes(searched, palms, tmp_path, monkeypatch):
    save_file(zoo.create("spos").network.state_dict(), weights := tmp_path / "w.safetensors")
    models = ["CompCode", "moga-c", f"spos={weights}", searched.run.folder.location]
    out, add = tmp_path / "study", Ledger.add

    def interrupt(self, row):
        add(self, row)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Ledger, "add", interrupt)
        raynas.evaluate(palms, models, out=out, **QUICK)
    [(first, written)] = [(file, file.stat().st_mtime_ns) for file in out.glob("rows/*")]
    assert "1 of 4" in CliRunner().invoke(app, ["status", str(out)]).output
    assert "searched: mine" in CliRunner().invoke(app, ["resume", str(out)]).output
    results = raynas.evaluate(palms, "compcode", protocols=["separate", "mixed"], out=out, **QUICK)
    assert first.stat().st_mtime_ns == written
    assert results == pq.read_table(out / "results.parquet")

    columns = ["model", "protocol", "pretrained", "templates", "probes"]
    assert [tuple(row.values()) for row in results.select(columns).to_pylist()] == [
        ("compcode", "separate", False, 24, 30),
        ("moga-c", "separate", False, 30, 30),
        ("spos=w", "separate", True, 30, 30),
        ("searched: mine", "separate", False, 30, 30),
        ("compcode", "mixed", False, 30, 24),
    ]
    assert results["arr"][0].as_py() == 1 and results["eer"][0].as_py() < 0.02
    table = list(csv.reader((out / "tables/arr-mixed.csv").read_text("utf-8-sig").splitlines()))
    assert table == [
        ["Model", "Pretrained", "Approximate", "'=palms"],
        ["compcode", "no", "no", "100.00"],
    ]
    (out / "report.html").unlink()
    raynas.write_report(out)
    assert (out / "report.html").read_text().count("<img") == 6
    with pytest.raises(RaynasError, match="holds results with recipe=default, not paper"):
        raynas.evaluate(palms, "rloc", out=out, **QUICK, recipe="paper")


def test_names_stay_text_in_every_table():
    row = {"model": r"a_b|\input{x}", "database": "<b>5%", "protocol": "mixed", "far": 0.1}
    row |= {"pretrained": True, "approximate": "why"}
    row |= {
        m + end: 0.5
        for m in ("arr", "eer", "eer_best_match", "tar")
        for end in ("", "_low", "_high")
    }
    table = next(tables(pa.Table.from_pylist([row])))
    assert r"a\_b\textbar{}\textbackslash{}input\{x\} & yes & yes & 50.00 \\" in table.as_latex()
    assert r"| a\_b\|\\input{x} | yes | yes | 50.00 |" in table.as_markdown()


def test_a_search_that_saw_the_test_images_is_not_a_row(cluster, tmp_path):
    root = tmp_path / "palms"
    write_database(root, lambda i, s, n: f"{i}/{s}_{n}.png")
    settings = SMALL | {"method": "random", "confirm": {"trainings": 1, "epochs": 1}}
    raynas.search(space, root, out=tmp_path / "run", **settings)
    with pytest.raises(RaynasError, match=r"searched with \d/2_\d\.png, which is a test image"):
        raynas.evaluate(root, tmp_path / "run", layout="halves", out=tmp_path / "study")


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ("compcod", {}, "no model or run 'compcod'; did you mean 'compcode'"),
        ("smash", {}, "SMASH published no network"),
        ("darts=missing.safetensors", {}, "cannot read .*missing"),
        ("compcode", {"layout": None}, "say how .* is laid out"),
        ("compcode", {"protocols": "both"}, "'separate' or 'mixed'"),
        ("darts", {"training": {"epoch": 1}}, "training: .* did you mean 'epochs'"),
        ("darts", {"size": 16}, "32x32 or more"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(palms, tmp_path, model, changes, message):
    with pytest.raises(RaynasError, match=message):
        raynas.evaluate(palms, model, out=tmp_path / "out", **QUICK | changes)
    assert not (tmp_path / "out").exists()


def test_a_stored_study_of_format_1_opens(tmp_path):
    shutil.copytree(Path(__file__).parent / "stored/study-1", out := tmp_path / "study")
    [row] = resume_study(out).to_pylist()
    assert (row["model"], row["database"], row["arr"]) == ("compcode", "palms", 1)
    assert (out / "tables/eer-separate.tex").exists()


def test_a_stored_study_s_further_rows_keep_its_recipe():
    ledger = Ledger(Folder(Path(__file__).parent / "stored/study-1"))
    asked = StudySettings.model_validate(ledger.requests[0]["settings"])
    assert [asked.training_settings(x).optimiser for x in (False, True)] == ["muon", "adamw"]
    kept = asked.following(ledger.method())
    ledger.check(kept.method(), [])
    for pretrained in (False, True):
        training = kept.training_settings(pretrained)
        assert (training.optimiser, training.learning_rate, training.relative) == (
            "sgd",
            0.05,
            False,
        )
