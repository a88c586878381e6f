"""Runs that released versions wrote must open for ever. Add a folder for each new format."""

import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from families import SmallResNet

import raynas
from raynas.data.augmentation import as_input
from raynas.data.splits import TEST
from raynas.store.migration import FORMAT
from raynas.store.run import Run

STORED = Path(__file__).with_name("stored")
each_format = pytest.mark.parametrize("name", [f"format-{n}" for n in range(1, FORMAT + 1)])


@each_format
def test_it_opens_with_its_front_and_its_networks(name):
    result = raynas.load(STORED / name)
    front = pq.read_table(STORED / name / "front.parquet")
    assert [network.accuracy for network in result.front] == front["accuracy"].to_pylist()
    test = result.dataset.split(TEST)
    predictions = result.best.module()(as_input(torch.tensor(test.pixels))).argmax(1).numpy()
    assert (predictions == test.labels).mean() == pytest.approx(result.test_accuracy, abs=0.005)


@each_format
def test_it_resumes(cluster, name, tmp_path):
    shutil.copytree(STORED / name, tmp_path, dirs_exist_ok=True)
    Run.open(tmp_path).commit(statistics=None, test_score=None)
    resumed, stored = raynas.resume(tmp_path, progress=False), raynas.load(STORED / name)
    assert resumed.best.accuracy >= stored.best.accuracy > 0.4


def test_format_1_keeps_the_settings_that_it_ran_with():
    settings = raynas.load(STORED / "format-1").settings
    assert (settings.training.sampling, settings.confirm.trainings) == ("uniform", 0)
    assert not (settings.shrinking.memory or settings.shrinking.racing or settings.data.stream)


@each_format
def test_it_gives_a_report_and_an_export(name, tmp_path):
    run = shutil.copytree(STORED / name, tmp_path / "run")
    page = Path(raynas.write_report(run)).read_text()
    assert all(
        f">{option}</text>" in page for option in raynas.load(run).best.architecture.values()
    )
    file = raynas.export(run, format="safetensors")
    assert ("/retrained-" in file) == (raynas.load(run).best.weights == "retrained")
    assert raynas.load_network(file)(torch.rand(1, 1, 8, 8)).shape == (1, 10)


def test_format_2_s_equal_error_rates_open_as_rates_and_resume(cluster, tmp_path):
    """That format kept one minus the rate, under the name of accuracy."""
    run = shutil.copytree(STORED / "format-2-eer" / "run", tmp_path / "run")
    stored, front = raynas.load(run), pq.read_table(run / "front.parquet")
    rates = [1 - accuracy for accuracy in front["accuracy"].to_pylist()]
    assert [network.score for network in stored.front] == pytest.approx(rates)
    assert stored.test_score == pytest.approx(1 - 0.4979, abs=1e-4)
    assert "EER" in Path(raynas.write_report(run)).read_text()

    Run.open(run).commit(statistics=None, test_score=None)
    resumed = raynas.resume(run, data=STORED / "format-2-eer" / "palms", progress=False)
    assert [network.score for network in resumed.front] == pytest.approx(rates)
    assert resumed.test_score == pytest.approx(stored.test_score, abs=0.01)
    assert resumed.evaluations["score"].to_pylist() == stored.evaluations["score"].to_pylist()


def test_a_run_inside_a_pretrained_model_opens_exports_and_takes_a_new_budget(cluster, tmp_path):
    """The stored run has the weights, so those of this model play no part."""
    run = shutil.copytree(STORED / "format-3-pretrained", tmp_path / "run")
    space = raynas.elastic(SmallResNet(), torch.rand(2, 1, 8, 8))
    stored = raynas.load(run, space)
    test, file = stored.dataset.split(TEST), raynas.export(stored, format="safetensors")
    guesses = raynas.load_network(file, space)(as_input(torch.tensor(test.pixels))).argmax(1)
    assert (guesses.numpy() == test.labels).mean() == pytest.approx(stored.test_score, abs=0.005)
    lower = raynas.search_from(stored, limits={"macs": "40%"}, out=tmp_path / "a", progress=False)
    assert lower.best.macs < stored.best.macs and lower.best.score > 0.8
